"""`lowfp build`: C programs get the JIT's bits, and clear errors."""

import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from c_programs import FIXTURES, CProgram
from checkpoints import random_checkpoint, random_mixture, write_checkpoint
from helpers import RUNNABLE_TARGETS, assert_same_bits, lowfp_, mlp, normal, onnx_model
from models import SMOLLM, assorted_ops, lstm, small_cnn

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError, Quantizer, Recipe
from lowfp_compiler.files.hub import find_file
from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.runtime.abi import Status
from lowfp_compiler.shapes.spec import Role

EXAMPLES = Path(__file__).parents[2] / "examples"


def assert_c_equals_jit(model, folder, *calls):
    for feeds, found in zip(calls, CProgram(model, folder).run(*calls), strict=True):
        for name, expected in model.run(feeds).items():
            assert_same_bits(found[name], expected)


def decoding(ids, prompt):
    """A prompt, and then a token at a time."""
    cuts = [0, *range(prompt, len(ids) + 1)]
    return [decoder_feeds(ids[start:stop], start, len(ids), 1) for start, stop in pairwise(cuts)]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "source, recipe, shapes",
    [
        (small_cnn, "e4m3", [(2, 3, 21, 13), (1, 3, 40, 40)]),
        (mlp, "int4+int8", [(1, 200), (0, 200), (300, 200)]),
        (mlp, Recipe("e4m3", Quantizer("e4m3", scaling="delayed", history=3)), [(5, 200), (9, 200), (2, 200)]),
        (lstm, "int8+int8", [(7, 2, 24), (30, 1, 24)]),
    ],
    ids=["cnn", "mlp", "delayed scales", "lstm"],
)
def test_c_gives_the_bits_of_the_jit(source, recipe, shapes, tmp_path):
    assert_c_equals_jit(lowfp.compile(source(), recipe), tmp_path, *({"x": normal(*shape)} for shape in shapes))


@pytest.mark.long
@pytest.mark.parametrize("make", [random_checkpoint, random_mixture])
def test_a_decoder_keeps_its_cache(make, tmp_path):
    lm = lowfp.compile_lm(write_checkpoint(tmp_path / "lm", *make()), "int8+int8")
    assert_c_equals_jit(lm.model, tmp_path, *decoding(np.arange(70), 66))


@pytest.mark.long
def test_states_start_as_they_were_when_built(tmp_path):
    model = lowfp.compile(mlp(), Recipe("e4m3", Quantizer("e4m3", scaling="delayed", history=3)))
    model(normal(4, 200) * 100)
    assert_c_equals_jit(model, tmp_path, {"x": normal(3, 200)}, {"x": normal(5, 200)})


@pytest.mark.long
def test_sizes_that_data_decides(tmp_path):
    source = onnx_model("""(float[n] x, int64 steps) => (int64[1, m] where, float[k, n] all) {
        where = NonZero(x)
        last, all = Loop(steps, , x) <body = body (int64 i, bool go, float[n] h) => (bool on, float[n] h2, float[n] r) {
            on = Identity(go)  h2 = Add(h, x)  r = Neg(h2)
        }>
    }""")
    calls = [{"x": np.float32(np.arange(n) % 3), "steps": np.int64(steps)} for n, steps in ((5, 2), (900, 70), (4, 0))]
    assert_c_equals_jit(lowfp.compile(source), tmp_path, *calls)


@pytest.mark.long
def test_the_seed_is_an_input(tmp_path):
    model, x = lowfp.compile(onnx_model("(float[n] x) => (float[n] y) { y = RandomNormalLike(x) }")), normal(9)
    (seed,) = [port.name for port in model.executable.signature.inputs if port.role == Role.SEED]
    assert_same_bits(CProgram(model, tmp_path).run({"x": x, seed: np.uint64(7)})[0]["y"], model(x, seed=7))


