"""The jobs of ranks/test_ranks.py. Each runs under mpiexec, and again as interpreted ranks where it can."""

import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
from helpers import mlp, normal
from kept_objects import kept

import lowfp_compiler as lowfp
from lowfp_compiler import Quantizer, Recipe
from lowfp_compiler.codegen import native
from lowfp_compiler.lm.feeds import decoder_feeds

WIRES = [
    "full",
    "bf16",
    "e4m3",
    "e5m2,block=48,scale-type=f32,saturate=false",
    "hif8,block=32,scale-type=e8m0",
    "int8,block=7,scale-type=f16,scales=shared",
]
MLP_CASES = [(None, "full"), ("e4m3+act", "e4m3,block=32"), ("nvfp4+act", "e4m3,scales=shared")]
LM_CASES = [(None, "full"), (Recipe(Quantizer("e4m3", (32, 32)), "e4m3", kv_cache="e4m3"), "e4m3")]
LM_CASES += [("int8+int8+attn", "e4m3")]
IDS = np.arange(5, 200, 17)


def values(rank, *shape):
    """Magnitudes far apart, a block of zeros, and on rank 1 what is not finite."""
    x = normal(*shape, seed=rank) * np.exp2(4 * normal(*shape, seed=rank + 9))
    x.flat[130:300] = 0
    x.flat[500:502] = [np.inf, np.nan] if rank == 1 else 1
    return x


def collectives(ranks):
    rank, size = ranks.rank, ranks.size
    sends = [(rank + 2 * to) % 3 for to in range(size)]
    results, before = [], ranks.bytes_sent
    for columns in (261, 1, 0):
        results += [
            ranks.all_reduce(values(rank, 40, columns)),
            ranks.reduce_scatter(values(rank, 5, columns), [0, 5 - size + 2, *[1] * (size - 2)]),
            ranks.reduce_scatter(values(rank, size - 1, columns)),
            ranks.all_gather(values(rank, 3 * rank, columns)),
            *map(np.asarray, ranks.all_to_all(values(rank, sum(sends), columns), sends)),
        ]
    if ranks.wire.format in ("full", "int8"):
        results += [ranks.all_reduce(values(rank, 700), "max"), ranks.all_reduce(np.arange(9) * rank)]
    return [*results, np.array(ranks.bytes_sent - before)]


def sharded_mlp():
    return mlp(k=90, hidden=83, n=140)


def mlp_feeds():
    return [{"x": normal(rows, 90)} for rows in (1, 29, 0)]


def classifier():
    graph = lowfp.Graph()
    hidden = graph.relu(graph.input("x", ["n", 20]) @ graph.weight("w1", normal(20, 33) / 4))
    graph.output("y", hidden @ graph.weight("w2", normal(33, 5) / 4))
    return graph


def batch(step, rows=slice(None)):
    x = normal(24, 20, seed=step)[rows]
    return {"x": x, "labels": x[:, :5].argmax(1)}


def own_rows(ranks):
    """Uneven parts of a batch. With three ranks or more, rank 2 has none."""
    cuts = [0, 7, *[24] * ranks.size]
    return slice(cuts[ranks.rank], cuts[ranks.rank + 1])


