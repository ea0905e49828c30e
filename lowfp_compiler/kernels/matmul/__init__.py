"""The matmul kernel: loops that all matmuls share, around one of the dot kernels in `dot/`."""
