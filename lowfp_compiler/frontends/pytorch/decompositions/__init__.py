"""ATen's ops in terms of others, where PyTorch has no decomposition or its exporter gets the op wrong.

Each is traced on fake tensors. One that returns NotImplemented leaves that call to the op's translation.
"""

from lowfp_compiler.frontends.pytorch.decompositions import arithmetic, indexing, layers, reductions, windows
from lowfp_compiler.frontends.pytorch.decompositions.table import DECOMPOSITIONS, IN_TRAINING

__all__ = ["DECOMPOSITIONS", "IN_TRAINING", "arithmetic", "indexing", "layers", "reductions", "windows"]
