"""Several ranks, under a real mpiexec, against the interpreter's ranks in this process."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import rank_jobs as jobs
from checkpoints import random_checkpoint, write_checkpoint
from helpers import assert_same_bits, figures, log_softmax, matmul_model, normal, onnx_model, relative_error
from models import PROSE, SMOLLM

import lowfp_compiler as lowfp
from lowfp_compiler.api.model import Model
from lowfp_compiler.dialects import lowfp as dialect
from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.collectives import ToWireOp
from lowfp_compiler.interpreter.run import Interpreter
from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.model.sources import open_source
from lowfp_compiler.passes.pipeline import PassOptions, advance
from lowfp_compiler.performance import traffic
from lowfp_compiler.recipes.recipe_file import to_json
from lowfp_compiler.recipes.wire import find_wire

BIN = Path(sys.executable).parent


def mpiexec(count, *command):
    line = [BIN / "mpiexec", "-n", count, *command]
    return subprocess.run(list(map(str, line)), capture_output=True, text=True, timeout=900, stdin=subprocess.DEVNULL)


def run_job(count, job, folder):
    done = mpiexec(count, sys.executable, jobs.__file__, job, folder)
    assert done.returncode == 0, done.stderr
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(count)]


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(f"{n} ranks")) for n in (2, 3, 4)]
)
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_checkpoint(folder / "lm", *random_checkpoint("qwen2", num_key_value_heads=2, num_hidden_layers=1))
    return folder, run_job(request.param, "everything", folder)


@pytest.mark.mpi
@pytest.mark.parametrize("wire", jobs.WIRES)
def test_collectives_equal_the_interpreters(job, wire):
    _, found = job
    for ours, expected in zip(found, lowfp.interpret_ranks(len(found), jobs.collectives, wire), strict=True):
        for array, wanted in zip(ours["collectives"][wire], expected, strict=True):
            assert_same_bits(array, wanted)
        assert_same_bits(ours["collectives"][wire][0], found[0]["collectives"][wire][0])


@pytest.mark.mpi
@pytest.mark.parametrize("case", range(len(jobs.MLP_CASES)))
def test_a_sharded_mlp(job, case):
    (_, found), (recipe, wire) = job, jobs.MLP_CASES[case]
    for number, feeds in enumerate(jobs.mlp_feeds()):
        expected = lowfp.interpret_ranks(
            len(found), lambda ranks, feeds=feeds: lowfp.interpret(jobs.sharded_mlp(), feeds, recipe, ranks=ranks), wire
        )
        for ours in found:
            assert_same_bits(ours["mlp"][case]["y"][number], expected[0]["y"])
    whole = lowfp.interpret(jobs.sharded_mlp(), jobs.mlp_feeds()[1], recipe)["y"]
    assert relative_error(found[0]["mlp"][case]["y"][1], whole) < (1e-6 if wire == "full" else 0.05)
    assert found[0]["mlp"][case]["ok"] and found[0]["from cache"], found[0]["mlp"][case]["report"]


@pytest.mark.mpi
@pytest.mark.parametrize("case", range(len(jobs.LM_CASES)))
def test_a_sharded_decoder(job, case):
    (folder, found), (recipe, wire) = job, jobs.LM_CASES[case]
    expected = lowfp.interpret_ranks(len(found), jobs.interpreted_lm(folder, recipe), wire)[0]
    whole = Model(folder / "lm", CompileSettings(recipe), 1, lazy=True).compilation
    predicted = traffic.of_model(
        whole, {"tokens": len(jobs.IDS), "sequences": 1}, len(found), find_wire(wire)
    ).bytes_sent
    for ours in (each["lm"][case] for each in found):
        assert_same_bits(ours["logits"], expected)
        assert_same_bits(ours["decoded"], expected)
        assert ours["ok"], ours["report"]
        assert ours["many"][0] == ours["many"][1]
        assert (ours["sampled"], ours["sent"]) == (found[0]["lm"][case]["sampled"], predicted)
    if wire == "full":
        assert relative_error(expected, jobs.interpreted_lm(folder, recipe)(None)) < 1e-5


@pytest.mark.mpi
def test_the_bytes_sent_are_those_predicted(job):
    _, found = job
    predicted = figures(f"datapath --ranks {len(found)}")["traffic"]
    assert {ours["sent"] for ours in found} == {predicted["bytes_sent"]} == {(len(found) - 1) * 32 * 31 * 130}
    assert round(predicted["bfloat16_bytes"] / predicted["bytes_sent"], 2) == 1.97


@pytest.mark.mpi
def test_data_parallel_training(job):
    (_, found), alone = job, lowfp.Trainer(jobs.classifier())
    for name, gradient in alone.gradients(jobs.batch(0)).items():
        assert relative_error(found[0]["gradients"][name], gradient) < 1e-6
        for ours in found:
            assert_same_bits(ours["weights"][name], found[0]["weights"][name])
            assert_same_bits(ours["resumed weights"][name], ours["weights"][name])
    assert found[0]["loss"] == pytest.approx(alone.step(jobs.batch(0)).loss, rel=1e-6)
    assert np.mean(found[0]["losses"][-10:]) < found[0]["losses"][0] / 3 and found[0]["step ok"]


@pytest.mark.mpi
def test_a_difference_stops_every_rank_and_is_named(tmp_path):
    causes = {
        "format": "format: rank 0 has e4m3, and rank 1 has e4m3fnuz",
        "block": "block: rank 0 has 128, and rank 1 has 64",
        "overflow": "saturate: rank 0 has True, and rank 1 has False",
        "bad wire": "unknown format 'e9m9'",
        "shape": "rank 1 has float32[2, 90]",
        "call": "rank 1 has all_gather",
        "counts": "add up to the 4 rows",
        "recipe": "disagree on the recipe",
        "weights": "the weight 'w1'",
        "file": "missing.onnx",
        "input": "disagree on input 'x'",
        "bad input": "must be float32",
    }
    for messages in run_job(2, "disagreements", tmp_path):
        assert messages.pop("afterwards") == 2 and messages.keys() == causes.keys()
        for name, cause in causes.items():
            assert cause in messages[name]


@pytest.mark.mpi
@pytest.mark.parametrize("how", ["raises", "exits", "SIGKILL", "SIGINT"])
def test_the_job_ends_with_one_rank(how):
    done = mpiexec(2, sys.executable, jobs.__file__, "one_rank_ends", how)
    assert done.returncode != 0 and "went on" not in done.stdout
    assert how == "SIGKILL" or "rank 1 has ended" in done.stderr


@pytest.mark.mpi
def test_the_command_line_prints_once(tmp_path):
    onnx.save(jobs.sharded_mlp(), tmp_path / "m.onnx")
    done = mpiexec(2, BIN / "lowfp", "verify", tmp_path / "m.onnx", "--tensor-parallel", "--wire", "e4m3", "--json")
    assert json.loads(done.stdout)["ok"] and "on rank 1" in done.stdout
    predicted = figures(["datapath", tmp_path / "m.onnx", "--ranks", 3, "--size", "rows=5"])["traffic"]
    assert predicted["bytes_sent"] == 2 * 5 * (140 + 2 * 2)


@pytest.mark.hub
def test_smollm_on_two_ranks(from_hub, tmp_path):
    tensors = from_hub(read_checkpoint, SMOLLM).tensors
    lm = lowfp.compile_lm(SMOLLM)
    prompt = lm.text.chat([{"role": "user", "content": "Explain FP8 in one sentence."}])
    text = lm.text.encode(PROSE.read_text(encoding="utf-8"))[:512]
    (tmp_path / "ids").write_bytes(pickle.dumps((prompt, text)))
    found = run_job(2, "smollm", tmp_path)
    assert found[0]["tokens"] == found[1]["tokens"] == list(lm.generate(prompt, 48, ()))
    layers = sum(array.nbytes for name, array in tensors.items() if ".layers." in name)
    shares = [1 - (lm.model.weight_bytes - ours["bytes"]) / layers for ours in found]
    p, q = log_softmax(lm.logits(text)), log_softmax(found[0]["logits"])
    divergence = (np.exp(p) * (p - q)).sum(1).mean()
    print(f"shares of the layers' weights: {shares}; KL with an e4m3 wire: {divergence:.4f}")
    assert shares == pytest.approx([0.5, 0.5], abs=0.03) and 0 < divergence < 0.05


def test_the_interpreters_wire_is_the_contract():
    parts = [normal(3, 256, seed=rank) for rank in range(3)]

    def rounded(x):
        blocks = x.reshape(-1, 128)
        scales = (abs(blocks).max(1, keepdims=True) / 448).astype(ml_dtypes.bfloat16).astype(np.float32)
        return (np.clip(blocks / scales, -448, 448).astype(ml_dtypes.float8_e4m3fn) * scales).reshape(x.shape)

    for wire, (a, b, c) in (("full", parts), ("e4m3", map(rounded, parts))):
        for total in lowfp.interpret_ranks(3, lambda ranks: ranks.all_reduce(parts[ranks.rank]), wire):
            assert_same_bits(total, a + b + c)


def test_all_to_all_routes_rows():
    def route(ranks):
        return ranks.all_to_all(np.arange(3) + 10 * ranks.rank, [[1, 2], [3, 0]][ranks.rank])

    assert [(rows.tolist(), counts) for rows, counts in lowfp.interpret_ranks(2, route)] == [
        ([0, 10, 11, 12], [1, 3]),
        ([1, 2], [2, 0]),
    ]


def staged(recipe, stage, **options):
    program = open_source(jobs.sharded_mlp(), lowfp.Recipe()).source.program()
    return advance(program, PassOptions(to_json(CompileSettings(recipe).recipe), **options), stage)


@pytest.mark.parametrize("recipe", ["e4m3", "hif8", "mxfp4", "nvfp4"])
def test_shares_hold_the_whole_models_codes_and_scales(recipe):
    def weights(ranks):
        program = staged(recipe, "shard", **({"rank": ranks.rank, "ranks": ranks.size} if ranks else {}))
        interpreter, values = Interpreter({}, program.weights, {"rows": 1}, ranks and ranks.group), {}
        for op in program.main.ops[:-1]:
            operands = [values[operand] for operand in op.operands]
            values[op.result] = normal(1, 90) if isinstance(op, nn.InputOp) else interpreter.evaluate(op, operands)
        return [values[op.operands[1]].dequantize() for op in program.main.all(dialect.ScaledMatmulOp)]

    for whole, shares, axis in zip(
        weights(None), zip(*lowfp.interpret_ranks(3, weights), strict=True), (1, 0), strict=True
    ):
        assert_same_bits(np.concatenate(shares, axis), whole)


def test_the_matmul_kernel_writes_the_wires_bytes():
    graphs = nn.graphs(staged("e4m3", "form-kernels", ranks=2, wire="e4m3").module)
    (kernel,) = [graph for graph in graphs.values() if graph.all(ToWireOp)]
    assert kernel.all(dialect.ScaledMatmulOp)


@pytest.mark.parametrize(
    "wire, cause",
    [
        ("e2m1", "8 bits"),
        ("bf16,block=4", "no scales"),
        ("e4m3,blok=4", "did you mean 'block'"),
        ("e4m3,block=0", "block"),
    ],
)
def test_bad_wires(wire, cause):
    with pytest.raises(lowfp.LowfpError, match=cause):
        lowfp.interpret_ranks(2, lambda ranks: None, wire)


def test_a_model_with_nothing_to_split_is_refused():
    with pytest.raises(lowfp.LowfpError, match="no MLP or attention block"):
        lowfp.interpret_ranks(2, lambda r: lowfp.interpret(matmul_model(normal(4, 4)), {"x": normal(1, 4)}, ranks=r))


def test_every_rank_takes_the_sizes_that_the_whole_model_does():
    graph = "(float[1, 4] x, float[n] b) => (float[1, 4] y) { h = MatMul(x, up) a = Add(h, b) y = MatMul(a, down) }"
    model = onnx_model(graph, up=normal(4, 6), down=normal(6, 4))

    def sharded(feeds):
        return lowfp.interpret_ranks(3, lambda ranks: lowfp.interpret(model, feeds, ranks=ranks)["y"])[0]

    for size in (6, 1):
        feeds = {"x": normal(1, 4), "b": normal(size)}
        assert relative_error(sharded(feeds), lowfp.interpret(model, feeds)["y"]) < 1e-6
    with pytest.raises(lowfp.LowfpError, match="n = 7"):
        sharded({"x": normal(1, 4), "b": normal(7)})


def test_interpreted_ranks_count_the_bytes_that_compiled_ones_send():
    def sent(ranks):
        ranks.all_reduce(np.ones(256, np.float32))
        by_collective = ranks.bytes_sent
        lowfp.interpret(jobs.sharded_mlp(), {"x": np.ones((5, 90), np.float32)}, ranks=ranks)
        return by_collective, ranks.bytes_sent - by_collective

    assert lowfp.interpret_ranks(3, sent, "e4m3") == [(2 * (256 + 2 * 2), 2 * 5 * (140 + 2 * 2))] * 3
