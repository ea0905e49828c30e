"""A module together with the weights that it names."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from io import StringIO
from typing import Self

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp, StringAttr
from xdsl.dialects.func import Func
from xdsl.dialects.scf import Scf
from xdsl.printer import Printer

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.lowfp import LOWFP
from lowfp_compiler.dialects.simd import SIMD
from lowfp_compiler.formats.wide import Array

# Of the IR's text. `upgrade` takes a module of an earlier version to this one.
VERSION = 2
MAIN = "main"
PREPARE = "prepare"


def context() -> Context:
    ctx = Context()
    for dialect in (Builtin, Func, Scf, nn.NN, LOWFP, SIMD):
        ctx.load_dialect(dialect)
    return ctx


def module_attribute(module: ModuleOp, key: str) -> str | None:
    """A module's `version`, `stage`, `target`, the memory `plan` or a rank's `share`."""
    attribute = module.attributes.get(f"lowfp.{key}")
    return attribute.data if isinstance(attribute, StringAttr) else None


def set_module_attribute(module: ModuleOp, key: str, value: str) -> None:
    module.attributes[f"lowfp.{key}"] = StringAttr(value)


@dataclass
class Program:
    """A module and the arrays of its weights, by name. Each array has its element type's `storage` dtype.

    `user_pass` names the last pass that ran, if it was a user's. `stage` counts only lowfp's own.
    """

    module: ModuleOp
    weights: dict[str, Array] = field(default_factory=dict)
    user_pass: str = ""

    @property
    def main(self) -> nn.GraphOp:
        return nn.graphs(self.module)[MAIN]

    @property
    def stage(self) -> str:
        return module_attribute(self.module, "stage") or "import"

    def copy(self) -> "Program":
        return Program(self.module.clone(), self.weights, self.user_pass)

    def copy_with_twins(self) -> tuple["Program", dict[nn.TensorOp, nn.TensorOp]]:
        """A copy, and its op for each op of this one's main graph."""
        copy = self.copy()
        return copy, dict(zip(self.main.ops, copy.main.ops, strict=True))

    def name_values(self, numbers: Iterator[int]) -> Self:
        """Names those that have no name yet. xDSL copies a name to the value's replacement, so it can be followed."""
        for op in self.module.walk():
            for result in op.results:
                result.name_hint = result.name_hint or f"v{next(numbers)}"
        return self

    def used_weights(self) -> dict[str, Array]:
        names = [op.named for op in self.module.walk() if isinstance(op, nn.WeightOp)]
        if prepare := nn.graphs(self.module).get(PREPARE):
            names += [op.named for op in prepare.all(nn.InputOp)]
        return {name: self.weights[name] for name in names if name in self.weights}

    def __str__(self) -> str:
        text = StringIO()
        Printer(text).print_op(self.module)
        return text.getvalue() + "\n"
