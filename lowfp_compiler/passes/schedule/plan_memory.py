"""`plan-memory`: places weights in one block, and intermediates in the slots of one arena."""

from functools import reduce

from xdsl.ir import SSAValue

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.ir import legality
from lowfp_compiler.ir.calls import arena_writes, weight_readers
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import MAIN, PREPARE, Program
from lowfp_compiler.runtime.abi import ALIGNMENT, PAGE_BYTES
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.dims import Dim

# The value assumed for every symbol when choosing the best-fitting slot. It affects only the arena's size.
TYPICAL_SIZE = 100


class PlanMemory(CompilerPass):
    """A slot is reused after the last call that uses its value. Its size is symbolic, so one plan fits all shapes."""

    name = "plan-memory"
    illegal_before = (legality.FUNCTIONS, *legality.up_to(legality.OPS_OUTSIDE_KERNELS))
    illegal_after = (legality.UNPLACED_BUFFERS,)

    def transform(self, program: Program) -> None:
        graphs = nn.graphs(program.module)
        for name in graphs.keys() & {MAIN, PREPARE}:
            _plan_arena(graphs[name])
        readers = list(weight_readers(graphs))
        paged = {weight for weight, op, _ in readers if isinstance(op, lowfp.UnpageOp)}
        experts, offset = {weight for weight, op, _ in readers if isinstance(op, lowfp.FieldOp)}, 0
        # Experts come last, so that a model that leaves them on disk loads only the start of the block.
        for weight in sorted(graphs[MAIN].all(nn.WeightOp), key=experts.__contains__):
            if weight in paged or weight in experts:
                offset += -offset % (dims.evaluate(weight.spec.shape[-1], {}) if weight in paged else PAGE_BYTES)
            weight.offset = offset
            offset += dims.evaluate(dims.round_up(weight.spec.nbytes, ALIGNMENT), {})


def typical(size: Dim) -> int:
    return dims.evaluate(size, dict.fromkeys(dims.symbols(size), TYPICAL_SIZE))


def _largest_with(largest: list[Dim], size: Dim) -> list[Dim]:
    """Keeps only the sizes that no other is known to cover."""
    if any(dims.at_least(each, size) for each in largest):
        return largest
    return [size, *(each for each in largest if not dims.at_least(size, each))]


def slot_size(sizes: list[Dim]) -> Dim:
    """What `plan-memory` gives a slot that holds values of these sizes in turn."""
    return _covering(reduce(_largest_with, sizes, list[Dim]()))


def _covering(sizes: list[Dim]) -> Dim:
    return dims.round_up(dims.largest(sizes), ALIGNMENT)


def _plan_arena(graph: nn.GraphOp) -> None:
    tenants: list[list[Dim]] = []
    live: dict[SSAValue, tuple[int, int]] = {}
    free: list[int] = []
    for loop in graph.all(nn.LoopOp):
        loop.slots = ()
    for value, buffer, sizes, first, last in arena_writes(graph):
        free += [live.pop(each)[0] for each, (_, until) in list(live.items()) if until < first]
        if buffer not in live:
            if not free:
                free.append(len(tenants))
                tenants.append([])
            wanted = typical(sizes[-1])
            free.remove(slot := min(free, key=lambda slot: abs(max(map(typical, tenants[slot]), default=0) - wanted)))
            live[buffer] = slot, last
        slot = live[buffer][0]
        tenants[slot] = reduce(_largest_with, sizes, tenants[slot])
        op = nn.producer(value)
        op.configure({"slots": (*op.slots, slot)} if isinstance(op, nn.LoopOp) else {"slot": slot})
    graph.slots = tuple(map(_covering, tenants))
