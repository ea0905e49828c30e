"""A graph to train says what batch norm and dropout do in a step, and what they do afterwards. These choose."""

from lowfp_compiler.dialects import nn
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.rewriting import erase, remove_dead, replace
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.shapes.spec import Role


def for_inference(program: Program) -> Program:
    if not program.main.all(nn.InTrainingOp):
        return program
    program = program.copy()
    for op in program.main.all(nn.InTrainingOp):
        replace(op, op.usual)
    remove_dead(program.main)
    for seed in program.main.all(nn.InputOp):
        if seed.role == Role.SEED and not seed.result.uses:
            erase(seed)
    return program


def for_training(graph: nn.GraphOp) -> dict[nn.WeightOp, Tensor]:
    """Changes the graph in place. Gives the next value of each weight that it updates."""
    builder, choices, updates = Builder(graph), graph.all(nn.InTrainingOp), {}
    for op in choices:
        source = nn.producer(op.usual, behind=lambda op: isinstance(op, nn.InTrainingOp))
        if op.updates and isinstance(source, nn.WeightOp):
            updates[source] = builder.tensor(op.training)
    for op in choices:
        replace(op, op.training)
    return updates
