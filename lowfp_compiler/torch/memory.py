"""Which tensors share memory, and how they lie in it. The code after a graph break can see both.

A compiled model gives new, contiguous arrays. So a result that is a view of an argument is made as a view of it, and
the others are copied to the strides, and into the shared storage, that Dynamo's fake tensors have.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.multiprocessing.reductions import StorageWeakRef


class StridedLayout(NamedTuple):
    """The arguments of `as_strided`."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any

    @staticmethod
    def of(tensor: Any) -> "StridedLayout":
        return StridedLayout(tuple(tensor.shape), tuple(tensor.stride()), tensor.storage_offset())

    @property
    def end(self) -> int:
        """One past the last element."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return int(self.offset + (reach + 1 if all(self.shape) else 0))

    def empty(self, dtype: Any) -> Any:
        """A tensor that lies so in a storage of its own."""
        return self._over(torch.UntypedStorage(self.end * dtype.itemsize), dtype)

    def view(self, tensor: Any, dtype: Any) -> Any:
        return tensor.as_strided(*self) if dtype == tensor.dtype else self._over(tensor.untyped_storage(), dtype)

    def _over(self, storage: Any, dtype: Any) -> Any:
        return torch.empty(0, dtype=dtype).set_(storage, self.offset, self.shape, self.strides)


def overlap(a: Any, b: Any) -> bool:
    a_end, b_end = (x.data_ptr() + (StridedLayout.of(x).end - x.storage_offset()) * x.itemsize for x in (a, b))
    return bool(max(a.data_ptr(), b.data_ptr()) < min(a_end, b_end))


def write(target: Any, values: Any) -> None:
    """`copy_` refuses a target that was expanded, so this writes only the first along each such axis."""
    first = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    if 0 in target.stride():
        target, values = target[first], values[first]
    target.copy_(values)


def _storage(traced: Any) -> Any:
    return StorageWeakRef(traced.untyped_storage()).cdata if isinstance(traced, torch.Tensor) else None


class Results:
    """Dynamo's fake value for each of a graph's arguments and results."""

    def __init__(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        self.arguments, self.results = arguments, results
        # The argument that each view is a view of.
        self.views: dict[int, int] = {}
        storages: dict[Any, list[int]] = {}
        for number, result in enumerate(results):
            if (storage := _storage(result)) is None:
                continue
            sharing = [at for at, argument in enumerate(arguments) if _storage(argument) == storage]
            if sharing:
                self.views[number] = next((at for at in sharing if arguments[at] is result), sharing[0])
            else:
                storages.setdefault(storage, []).append(number)
        # The other tensors that are not simply contiguous and alone in their storage, by storage.
        self.storages = [group for group in storages.values() if group[1:] or not _is_contiguous(results[group[0]])]

    def laid_out(self, values: Sequence[Any], computed: Sequence[Any]) -> list[Any]:
        """`values` are the call's arguments. `computed` has the model's results, and None for each view."""
        results, concrete = list(computed), self._evaluator(values)
        for number, at in self.views.items():
            results[number] = self._view(self.results[number], self.arguments[at], values[at], concrete)
        for group in self.storages:
            layouts = {number: _evaluated(self.results[number], concrete) for number in group}
            size = max(layout.end * results[number].itemsize for number, layout in layouts.items())
            first = results[group[0]]
            base = first.new_empty(-(-size // first.itemsize))
            for number, layout in layouts.items():
                write(layout.view(base, results[number].dtype), results[number])
            same: dict[int, Any] = {}
            for number, layout in layouts.items():
                view = layout.view(base, results[number].dtype)
                traced = self.results[number]
                results[number] = same.setdefault(id(traced), view if traced.requires_grad else view.detach())
        return results

    def _view(self, traced: Any, argument: Any, value: Any, concrete: Callable[[Any], int]) -> Any:
        if traced is argument:
            return value
        # Dynamo does not guard an argument's offset, so it may be another than the traced one.
        moved = (value.storage_offset() - concrete(argument.storage_offset())) * value.itemsize // traced.itemsize
        layout = _evaluated(traced, concrete)
        source = value if traced.requires_grad else value.detach()
        return layout._replace(offset=layout.offset + moved).view(source, traced.dtype)

    def _evaluator(self, values: Sequence[Any]) -> Callable[[Any], int]:
        """Gives the value in this call of a traced size."""
        known: dict[Any, int] = {}

        def concrete(size: Any) -> int:
            if isinstance(size, int):
                return size
            if not known:
                for traced, value in zip(self.arguments, values, strict=True):
                    pairs = zip(_numbers(traced), _numbers(value), strict=False)
                    known.update({each.node.expr: number for each, number in pairs if isinstance(each, torch.SymInt)})
            return int(size.node.expr.xreplace({expr: number for expr, number in known.items() if expr.free_symbols}))

        return concrete


def _numbers(value: Any) -> list[Any]:
    return [*value.shape, *value.stride(), value.storage_offset()] if isinstance(value, torch.Tensor) else [value]


def _evaluated(traced: Any, concrete: Callable[[Any], int]) -> StridedLayout:
    shape, strides, offset = StridedLayout.of(traced)
    return StridedLayout(tuple(map(concrete, shape)), tuple(map(concrete, strides)), concrete(offset))


def _is_contiguous(traced: Any) -> bool:
    """Compares text, since comparing symbolic sizes would add guards."""
    return str((traced.stride(), traced.storage_offset())) == str((make_contiguous_strides_for(traced.shape), 0))
