"""The ways in and out: ONNX, IR text, saved models and checkpoints."""
