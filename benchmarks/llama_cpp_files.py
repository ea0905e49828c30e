"""llama.cpp's files of a published model, made by its own programs with an importance matrix, and their errors."""

import subprocess
from contextlib import closing

import llama_cpp
from fitting_texts import WINDOW, calibration, held_out_divergence, tokenizer
from store import kept

from lowfp_compiler.cli.main import main


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def unquantized(source):
    def write(path):
        main(["export", source, "--recipe", "none", "-o", str(path)], standalone_mode=False)

    return kept("bf16.gguf", write, source)


def importance_matrix(source, programs, threads):
    def write(path):
        sequences, decode, text = calibration(source, threads), tokenizer(source).decode, path.with_name("text.txt")
        text.write_text("".join(decode(ids, skip_special_tokens=False) for ids in sequences), "utf-8")
        settings = "-t", threads, "-c", len(sequences[0]), "--no-ppl", "--parse-special"
        _run(programs / "llama-imatrix", "-m", unquantized(source), "-f", text, "-o", path, *settings)

    return kept("imatrix.gguf", write, source)


def quantized(source, kind, programs, threads):
    """The path of a file of a kind such as Q4_K_M. `programs` is the folder that has llama-quantize."""

    def write(path):
        matrix = importance_matrix(source, programs, threads)
        _run(programs / "llama-quantize", "--imatrix", matrix, unquantized(source), path, kind, threads)

    return kept(f"imatrix-{kind}.gguf", write, source)


def divergence(source, path, threads):
    """Of a GGUF file, as llama.cpp runs it."""
    settings = {"n_ctx": WINDOW, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    with closing(llama_cpp.Llama(str(path), logits_all=True, verbose=False, **settings)) as llama:

        def logits_of(ids):
            llama.reset()
            llama.eval(ids)
            return llama.scores[: len(ids)]

        return held_out_divergence(source, logits_of, threads)
