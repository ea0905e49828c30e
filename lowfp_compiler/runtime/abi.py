"""The records of 64-bit words that the runtime shares with its callers, and with the kernels."""

from enum import IntEnum, StrEnum

ALIGNMENT = 64
# The unit in which a disk is read.
PAGE_BYTES = 4096
# What the host puts in FAILED_CHECK to end a call early.
STOPPED = -1
# What a kernel puts in AXIS_SIZE if its check failed on a NaN, and not on an index.
FOUND_NAN = -1
MAX_THREADS = 1024
# The room for an error's text.
MESSAGE_BYTES = 2048
# A C caller's tensors have room for this many axes.
MAX_RANK = 8
# A call that touches fewer bytes than this runs on one thread: it would end before a worker woke.
LEAST_PARALLEL_BYTES = 2**15


class RuntimeCall(StrEnum):
    """What the runtime offers. Python calls these directly, and a built model's C functions pass on to them."""

    SHAPES = "lowfp_shapes"  # (model, inputs, count, outputs, count, message) -> status
    RUN = "lowfp_run"  # the same
    RELEASE = "lowfp_release"  # (tensors, count, words of each)
    OPEN_POOL = "lowfp_open_pool"  # (threads, where to put the pool, message) -> status


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    WRONG_SHAPE = 2
    UNSUPPORTED_SIZE = 3
    BAD_DATA = 4
    NO_MEMORY = 5
    NO_THREADS = 6
    BAD_WEIGHTS = 7
    WRONG_CPU = 8
    STOPPED = 9  # by Ctrl-C or by a callback, so only in Python


class TensorWord(IntEnum):
    """An input, an output, or a buffer of a workspace."""

    DATA = 0
    BYTES = 1  # of the buffer, which may be more than the shape needs
    RANK = 2
    OWNED = 3  # 1 if the runtime allocated the buffer
    SHAPE = 4


class ModelWord(IntEnum):
    """An open model."""

    DESCRIPTION = 0
    ENTRY = 1
    POOL = 2  # null on one thread
    MEMORY_BYTES = 3  # of the machine
    HELD_BYTES = 4  # by the weights
    WEIGHTS = 5  # this word and the next three go to each frame
    HOOK = 6
    EXCHANGE = 7
    FETCH = 8
    IDLE = 9  # from here on, null or a workspace that no call is using
    SIZE = 25


class Workspace(IntEnum):
    """What one running call keeps. After its frame come the values of its sizes, and its buffers."""

    MODEL = 0
    INPUTS = 1
    OUTPUTS = 2
    MESSAGE = 3
    STATUS = 4  # of a checkpoint
    THREADS = 5
    FRAME = 16


class Frame(IntEnum):
    """Indices into a call's frame. From SYMBOLS on come the symbolic sizes, then input and output addresses.

    The next word is 1 in every other iteration of a loop. If the graph has checkpoints, three things follow: the
    runtime's function `reached(number, frame)`, the found sizes, and the addresses of the slots that grow.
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
    THREADS = 64
    STARTED = 65
    SLEEPERS = 66
    IS_CLOSING = 67
    CALLERS_CORE = 68
    PROCESS = 69
    MUTEX = 80
    ALARM = 96  # a condition variable
    WORKERS = 112  # from here on, each one's pthread_t


def entry_name(graph: str) -> str:
    return f"lowfp_{graph}"
