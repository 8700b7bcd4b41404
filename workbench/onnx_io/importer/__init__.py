"""Converts an ONNX model or a PyTorch module to a graph. `graph_importer.load` is the entry point."""
