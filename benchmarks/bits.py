"""KL against bytes: lowfp's fitted mixes, exported as GGUF, beside llama.cpp's own files with an importance matrix.

Both sides calibrate on one text, are judged on another, and are run by llama.cpp.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf
import llama_cpp_files
import numpy as np
from checkpoints import GRANITE
from fitting_texts import calibration, held_out_divergence
from matplotlib import ticker
from matplotlib.figure import Figure
from tabulate import tabulate

import lowfp_compiler as lowfp
from lowfp_compiler.cli.main import main as command
from lowfp_compiler.recipes.recipe_file import to_json
from lowfp_compiler.tuning.constraints import CONSTRAINTS, usual_candidates, with_fit
from lowfp_compiler.tuning.result import recipe_of
from lowfp_compiler.tuning.sensitivity import Layers
from lowfp_compiler.tuning.size import plan_for_size
from lowfp_compiler.tuning.study import halves, open_subject

KINDS = ("Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M")


class Row(NamedTuple):
    kind: str
    their_bytes: int
    their_divergence: float
    our_bytes: int
    our_divergence: float
    in_lowfp: float


def tuned_recipes(source, paths, threads):
    """What `lowfp tune --for gguf --fit --bits B` chooses for the size of each file, without its check of each."""
    search, _ = halves(open_subject(source, calibration(source, threads), threads, None, fits=True))
    layers = Layers(search, with_fit(usual_candidates("gguf", minimizes_time=False)), CONSTRAINTS["gguf"])
    for path in paths:
        narrow = sum(each.n_bytes for each in gguf.GGUFReader(path).tensors if each.tensor_type.name != "F32")
        plan = plan_for_size(layers, 8 * (narrow + layers.other_bytes) / layers.parameters)
        yield to_json(recipe_of(plan, layers.candidates))


def compared(source, kind, theirs, recipe, threads):
    with tempfile.TemporaryDirectory() as folder:
        for number, ids in enumerate(calibration(source, threads)):
            np.save(Path(folder, f"{number:03}.npy"), ids)
        ours = Path(folder, "ours.gguf")
        words = "export", source, "--recipe", recipe, "--calibration", folder, "--threads", threads, "-o", ours
        command(list(map(str, words)), standalone_mode=False)
        sizes = [path.stat().st_size for path in (theirs, ours)]
        errors = [llama_cpp_files.divergence(source, path, threads) for path in (theirs, ours)]
        in_lowfp = held_out_divergence(source, lowfp.compile_lm(ours, "+int8", threads).logits, threads)
    return Row(kind, sizes[0], errors[0], sizes[1], errors[1], in_lowfp)


def draw(rows, title, path):
    axes = (figure := Figure((6, 4), layout="constrained")).add_subplot()
    theirs = [row.their_bytes / 1e6 for row in rows], [row.their_divergence for row in rows]
    axes.plot(*theirs, "s-", color="#c4500a", label="llama.cpp, with an importance matrix")
    ours = [row.our_bytes / 1e6 for row in rows], [row.our_divergence for row in rows]
    axes.plot(*ours, "o-", color="#0b62a4", label="lowfp tune --for gguf --fit")
    for row, *point in zip(rows, *theirs, strict=True):
        axes.annotate(row.kind, point, (6, 4), textcoords="offset points", color="#c4500a")
    axes.set(title=title, xlabel="File (MB)", ylabel="KL divergence", yscale="log", xmargin=0.15, ymargin=0.1)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama-imatrix and llama-quantize")
    parser.add_argument("--model", default=GRANITE, help="its widths should be multiples of 256")
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    parser.add_argument("--recipe", help="use this, and do not tune")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    source, kinds, threads = arguments.model, arguments.kinds, arguments.threads
    paths = [llama_cpp_files.quantized(source, kind, arguments.llama_cpp, threads) for kind in kinds]
    recipes = [arguments.recipe] * len(kinds) if arguments.recipe else list(tuned_recipes(source, paths, threads))
    rows = []
    for each in zip(kinds, paths, recipes, strict=True):
        rows.append(compared(source, *each, threads))
        print(rows[-1], flush=True)
    table = [(kind, a / 1e6, x, b / 1e6, y, y / x, own) for kind, a, x, b, y, own in rows]
    headers = "llama.cpp's", "MB", "KL", "Ours, MB", "KL", "Ours over theirs", "Ours in lowfp"
    print(tabulate(table, headers, "github", floatfmt=("", ".1f", ".4f", ".1f", ".4f", ".2f", ".4f")))
    if arguments.chart:
        draw(rows, source.rpartition("/")[2], arguments.chart)


if __name__ == "__main__":
    main()
