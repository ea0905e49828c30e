"""The text that fits and importance matrices are made on, and the other text that they are judged on."""

import json
from importlib.resources import files
from pydoc_data.topics import topics

import numpy as np
from checkpoints import PROSE
from divergence import mean_divergence
from store import kept

import lowfp_compiler as lowfp
from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
from lowfp_compiler.lm.generation.own_text import own_text
from lowfp_compiler.lm.text.tokenizer import Text
from lowfp_compiler.model.sources import open_source

WINDOW = 512


def tokenizer(source):
    return Text(read_checkpoint(source).texts)


def calibration(source, threads):
    """The token ids that `+fit` writes for itself when it is given none."""

    def write(path):
        opened, metadata = open_source(source, lowfp.Recipe())
        path.write_text(json.dumps([ids.tolist() for ids in own_text(opened.program(), metadata.texts, threads)]))

    return json.loads(kept("own-text.json", write, source).read_text())


def held_out(source):
    """4,608 tokens: a window of prose, four of Python's help pages and four of scikit-learn's notes on data sets."""
    notes = sorted((files("sklearn.datasets") / "descr").glob("*.rst"))
    texts = {PROSE.read_text(encoding="utf-8"): 1, "\n".join(topics.values()): 4}
    texts["\n".join(each.read_text(encoding="utf-8") for each in notes)] = 4
    encode, windows = tokenizer(source).encode, []
    for text, count in texts.items():
        ids = list(map(int, encode(text)))
        windows += [ids[number * (len(ids) // count) :][:WINDOW] for number in range(count)]
    return windows


def held_out_divergence(source, logits_of, threads):
    """The mean KL from the unquantized model. `logits_of` takes a window of ids."""
    windows = held_out(source)

    def write(path):
        np.save(path, np.stack(list(map(lowfp.compile_lm(source, threads=threads).logits, windows))))

    references = np.load(kept("held-out-logits.npy", write, source, windows), mmap_mode="r")
    return float(
        np.mean([mean_divergence(wide, logits_of(ids)) for wide, ids in zip(references, windows, strict=True)])
    )