@pytest.mark.long
def test_errors_are_those_of_python(tmp_path):
    program = CProgram(model := lowfp.compile(assorted_ops()), tmp_path)
    for status, ids in ((Status.BAD_DATA, np.arange(4) + 9), (Status.WRONG_SHAPE, np.arange(3))):
        with pytest.raises(LowfpError) as error:
            model.run(feeds := {"x": normal(4, 40), "ids": ids})
        assert program.failure(feeds) == (status, str(error.value))


@pytest.mark.hub
def test_minilm(from_hub, tmp_path):
    model = lowfp.compile(from_hub(find_file, "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"), "e4m3")
    calls = [model.sample_inputs({"batch_size": rows, "sequence_length": length}) for rows, length in ((1, 9), (3, 70))]
    assert_c_equals_jit(model, tmp_path, *calls)


def make_example(folder, goal):
    command = [
        "make",
        "-s",
        "-C",
        EXAMPLES / "c",
        goal,
        f"BUILD={folder}",
        f"LOWFP={Path(sys.executable).with_name('lowfp')}",
    ]
    return subprocess.run(
        [*command, "CFLAGS=-O2 -Wall -Wextra -Werror"], check=True, capture_output=True, text=True
    ).stdout


@pytest.mark.hub
def test_smollm_and_the_example_that_generates(from_hub, tmp_path):
    from_hub(read_checkpoint, SMOLLM)
    lm = lowfp.compile_lm(SMOLLM, "int8+int8")
    prompt = lm.text.encode("The capital of France is")
    tokens = list(lm.generate(prompt, 12, stop=[]))
    assert make_example(tmp_path, "tokens").splitlines()[-1].split() == list(map(str, tokens))
    assert_c_equals_jit(lm.model, tmp_path, *decoding(np.array([*prompt, *tokens]), len(prompt)))


@pytest.mark.long
def test_the_example_prints_golden_values(tmp_path):
    *rows, verdict = make_example(tmp_path, "digits").splitlines()[-11:]
    logits = lowfp.compile(EXAMPLES / "digits.onnx", "e4m3")(np.load(EXAMPLES / "digits_held_out.npz")["pixels"][:1])
    assert [int(row.split()[1], 16) for row in rows] == logits.view(np.uint32)[0].tolist()
    assert verdict == "It is a 2."


def gathering_counter():
    graph = lowfp.Graph()
    picked = graph.weight("table", np.float32([0, 1, 2])).gather(graph.input("ids", ["n"], np.int64))
    count = graph.input("count", [1], np.float32, Role.STATE) + 1
    graph.output("count", count, Role.STATE)
    graph.output("calls", count * 1)
    graph.output("nonzero", graph.iota(graph.find_size(picked.ne(0).cast("i64").sum(0).reshape())))
    return graph


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    """The folder, and the arguments of misuse.c. valgrind knows no AVX-512."""
    folder, target = tmp_path_factory.mktemp("two"), next(x for x in RUNNABLE_TARGETS[::-1] if "v4" not in x)
    lowfp.compile(mlp(), "e4m3", target=target).build(folder, "mlp")
    lowfp.compile(gathering_counter(), target=target).build(folder, "found")
    good = (folder / "mlp.weights").read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 0x80]) + good[at + 1 :] for at in (0, 7001, len(good) - 1)]
    swapped = good[4:8] + good[:4] + good[8:]
    for number, content in enumerate([b"", good[:-1], good + b"\0", bytes(len(good)), swapped, *flipped]):
        (folder / f"damaged{number}").write_bytes(content)
    os.mkfifo(folder / "damaged pipe")
    return folder, [folder / "mlp.weights", folder / "found.weights", folder, *folder.glob("damaged*")]


