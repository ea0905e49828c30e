"""What four-bit weights cost in accuracy, rounded to nearest and fitted, beside llama.cpp's own files.

The error is measured on a page of prose that no fit sees. A fit that is in the cache is not timed again.
"""

import argparse
import tempfile
import time
import warnings
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from checkpoints import GRANITE, PROSE, SMOLLM, prose_ids
from divergence import TOKENS, mean_divergence
from growth import MINILM
from tabulate import tabulate

import lowfp_compiler as lowfp
from lowfp_compiler.model.data import Data

FORMATS = ("nvfp4", "int4", "mxfp4")


def timed(compile, *arguments, **options):
    started = time.perf_counter()
    return compile(*arguments, **options), time.perf_counter() - started


def llama_cpp_rows(source, ids, wide):
    import llama_cpp
    from gguf_files import quantized_gguf

    for kind in ("Q4_0", "Q4_K_M"):
        path = quantized_gguf(source, kind)
        with closing(
            llama_cpp.Llama(str(path), n_ctx=TOKENS, logits_all=True, flash_attn=True, verbose=False)
        ) as llama:
            llama.eval(ids)
            yield f"llama.cpp {kind}", "", mean_divergence(wide, llama.scores[: len(ids)]), path.stat().st_size / 1e6


def language_model(source, texts, suffixes, threads):
    ids = prose_ids(source)[:TOKENS]
    wide = lowfp.compile_lm(source, threads=threads).logits(ids)
    yield from llama_cpp_rows(source, ids, wide)
    for format in FORMATS:
        fits = [(f"{format}{suffix}+fit", name) for name in texts for suffix in suffixes]
        for recipe, name in [(format, ""), *fits]:
            lm, seconds = timed(lowfp.compile_lm, source, recipe, threads, calibration=texts.get(name))
            yield recipe, name, mean_divergence(wide, lm.logits(ids)), lm.model.weight_bytes / 1e6, seconds


def encoder(help_text, threads):
    wide = lowfp.compile(MINILM, threads=threads)
    feeds = Data(PROSE, MINILM).feeds(wide.executable.signature, {})

    def outputs(model):
        return np.concatenate([model(**feed).reshape(-1) for feed in feeds])

    for recipe in (f"{format}{suffix}" for format in FORMATS for suffix in ("", "+fit")):
        model, seconds = timed(lowfp.compile, MINILM, recipe, threads, calibration=help_text if "+" in recipe else None)
        error = np.linalg.norm(outputs(model) - outputs(wide)) / np.linalg.norm(outputs(wide))
        yield recipe, "help text" * ("+" in recipe), error, model.weight_bytes / 1e6, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm", "minilm"], help="smollm, minilm or granite")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", r"\+fit has no calibration data")
    with tempfile.TemporaryDirectory() as folder:
        (help_text := Path(folder, "help.txt")).write_text("\n".join(topics.values()), encoding="utf-8")
        texts = {"help text": help_text}
        suites = {
            "smollm": language_model(SMOLLM, texts | {"its own text": None}, ("", "+int8"), arguments.threads),
            "granite": language_model(GRANITE, texts, ("",), arguments.threads),
            "minilm": encoder(help_text, arguments.threads),
        }
        for name in arguments.models:
            rows = [print(name, *row, flush=True) or row for row in suites[name]]
            headers = ["Recipe", "Calibration", "Error" if name == "minilm" else "KL", "MB", "Compile, s"]
            print(tabulate(rows, headers, "github", floatfmt=("", "", ".3f", ".0f", ".0f")), flush=True)


if __name__ == "__main__":
    main()
