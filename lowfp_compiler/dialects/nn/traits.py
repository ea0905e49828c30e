"""What passes ask an op, so that a new op declares how it behaves, and no pass lists classes."""

from xdsl.traits import OpTrait


class Rearranges(OpTrait):
    """The result has each element of the operand exactly once."""


class LinearView(OpTrait):
    """Each element of the result is an element of the one operand, at an index that is linear in its own."""


class Repeats(OpTrait):
    """It reads an element of an operand for several elements of its result."""


class PackedView(OpTrait):
    """It sees weights in a packed layout. The packed bytes are what is stored, and each kernel has its own view."""


class HasBuffer(OpTrait):
    """Its results lie in memory, and no kernel computes them."""


class KernelRoot(OpTrait):
    """It has loops of its own, so it is never fused into the kernel that reads it."""


class Schedules(OpTrait):
    """It computes nothing, so it may stand beside the calls of kernels."""
