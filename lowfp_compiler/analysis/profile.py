"""Times each kernel of a compiled model."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.shapes import dims


@dataclass(frozen=True)
class KernelTime:
    """One kernel's time and work. `moved` is the bytes that it reads and writes, each counted once."""

    layer: str
    kernel: str
    plan: str
    seconds: float
    moved: int
    operations: int


def profile(compilation: Compilation, inputs: dict[str, Array], runs: int) -> list[KernelTime]:
    """Medians over `runs` calls. Reading the clock from Python adds about a microsecond to each kernel."""
    executable, program = compilation.executable, compilation.at("lower")
    sizes, graphs, calls = executable.signature.sizes(inputs), nn.graphs(program.module), program.main.all(nn.CallOp)
    times: list[list[float]] = [[] for _ in calls]
    last = 0.0

    def lap(step: int, buffers: Sequence[int]) -> None:
        nonlocal last
        now = time.perf_counter()
        times[step].append(now - last)
        last = time.perf_counter()

    for _ in range(runs):
        last = time.perf_counter()
        executable.run(inputs, compilation.threads, hook=lap)

    rows = []
    for call, seconds in zip(calls, times, strict=True):
        kernel = graphs[call.kernel]
        operations = sum(2 * op.work for op in kernel.all(lowfp.ScaledMatmulOp))
        moved = sum(_bytes_read(port) for port in kernel.all(nn.InputOp)) + (
            0 if kernel.all(nn.UpdateOp) else call.spec.nbytes
        )
        figures = dims.concrete((moved, operations), sizes)
        rows.append(KernelTime(call.at, call.kernel, kernel.plan, statistics.median(seconds or [0]), *figures))
    return rows


def _bytes_read(port: nn.InputOp) -> dims.Dim:
    """The bytes that a kernel touches of one input. A gather, slice or update touches only its own part."""
    for use in port.result.uses:
        user = use.operation
        while (
            isinstance(user, nn.FunctionOp)
            and user.function == "cast"
            and (only := user.result.get_user_of_unique_use())
        ):
            user = only
        if use.index == 0 and isinstance(user, nn.UpdateOp):
            return user.operand_specs[1].nbytes
        if use.index == 0 and isinstance(user, nn.GatherOp | nn.SliceOp) and port.result.has_one_use():
            return user.spec.size * port.spec.element.storage.itemsize
    return port.spec.nbytes
