"""Predicts what reading experts from disk costs."""

from collections.abc import Sequence

import numpy as np

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.performance.flash import Flash
from lowfp_compiler.runtime.experts import ExpertStats, slot_counts
from lowfp_compiler.shapes import dims


def predicted(compilation: Compilation, calls: Sequence[dict[str, int]], flash: Flash) -> ExpertStats:
    """For calls of these sizes, from empty slots. It assumes that every expert is equally likely to be chosen.

    The time is that of the flash model, with no overlap of reading and computing.
    """
    stacks, program = compilation.executable.interface.stacks, compilation.at("plan-memory")
    graphs, steps = nn.graphs(program.module), program.main.all(nn.CallOp)
    if program.main.finders:
        raise LowfpError("data decides this model's sizes, so its reads of experts cannot be modelled")
    slots = slot_counts(stacks, compilation.expert_memory or 0)
    totals = {size: sum(stack.experts for stack in stacks if stack.record_bytes == size) for size in slots}
    held, requests, reads = dict.fromkeys(slots, 0.0), 0.0, dict.fromkeys(slots, 0.0)
    for sizes in calls:
        before = dict(held)
        for stack in stacks:
            for step in stack.steps:
                (matmul,) = graphs[steps[step].kernel].all(lowfp.ScaledMatmulOp)
                *tokens, chosen = dims.concrete(matmul.operand_specs[2].shape, sizes)
                asked = stack.experts * (1 - max(1 - chosen / stack.experts, 0) ** int(np.prod(tokens)))
                size = stack.record_bytes
                missed = asked * (1 - before[size] / totals[size])
                requests += asked
                reads[size] += missed
                held[size] = min(held[size] + missed, slots[size])
    costs = {size: flash.read(np.arange(0, size, flash.request_bytes)) for size in slots}
    return ExpertStats(
        requests=round(requests),
        hits=round(requests - sum(reads.values())),
        bytes_read=round(sum(count * size for size, count in reads.items())),
        pages_read=round(sum(count * costs[size].pages for size, count in reads.items())),
        seconds_waited=sum(count * costs[size].seconds for size, count in reads.items()),
    )
