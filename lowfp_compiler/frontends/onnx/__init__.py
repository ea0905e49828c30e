"""ONNX in and out. Each supported op is one decomposition into `nn` and `lowfp` primitives."""
