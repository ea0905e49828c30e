"""IR as text, with its weights in a safetensors file beside it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.parser import Parser
from xdsl.utils.exceptions import DiagnosticException, ParseError

from lowfp_compiler.dialects import lowfp, nn
from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files.mapping import hashed, spill, unchanged
from lowfp_compiler.files.reading import read_text
from lowfp_compiler.files.tensor_file import read_tensors, write_tensors
from lowfp_compiler.files.writing import atomic_write, check_suffix, not_ours, output_target
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.checkpoints import check_scopes
from lowfp_compiler.ir.program import MAIN, PREPARE, Program, context
from lowfp_compiler.ir.upgrade import upgrade
from lowfp_compiler.passes.precision.select_accumulator import renew_sum_reason
from lowfp_compiler.passes.schedule.check_plan import check_plan
from lowfp_compiler.passes.schedule.select_tiles import drop_stale_tile_reasons


def write_with_weights(text: str, weights: Mapping[str, Array], path: Path) -> None:
    check_suffix(path, "IR text", ".mlir")
    # The text takes its place last, so that a refusal or a full disk leaves both files as they were.
    with file_errors("write", path), atomic_write(path) as file:
        file.write(text.encode())
        file.flush()
        beside = path.with_suffix(".safetensors")
        if output_target(beside).exists() and not _was_written_for(beside, path):
            raise not_ours(beside, path)
        write_tensors(beside, weights, _mark(path, weights))


def _mark(path: Path, weights: Mapping[str, Array]) -> dict[str, str]:
    return {"lowfp weights of": path.name, "digest": hashed(weights[name] for name in sorted(weights))}


def _was_written_for(beside: Path, path: Path) -> bool:
    """Weights that someone has edited since are theirs."""
    with suppress(LowfpError):
        weights, metadata = read_tensors(beside, is_ours=True)
        return "lowfp weights of" in metadata and metadata == _mark(path, weights)
    return False


def read_mlir(path: Path) -> Program:
    text, beside = read_text(path), path.with_suffix(".safetensors")
    mapped = read_tensors(beside)[0] if beside.exists() else {}
    with unchanged(mapped.values()):
        weights = spill(mapped.items())
    module = parse_module(text, str(path))
    check_plan(module)
    renew_reasons(module)
    return bind_weights(module, weights, str(beside))


def renew_reasons(module: ModuleOp) -> None:
    """IR text is there to be edited, and the reasons that passes recorded must not outlive their choices."""
    for op in module.walk():
        if isinstance(op, lowfp.ScaledMatmulOp):
            renew_sum_reason(op)
    drop_stale_tile_reasons(module)


def parse_module(text: str, name: str) -> ModuleOp:
    try:
        module = Parser(context(), text, name).parse_module()
        upgrade(module, name)
        module.verify()
    except (ParseError, DiagnosticException, ValueError, RecursionError) as error:
        raise LowfpError(f"{name} is not valid IR: {error}") from error
    graphs = nn.graphs(module)
    if MAIN not in graphs:
        raise LowfpError(f"{name} has no `nn.graph named {MAIN}`")
    for each in graphs.keys() & {MAIN, PREPARE}:
        check_scopes(graphs[each], graphs, name)
    return module


def bind_weights(module: ModuleOp, weights: Mapping[str, Array], weights_name: str) -> Program:
    graphs = nn.graphs(module)
    wanted: list[nn.WeightOp | nn.InputOp] = [*graphs[MAIN].all(nn.WeightOp)]
    if PREPARE in graphs:
        prepared = {op.named: op.source for op in graphs[PREPARE].all(nn.OutputOp)}
        wanted = [op for op in wanted if prepared.get(op.named) != op.spec] + [*graphs[PREPARE].all(nn.InputOp)]
    found = {}
    for op in wanted:
        array, storage = weights.get(op.named), op.spec.element.storage
        if array is None:
            raise LowfpError(f"the weight {op.named!r} is not in {weights_name}")
        is_codes = array.dtype.itemsize == 1 and isinstance(op.spec.element, Format)
        if array.shape != op.spec.shape or not (array.dtype == storage or is_codes):
            raise LowfpError(
                f"the weight {op.named!r} is {array.dtype}{list(array.shape)} in {weights_name}, "
                f"but {op.spec} in the IR"
            )
        found[op.named] = array.view(storage)
    return Program(module, found)
