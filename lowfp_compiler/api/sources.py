"""Picks the front end for whatever a user passes as a model."""

import sys
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError, choose, needs_extra
from lowfp_compiler.frontends import hub
from lowfp_compiler.frontends.graph import Graph
from lowfp_compiler.frontends.mlir import read_mlir
from lowfp_compiler.frontends.saved import Saved, read_saved
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.source import ProgramSource, Source
from lowfp_compiler.lm.checkpoint import Checkpoint, read_checkpoint
from lowfp_compiler.lm.decoder import Decoder
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.passes.pipeline import STAGES, has_reached
from lowfp_compiler.recipes.recipe import Recipe


@dataclass(frozen=True)
class SavedSource(ProgramSource):
    """A graph together with its saved recipe, state and notes."""

    saved: Saved


@dataclass(frozen=True)
class ModuleCall:
    """A PyTorch module, and the arguments to trace it with."""

    module: Any
    example: Any
    dynamic_shapes: Any


def _is_torch(source: Any, module: str, kind: str) -> bool:
    """Whoever holds a torch object has imported torch, so nobody else has to wait for it."""
    return isinstance(source, getattr(sys.modules.get(module), kind, ()))


def with_example(source: Any, example: Any, dynamic_shapes: Any) -> Any:
    if example is None and dynamic_shapes is None:
        return source
    return ModuleCall(source, example, dynamic_shapes)


def _open_pytorch(call: ModuleCall) -> Source:
    if not _is_torch(call.module, "torch.nn", "Module"):
        raise LowfpError(
            f"example and dynamic_shapes are for tracing a torch.nn.Module, not {type(call.module).__name__}; drop them"
        )
    if call.example is None:
        raise LowfpError(
            "a torch.nn.Module needs arguments to be traced with: use lowfp.compile(module, example=(x,)), "
            "or pass torch.export.export(module, (x,))"
        )
    with COMPILING, needs_extra("torch"):
        from lowfp_compiler.frontends.pytorch import read_module
    return read_module(call.module, call.example, call.dynamic_shapes)


def _checked(program: Program) -> Program:
    choose("stage", program.stage, STAGES[:-2])
    return program


def _suffix(source: Any) -> str:
    return Path(source).suffix.lower() if isinstance(source, str | PathLike) else ""


def is_checkpoint(source: Any) -> bool:
    if name := hub.parse(source):
        return not name.path
    return isinstance(source, str | PathLike) and Path(source).expanduser().is_dir()


def open_saved(path: str | PathLike[str]) -> SavedSource:
    saved = read_saved(hub.find_file(path))
    # The verifiers do not check kernels, arena slots or loops, so a saved file, which is untrusted, may hold none.
    is_one_graph = len(saved.program.module.ops) == 1
    if has_reached(_checked(saved.program), "pack-weights") or not is_one_graph or saved.program.main.all(nn.CallOp):
        raise LowfpError(f"{path} holds IR from a later stage than any saved model does")
    return SavedSource(saved.program, saved)


def open_language_model(source: Any, recipe: Recipe) -> SavedSource:
    if not isinstance(source, str | PathLike | Checkpoint):
        raise LowfpError(f"a language model is a folder, hf:OWNER/NAME or a .lowfp file, not {type(source).__name__}")
    if not isinstance(source, Checkpoint) and _suffix(source) == ".lowfp":
        return open_saved(source)
    checkpoint = source if isinstance(source, Checkpoint) else read_checkpoint(source)
    program = Decoder(checkpoint, recipe).program()
    return SavedSource(program, Saved(program, recipe, notes=checkpoint.texts))


def open_source(source: Any, recipe: Recipe) -> Source:
    if is_checkpoint(source):
        return open_language_model(source, recipe)
    if recipe.kv_cache:
        raise LowfpError("kv_cache applies to a language model's checkpoint only; drop it from the recipe")
    if isinstance(source, Program):
        return ProgramSource(source)
    if isinstance(source, Graph):
        return ProgramSource(source.program())
    if isinstance(source, ModuleCall):
        return _open_pytorch(source)
    if _is_torch(source, "torch.nn", "Module"):
        return _open_pytorch(ModuleCall(source, None, None))
    if _is_torch(source, "torch.export", "ExportedProgram"):
        with COMPILING, needs_extra("torch"):
            from lowfp_compiler.frontends.pytorch import read_program
        return read_program(source)
    if _suffix(source) == ".pt2":
        raise LowfpError(f"loading {source} could run code in it; if you trust it, pass torch.export.load(path)")
    if _suffix(source) == ".mlir":
        return ProgramSource(_checked(read_mlir(hub.find_file(source))))
    if _suffix(source) == ".lowfp":
        return open_saved(source)

    # Importing onnx takes longer than everything else together.
    with COMPILING:
        from onnx import ModelProto

        from lowfp_compiler.frontends.onnx.source import OnnxSource, parse_onnx, read_onnx

    if isinstance(source, OnnxSource):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return parse_onnx(bytes(source))
    if isinstance(source, ModelProto):
        return OnnxSource(source)
    if isinstance(source, str | PathLike):
        return read_onnx(source if isinstance(source, str) else Path(source))
    raise LowfpError(
        "a model is a path, an hf: name, an onnx.ModelProto or its bytes, a Graph, a torch.nn.Module or an "
        f"ExportedProgram, not {type(source).__name__}"
    )
