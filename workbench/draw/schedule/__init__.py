"""Views of what the scheduler and the code generators produced for a graph."""
