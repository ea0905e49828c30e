"""Runs a pass from a user's package, and checks that the program it leaves is still safe to compile."""

from typing import NamedTuple

import numpy as np
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import DiagnosticException

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.legality import CompilerPass, Illegal, check_legal
from lowfp_compiler.ir.program import MAIN, PREPARE, Program, context
from lowfp_compiler.ir.rewriting import signature
from lowfp_compiler.passes.schedule.check_plan import check_plan
from lowfp_compiler.shapes import dims


class UserPass(NamedTuple):
    """`name` is the stage that the pass adds to the pipeline, and `after` the stage of lowfp's own that it follows."""

    name: str
    after: str
    action: ModulePass

    def run(self, program: Program, illegal_next: tuple[Illegal, ...]) -> None:
        # Copies of a program share their weights, and each copy goes through the pass.
        program.weights = {name: _read_only(array) for name, array in program.weights.items()}
        before = _fixed_parts(program)
        if isinstance(self.action, CompilerPass):
            self.action.run(program)
        else:
            self.action.apply(context(), program.module)
        try:
            program.module.verify()
            if MAIN not in nn.graphs(program.module) or _fixed_parts(program) != before:
                raise LowfpError("it may change no input or output, nor the list of calls once memory is planned")
            check_legal("the next pass", program.module, illegal_next)
            _check_weights(program)
            check_plan(program.module)
        except (LowfpError, DiagnosticException) as error:
            raise LowfpError(f"the pass {self.name} left IR that cannot be compiled: {error}") from None
        program.user_pass = self.name


def _read_only(array: Array) -> Array:
    if isinstance(array, np.ndarray) and array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array


def _fixed_parts(program: Program) -> list[object]:
    """What callers rely on, and what the arena was planned for."""
    is_planned = any(op.slot is not None for op in program.main.all(nn.CallOp))
    fixed = [op for op in program.main.ops if is_planned or isinstance(op, nn.InputOp | nn.OutputOp)]
    return [(signature(op), *op.operand_specs) for op in fixed]


def _check_weights(program: Program) -> None:
    """Generated code trusts each weight to have the type that the IR gives it."""
    prepare = nn.graphs(program.module).get(PREPARE)
    prepared = {op.named for op in prepare.all(nn.OutputOp)} if prepare else set()
    ops = [op for op in program.module.walk() if isinstance(op, nn.WeightOp) and op.named not in prepared]
    for op in (*ops, *(prepare.all(nn.InputOp) if prepare else ())):
        array, wanted = program.weights.get(op.named), (dims.concrete(op.spec.shape, {}), op.spec.element.storage)
        if array is None or (array.shape, array.dtype) != wanted:
            raise LowfpError(f"`program.weights` has no array {op.named!r} of the type {op.spec}")
