"""`lowfp compile`, `run`, `ir` and `verify`."""

import time
from pathlib import Path
from typing import Any

import click

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import echo_json, echo_result, echo_verdict, feeds_or_sample, open_model
from lowfp_compiler.errors import LowfpError, choose, file_errors


@click.command("compile")
@options.model
@options.fixed_size
@options.output("Save the model as one .lowfp file.")
@options.json
def compile_(output: Path | None, **how: Any) -> None:
    """Compile a model into the cache, and perhaps save it."""
    if output and output.suffix.lower() != ".lowfp":
        raise LowfpError(f"a saved model is a .lowfp file, so it cannot be {output}; `lowfp export` writes other kinds")
    started = time.perf_counter()
    model = open_model(**how)
    compilation = model.compilation
    figures = {
        "target": compilation.target.cpu,
        "seconds": round(time.perf_counter() - started, 2),
        "from_cache": compilation.from_cache,
        "inputs": list(map(str, model.inputs)),
        "outputs": list(map(str, model.outputs)),
        "weight_bytes": model.weight_bytes if compilation.target.runs_here else None,
    }
    outcome = "Loaded from the cache" if compilation.from_cache else "Compiled"
    lines = [f"{outcome} for {figures['target']} in {figures['seconds']} s"]
    lines += [f"  input   {port}" for port in model.inputs] + [f"  output  {port}" for port in model.outputs]
    if compilation.target.runs_here:
        lines.append(f"  weights {model.weight_bytes / 1e6:.3g} MB")
    if output:
        model.save(output)
        lines.append(f"Saved {output}")
    echo_result(figures, *lines)


@click.command()
@options.model
@options.fixed_size
@options.inputs
@options.parallel
@options.output("Write the outputs to an .npz file, or the only one to an .npy.")
@options.json
def run(files: tuple[str, ...], output: Path | None, **how: Any) -> None:
    """Run a model. INPUTS are an .npz file, or .npy files in order or as NAME=FILE."""
    from lowfp_compiler.cli.feeds import read_feeds, write_outputs

    model = open_model(**how)
    outputs = model.run(read_feeds(model, files))
    if output and not model.group.rank:
        write_outputs(outputs, output)
    if options.wants_json():
        values = {name: {} if output else {"values": array.tolist()} for name, array in outputs.items()}
        echo_json({name: {"dtype": str(x.dtype), "shape": x.shape, **values[name]} for name, x in outputs.items()})
    else:
        for name, array in outputs.items():
            click.echo(f"{name}: {array.dtype}{list(array.shape)}" + ("" if output else f"\n{array}"))


@click.command()
@options.model
@options.fixed_size
@options.train
@options.parallel
@click.option("--after", metavar="STAGE", help="The stage to print. Without it, the stages are listed.")
@click.option("--diff", is_flag=False, flag_value="", metavar="[STAGE]", help="Print what a stage changes.")
@options.output("Write a file; for .mlir, with its weights beside it.")
@options.json
def ir(after: str | None, diff: str | None, output: Path | None, **how: Any) -> None:
    """List the stages, print one, or show the diff that a pass makes."""
    from lowfp_compiler.files.writing import atomic_write, check_suffix

    model = open_model(**how, lazy=True)
    if model.group.rank:
        return None
    stages = model.stages
    if after is None and diff is None and output is None:
        return echo_result(stages, *stages)
    if diff == "" and after is None:
        raise LowfpError("say which stage to compare with the one before it: --diff STAGE")
    stage = choose("stage", diff or after or model.readable_stage, stages)
    if output and output.suffix.lower() == ".mlir":
        if diff is None and stage in stages[:-2]:
            return model.save_ir(output, stage)
        what = stage if diff is None else "a diff"
        raise LowfpError(f"{what} is not IR that compiles; choose another suffix than .mlir")
    text = model.ir(stage)
    if diff is not None:
        if stage not in stages[1:-2]:
            raise LowfpError(f"{stage} is not a pass over the IR, so it has no diff")
        (text,) = model.compilation.diffs([stage])
    if output is None:
        return click.echo(text, nl=False)
    check_suffix(output, "this text", ".txt")
    with file_errors("write", output), atomic_write(output) as file:
        file.write(text.encode())
    return None


@click.command()
@options.model
@options.inputs
@options.size
@options.train
@options.parallel
@click.option("--full", is_flag=True, help="Check every element of large matmuls, rather than a sample.")
@options.json
def verify(files: tuple[str, ...], sizes: tuple[str, ...], full: bool, **how: Any) -> None:
    """Check compiled code against the interpreter, on INPUTS or on seeded ones."""
    model = open_model(**how, lazy=True)
    echo_verdict(model.verify(feeds_or_sample(model, files, sizes), full))
