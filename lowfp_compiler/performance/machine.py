"""Measures this machine's memory bandwidth and the peak rates of FMAs and dot kernels. These are its two loops:

for line in lines:
    for stream in streams:  # unrolled
        seen |= memory[stream, line]
for step in STEPS:
    for chain in CHAINS:  # unrolled, and independent, to hide the FMA's latency
        chain = step(factor, chain, chain)
"""

import os
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from lowfp_compiler.codegen.code import Code, Library, Pointer, Val, Variable
from lowfp_compiler.codegen.native import emit_library
from lowfp_compiler.codegen.targets import Target, find_target
from lowfp_compiler.dialects.simd import POINTER
from lowfp_compiler.formats.wide import F32, I64, U8
from lowfp_compiler.kernels.arithmetic import fma
from lowfp_compiler.kernels.matmul.dot.base import DotKernel, MatrixDot, Strided
from lowfp_compiler.kernels.matmul.panels import PANEL_WIDTHS
from lowfp_compiler.runtime import jit
from lowfp_compiler.runtime.buffers import address, zeros
from lowfp_compiler.shapes.dims import Dim

LINE = 64
CHAINS = 12
STEPS = 2**21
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


def _chains(memory: Pointer, width: int) -> list[Variable]:
    return [Variable(memory.at(chain * width).load(width)) for chain in range(CHAINS)]


def _fmas(code: Code, memory: Pointer) -> int:
    """Each of these builders returns how many multiply-adds a step of its loop has."""
    lanes, floats = code.target.lanes, memory.of(F32)
    factor, chains = floats.load(lanes), _chains(floats.at(lanes), lanes)
    with code.loop(0, STEPS):
        for chain in chains:
            chain.set(fma(factor, chain.get(), chain.get()))
    floats.store(reduce(Val.__add__, (chain.get() for chain in chains)))
    return CHAINS * lanes


def _dot_products(dot: DotKernel, code: Code, memory: Pointer) -> int:
    width, words = dot.columns_per_vector, memory.of(dot.word)
    word, columns, chains = words.load(), words.load(width), _chains(memory.of(dot.lane), width)

    def operands(step: Dim) -> list[tuple[Val, Val]]:
        # The sums stand in for the columns, or LLVM would multiply once, ahead of the loop.
        return [(word, each.get().bitcast(dot.word) if dot.word.bits == dot.lane.bits else columns) for each in chains]

    dot.add(code, chains, 0, STEPS, operands)
    memory.of(dot.lane).store(reduce(Val.__add__, (chain.get() for chain in chains)))
    return CHAINS * width * dot.group


def _matrix_products(dot: MatrixDot, code: Code, memory: Pointer) -> int:
    words, columns = memory.of(dot.word), PANEL_WIDTHS[-1]
    with dot.enabled(code):
        dot.clear(code, columns)
        with code.loop(0, STEPS // dot.matrix_steps):
            dot.multiply(code, columns, Strided(words, dot.matrix_steps), Strided(words, columns))
    return dot.tile_rows * columns * dot.group


def _peak(target: Target, build: Callable[[Code, Pointer], int], threads: int) -> float:
    library = Library(target)
    with library.function("multiply", [POINTER], export=True) as code:
        per_step = build(code, Pointer(code.parameters[0], U8))
    memory, multiply = zeros((threads, 4096), F32.storage), jit.load([emit_library(library)], "multiply", parameters=1)
    return 2 * per_step * STEPS * threads / _best_seconds(lambda thread: multiply(address(memory[thread])), threads)


def _best_seconds(work: Callable[[int], None], threads: int, rounds: int = 1) -> float:
    def repeated(thread: int) -> None:
        _move_to_core(thread)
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
    return _peak(find_target("host"), _fmas, threads)


def dot_peak(dot: DotKernel, threads: int) -> float:
    """Peak operations a second of a dot kernel's own instructions, with no operand to fetch or sum to scale."""
    build = partial(_matrix_products, dot) if isinstance(dot, MatrixDot) else partial(_dot_products, dot)
    return _peak(dot.target, build, threads)


def _move_to_core(number: int) -> None:
    """Linux often starts a thread on its parent's core, and takes milliseconds to migrate it."""
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            allowed = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [allowed[number % len(allowed)]])
            os.sched_setaffinity(0, allowed)
