"""Views of graphs: one graph, a rewrite result, a diff of two models, broadcasting, and the kernel runner."""
