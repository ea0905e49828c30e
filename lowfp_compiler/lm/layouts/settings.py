"""What a checkpoint says of its quantization, where the tensors alone do not tell."""

from typing import Any

from lowfp_compiler.lm.checkpoint import Checkpoint
from lowfp_compiler.recipes.recipe import block_sizes
from lowfp_compiler.shapes.spec import BlockShape


class Settings:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.table = checkpoint.config.quantization
        self.method = self.table.get("quant_method")
        self.blocks = _declared_blocks(self.table)
        self.has_codes = any(array.dtype.itemsize == 1 for array in checkpoint.tensors.values())


def _declared_blocks(quantization: dict[str, Any]) -> list[BlockShape]:
    found = [quantization.get("weight_block_size")]
    groups = quantization.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": list(block)}}:
                found.append(block)
            case {"weights": {"group_size": int(size)}} if size > 0:
                found.append([1, size])
    return [block_sizes(block, 2) for block in found if block is not None]
