"""`select-accumulator`: picks each sum's accumulator and promotion interval, and records why."""

from collections.abc import Iterator

from lowfp_compiler.dialects import lowfp
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.accumulators import Accumulator
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.numerics.sum_bounds import LONGEST_DEPTH, SumBounds
from lowfp_compiler.recipes.recipe import DEFAULT_PROMOTION

# Fastest first. The others model narrow hardware, and are used only when named.
PREFERENCE = (Accumulator.I32, Accumulator.F32, Accumulator.F64)
INTERVALS = (DEFAULT_PROMOTION, 64, 256, 32, 512, 16, None)


class SelectAccumulator(CompilerPass):
    """Decides from the formats, K and the recipe. Never from M or the target, so neither changes a bit."""

    name = "select-accumulator"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.PLAIN_MATMULS))
    illegal_after = (legality.OPEN_SUMS,)

    def transform(self, program: Program) -> None:
        for matmul in program.main.all(lowfp.ScaledMatmulOp):
            if matmul.spec.element is F32:
                choice = _choose(matmul)
                matmul.because = _reason(choice)
                matmul.accumulate, matmul.promote_every = choice.accumulator, choice.interval or "never"
            else:
                matmul.because = "the graph asks for this type"
                matmul.accumulate, matmul.promote_every = Accumulator(str(matmul.spec.element)), "never"
            matmul.exact, matmul.max_error = False, None


def _candidates(op: lowfp.ScaledMatmulOp) -> Iterator[SumBounds]:
    depth = op.depth if isinstance(op.depth, int) else LONGEST_DEPTH
    for accumulator in [op.accumulate] if op.accumulate else PREFERENCE:
        if op.objection(accumulator) or (op.has_start and accumulator.element is not F32):
            continue
        sums_all = accumulator.outlives_span or accumulator.is_fixed_point
        usual = (None, *INTERVALS) if sums_all else INTERVALS
        for interval in usual if op.promote_every is None else [op.interval]:
            yield SumBounds(op, depth, accumulator, interval)


def _shortfall(bounds: SumBounds) -> str | None:
    op, name = bounds.op, bounds.accumulator
    if bounds.accumulator.element.is_integer and not bounds.is_span_exact:
        return f"a sum of {bounds.span} products needs {bounds.bits + 1} bits, which overflows {name}"
    if op.exact and not bounds.is_span_exact:
        return f"an exact sum of {bounds.span} products needs {bounds.bits} bits, more than {name} keeps"
    if op.exact and not bounds.is_exact:
        return f"the sum cannot be exact, since its {bounds.spans} spans are added in float32"
    if op.max_error is not None and bounds.may_leave_range:
        return (
            f"no error bound holds, since partial sums reach {bounds.largest_partial:.3g}, outside the range of {name}"
        )
    if op.max_error is not None and bounds.rounds_products:
        return (
            f"no relative bound holds, since {name} rounds each product to a multiple of {bounds.rounds_products:.3g}"
        )
    if op.max_error is not None and bounds.error > op.max_error:
        return f"the error bound in {name} is {bounds.error:.2g}, above the budget of {op.max_error:.2g}"
    return None


def _choose(op: lowfp.ScaledMatmulOp) -> SumBounds:
    if not (candidates := list(_candidates(op))):
        raise LowfpError(f"{op.at!r}: {op.objection(op.accumulator)}")
    for bounds in candidates:
        if _shortfall(bounds) is None:
            return bounds
    closest = min(candidates, key=lambda bounds: bounds.error)
    raise LowfpError(f"{op.at!r}: {_shortfall(closest)}; relax the request, or change the formats or the accumulator")


def _reason(bounds: SumBounds) -> str:
    op = bounds.op
    demands = (["named"] if op.accumulate else []) + (["exact sum demanded"] if op.exact else [])
    demands += [f"budget {op.max_error:.2g}"] if op.max_error else []
    return "; ".join([_subject(op), *demands, _outcome(bounds)])


def _subject(op: lowfp.ScaledMatmulOp) -> str:
    left, right = (spec.element for spec in op.operand_specs[:2])
    return f"{left} x {right}, K = {op.whole_depth or op.depth}"


def _outcome(bounds: SumBounds) -> str:
    if bounds.is_exact:
        outcome = f"the sum fits {bounds.bits} bits and is exact"
    elif not isinstance(bounds.op.depth, int):
        outcome = "the error bound grows with K, which is set at run time"
    else:
        outcome = f"error at most {bounds.error:.2g} of the summed magnitudes"
    if bounds.rounds_products:
        outcome += f"; each product is rounded to a multiple of {bounds.rounds_products:.3g}"
    if bounds.may_leave_range:
        outcome += f"; partial sums may leave the range of {bounds.accumulator}"
        outcome += ", and overflows are counted" if bounds.accumulator.is_fixed_point else ""
    elif bounds.largest_partial < F32.largest:
        outcome += f"; partial sums stay within {bounds.largest_partial:.3g}"
    return outcome


def renew_sum_reason(op: lowfp.ScaledMatmulOp) -> None:
    """Works the bound in `because` out again, for IR text whose sums may have been edited."""
    if not (op.because and op.accumulate and op.spec.element is F32):
        return
    depth = max(op.whole_depth or 0, op.depth) if isinstance(op.depth, int) else LONGEST_DEPTH
    outcome = _outcome(SumBounds(op, depth, op.accumulate, op.interval))
    if not op.because.endswith(f"; {outcome}"):
        op.because = f"{_subject(op)}; edited; {outcome}"
