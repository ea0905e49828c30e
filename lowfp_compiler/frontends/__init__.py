"""Importers: ONNX, PyTorch and the `Graph` builder."""
