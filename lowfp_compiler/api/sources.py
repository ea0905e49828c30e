"""Picks the front end for whatever a user passes as a model."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from lowfp_compiler.dialects.program import Program
from lowfp_compiler.errors import LowfpError, choose
from lowfp_compiler.frontends import hub
from lowfp_compiler.frontends.mlir import read_mlir
from lowfp_compiler.frontends.saved import Saved, read_saved
from lowfp_compiler.frontends.source import ProgramSource, Source
from lowfp_compiler.passes.pipeline import STAGES


@dataclass(frozen=True)
class SavedSource(ProgramSource):
    saved: Saved


def open_saved(path: str | PathLike[str]) -> SavedSource:
    saved = read_saved(hub.find_file(path))
    return SavedSource(saved.program, saved)


def open_source(source: Any) -> Source:
    if isinstance(source, Program):
        choose("stage", source.stage, STAGES[:-2])
        return ProgramSource(source)
    if isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".mlir":
        return open_source(read_mlir(hub.find_file(source)))
    if isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".lowfp":
        return open_saved(source)

    # Importing onnx takes longer than everything else together.
    from onnx import ModelProto

    from lowfp_compiler.frontends.onnx.source import OnnxSource, read_onnx

    if isinstance(source, ModelProto):
        return OnnxSource(source)
    if isinstance(source, str | PathLike):
        return read_onnx(source if isinstance(source, str) else Path(source))
    raise LowfpError(f"a model is a path, an hf: name or an onnx.ModelProto, not {type(source).__name__}")