@pytest.mark.long
@pytest.mark.xdist_group("misuse")
@pytest.mark.parametrize("checker", ["valgrind", "asan"])
def test_misuse_gives_errors_and_no_leak_or_bad_access(two_models, checker):
    """One program links the objects, and the other the shared libraries."""
    folder, arguments = two_models
    libraries, launcher = ["-fsanitize=address", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lmlp", "-lfound"], []
    if checker == "valgrind":
        if not (shutil.which("valgrind") or os.environ.get("CI")):
            pytest.skip("valgrind is not installed")
        libraries = [folder / "mlp.o", folder / "found.o"]
        launcher = ["env", "IGNORES_ROUNDING=1", "valgrind", "-q", "--error-exitcode=9", "--leak-check=full"]
        launcher += ["--errors-for-leak-kinds=all", "--fair-sched=yes"]
    compile_ = ["cc", "-g", "-Wall", "-Werror", f"-I{folder}", FIXTURES / "misuse.c", *libraries, "-pthread", "-lm"]
    subprocess.run([*compile_, "-o", folder / checker], check=True)
    done = subprocess.run([*launcher, folder / checker, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


@pytest.mark.long
def test_the_command_and_its_files(tmp_path):
    lowfp_(["build", EXAMPLES / "digits.onnx", "--recipe", "e4m3", "--name", "digits", "-o", tmp_path / "new" / "out"])
    files = {file.name: file for file in (tmp_path / "new" / "out").iterdir()}
    assert files.keys() == {"digits.h", "digits.o", "digits.weights", "libdigits.so"}
    visible = subprocess.check_output(["nm", "-g", "--defined-only", "-j", files["digits.o"]], text=True).split()
    assert visible == [f"digits_{each}" for each in ("close", "input", "open", "output", "release", "run", "shapes")]
    needed = subprocess.check_output(["readelf", "-d", files["libdigits.so"]], text=True).splitlines()
    assert all(any(f"[lib{x}." in line for x in ("c", "m", "pthread")) for line in needed if "NEEDED" in line)


@pytest.mark.long
def test_names_stay_text_and_a_missing_linker_leaves_no_old_library(tmp_path, monkeypatch):
    graph, names = lowfp.Graph(), ["a*/b\n#error %n", "a b error n", "é", "", "??/"]
    graph.output("y", sum(graph.input(name, [2]) for name in names))
    model = lowfp.compile(graph)
    program = CProgram(model, tmp_path)
    feeds = dict.fromkeys(names, normal(2))
    assert_same_bits(program.run(feeds)[0]["y"], model.run(feeds)["y"])
    assert repr(names[0]) in program.failure(feeds | {names[0]: normal(3)})[1]
    subprocess.run(["c++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", tmp_path / "model.h"], check=True)
    monkeypatch.setenv("PATH", "")
    with pytest.warns(match="there is no libmodel.so, since cc is not installed"):
        assert [file.name for file in model.build(tmp_path)] == ["model.h", "model.o", "model.weights"]
    assert not (tmp_path / "libmodel.so").exists()


@pytest.mark.parametrize("name", ["", "1st", "my-model", "../up", "lowfp", "LOWFP_x", "naïve", "a\n", None])
def test_a_name_must_be_one_in_c(name, tmp_path):
    with pytest.raises(LowfpError, match="cannot start the names of C functions"):
        lowfp.compile(mlp(8, 8, 8)).build(tmp_path, name)


@pytest.mark.parametrize("theirs", ["model.h", "model.o", "model.weights", "libmodel.so"])
def test_no_file_of_the_users_is_replaced(theirs, tmp_path):
    (tmp_path / theirs).write_text("mine")
    with pytest.raises(LowfpError, match=f"{theirs}, which lowfp did not write"):
        lowfp.compile(mlp(8, 8, 8)).build(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_too_many_axes_run_in_python_and_are_refused_for_c(tmp_path):
    graph = lowfp.Graph()
    graph.output("y", -graph.input("x", [1] * 9 + ["n"]))
    model, x = lowfp.compile(graph), normal(*[1] * 9, 3)
    assert_same_bits(model(x), -x)
    with pytest.raises(LowfpError, match="'x' has 10 axes, and the C interface takes 8"):
        model.build(tmp_path)
