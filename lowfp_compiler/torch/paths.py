"""Finds the module paths of the layers and weights in one of Dynamo's graphs.

Dynamo names them by expressions in the traced function, such as `L['self'].fc1.weight`. After a graph break that
function may be a submodule's forward, and every submodule of its class then shares the graph. So the paths depend on
the call: they are worked out from where its weights lie in the module that the user compiled.
"""

import inspect
import re
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from lowfp_compiler.frontends.pytorch.translation import ROOT_LAYER


class Callers(NamedTuple):
    """The module that was compiled, and the innermost one that is running. A compiled function may have neither."""

    root: Any
    innermost: Any
    is_module: bool


def _frames() -> Iterator[FrameType]:
    """The stack, up to the wrapper that `torch.compile` gave the user. Dynamo tells a backend nothing of that."""
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = None if frame.f_code.co_name == "compile_wrapper" else frame.f_back


def find_compile_call() -> Any:
    """An object of Dynamo's that stands for the call of `torch.compile` whose result is running, or None."""
    *_, last = _frames()
    return last.f_locals.get("self") if last.f_code.co_name == "compile_wrapper" else None


def find_callers() -> Callers:
    """If a function was compiled, the outermost module that it is calling is the root."""
    *frames, last = _frames()
    running = [frame.f_locals["self"] for frame in frames if frame.f_code is torch.nn.Module._call_impl.__code__]
    compiled = last.f_locals.get("fn") if last.f_code.co_name == "compile_wrapper" else None
    while compiled is not None and not isinstance(compiled, torch.nn.Module):
        compiled = getattr(compiled, "__self__", getattr(compiled, "__wrapped__", None))
    running += [] if compiled is None else [compiled]
    return Callers(running[-1], running[0], compiled is not None) if running else Callers(None, None, False)


def _steps(expression: str) -> tuple[str, ...]:
    """`L['self']._modules['fc1']._parameters['weight']` gives `self`, `fc1`, `weight`."""
    steps = re.findall(r"\['([^']*)'\]|[.\[](\w+)", expression)
    names = (key or attribute for key, attribute in steps)
    return tuple(name for name in names if name not in ("_modules", "_parameters", "_buffers"))


class Paths:
    """The names for one call. `weights` has the expression and the tensor of each of the graph's weights."""

    def __init__(self, callers: Callers, weights: Iterable[tuple[str, Any]] = ()) -> None:
        root = torch.nn.Module() if callers.root is None else callers.root
        self._modules = dict(root.named_modules(remove_duplicate=False))
        self._tensors: dict[int, list[str]] = {}
        for named in (root.named_parameters, root.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                self._tensors.setdefault(id(tensor), []).append(name)

        # The path that the start of an expression stands for.
        self._starts: dict[tuple[str, ...], tuple[str, ...]] = {}
        for expression, tensor in sorted(weights, key=lambda weight: -len(self._tensors.get(id(weight[1]), ()))):
            steps = _steps(expression)
            paths = [tuple(name.split(".")) for name in self._tensors.get(id(tensor), ())]
            if paths:
                shared, path = max(((_shared_end(steps[1:], path), path) for path in paths), key=lambda pair: pair[0])
                self._starts[steps[: len(steps) - shared]] = path[: len(path) - shared]
        inner = next((path for path, module in self._modules.items() if module is callers.innermost), "")
        self._starts.setdefault(("self",), tuple(filter(None, inner.split("."))))

    @property
    def known(self) -> list[str]:
        """Every name of the compiled module that a pattern could mean."""
        return [*(path or ROOT_LAYER for path in self._modules), *(n for ns in self._tensors.values() for n in ns)]

    def owns(self, tensor: Any) -> bool:
        return id(tensor) in self._tensors

    def of_weight(self, expression: str, tensor: Any) -> list[str]:
        return self._tensors.get(id(tensor)) or [self.of_layer(expression)]

    def of_layer(self, expression: str) -> str:
        steps = _steps(expression) or ("self",)
        for length in range(len(steps), 0, -1):
            if steps[:length] in self._starts:
                return ".".join(self._starts[steps[:length]] + steps[length:]) or ROOT_LAYER
        return ".".join(steps[1:] or steps)

    def aliases(self, path: str) -> list[str]:
        """Every path of a module, which has several if it is shared, and those of its weight."""
        module = self._modules.get(path)
        paths = [other for other, each in self._modules.items() if each is module]
        return paths + [f"{other}.weight" for other in paths if self.owns(getattr(module, "weight", None))]


def _shared_end(left: tuple[str, ...], right: tuple[str, ...]) -> int:
    pairs = list(zip(reversed(left), reversed(right), strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))
