"""Worker threads. A pool serves one call at a time; one that finds it busy runs alone, with the same results.

each worker, until the pool closes:
    sleep, unless a call has the pool
    until the pool has been out of use for a while:
        spin, and run the tasks that it can claim
"""

from lowfp_compiler.codegen.code import Code, Library, Pointer, Val, Variable
from lowfp_compiler.codegen.runtime.float_mode import default_float_mode
from lowfp_compiler.codegen.runtime.records import Words, counting, fail_if, leave, null, say, text, when
from lowfp_compiler.codegen.workers import run_claimed_tasks, spin_while
from lowfp_compiler.dialects.simd import POINTER, AtomicAction
from lowfp_compiler.formats.wide import I32, I64
from lowfp_compiler.runtime.abi import Frame, Pool, RuntimeCall, Status

CLOSE_POOL = "lowfp_close_pool"
_WORK = "lowfp_work"
# About a millisecond.
IDLE_SPINS = 2**15
# The words of a cpu_set_t.
CORE_WORDS = 16


def define_pool(library: Library) -> None:
    with library.function(_WORK, [POINTER], gives=POINTER) as code, default_float_mode(code):
        _work(code, Words(code.parameters[0]))
    with library.function(CLOSE_POOL, [POINTER, I64]) as code:
        _close(code, Words(code.parameters[0]), started=code.parameters[1])
    with library.function(RuntimeCall.OPEN_POOL, [I64, POINTER, POINTER], export=True, gives=I32) as code:
        _open(code, *code.parameters)


def _open(code: Code, threads: Val, result: Val, message: Val) -> None:
    pool = Words(code.libc("calloc", threads + Pool.WORKERS, 8, gives=POINTER))
    fail_if(pool.address.eq(0), Status.NO_MEMORY, message, "there is not enough memory for the threads")
    pool[Pool.THREADS], pool[Pool.PROCESS] = threads, code.libc("getpid").cast(I64)
    code.libc("pthread_mutex_init", pool.at(Pool.MUTEX).address, null(code))
    code.libc("pthread_cond_init", pool.at(Pool.ALARM).address, null(code))
    with counting(threads - 1) as started:
        thread = pool.at(started + Pool.WORKERS).address
        with when(code.libc("pthread_create", thread, null(code), code.address_of(_WORK), pool.address).ne(0)):
            # Those that did start hold all the threads or the address space that the process may have.
            code.call(CLOSE_POOL, pool.address, started)
            problem = "the system started only %lld of %lld threads; ask for fewer, or raise ulimit"
            say(message, problem, started + 1, threads)
            leave(code, Status.NO_THREADS)
    Words(result)[0] = pool.address


def _has_workers(code: Code, pool: Words) -> Val:
    """A forked child has none of its parent's threads, and one of them may have held the mutex."""
    return code.libc("getpid").cast(I64).eq(pool[Pool.PROCESS])


def _wake(code: Code, pool: Words) -> None:
    code.libc("pthread_mutex_lock", pool.at(Pool.MUTEX).address)
    code.libc("pthread_mutex_unlock", pool.at(Pool.MUTEX).address)
    code.libc("pthread_cond_broadcast", pool.at(Pool.ALARM).address)


def _close(code: Code, pool: Words, started: Val) -> None:
    with when(_has_workers(code, pool)):
        pool.atomic(Pool.IS_CLOSING, AtomicAction.XCHG, 1)
        _wake(code, pool)
        with counting(started) as worker:
            code.libc("pthread_join", pool[worker + Pool.WORKERS], null(code))
        code.libc("pthread_cond_destroy", pool.at(Pool.ALARM).address)
        code.libc("pthread_mutex_destroy", pool.at(Pool.MUTEX).address)
    code.libc("free", pool.address)


def call_with_pool(code: Code, entry: Val, frame: Words, pool: Words, is_wanted: Val) -> None:
    """Calls a graph, with the pool's workers if they are wanted and no other call has them."""
    has_pool = Variable(is_wanted)
    with when(is_wanted):
        has_pool.set(pool.atomic(Pool.IN_USE, AtomicAction.XCHG, 1).eq(0))
    frame[Frame.POOL], frame[Frame.THREADS] = 0, 1
    with when(has_pool.get()):
        frame[Frame.POOL], frame[Frame.THREADS] = pool.address, pool[Pool.THREADS]
        # An addition, unlike a load, cannot move before the exchange above.
        with when(pool.atomic(Pool.SLEEPERS, AtomicAction.ADD, 0) > 0), when(_has_workers(code, pool)):
            if code.target.is_linux:
                pool[Pool.CALLERS_CORE] = code.libc("sched_getcpu").cast(I64)
            _wake(code, pool)
    code.call(entry, frame.address)
    with when(has_pool.get()):
        pool.atomic(Pool.IN_USE, AtomicAction.XCHG, 0)


def _work(code: Code, pool: Words) -> None:
    worker, mutex = pool.atomic(Pool.STARTED, AtomicAction.ADD, 1) + 1, pool.at(Pool.MUTEX).address
    if code.target.is_linux:
        code.libc("pthread_setname_np", code.libc("pthread_self", gives=I64), text(code, "lowfp worker"))

    def is_open() -> Val:
        return pool.atomic(Pool.IS_CLOSING, AtomicAction.LOAD).eq(0)

    with code.repeat_while(is_open):
        code.libc("pthread_mutex_lock", mutex)
        pool.atomic(Pool.SLEEPERS, AtomicAction.ADD, 1)
        with when(pool.atomic(Pool.IN_USE, AtomicAction.ADD, 0).eq(0) & is_open()):
            code.libc("pthread_cond_wait", pool.at(Pool.ALARM).address, mutex)
        pool.atomic(Pool.SLEEPERS, AtomicAction.ADD, -1)
        code.libc("pthread_mutex_unlock", mutex)
        with when(is_open()):
            if code.target.is_linux:
                _leave_core(code, pool[Pool.CALLERS_CORE])
            _serve(code, pool, worker)


def allowed_cores(code: Code) -> Words:
    """One bit for each. There are none if the system does not say."""
    cores = Words(code.stack(I64, CORE_WORDS).address)
    code.libc("memset", cores.address, 0, 8 * CORE_WORDS, gives=POINTER)
    code.libc("sched_getaffinity", 0, 8 * CORE_WORDS, cores.address)
    return cores


def _leave_core(code: Code, core: Val) -> None:
    """Linux often wakes a thread on the waker's core, and takes milliseconds to migrate it."""
    with when(code.libc("sched_getcpu").cast(I64).eq(core) & (core >= 0) & (core < 64 * CORE_WORDS)):
        cores, word = allowed_cores(code), core >> 6
        allowed = cores[word]
        for mask in (allowed & ~(code.dim(1) << (core & 63)), allowed):
            cores[word] = mask
            code.libc("sched_setaffinity", 0, 8 * CORE_WORDS, cores.address)


def _serve(code: Code, pool: Words, worker: Val) -> None:
    def has_work() -> Val:
        return pool.atomic(Pool.UNCLAIMED, AtomicAction.LOAD) > 0

    def is_wanted(spins: Val) -> Val:
        return (spins < IDLE_SPINS) | pool.atomic(Pool.IN_USE, AtomicAction.LOAD).ne(0)

    idle_for = Variable(code.dim(0))
    with code.repeat_while(lambda: is_wanted(idle_for.get())):
        idle_for.set(spin_while(code, lambda spins: ~has_work() & is_wanted(spins)))
        with when(has_work()):
            run_claimed_tasks(code, Pointer(pool.address, I64), worker)
            idle_for.set(code.dim(0))
