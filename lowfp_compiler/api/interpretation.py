"""Runs a graph in the reference interpreter."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from lowfp_compiler.api.model import Feeds, checked_seed
from lowfp_compiler.api.ranks import Ranks, count_interpreted_bytes
from lowfp_compiler.dialects import nn
from lowfp_compiler.driver.interface import main_signature
from lowfp_compiler.driver.variants import Variants
from lowfp_compiler.files.mapping import unchanged
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.interpreter.run import Interpreter
from lowfp_compiler.ir.program import Program
from lowfp_compiler.model.data import DataLike
from lowfp_compiler.model.pass_options import options_for
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.model.sources import open_source
from lowfp_compiler.passes.pipeline import advance
from lowfp_compiler.ranks.agreement import check_place
from lowfp_compiler.recipes.recipe_file import RecipeLike
from lowfp_compiler.runtime.overflows import tally_overflows
from lowfp_compiler.shapes.spec import Role


def interpret(
    source: Any,
    feeds: Feeds,
    recipe: RecipeLike = None,
    *,
    ranks: Ranks | None = None,
    expert_parallel: bool = False,
    calibration: DataLike | None = None,
    passes: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> dict[str, Array]:
    """Runs a model in the NumPy reference interpreter, and gives its outputs by name.

    It is slow, and has the same bits as `compile(source, recipe).run(feeds, seed)`, whose arguments it takes.
    """
    settings = CompileSettings(
        recipe, calibration=calibration, origin=source, ranks=ranks, expert_parallel=expert_parallel, passes=passes
    )

    def run(program: Program, arrays: dict[str, Array]) -> dict[str, Array]:
        signature = main_signature(program)
        inputs = signature.with_state(signature.with_seed(arrays, checked_seed(seed), settings.group.gather))
        interpreter = Interpreter(nn.graphs(program.module), program.weights, signature.sizes(inputs), settings.group)
        with unchanged(program.weights.values()):
            outputs = interpreter.run(program.main, inputs)
        tally_overflows([port.name for port in signature.outputs if port.role == Role.OVERFLOWS], outputs, Counter())
        count_interpreted_bytes(interpreter)
        return signature.for_users({name: np.array(array, order="C") for name, array in outputs.items()})

    def expanded(program: Program) -> Program:
        check_place(program, settings.group)
        return advance(program.copy(), options_for(settings, program, 1, metadata.texts), "expand-math")

    with settings.group.together():
        opened, metadata = open_source(source, settings.recipe)
        return Variants(opened, expanded).call(feeds, run)
