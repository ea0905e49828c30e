"""The ways out to other tools: Q/DQ ONNX, and a block-FP8 safetensors checkpoint."""

import json
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes

from lowfp_compiler.api.arrays import quantize
from lowfp_compiler.dialects import lowfp
from lowfp_compiler.dialects.program import Program
from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.files import atomic_write, parse_json
from lowfp_compiler.formats.catalog import E4M3, element_of
from lowfp_compiler.formats.recipe import Quantizer, Recipe
from lowfp_compiler.formats.wide import Wide
from lowfp_compiler.frontends.llama.checkpoint import WEIGHTS, read_checkpoint
from lowfp_compiler.frontends.llama.decoder import EMBEDDING, HEAD, Decoder
from lowfp_compiler.frontends.tensor_file import write_tensors
from lowfp_compiler.passes.check_weights import check_values
from lowfp_compiler.passes.expand_quantize import with_given_scales
from lowfp_compiler.passes.rewriting import sweep, tidy

# Protocol buffers end at 2 GiB.
LARGEST_INLINE_BYTES = 2**31 - 2**26


def export_onnx(frozen: Program, path: Path) -> None:
    import onnx

    from lowfp_compiler.frontends.onnx.export import Exporter

    # QuantizeLinear derives no scale, so the graph does.
    sweep(frozen.main, lowfp.QuantizeOp, with_given_scales)
    tidy(frozen.main)
    model = Exporter(frozen).model()
    is_large = sum(array.nbytes for array in frozen.used_weights().values()) > LARGEST_INLINE_BYTES
    # Nothing reaches `path` until the checker has passed it.
    with file_errors("write", path), TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        onnx.save_model(model, draft, "protobuf", save_as_external_data=is_large, location=f"{path.name}.data")
        try:
            onnx.checker.check_model(draft, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise LowfpError(f"ONNX cannot express this graph: {error}") from error
        for written in sorted(Path(drafts).iterdir(), reverse=True):
            written.replace(path.with_name(written.name))


def export_checkpoint(source: str | PathLike[str], recipe: Recipe, folder: Path, threads: int | None) -> None:
    """Writes DeepSeek's layout: E4M3 weights, and a `weight_scale_inv` for each block."""
    how = recipe.weights
    if how is None or how.block is None or None in how.block or how != Quantizer(E4M3, how.block):
        raise LowfpError("a block-FP8 checkpoint holds plain e4m3 in 2-D blocks; use the recipe e4m3-block")
    with file_errors("write", folder):
        if folder.exists() and any(folder.iterdir()):
            raise LowfpError(f"{folder} is not empty; export to a new folder")
    checkpoint = read_checkpoint(source)
    Decoder(checkpoint, recipe).program()

    tensors, left_wide = dict(checkpoint.tensors), [HEAD]
    for name, array in checkpoint.tensors.items():
        layer, stored = name.removesuffix(".weight"), element_of(array.dtype)
        if not (isinstance(stored, Wide) and stored.is_float):
            raise LowfpError(f"{name!r} is quantized already; export from the original checkpoint")
        override = recipe.override_for([layer, name])
        if array.ndim != 2 or (layer in (EMBEDDING, HEAD) and not (override and override.weights)):
            continue
        if override and override.weights is None:
            left_wide.append(layer)
            continue
        if (override and override.weights != how) or layer in (EMBEDDING, HEAD):
            raise LowfpError(
                f"{layer!r}: this layout has one format for all quantized layers, and a wide embedding and head"
            )
        check_values(f"the weight {name!r}", array, stored, finite=True)
        quantized = quantize(array, E4M3, how.block[::-1], threads=threads)
        tensors |= {name: quantized.codes.view(ml_dtypes.float8_e4m3fn), f"{layer}.weight_scale_inv": quantized.scales}

    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    settings = {"weight_block_size": how.block[::-1], "modules_to_not_convert": left_wide}
    config = parse_json(checkpoint.texts["config.json"], "config.json") | {
        "quantization_config": quantization | settings
    }
    with file_errors("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})
        for name, text in (checkpoint.texts | {"config.json": json.dumps(config, indent=2)}).items():
            with atomic_write(folder / name) as file:
                file.write(text.encode())
