"""Lowers stages to standard ONNX operators. `lowering.lower_definition` is the entry point."""
