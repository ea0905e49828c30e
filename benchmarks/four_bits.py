"""What narrow weights cost in accuracy: rounded to nearest, fitted, and fitted after a rotation.

The error is measured on text that no fit sees.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from checkpoints import GRANITE, PROSE, SMOLLM
from fitting_texts import calibration, held_out_divergence
from growth import MINILM
from tabulate import tabulate

import lowfp_compiler as lowfp
from lowfp_compiler.model.data import Data

FORMATS = ("hif4", "mxfp4", "int3")
SUFFIXES = ("", "+fit", "+rot+fit")


def language_model(source, threads):
    def measured(recipe):
        data = calibration(source, threads) if "+fit" in recipe else None
        lm = lowfp.compile_lm(source, recipe, threads, calibration=data)
        return lm.model.weight_bytes, held_out_divergence(source, lm.logits, threads)

    return measured


def encoder(help_text, threads):
    wide = lowfp.compile(MINILM, threads=threads)
    feeds = Data(PROSE, MINILM).feeds(wide.executable.signature, {})

    def outputs(model):
        return np.concatenate([model(**feed).reshape(-1) for feed in feeds])

    def measured(recipe):
        model = lowfp.compile(MINILM, recipe, threads, calibration=help_text if "+fit" in recipe else None)
        return model.weight_bytes, np.linalg.norm(outputs(model) - outputs(wide)) / np.linalg.norm(outputs(wide))

    return measured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm", "minilm"], help="smollm, minilm or granite")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (help_text := Path(folder, "help.txt")).write_text("\n".join(topics.values()), encoding="utf-8")
        for name in arguments.models:
            source, rows = {"smollm": SMOLLM, "granite": GRANITE}.get(name), []
            measured = language_model(source, arguments.threads) if source else encoder(help_text, arguments.threads)
            for format in arguments.formats:
                sizes, errors = zip(*(measured(format + suffix) for suffix in SUFFIXES), strict=True)
                rows.append((format, sizes[0] / 1e6, *errors))
                print(*rows[-1], flush=True)
            headers = name, "MB", "Nearest", *SUFFIXES[1:]
            print(tabulate(rows, headers, "github", floatfmt=("", ".0f", ".3f", ".3f", ".3f")), flush=True)


if __name__ == "__main__":
    main()
