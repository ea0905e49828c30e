"""The op through which an export rewrites a graph toward another tool's ops. No pass ever sees one."""

from typing import Any

from xdsl.irdl import irdl_op_definition, var_operand_def

from lowfp_compiler.dialects.nn.base import ValueOp
from lowfp_compiler.dialects.syntax import setting
from lowfp_compiler.dialects.types import PLAIN
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.spec import Spec


@irdl_op_definition
class ForeignOp(ValueOp):
    """The other tool's op `named`, whose `options` are pairs of a name and a value."""

    name = "export.foreign"
    inputs = var_operand_def(PLAIN)
    named = setting[str](str)
    options = setting[tuple[tuple[str, Any], ...]](tuple, (), each=tuple)

    def infer(self) -> Spec:
        return self.spec


def foreign(kind: str, *operands: Tensor, spec: Spec | None = None, **options: Any) -> Tensor:
    """By default the result has the first operand's type."""
    first = operands[0]
    return first.builder.emit(ForeignOp, *operands, spec=spec or first.spec, named=kind, options=tuple(options.items()))
