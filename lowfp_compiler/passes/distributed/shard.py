"""`shard`: keeps one rank's share of each MLP and attention block, split by columns and then by rows."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import takewhile

from xdsl.ir import SSAValue, Use

from lowfp_compiler.dialects import collectives, lowfp, nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir import legality, rewriting
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.composites import all_reduce
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.locks import cached_property
from lowfp_compiler.numerics.quantization import with_given_scales
from lowfp_compiler.passes.distributed._shares import constraints_of, cut, finish_share, narrowed
from lowfp_compiler.passes.distributed._splits import Split, operand_splits
from lowfp_compiler.recipes.wire import FULL, Wire, find_wire
from lowfp_compiler.shapes.spec import Role


@dataclass(frozen=True)
class Shard(CompilerPass):
    """Tensor parallelism: splits a matmul along K, and the earlier matmuls that feed it along their columns.

    An all-reduce sums the ranks' partial results. A graph that already has collectives is left as it is.
    """

    name = "shard"
    illegal_before = (legality.KERNEL_CALLS, *legality.up_to(legality.OPEN_SUMS))
    rank: int = 0
    ranks: int = 1
    wire: str = FULL

    def transform(self, program: Program) -> None:
        graph = program.main
        if self.ranks == 1 or graph.all(collectives.RankedOp):
            return
        constant, turns = rewriting.constant_values(graph), Counter[Fraction]()
        constraints = constraints_of(graph)
        for matmul in graph.all(lowfp.ScaledMatmulOp):
            if (block := _SplitLayers.ending_in(matmul, constant)) is not None:
                # Rotate the shares from block to block, so that the larger ones of uneven splits go to each rank in
                # turn.
                share = block.share((self.rank + turns[block.step]) % self.ranks, self.ranks)
                turns[block.step] += 1
                _BlockRewrite(self, Builder(graph), block, share).run()
        if not turns:
            raise LowfpError("this model has no MLP or attention block that can be split; run it on one rank")
        finish_share(program, constraints, self.rank, self.ranks)


@dataclass(frozen=True)
class _SplitLayers:
    """One block to shard, which ends in the matmul `last`.

    `inside` has the earlier ops that only this block uses, latest first, with the split of each result. `wanted` has
    the split that each use of a value requires.
    """

    last: lowfp.ScaledMatmulOp
    inside: dict[nn.TensorOp, Split]
    wanted: dict[Use, Split]

    @classmethod
    def ending_in(cls, last: lowfp.ScaledMatmulOp, constant: set[SSAValue]) -> "_SplitLayers | None":
        depth = last.depth
        is_layer = [x in constant for x in last.operands] == [False, True] and last.spec.element is F32
        if not (is_layer and isinstance(depth, int) and depth > 1):
            return None
        block, pending = cls(last, {}, {}), set[SSAValue]()

        def want(op: nn.TensorOp, splits: list[Split | None]) -> None:
            for index, (operand, split) in enumerate(zip(op.operands, splits, strict=True)):
                if split:
                    block.wanted[next(use for use in operand.uses if (use.operation, use.index) == (op, index))] = split
                    pending.add(operand)

        want(last, [Split(spec.rank - 1 - side, Fraction(depth)) for side, spec in enumerate(last.operand_specs)])
        for op in takewhile(lambda _: pending, _ops_before(last)):
            if len(op.results) == 1 and op.result in pending:
                pending.remove(op.result)
                split, *others = {block.wanted.get(use) for use in op.result.uses if not _keeps_cache(use)}
                if split and not others and (splits := operand_splits(op, split)) is not None:
                    block.inside[op] = split
                    want(op.yields[0] if isinstance(op, nn.CompositeOp) else op, splits)
        has_columns = any(isinstance(op, lowfp.ScaledMatmulOp) and op.operands[1] in constant for op in block.inside)
        return block if has_columns else None

    @cached_property
    def step(self) -> Fraction:
        """The smallest fraction of the axis that splits no attention head and no block of a scale."""
        lengths = [split.length for split in self.wanted.values()]
        for use, split in self.wanted.items():
            lengths += split.block_counts(spec_of(use.operation.operands[use.index]))
        return Fraction(math.lcm(*(x.denominator for x in lengths)), math.gcd(*(x.numerator for x in lengths)))

    def share(self, number: int, count: int) -> tuple[Fraction, Fraction]:
        """The start and end of share `number` of `count`, as fractions of the axis. It may be empty."""
        pieces = math.ceil(1 / self.step)
        start, stop = (min(Fraction(1), self.step * (pieces * end // count)) for end in (number, number + 1))
        return start, stop


def _ops_before(op: nn.TensorOp) -> Iterator[nn.TensorOp]:
    """Latest first, and in the same branch."""
    while isinstance(earlier := op.prev_op, nn.TensorOp):
        yield (op := earlier)
        yield from reversed(op.steps if isinstance(op, nn.CompositeOp) else [])


def _keeps_cache(use: Use) -> bool:
    is_state = isinstance(use.operation, nn.OutputOp) and use.operation.role == Role.STATE
    return is_state and isinstance(use.operation.operands[0].owner, nn.UpdateOp)


@dataclass(frozen=True)
class _BlockRewrite:
    how: Shard
    builder: Builder
    block: _SplitLayers
    share: tuple[Fraction, Fraction]

    def run(self) -> None:
        builder, block, shares = self.builder, self.block, dict[SSAValue, Tensor]()

        def operands(op: nn.TensorOp) -> list[Tensor]:
            builder.move_to(op)
            found = builder.operands(op)
            for use in [use for x in op.operands for use in x.uses if use.operation is op and use in block.wanted]:
                whole = op.operands[use.index]
                found[use.index] = (
                    shares[whole] if whole in shares else cut(builder.tensor(whole), block.wanted[use], self.share)
                )
            return found

        for op, split in reversed(block.inside.items()):
            if isinstance(op, nn.CompositeOp):
                shares[op.result] = builder.tensor(op.add_result([operands(op.yields[0])[0].value]))
                continue
            share = builder.like(op, *operands(op), spec=narrowed(op.spec, split, self.share))
            shares[op.result] = self._with_whole_amax(share, op, split)
            for use in list(filter(_keeps_cache, op.result.uses)):
                use.operation.operands[0] = share.value
        partial = builder.like(block.last, *operands(block.last))
        partial.op.configure({"whole_depth": block.last.depth})
        rewriting.replace(block.last, self._all_reduce(partial, "add", find_wire(self.how.wire)).value)
        for op in block.inside:
            if isinstance(op, nn.CompositeOp):
                op.drop_first_result()
            else:
                rewriting.erase(op)

    def _with_whole_amax(self, share: Tensor, whole: nn.TensorOp, split: Split) -> Tensor:
        """Where a quantize's block spans the ranks, all-reduces its amax, so that the scale is the unsharded one."""
        op = share.op
        if not isinstance(op, lowfp.QuantizeOp):
            return share
        spec = lowfp.quantized(whole, whole.spec)
        spanning = [name for name in spec.parts if name not in op.given and not split.of_part(spec, name)]
        if not spanning:
            return share
        return with_given_scales(
            self.builder, op, lambda name, amax: self._all_reduce(amax, "max", Wire()) if name in spanning else amax
        )

    def _all_reduce(self, x: Tensor, by: str, wire: Wire) -> Tensor:
        return all_reduce(x, self.how.rank, self.how.ranks, by, wire)
