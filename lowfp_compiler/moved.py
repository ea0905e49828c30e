"""Modules that a released manual told users to import, and that have moved since. The old names still import."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    f"{__package__}.{old}": f"{__package__}.{new}"
    for old, new in (
        ("dialects.builder", "ir.builder"),
        ("dialects.program", "ir.program"),
        ("dialects.tensor", "ir.tensor"),
        ("formats.training_presets", "recipes.training_presets"),
        ("passes.rewriting", "ir.rewriting"),
    )
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
