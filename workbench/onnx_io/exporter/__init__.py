"""Converts a graph to an ONNX model and writes it. `graph_exporter` has the entry points."""
