"""Op and type definitions: `nn` for tensors, `lowfp` for quantized tensors and `simd` for the loops they become."""
