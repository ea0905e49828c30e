"""What a checkpoint says of its quantization, where the tensors alone do not tell.

The settings are pooled over the whole checkpoint. A layer's shapes then choose among them, so that no pattern of
layer names has to be matched as its library would match it.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from lowfp_compiler.errors import LowfpError
from lowfp_compiler.files.reading import parse_json
from lowfp_compiler.lm.checkpoint.folder import GPTQ_FILE, MODELOPT_FILE, Checkpoint
from lowfp_compiler.recipes.recipe import block_sizes
from lowfp_compiler.shapes.spec import BlockShape

MODELOPT_BLOCK = 128


class Settings:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._texts, tensors = checkpoint.texts, checkpoint.tensors
        self.table = checkpoint.config.quantization
        has_qweight = any(name.endswith(".qweight") for name in tensors)
        if has_qweight and GPTQ_FILE in self._texts:
            self.table = {"quant_method": "gptq"} | parse_json(self._texts[GPTQ_FILE], GPTQ_FILE) | self.table
        self.method = self.table.get("quant_method")
        self.has_codes = has_qweight or any(array.dtype.itemsize == 1 for array in tensors.values())

    @cached_property
    def blocks(self) -> list[BlockShape]:
        """Every block shape that is declared, as (N, K)."""
        found = [self.table.get("weight_block_size")]
        for scheme in self._schemes():
            match scheme:
                case {"block_structure": list(block)}:
                    found.append(block)
                case {"block_structure": str(text)}:
                    found.append([int(size) if size.isdecimal() else size for size in text.split("x")])
                case {"quant_algo": "FP8_PB_WO" | "fp8_pb_wo"}:
                    found.append([scheme.get("group_size") or MODELOPT_BLOCK] * 2)
                case {"group_size": int(size)} | {"q_group_size": int(size)} if size > 0:
                    found.append([1, size])
        return [block_sizes(block, 2) for block in found if block is not None]

    @cached_property
    def integer_bits(self) -> list[Any]:
        """Every width that is declared for integer weights."""
        schemes = [scheme for scheme in self._schemes() if scheme.get("type", "int") == "int"]
        return [scheme[key] for scheme in schemes for key in ("num_bits", "bits", "w_bit") if key in scheme]

    def needs_zero_points(self, bits: int) -> bool:
        """Whether all of compressed-tensors' schemes for integers of this width are asymmetric."""
        schemes = [each for each in self._schemes() if (each.get("type"), each.get("num_bits")) == ("int", bits)]
        return bool(schemes) and all(scheme.get("symmetric") is False for scheme in schemes)

    @property
    def formats(self) -> list[str]:
        """compressed-tensors' names for how the weights are stored."""
        tables = [self.table, *_tables(self.table.get("config_groups")), self.table.get("sparsity_config")]
        return [str(table["format"]) for table in tables if isinstance(table, dict) and table.get("format")]

    @property
    def summary(self) -> str:
        """Ends a refusal with the names that the checkpoint gives its layout."""
        names = [self.method, *self.formats, *(scheme.get("quant_algo") for scheme in self._schemes())]
        named = ", ".join(dict.fromkeys(repr(name) for name in names if name))
        return f" (the checkpoint declares {named})" if named else ""

    def refuse(self, key: str, supported: str) -> LowfpError:
        return LowfpError(f"quantization_config's {key} {self.table.get(key)!r} is not supported; {supported}")

    def _schemes(self) -> Iterator[dict[str, Any]]:
        """The tables that may describe some layer's weights."""
        for group in _tables(self.table.get("config_groups")):
            yield from _tables({"weights": group.get("weights")})
        for table in (self.table, *self._modelopt):
            yield table
            yield from _tables(table.get("dynamic")) + _tables(table.get("quantized_layers"))

    @cached_property
    def _modelopt(self) -> list[dict[str, Any]]:
        """Older ModelOpt checkpoints have their settings only in a file of their own."""
        if self.table or MODELOPT_FILE not in self._texts:
            return _tables({"quantization": self.table.get("quantization")})
        return _tables(parse_json(self._texts[MODELOPT_FILE], MODELOPT_FILE))


def _tables(by_name: object) -> list[dict[str, Any]]:
    return [table for table in by_name.values() if isinstance(table, dict)] if isinstance(by_name, dict) else []
