"""Picks the front end for whatever a user passes as a model."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lowfp_compiler.dialects import nn
from lowfp_compiler.errors import LowfpError, choose, needs_extra
from lowfp_compiler.files import hub
from lowfp_compiler.files.mapping import unchanged
from lowfp_compiler.frontends.graph import Graph
from lowfp_compiler.frontends.onnx.files import OnnxFile
from lowfp_compiler.ir.modes import for_inference
from lowfp_compiler.ir.program import Program
from lowfp_compiler.ir.source import ProgramSource, Source
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.decoder import Decoder
from lowfp_compiler.locks import COMPILING
from lowfp_compiler.model.source_files import arrays_of, read_stored, suffix_of
from lowfp_compiler.passes.pipeline import STAGES, has_reached
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.storage.ir_text import read_mlir
from lowfp_compiler.storage.metadata import Metadata
from lowfp_compiler.storage.saved import read_saved
from lowfp_compiler.storage.saved_file import SavedFile

if TYPE_CHECKING:
    from lowfp_compiler.frontends.onnx.source import OnnxSource


class Opened(NamedTuple):
    source: Source
    metadata: Metadata


def _is_torch(source: Any, module: str, kind: str) -> bool:
    """Whoever holds a torch object has imported torch, so nobody else has to wait for it."""
    return isinstance(source, getattr(sys.modules.get(module), kind, ()))


def open_module(module: Any, example: Any, dynamic_shapes: Any) -> "OnnxSource":
    if not _is_torch(module, "torch.nn", "Module"):
        raise LowfpError(
            f"example and dynamic_shapes are for tracing a torch.nn.Module, not {type(module).__name__}; drop them"
        )
    if example is None:
        raise LowfpError(
            "a torch.nn.Module needs arguments to be traced with: use lowfp.compile(module, example=(x,)), "
            "or pass torch.export.export(module, (x,))"
        )
    with COMPILING, needs_extra("torch"):
        from lowfp_compiler.frontends.pytorch import read_module
    return read_module(module, example, dynamic_shapes)


def _checked(program: Program) -> Program:
    choose("stage", program.stage, STAGES[:-2])
    return program


def open_saved(file: SavedFile) -> tuple[Program, Metadata]:
    program, metadata = read_saved(file)
    # The verifiers do not check kernels, arena slots or loops, so a saved file, which is untrusted, may hold none.
    if has_reached(_checked(program), "pack-weights") or len(program.module.ops) != 1 or program.main.all(nn.CallOp):
        raise LowfpError(f"{file.path} holds IR from a later stage than any saved model does")
    return program, metadata


def open_source(source: Any, recipe: Recipe, sizes: Mapping[str, int] | None = None, trains: bool = False) -> Opened:
    """`sizes` fixes symbolic dimensions. The metadata has `recipe`, unless the source has one built in.

    A graph that `trains` keeps what its batch norms and dropouts do in training.
    """
    source, metadata = read_stored(source), Metadata(recipe)
    if recipe.kv_cache and not isinstance(source, Checkpoint):
        raise LowfpError("kv_cache applies to a language model's checkpoint only; drop it from the recipe")
    with unchanged(arrays_of(source)):
        if isinstance(source, Checkpoint):
            source, metadata = Decoder(source, recipe).program(), Metadata(recipe, texts=dict(source.texts))
        elif isinstance(source, SavedFile):
            source, saved = open_saved(source)
            metadata = saved if has_reached(source, "apply-recipe") else Metadata(recipe, texts=saved.texts)
        elif isinstance(source, Graph):
            source = source.program()
        elif suffix_of(source) == ".mlir":
            source = _checked(read_mlir(hub.find_file(source)))
    if not isinstance(source, Program):
        opened = _open_onnx(source, trains).with_sizes(sizes or {})
        return Opened(opened.to_train() if trains else opened, metadata)
    if sizes:
        raise LowfpError("sizes is for ONNX and PyTorch models; this one is compiled once, for all of its sizes")
    return Opened(ProgramSource(source if trains else for_inference(source)), metadata)


def _open_onnx(source: Any, trains: bool) -> "OnnxSource":
    if _is_torch(source, "torch.nn", "Module"):
        return open_module(source, None, None)
    if _is_torch(source, "torch.export", "ExportedProgram"):
        with COMPILING, needs_extra("torch"):
            from lowfp_compiler.frontends.pytorch import read_program
        return read_program(source, trains)

    # Importing onnx takes longer than everything else together.
    with COMPILING:
        from onnx import ModelProto

        from lowfp_compiler.frontends.onnx.source import OnnxSource, read_onnx

    if isinstance(source, OnnxFile):
        return read_onnx(source)
    if isinstance(source, OnnxSource | ModelProto):
        return source if isinstance(source, OnnxSource) else OnnxSource(source)
    raise LowfpError(
        "a model is a path, an hf: name, an onnx.ModelProto or its bytes, a Graph, a torch.nn.Module or an "
        f"ExportedProgram, not {type(source).__name__}"
    )
