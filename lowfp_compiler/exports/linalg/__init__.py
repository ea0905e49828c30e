"""Writes a model as upstream MLIR, in the dialects func, linalg, tensor, arith and math."""
