"""Chooses one matrix's scales and codes, so that the layer's output changes least.

for each block of K, those with the largest inputs first:
    round the block with each candidate scale, and keep each column's best
    for each k of the block: round the row, and pass its error on to the block's later rows
    pass the block's errors on to the later blocks
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.fitting.candidates import OFFSETS, STEPS, ZEROS, candidates, scale_ratios, shared_scales
from lowfp_compiler.fitting.feedback import GptqFactor, pass_errors_on
from lowfp_compiler.formats.custom import Codebook
from lowfp_compiler.formats.rounding import Rounding, RoundingMode
from lowfp_compiler.formats.scaling import RuleName
from lowfp_compiler.formats.wide import I64, Array, Arrays
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes.spec import Part

# A longer block is rounded in runs of this length.
LONGEST_RUN = 32


class MatrixRounder:
    """`across` is how many columns share a scale; None if all do."""

    def __init__(self, how: Quantizer, across: int | None, global_scale: Arrays) -> None:
        self._how, self._across = how, across
        self._given = {"ratios": scale_ratios(how), **global_scale}
        self._tried, self._in_order = compiled(_tried, how, across), compiled(_in_order, how)

    def parts(self, weights: Array, feedback: GptqFactor) -> dict[str, Array]:
        """The plain parts of [K, N] weights, but for any global scale."""
        rows, places, threads = feedback.targets(weights), np.argsort(feedback.order), feedback.threads
        errors, codes, pivots = np.empty_like(rows), np.empty(rows.shape, np.uint8), feedback.factor.diagonal().copy()
        # The scales that each block chose, by its first k.
        blocks: dict[int, dict[str, Array]] = {}
        # A nested type's outermost scales, each of which covers `shared_depth` of K.
        shared, shared_depth = dict[str, Array](), 1
        if (format := self._how.block_format) and (format.sub_scales or format.micro_exponents):
            shared = compiled(shared_scales, self._how).run({"x": rows[places], "pivots": pivots[places]}, threads)
            shared_depth = format.block * format.super_block

        def round_block(block: slice) -> None:
            """Chooses the block's scales, and then its codes. `block` counts rows in the order of rounding."""
            first = int(feedback.order[block].min())
            given = {name: each[first // shared_depth, None] for name, each in shared.items()}
            given |= {"x": rows[block], "pivots": pivots[block], "fours": (feedback.order[block] - first) // 4}
            blocks[first] = self._best(given, threads)
            grids = {name: blocks[first].pop(name) for name in (STEPS, OFFSETS, ZEROS) if name in blocks[first]}

            def round_run(run: slice) -> None:
                inputs = {"x": rows[run], "factor": feedback.factor[run, run].copy(), "fours": given["fours"]}
                self._in_order.run(inputs | grids, 1, into={"codes": codes[run], "errors": errors[run]})

            round_each([*range(block.start, block.stop, LONGEST_RUN), block.stop], round_run)

        def round_each(cuts: list[int], step: Callable[[slice], None]) -> None:
            if feedback.is_diagonal:
                for start, stop in pairwise(cuts):
                    step(slice(start, stop))
            else:
                pass_errors_on(rows, errors, feedback.factor, cuts, step, threads)

        round_each(feedback.cuts, round_block)
        stored = {name: np.concatenate([blocks[first][name] for first in sorted(blocks)]) for name in blocks[0]}
        return {Part.CODES: codes[places]} | stored | shared

    def _best(self, given: Arrays, threads: int) -> dict[str, Array]:
        """The parts and the grids of each column's best candidate."""
        found = self._tried.run({**self._given, **given}, threads)
        columns = (losses := found.pop("losses")).shape[1]
        across = self._across or columns
        best = (losses if across == 1 else np.add.reduceat(losses, range(0, columns, across), 1)).argmin(0)
        by_column = best.repeat(across)[:columns]
        return {name: _taken(x, by_column if name in (STEPS, OFFSETS, ZEROS) else best) for name, x in found.items()}


def _taken(grid: Array, chosen: Array) -> Array:
    """From [rows, candidates, columns], the candidate that is `chosen` for each column."""
    return np.asarray(grid.reshape(len(grid), -1).take(chosen * len(chosen) + np.arange(len(chosen)), 1))


def _by_row(grids: dict[str, Tensor], x: Tensor, how: Quantizer) -> dict[str, Tensor]:
    """The rows of a block are out of order, so `fours` says which of HiFloat4's micro-exponents each one has."""
    if how.rule.name != RuleName.HIF4:
        return grids
    return {STEPS: grids[STEPS].gather(x.builder.input("fours", x.shape[:1], I64))}


def _quotients(x: Tensor, grids: dict[str, Tensor]) -> Tensor:
    quotients = (x - grids[OFFSETS] if OFFSETS in grids else x) / grids[STEPS]
    return quotients + grids[ZEROS] if ZEROS in grids else quotients


def _errors(x: Tensor, grids: dict[str, Tensor], how: Quantizer) -> Tensor:
    quotients, element = _quotients(x, grids), how.element
    if isinstance(element, Codebook) and element.bits <= 4 and how.round.mode == RoundingMode.NEAREST_EVEN:
        # A chain of comparisons is several times as fast as the search for a code.
        values = x.builder.constant(element.lowest)
        for low, high in pairwise(sorted(element.entries)):
            values = (quotients > (low + high) / 2).select(high, values)
    else:
        values = quotients.encode(element, _rounding(how)).widened()
    values = (values - grids[ZEROS] if ZEROS in grids else values) * grids[STEPS]
    return x - (values + grids[OFFSETS] if OFFSETS in grids else values)


def _rounding(how: Quantizer) -> Rounding:
    """A step of zero gives quotients that are not finite."""
    return Rounding(how.round.mode, saturate=True, nan_to_zero=True)


def _tried(builder: Builder, how: Quantizer, across: int | None) -> dict[str, Tensor]:
    """The candidates, and their losses if no error is passed on."""
    x = builder.input("x", symbolic(2))
    found, rows = candidates(x, how, across), x.unsqueeze(1)
    errors = _errors(rows, _by_row(found, x, how), how) * (1 / builder.input("pivots", x.shape[:1])).reshape(-1, 1, 1)
    return found | {"losses": (errors * errors).sum(0, keepdims=False)}


def _in_order(builder: Builder, how: Quantizer) -> dict[str, Tensor]:
    """Rounds the rows one after another. The errors are divided by the factor's diagonal."""
    depth, columns, fours = symbolic(3)
    x, factor = builder.input("x", [depth, columns]), builder.input("factor", [depth, depth])
    has_offsets, is_by_row = bool(how.block_format and how.block_format.has_offsets), how.rule.name == RuleName.HIF4
    names = [name for name, has in {STEPS: True, OFFSETS: has_offsets, ZEROS: how.is_unsigned_integer}.items() if has]
    grids = _by_row({name: builder.input(name, [fours if is_by_row else 1, columns]) for name in names}, x, how)
    places = builder.iota(depth).unsqueeze(1)
    pivots = factor.gather(places, 1, pointwise=True)
    shares = (builder.iota(depth) > places).select(factor / pivots, 0)

    def round_row(k: Tensor, rows: Tensor) -> list[Tensor]:
        own = {name: grid.gather(k.reshape(1)) for name, grid in grids.items()} if is_by_row else grids
        return [rows - shares.gather(k).unsqueeze(1) * _errors(rows.gather(k.reshape(1)), own, how)]

    (rows,) = builder.loop(depth, [x], round_row)
    codes = _quotients(rows, grids).encode(how.element, _rounding(how))
    return {"codes": codes, "errors": _errors(rows, grids, how) / pivots}
