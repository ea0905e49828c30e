"""Measures this machine's memory bandwidth and peak FMA rate. These are its two loops:

for line in lines:
    for stream in streams:  # unrolled
        seen |= memory[stream, line]
for step in FMA_STEPS:
    for chain in CHAINS:  # unrolled, and independent, to hide the FMA's latency
        chain = fma(factor, factor, chain)
"""

import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import Any

import numpy as np

from lowfp_compiler.codegen.code import Library, Pointer, Val, Variable
from lowfp_compiler.codegen.native import emit_library
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.formats.wide import F32, I64, U8
from lowfp_compiler.kernels.arithmetic import fma
from lowfp_compiler.runtime import jit
from lowfp_compiler.runtime.buffers import address, zeros
from lowfp_compiler.runtime.pool import move_to_core

LINE = 64
CHAINS = 12
FMA_STEPS = 2**22
REPEATS = 11
# Within L2, within L3, and past all caches.
PROBED_SIZES = (2**19, 2**22, 2**28)


@cache
def _reader(streams: int) -> Any:
    """Compiles `read(start, lines)`, which reads that many cache lines as `streams` interleaved sequential runs."""
    library = Library(find_target("host"))
    with library.function("read", [POINTER, I64], export=True) as code:
        memory, lines = Pointer(code.parameters[0], U8), code.name(code.parameters[1]) // streams
        seen = Variable(code.constant(0, U8, LINE))
        with code.loop(0, lines) as line:
            for stream in range(streams):
                here = memory.at((stream * lines + line) * LINE)
                here.at(4096).prefetch(level=2)
                seen.set(seen.get() | here.load(LINE))
        memory.store(seen.get())
    return jit.load([emit_library(library)], "read", parameters=2)


@cache
def _multiplier() -> Any:
    library = Library(find_target("host"))
    lanes = library.target.lanes
    with library.function("multiply", [POINTER], export=True) as code:
        memory = Pointer(code.parameters[0], F32)
        factor, *starts = (memory.at(chain * lanes).load(lanes) for chain in range(CHAINS + 1))
        chains = list(map(Variable, starts))
        with code.loop(0, FMA_STEPS):
            for chain in chains:
                chain.set(fma(factor, factor, chain.get()))
        memory.store(reduce(Val.__add__, (chain.get() for chain in chains)))
    return jit.load([emit_library(library)], "multiply", parameters=1)


def _best_seconds(work: Callable[[int], None], threads: int, rounds: int = 1) -> float:
    def repeated(thread: int) -> None:
        move_to_core(thread)
        for _ in range(rounds):
            work(thread)

    with ThreadPoolExecutor(threads) as pool:
        times = timeit.repeat(lambda: list(pool.map(repeated, range(threads))), repeat=REPEATS, number=1)
    return min(times) / rounds


def read_bandwidth(threads: int, size: int = 2**28) -> float:
    """Bytes a second when reading `size` bytes repeatedly, with the best of 1, 2 and 4 streams."""
    share = size // threads // LINE
    memory = zeros((threads, share * LINE), np.dtype(np.uint8))

    def seconds(read: Any) -> float:
        return _best_seconds(lambda thread: read(address(memory[thread]), share), threads, max(1, 2**28 // size))

    return memory.size / min(seconds(_reader(streams)) for streams in (1, 2, 4))


def bandwidth_within(threads: int, size: int) -> float:
    """The bandwidth of the fastest cache that holds about `size` bytes, or else of memory."""
    return _bandwidth_at(threads, max(each for each in PROBED_SIZES if each <= max(size, PROBED_SIZES[0])))


_bandwidth_at = cache(read_bandwidth)


def fma_peak(threads: int) -> float:
    """Peak float32 operations a second, from independent FMAs in registers."""
    memory, multiply = zeros((threads, 1024), F32.storage), _multiplier()
    operations = 2 * CHAINS * find_target("host").lanes * FMA_STEPS * threads
    return operations / _best_seconds(lambda thread: multiply(address(memory[thread])), threads)
