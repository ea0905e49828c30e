"""Hands out a kernel's tasks to the threads of a pool (`runtime/pool.py`, beside this file).

    dispatch:  # the calling thread
        unclaimed = tasks
        while claim a task: run it; finished += 1
        spin until finished == tasks
    each worker:
        while claim a task: run it; finished += 1

Tasks are claimed from an atomic counter, so a call never waits for a worker that has not woken yet. A claim
is for any one task. A thread takes those of its own share first, so that from kernel to kernel it works on the same
part of a tensor, which its core's cache still holds.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from lowfp_compiler.codegen.code import Code, Library, Pointer, Val, Variable
from lowfp_compiler.dialects import simd
from lowfp_compiler.dialects.simd import POINTER, AtomicAction
from lowfp_compiler.formats.wide import I32, I64, U8
from lowfp_compiler.runtime.abi import STOPPED, Frame, Pool
from lowfp_compiler.shapes.dims import Dim

DISPATCH, RUN_NEXT = "lowfp_dispatch", "lowfp_run_next"
MOST_SHARES = 16
# A spinning thread yields its core this often.
SPINS_PER_YIELD = 256


class Job(IntEnum):
    """Indices into the words that describe one kernel's tasks. Each share's next task has a cache line of its own."""

    KERNEL = 0
    BUFFERS = 1
    TASKS = 2
    SHARES = 3
    SPACING = 16


def _next_task(job: Pointer, share: Dim) -> Pointer:
    return job.at((share + 1) * Job.SPACING.value)


def _define_run_next(library: Library) -> None:
    """run_next(frame, job, claim, scratch, worker) runs one task. As many are left as claims, so it finds one."""
    with library.function(RUN_NEXT, [POINTER, POINTER, I64, POINTER, I64]) as code:
        frame, words, _, scratch, worker = code.parameters
        job = Pointer(words, I64)
        tasks, shares = (code.name(job.at(word).load()) for word in (Job.TASKS, Job.SHARES))
        tried, task = Variable(worker), Variable(code.dim(0))

        def is_share_done() -> Val:
            share = code.materialize(code.name(tried.get()) % shares)
            task.set(_next_task(job, share).atomic(AtomicAction.ADD, 1))
            return task.get() >= code.dim((share + 1) * tasks // shares)

        with code.repeat_while(is_share_done):
            tried.set(tried.get() + 1)
        kernel, buffers = (job.of(POINTER).at(word).load() for word in (Job.KERNEL, Job.BUFFERS))
        code.call(kernel, frame, buffers, task.get(), scratch)


def _new_job(code: Code, kernel: Val, buffers: Val, tasks: Val, threads: Val) -> Pointer:
    job, shares = code.stack(I64, (MOST_SHARES + 1) * Job.SPACING), threads.minimum(tasks).minimum(MOST_SHARES)
    for word, value in ((Job.KERNEL, kernel), (Job.BUFFERS, buffers), (Job.TASKS, tasks), (Job.SHARES, shares)):
        job.at(word).of(value.element).store(value)
    with code.loop(0, code.name(shares)) as share:
        _next_task(job, share).store(code.dim(share) * tasks / shares)
    return job


def define_dispatch(library: Library) -> None:
    """dispatch(frame, kernel, buffers, tasks, step, is_last) runs some tasks of a kernel, unless an earlier one failed.

    The hook is called after the last of them.
    """
    _define_run_next(library)
    with library.function(DISPATCH, [POINTER, POINTER, POINTER, I64, I64, I64]) as code:
        frame_pointer, kernel, buffers, tasks, step, is_last = code.parameters
        frame = Pointer(frame_pointer, I64)
        with code.when(frame.at(Frame.FAILED_CHECK).load().eq(0)):
            frame.at(Frame.FAILED_STEP).store(step)
            with code.when((tasks > 1) & frame.at(Frame.POOL).load().ne(0)):
                pool = Pointer(frame.of(POINTER).at(Frame.POOL).load(), I64)
                job = _new_job(code, kernel, buffers, tasks, frame.at(Frame.THREADS).load()).address
                run_next = code.address_of(RUN_NEXT)
                for word, value in ((Pool.KERNEL, run_next), (Pool.FRAME, frame_pointer), (Pool.BUFFERS, job)):
                    pool.of(POINTER).at(word).store(value)
                pool.at(Pool.FINISHED).store(0)
                pool.at(Pool.UNCLAIMED).atomic(AtomicAction.XCHG, tasks)
                run_claimed_tasks(code, pool, code.dim(0))
                spin_while(code, lambda spins: pool.at(Pool.FINISHED).atomic(AtomicAction.LOAD) < tasks)
            with code.otherwise(), code.loop(0, code.name(tasks)) as task:
                _run_task(code, kernel, frame, buffers, task, frame.of(POINTER).at(Frame.SCRATCH).load())
            with code.when(frame.at(Frame.HOOK).load().ne(0) & is_last.ne(0)):
                code.call(frame.of(POINTER).at(Frame.HOOK).load(), step, buffers)


def _run_task(code: Code, kernel: Val, frame: Pointer, *arguments: Any) -> None:
    with code.when(frame.at(Frame.FAILED_CHECK).atomic(AtomicAction.LOAD).ne(STOPPED)):
        code.call(kernel, frame, *arguments)


def run_claimed_tasks(code: Code, pool: Pointer, worker: Val) -> None:
    claimed = Variable(code.dim(0))

    def claim() -> Val:
        claimed.set(pool.at(Pool.UNCLAIMED).atomic(AtomicAction.ADD, -1))
        return claimed.get() > 0

    # Read the kernel and its arguments after the claim: they cannot change while a claimed task is unfinished.
    with code.repeat_while(claim):
        kernel, frame, buffers = (pool.of(POINTER).at(word).load() for word in (Pool.KERNEL, Pool.FRAME, Pool.BUFFERS))
        scratch = Pointer(Pointer(frame, POINTER).at(Frame.SCRATCH).load(), U8)
        own_scratch = scratch.at(worker * Pointer(frame, I64).at(Frame.SCRATCH_STRIDE).load())
        _run_task(code, kernel, Pointer(frame, I64), buffers, claimed.get() - 1, own_scratch, worker)
        pool.at(Pool.FINISHED).atomic(AtomicAction.ADD, 1)


def spin_while(code: Code, condition: Callable[[Val], Val]) -> Val:
    spins = Variable(code.dim(0))
    with code.repeat_while(lambda: condition(spins.get())):
        spins.set(spins.get() + 1)
        hint, arguments = code.target.spin_hint
        code.statement(simd.IntrinsicOp, [code.constant(argument, I32) for argument in arguments], named=hint)
        with code.when((spins.get() & (SPINS_PER_YIELD - 1)).eq(0)):
            code.libc("sched_yield")
    return spins.get()