def everything(folder):
    found = {"collectives": {wire: collectives(lowfp.Ranks(wire)) for wire in WIRES}, "mlp": [], "lm": []}
    for recipe, wire in MLP_CASES:
        model = lowfp.compile(sharded_mlp(), recipe, threads=2, ranks=lowfp.Ranks(wire))
        report = model.verify(mlp_feeds()[1])
        found["mlp"].append({"y": [model(**feeds) for feeds in mlp_feeds()], "ok": report.ok, "report": str(report)})
    found["from cache"] = lowfp.compile(sharded_mlp(), recipe, ranks=lowfp.Ranks(wire)).compilation.from_cache

    for recipe, wire in LM_CASES:
        ranks = lowfp.Ranks(wire)
        lm = lowfp.compile_lm(folder / "lm", recipe, ranks=ranks)
        before, logits = ranks.bytes_sent, lm.logits(IDS)
        sent, session, report = ranks.bytes_sent - before, lm.session(), lm.verify()
        decoded = np.concatenate([session.feed([token]) for token in IDS])
        sampled = list(lm.generate(IDS, 8, (), temperature=2))
        many = list(lm.generate_many([IDS[:2], IDS], 4, ()))
        found["lm"].append(
            {
                "logits": logits,
                "decoded": decoded,
                "sent": sent,
                "sampled": sampled,
                "many": ([token for index, token in many if index == 0], list(lm.generate(IDS[:2], 4, ()))),
                "ok": report.ok,
                "report": str(report),
            }
        )

    ranks = lowfp.Ranks("e4m3")
    before = ranks.bytes_sent
    ranks.all_reduce(normal(32 * 3968))
    found["sent"] = ranks.bytes_sent - before

    wide = lowfp.Trainer(classifier(), ranks=lowfp.Ranks())
    found["gradients"], found["loss"] = wide.gradients(feeds := batch(0, own_rows(ranks))), wide.step(feeds).loss
    trainer, path = (
        lowfp.Trainer(classifier(), recipe="fp8", optimizer=lowfp.AdamW(0.02), ranks=ranks),
        folder / f"{ranks.rank}.lowfp",
    )
    found["losses"] = [trainer.step(batch(step, own_rows(ranks))).loss for step in range(60)]
    found["step ok"] = trainer.verify(feeds).ok
    trainer.save(path)
    resumed = lowfp.Trainer.resume(path, ranks=ranks)
    for each in (trainer, resumed):
        each.step(feeds)
    return found | {"weights": trainer.weights, "resumed weights": resumed.weights}


def interpreted_lm(folder, recipe):
    return lambda ranks: lowfp.interpret(folder / "lm", decoder_feeds(IDS), recipe, ranks=ranks)["logits"]


def disagreements(folder):
    """Each is caught on both ranks, which then go on."""
    ranks = lowfp.Ranks()
    pick, x = (lambda *options: options[ranks.rank]), normal(4, 90)
    model = lowfp.compile(sharded_mlp(), ranks=ranks)
    other = mlp(k=90, hidden=83, n=140)
    other.graph.initializer[0].raw_data = bytes(4) + other.graph.initializer[0].raw_data[4:]
    attempts = {
        "format": lambda: lowfp.Ranks(pick("e4m3", "e4m3fnuz")),
        "block": lambda: lowfp.Ranks(pick("e4m3", "e4m3,block=64")),
        "overflow": lambda: lowfp.Ranks(pick("e4m3", "e4m3,saturate=false")),
        "bad wire": lambda: lowfp.Ranks(pick("e4m3", "e9m9")),
        "shape": lambda: ranks.all_reduce(pick(x, x[:2])),
        "call": lambda: pick(ranks.all_reduce, ranks.all_gather)(x),
        "counts": lambda: ranks.all_to_all(x, pick([2, 2], [2, 3])),
        "recipe": lambda: lowfp.compile(sharded_mlp(), pick("e4m3", "hif8"), ranks=ranks),
        "weights": lambda: lowfp.compile(pick(sharded_mlp(), other), ranks=ranks),
        "file": lambda: lowfp.compile(pick(sharded_mlp(), folder / "missing.onnx"), ranks=ranks),
        "input": lambda: model(pick(x, x + 1)),
        "bad input": lambda: model(pick(x, "text")),
    }
    messages = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except lowfp.LowfpError as error:
            messages[name] = str(error)
    return messages | {"afterwards": ranks.all_reduce(np.array([1]))}


def smollm(folder):
    name, (prompt, text) = "hf:HuggingFaceTB/SmolLM2-135M-Instruct", pickle.loads((folder / "ids").read_bytes())
    lm = lowfp.compile_lm(name, ranks=lowfp.Ranks())
    narrow = lowfp.compile_lm(name, ranks=lowfp.Ranks("e4m3")).logits(text)
    return {"tokens": list(lm.generate(prompt, 48, ())), "bytes": lm.model.weight_bytes, "logits": narrow}


def one_rank_ends(how):
    ranks = lowfp.Ranks()
    model = lowfp.compile(sharded_mlp(), ranks=ranks)
    if ranks.rank == 1:
        if how == "raises":
            raise RuntimeError("a fault in the user's own code")
        sys.exit(0) if how == "exits" else os.kill(os.getpid(), getattr(signal, how))
    model(normal(1, 90))
    print("went on")


if __name__ == "__main__":
    job, argument = sys.argv[1:]
    native._object = kept(native._object)
    if job == "one_rank_ends":
        one_rank_ends(argument)
    else:
        result = globals()[job](Path(argument))
        Path(argument, f"{lowfp.Ranks().rank}.pickle").write_bytes(pickle.dumps(result))
