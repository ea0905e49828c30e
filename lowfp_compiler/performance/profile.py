"""Times calls, and each kernel of a compiled model."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import cast

from xdsl.ir import SSAValue, Use

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.kernels.matmul.dot.base import DotKernel
from lowfp_compiler.kernels.matmul.tiling import checked_dot_kernel
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Spec


@dataclass(frozen=True)
class KernelTime:
    """One kernel's time and work.

    `moved` is the bytes that it reads and writes, each counted once, of which `weight_bytes` are constants.
    `dot` is the dot kernel that does its operations, if it has any.
    """

    layer: str
    kernel: str
    plan: str
    seconds: float
    moved: int
    operations: int
    weight_bytes: int = 0
    dot: DotKernel | None = field(default=None, repr=False, compare=False)


def time_in_turns(calls: Mapping[str, Callable[[], object]], rounds: Iterable[object]) -> dict[str, list[float]]:
    """The seconds of each call in each round. They take turns, so that a busy machine slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in rounds:
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    return times


def profile(compilation: Compilation, inputs: dict[str, Array], runs: int) -> list[KernelTime]:
    """Medians over `runs` calls, with all of a loop's iterations together.

    Reading the clock from Python adds about a microsecond to each kernel.
    """
    executable, program = compilation.executable, compilation.at("lower")
    graphs, calls = nn.graphs(program.module), program.main.all(nn.CallOp)
    times, laps = [[0.0] * runs for _ in calls], [0] * len(calls)
    last, sizes = 0.0, cast(Mapping[str, int], executable.signature.sizes(inputs))

    def restart(current: Mapping[str, int]) -> None:
        nonlocal last, sizes
        last, sizes = time.perf_counter(), current

    def lap(step: int, buffers: Sequence[int]) -> None:
        now = time.perf_counter()
        # A kernel whose experts come from disk is reported once for each batch of them.
        times[step][run] += now - last
        laps[step] += 1
        restart(sizes)

    for run in range(runs):  # noqa: B007
        executable.run(inputs, compilation.threads, hook=lap, on_start=restart)

    rows, share_read = [], _shares_read(sizes)
    for call, seconds, count in zip(calls, times, laps, strict=True):
        if call.parent is not program.main.block and not any(seconds):
            continue  # Its branch was not taken.
        kernel = graphs[call.kernel]
        work = sum(2 * op.work for op in kernel.all(lowfp.ScaledMatmulOp))
        read = [round(dims.evaluate(p.spec.nbytes, sizes) * share_read(p.result)) for p in kernel.all(nn.InputOp)]
        written = 0 if kernel.all(nn.UpdateOp) else dims.evaluate(call.spec.nbytes, sizes)
        weights = sum(size for size, x in zip(read, call.operands, strict=True) if isinstance(x.owner, nn.WeightOp))
        iterations = count // runs if nn.loops_around(call) else 1
        moved, operations, weights = (
            n * iterations for n in (sum(read) + written, dims.evaluate(work, sizes), weights)
        )
        figures = statistics.median(seconds or [0]), moved, operations, weights
        dots = (checked_dot_kernel(op, compilation.target) for op in kernel.all(lowfp.ScaledMatmulOp))
        rows.append(KernelTime(call.at, call.kernel, kernel.plan, *figures, next(dots, None)))
    return rows


def _shares_read(sizes: Mapping[str, int]) -> Callable[[SSAValue], float]:
    """Gives the share of a value's elements that its kernel touches: only some for a gather, slice or stack."""

    def through(use: Use) -> float:
        user = use.operation
        if use.index == 0 and isinstance(user, nn.UpdateOp):
            return _ratio(user.operand_specs[1], user.source, sizes)
        if use.index == 1 and isinstance(user, lowfp.ScaledMatmulOp) and user.routed:
            rows, experts = dims.concrete((dims.product(user.spec.shape[:-1]), user.operand_specs[1].shape[0]), sizes)
            return min(rows / max(experts, 1), 1)
        if not isinstance(user, nn.ElementwiseOp | nn.ViewOp | lowfp.AssembleOp):
            return 1
        takes_some = use.index == 0 and isinstance(user, nn.GatherOp | nn.SliceOp)
        return share(user.result) * (_ratio(user.spec, user.source, sizes) if takes_some else 1)

    @cache
    def share(value: SSAValue) -> float:
        return min(sum(map(through, value.uses)), 1)

    return share


def _ratio(part: Spec, whole: Spec, sizes: Mapping[str, int]) -> float:
    return dims.evaluate(part.size, sizes) / max(dims.evaluate(whole.size, sizes), 1)
