"""Tracks values across passes by their name hints, which xDSL copies to a value's replacement."""

from collections import UserDict
from itertools import count
from typing import Any

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import signature
from lowfp_compiler.passes.pipeline import PassOptions, advance, has_reached


def name_of(value: SSAValue) -> str:
    return value.name_hint or ""


class ByName(UserDict[Any, Any]):
    """Reads and writes a dict by name, with values of the IR as keys."""

    def __init__(self, named: dict[str, Any]) -> None:
        self.data = named

    def __getitem__(self, value: SSAValue) -> Any:
        return self.data[name_of(value)]

    def __setitem__(self, value: SSAValue, item: Any) -> None:
        self.data[name_of(value)] = item

    def __delitem__(self, value: SSAValue) -> None:
        del self.data[name_of(value)]

    def __contains__(self, value: Any) -> bool:
        return name_of(value) in self.data


def description(op: nn.TensorOp) -> object:
    """Equal for two ops that do the same to the same named values."""
    return signature(op), *map(name_of, op.operands)


def part_name(whole: str, part: str) -> str:
    return f"{whole}.{part}"


def named_stages(source: Program, options: PassOptions) -> tuple[list[Program], Program]:
    """Runs the pipeline with every value named.

    Returns copies of the source and of each stage up to `expand-math` that changes it, and the program after
    `plan-memory`.
    """
    program, numbers = source.copy(), count()
    if program.main.all(nn.GradientOp):
        # The interpreter cannot run `nn.gradient`, so the differentiated graph serves as the source.
        advance(program, options, "differentiate")
    for op in program.main.ops:
        for result in op.results:
            result.name_hint = None
    stages = [program.name_values(numbers).copy()]
    latest = _described(program)

    def after_each(program: Program) -> None:
        if not has_reached(program, "expand-quantize"):
            program.name_values(numbers)
        is_defined = program.stage == "expand-math" and not program.user_pass
        if is_defined or not has_reached(program, "expand-math"):
            described = _described(program)
            if described != latest or is_defined:
                stages.append(program.copy())
                latest[:] = described
        if program.stage == "expand-quantize":
            for op in program.main.all(lowfp.AssembleOp):
                for part, value in op.parts.items():
                    value.name_hint = value.name_hint or part_name(name_of(op.result), part)

    return stages, advance(program, options, "plan-memory", after_each)


def _described(program: Program) -> list[object]:
    return [*map(description, program.main.ops), *map(id, program.used_weights().values())]
