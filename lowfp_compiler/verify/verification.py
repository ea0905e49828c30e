"""Runs the three statements of `verify`.

Each op is checked on its own inputs. A tolerance on the model's outputs would not work, because one flipped rounding
grows through a network.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter.quantized import widen
from lowfp_compiler.interpreter.run import Interpreter
from lowfp_compiler.ir.program import Program
from lowfp_compiler.passes.pipeline import STAGES, advance, has_reached
from lowfp_compiler.ranks.group import RankGroup
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role
from lowfp_compiler.verify.code_check import CodeCheck, observe
from lowfp_compiler.verify.compare import compare_bits
from lowfp_compiler.verify.names import named_stages
from lowfp_compiler.verify.report import Check, Cost, Report
from lowfp_compiler.verify.rewrite_check import RewriteCheck

# What is worth interpreting at every stage, to name the pass that went wrong.
MOST_INTERPRETED_WORK = 2**27
RECIPE_STAGES = ("smooth", "fit", "round-results", "calibrate", "apply-recipe")


def verify(compilation: Compilation, group: RankGroup, inputs: dict[str, Array], full: bool) -> Report:
    """Verifies one call. With several ranks, each gets a report with the checks of all of them."""
    if not group.peers:
        return _verify_here(compilation, group, inputs, full)
    empty_caches = {name: np.zeros_like(inputs[name]) for name in compilation.executable.interface.in_place}
    reports = group.gather(_verify_here(compilation, group, inputs | empty_caches, full))

    def of_all(checks: Iterable[list[Check]]) -> list[Check]:
        return [replace(c, what=f"{c.what}, on rank {rank}") for rank, listed in enumerate(checks) for c in listed]

    return Report(of_all(r.code for r in reports), of_all(r.rewrites for r in reports), reports[0].costs)


def _verify_here(compilation: Compilation, group: RankGroup, inputs: dict[str, Array], full: bool) -> Report:
    executable = compilation.executable
    sizes = executable.signature.sizes(inputs)
    stages, final = named_stages(compilation.program, compilation.options)
    outputs, observed = observe(executable, final, inputs, compilation.threads)
    code = CodeCheck(stages[-1], sizes, observed, full, group).check(inputs, outputs)
    if len(stages) == 1:
        return Report(code, [])
    rewrites = RewriteCheck(stages[0], inputs, sizes, full, group)
    costs = [] if has_reached(stages[0], "apply-recipe") else _costs(stages[0], outputs, rewrites.outputs())
    for changes_values, programs in groupby(stages[1:], lambda x: x.stage in RECIPE_STAGES and not x.user_pass):
        if changes_values:
            rewrites.restart([*programs][-1])
        else:
            for program in programs:
                rewrites.advance(program)
    is_code_wrong = any(check.mismatch for check in code) and not group.peers
    if is_code_wrong and (
        stage := _late_user_change(stages[-1], compilation, inputs)
        or _first_late_change(stages[-1], compilation, inputs, sizes)
    ):
        code = [replace(check, what=f"{check.what}, after {stage}") if check.mismatch else check for check in code]
    return Report(code, rewrites.checks, costs)


def _late_user_change(defined: Program, compilation: Compilation, inputs: dict[str, Array]) -> str | None:
    """The first of the user's passes after `expand-math` that changes the compiled outputs."""
    passes = compilation.options.passes
    late = [count for count, each in enumerate(passes) if STAGES.index(each.after) >= STAGES.index(defined.stage)]

    def outputs_with(count: int) -> list[bytes]:
        options = replace(compilation.options, passes=passes[:count])
        variant = Compilation(compilation.program, options, compilation.threads, compilation.expert_memory)
        outputs = variant.executable.run({name: array.copy() for name, array in inputs.items()}, compilation.threads)
        return [array.tobytes() for array in outputs.values()]

    return next((passes[count].name for count in late if outputs_with(count) != outputs_with(count + 1)), None)


def _first_late_change(
    defined: Program, compilation: Compilation, inputs: dict[str, Array], sizes: dict[str, int]
) -> str | None:
    """No pass after `expand-math` may change a bit. Where the code is wrong, this finds any pass that did."""

    def outputs_of(program: Program) -> dict[str, Array]:
        return Interpreter(nn.graphs(program.module), program.weights, sizes).run(program.main, inputs)

    if sum(dims.evaluate(op.work, defaultdict(int, sizes)) for op in defined.main.ops) > MOST_INTERPRETED_WORK:
        return None
    program, expected = defined.copy(), outputs_of(defined)
    for stage in STAGES[STAGES.index(defined.stage) + 1 : STAGES.index("lower")]:
        found = outputs_of(advance(program, compilation.options, stage))
        for op in defined.main.all(nn.OutputOp):
            if compare_bits(op.at, stage, found[op.named], expected[op.named], op.source.element).mismatch:
                return stage
    return None


@np.errstate(all="ignore")
def _costs(source: Program, outputs: dict[str, Array], reference: dict[str, Array]) -> list[Cost]:
    costs = []
    for op in source.main.all(nn.OutputOp):
        if op.role == Role.DATA and outputs[op.named].shape != reference[op.named].shape:
            costs.append(Cost(op.named, np.inf, np.inf))
        elif op.role == Role.DATA:
            found, ideal = (widen(side[op.named], op.source.element).astype(float) for side in (outputs, reference))
            difference = np.where(found == ideal, 0, np.abs(found - ideal))
            relative = np.linalg.norm(difference) / np.linalg.norm(ideal[np.isfinite(ideal)]) if difference.any() else 0
            costs.append(Cost(op.named, float(relative), float(difference.max(initial=0))))
    return costs
