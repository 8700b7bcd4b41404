"""Imports and exports ONNX models, and runs graphs in onnxruntime.

`importer` and `exporter` convert graphs, `opsets` converts nodes between opsets, and `stage_export` lowers stages to
standard operators."""
