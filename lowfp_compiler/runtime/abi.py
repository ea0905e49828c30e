"""The ABI between Python and generated code: arrays of 64-bit words, a frame for each call and one for each pool."""

from enum import IntEnum

ALIGNMENT = 64
# The unit in which a disk is read.
PAGE_BYTES = 4096
# What the host puts in FAILED_CHECK to end a call early.
STOPPED = -1
# What a kernel puts in AXIS_SIZE if its check failed on a NaN, and not on an index.
FOUND_NAN = -1
# The function that worker threads run, and the one that calls a graph with their help.
SERVE = "lowfp_serve"
CALL = "lowfp_call"


class Frame(IntEnum):
    """Indices into a call's frame. From SYMBOLS on come the symbolic sizes, then input and output addresses.

    The next word is 1 in every other iteration of a loop. If the graph has checkpoints, three things follow: a function
    that the host gives for `reached(number, null)`, the found sizes, and the addresses of the slots that grow.
    """

    FAILED_CHECK = 0  # which of the kernel's checks failed, from 1
    FAILED_STEP = 1
    BAD_INDEX = 2
    AXIS_SIZE = 3
    POOL = 4  # null on one thread
    THREADS = 5
    SCRATCH = 6
    SCRATCH_STRIDE = 7
    ARENA = 8
    WEIGHTS = 9
    HOOK = 10  # null, or called on the host as hook(step, buffers) after each kernel
    EXCHANGE = 11  # called on the host as exchange(frame, table) to swap messages with the other ranks
    FETCH = 12  # null, or called on the host as fetch(step, batch) to bring experts into memory
    SYMBOLS = 13


class ExpertBatch(IntEnum):
    """Indices into a routed matmul's list of the experts that have rows. From GROUPS on, each takes two words.

    Those are its number and the address of its record. `fetch` moves some groups after the DONE ones to the front of
    the rest, sets their addresses, and counts them in READY.
    """

    COUNT = 0
    DONE = 1
    READY = 2
    GROUPS = 3


class Pool(IntEnum):
    """Indices into a worker pool's shared words. They are spaced apart to avoid false sharing."""

    UNCLAIMED = 0
    FINISHED = 16
    KERNEL = 32
    FRAME = 33
    BUFFERS = 34
    IN_USE = 48
    SIZE = 64


def entry_name(graph: str) -> str:
    return f"lowfp_{graph}"
