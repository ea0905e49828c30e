"""Granite's experts on two ranks: the tokens on a full wire, and the divergence and bytes on a narrow one."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import checkpoints
import numpy as np
from divergence import mean_divergence
from tabulate import tabulate

import lowfp_compiler as lowfp

RECIPE, WIRES, TEXT, PROMPT, DECODED = "e4m3-block", ("full", "e4m3"), 512, 32, 48


def results(ranks=None):
    lm = lowfp.compile_lm(checkpoints.GRANITE, RECIPE, ranks=ranks, expert_parallel=bool(ranks))
    ids = checkpoints.prose_ids(checkpoints.GRANITE)[:TEXT]
    before = ranks.bytes_sent if ranks else 0
    logits = lm.logits(ids)
    sent = sum(ranks.group.gather(ranks.bytes_sent - before)) if ranks else 0
    return logits, list(lm.generate(ids[:PROMPT], DECODED, ())), sent / len(ids), lm.model.weight_bytes


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results")
        subprocess.run(
            [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, __file__, path], check=True
        )
        by_wire = pickle.loads(path.read_bytes())
    whole, tokens, _, whole_bytes = results()
    rows = []
    for wire, (logits, generated, sent, held) in by_wire.items():
        same = np.array_equal(logits, whole), generated == tokens
        rows.append([wire, *same, f"{mean_divergence(whole, logits):.2g}", f"{sent:,.0f}", f"{held / whole_bytes:.1%}"])
    headers = ["Wire", "Same bits", "Same tokens", "KL", "Bytes a token, from both", "Weights on rank 0"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


def one_rank(path):
    by_wire = {wire: results(lowfp.Ranks(wire)) for wire in WIRES}
    if not lowfp.Ranks().rank:
        path.write_bytes(pickle.dumps(by_wire))


if __name__ == "__main__":
    one_rank(Path(sys.argv[1])) if sys.argv[1:] else main()
