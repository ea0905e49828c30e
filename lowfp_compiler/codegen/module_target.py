"""The target of a module. It is apart from `targets`, which a start from the cache imports without xDSL."""

from xdsl.dialects.builtin import ModuleOp

from lowfp_compiler.codegen.targets import Target, find_target
from lowfp_compiler.errors import LowfpError
from lowfp_compiler.ir.program import module_attribute


def target_for(module: ModuleOp, asked: str) -> Target:
    """IR that is tiled or lowered for a target keeps it. `host` then counts as no request."""
    fixed = module_attribute(module, "target")
    if fixed and find_target(asked).name not in ("host", fixed):
        raise LowfpError(f"this IR is already tiled or lowered for {fixed}; compile an earlier stage")
    return find_target(fixed or asked)
