"""The IR: `nn` for tensors, `lowfp` for quantized tensors and `simd` for the loops they become."""
