"""Lays a lowered program's weights out in one block of memory, and holds little else while it does."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.driver.interface import call_interface
from lowfp_compiler.files.mapping import check_unchanged, copy_in_pieces, files_of, in_pieces, release_pages
from lowfp_compiler.formats.codings import Coding
from lowfp_compiler.formats.finite import check_values
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.packing import panel_numbers
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.calls import behind_reshapes, weight_readers
from lowfp_compiler.ir.program import PREPARE, Program
from lowfp_compiler.progress import progress
from lowfp_compiler.runtime.buffers import forget, untouched_zeros
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.runtime.interface import CallInterface
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Spec

# Takes the offset in the block, and the bytes, of weights that lie past the part of it that is in memory.
Overflow = Callable[[int, Array], None]


def _shaped(buffer: Array, spec: Spec) -> Array:
    return buffer[: dims.evaluate(spec.nbytes, {})].view(spec.element.storage).reshape(dims.concrete(spec.shape, {}))


class WeightPacker:
    """Runs the graph `prepare`, which writes the packed weights, and copies the others.

    Between its kernels, sources are brought in and let go, and finished weights are checked and written out.
    """

    def __init__(self, program: Program, block: Array, overflow: Overflow | None = None) -> None:
        self.program, self.graphs, self.overflow = program, nn.graphs(program.module), overflow
        self.placed = {op.named: op for op in program.main.all(nn.WeightOp)}
        self.outside: dict[str, Array] = {}
        self.views: dict[str, Array] = {}
        for name, op in self.placed.items():
            if (op.offset or 0) + (size := dims.evaluate(op.spec.nbytes, {})) > block.size:
                self.outside[name] = untouched_zeros(size)
            self.views[name] = _shaped(self.outside.get(name, block[op.offset :]), op.spec)
        self.readers: dict[str, list[tuple[nn.TensorOp, str]]] = defaultdict(list)
        for weight, reader, call in weight_readers(self.graphs):
            self.readers[weight.named] += [(reader, call.at)] if isinstance(reader, nn.TensorOp) else []
        # What to do after each step of `prepare`; step -1 is before the first.
        self.chores: dict[int, list[Callable[[], None]]] = defaultdict(list)

    def pack(self, load: Callable[[CallInterface], Executable], threads: int) -> None:
        prepared = self._prepare(load, threads) if PREPARE in self.graphs else set()
        for name in self.views.keys() - prepared:
            copy_in_pieces(self.program.weights[name], self.views[name])
            self._finish(name)

    def _prepare(self, load: Callable[[CallInterface], Executable], threads: int) -> set[str]:
        graph = self.graphs[PREPARE]
        steps = {call: step for step, call in enumerate(graph.all(nn.CallOp))}

        def steps_using(op: nn.TensorOp) -> list[int]:
            return [steps[use.operation] for use in op.result.uses if isinstance(use.operation, nn.CallOp)]

        sources = {port.named: self._staged(port, steps_using(port) or [0]) for port in graph.all(nn.InputOp)}
        for output in graph.all(nn.OutputOp):
            call = behind_reshapes(output.operands[0]).owner
            if output.named in self.views and isinstance(call, nn.CallOp):
                self.chores[max([steps[call], *steps_using(call)])].append(partial(self._finish, output.named))
        pending, next_step = iter(progress(range(-1, len(steps)), "packing weights")), -1
        files = files_of(self.program.weights.values())

        def after(step: int, buffers: Sequence[int] = ()) -> None:
            # A kernel with nothing to compute is not reported, so this catches up.
            nonlocal next_step
            check_unchanged(files)
            while next_step <= step:
                for chore in self.chores[next(pending)]:
                    chore()
                next_step += 1

        after(-1)
        prepared = load(call_interface(graph, self.graphs)).run(sources, threads, into=self.views, hook=after)
        after(len(steps) - 1)
        return set(prepared)

    def _staged(self, port: nn.InputOp, uses: list[int]) -> Array:
        """What `prepare` is given. A source that is not one aligned run is copied just before its first use."""
        source = self.program.weights[port.named]
        if isinstance(source, np.ndarray) and source.flags.c_contiguous and source.flags.aligned:
            self.chores[max(uses)].append(partial(release_pages, [source]))
            return source
        buffer = untouched_zeros(source.nbytes)
        self.chores[min(uses) - 1].append(partial(copy_in_pieces, source, _shaped(buffer, port.spec)))
        self.chores[max(uses)].append(partial(forget, buffer))
        return _shaped(buffer, port.spec)

    def _finish(self, name: str) -> None:
        for reader, layer in self.readers[name]:
            _check_panels(reader, self.views[name], layer)
        if self.overflow and name in self.outside:
            self.overflow(self.placed[name].offset or 0, self.outside[name])
            forget(self.outside[name])


def _check_panels(reader: nn.TensorOp, stored: Array, layer: str) -> None:
    """Checks the codes of packed weights once, here, because kernels decode them without testing for NaN."""
    element = reader.spec.element if reader.results else None
    if isinstance(reader, lowfp.FieldOp):
        field = stored[:, reader.start : reader.stop].view(reader.spec.element.storage)
        for use in reader.result.uses:
            assert isinstance(use.operation, nn.TensorOp)
            _check_panels(use.operation, field.reshape(dims.concrete(reader.spec.shape, {})), layer)
    elif isinstance(reader, lowfp.UnpageOp | lowfp.ExpandOp):
        # Scan a page's rows, or a pruned tensor's values, for NaN as if they were panels.
        if isinstance(reader, lowfp.UnpageOp):
            stored = stored[..., reader.start : reader.stop]
        if stored.dtype == np.uint8 and stored.ndim != 2:
            for use in reader.result.uses:
                assert isinstance(use.operation, nn.TensorOp)
                _check_panels(use.operation, stored, layer)
    elif isinstance(reader, lowfp.UnpackOp) and isinstance(element, Format) and element.nan_code is not None:
        pieces = in_pieces(stored)
        if reader.bits < 8:
            pieces = (panel_numbers(each.reshape(-1, reader.source.shape[-1]), reader.bits) for each in stored)
        if reader.coding is not Coding.OWN:
            pieces = (np.array(reader.codes, np.uint8).take(piece, mode="clip") for piece in pieces)
        check_values(f"{layer!r}: the quantized weight", pieces, element)
