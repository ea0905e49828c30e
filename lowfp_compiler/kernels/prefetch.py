"""Software prefetch, for loops that jump through memory in a way that the hardware's prefetcher does not follow."""

from xdsl.ir import SSAValue

from lowfp_compiler.codegen.code import Val
from lowfp_compiler.dialects import nn
from lowfp_compiler.kernels.indices import put, source_index
from lowfp_compiler.kernels.memory import memory
from lowfp_compiler.kernels.values import ValueEmitter
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim, Shape
from lowfp_compiler.shapes.spec import Spec

# A smaller tensor is likely in L2 already.
LEAST_BYTES = 2**19


def prefetch_stored(buffer: Val, spec: Spec, offset: Dim) -> None:
    """Fetches the first lane's cache line. `offset` may be out of bounds."""
    if not dims.at_least(LEAST_BYTES, spec.nbytes):
        memory(buffer, spec.element).at(offset - buffer.code.varying_part(offset)).prefetch(level=2)


def prefetch(emitter: ValueEmitter, value: SSAValue, index: Shape) -> None:
    """Fetches what reading `value` at `index` would load, as far as views and elementwise ops show it."""
    pending, seen = [(value, index)], set()
    while pending:
        source, at = read = pending.pop()
        if read in seen:
            continue
        seen.add(read)
        match op := nn.producer(source):
            case nn.InputOp() if source in emitter.pointers:
                prefetch_stored(emitter.pointers[source], op.spec, dims.flat_index(at, op.spec.shape))
            case nn.ElementwiseOp():
                pairs = zip(op.operands, op.operand_specs, strict=True)
                pending += [(operand, at) for operand, spec in pairs if spec.shape == op.spec.shape]
            case nn.PadOp():
                pending.append((op.operands[0], put(at, op.axis, at[op.axis] - op.before)))
            case nn.ViewOp() if op.has_trait(nn.LinearView):
                pending.append((op.operands[0], source_index(op, at)))
