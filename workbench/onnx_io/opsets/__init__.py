"""Converts a node from one ONNX opset to another, in either direction."""
