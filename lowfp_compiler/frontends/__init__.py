"""Importers and exporters: ONNX, the `Graph` builder, IR text, saved models and safetensors files."""
