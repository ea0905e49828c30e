"""Wide concats: their values, and that their code grows slowly."""

import numpy as np
import pytest
from guards import guard_pages
from helpers import assert_same_bits, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.dialects import nn


def assorted_pieces(x, y, axis, cut, flip):
    """Pieces in several families, written once for lowfp and NumPy. They differ in buffer, constant, start and size."""
    pieces = [x, y, x, cut(x, axis, 0, 0), flip(y, axis)]
    for number in range(8):
        source = (x, y)[number % 2]
        pieces += [cut(source, axis, number % 3, 1 + number % 2) * (number + 0.5), cut(source, axis, number % 2, 2)]
        pieces += [cut(x, axis, 1, 1) - cut(source, axis, number % 3, 1), source > number / 8]
    return pieces


@pytest.mark.long
def test_assorted_pieces_along_every_axis():
    graph = lowfp.Graph()
    x, y = (graph.input(name, ["a", 4, "c"]) for name in "xy")
    for axis in range(3):
        pieces = assorted_pieces(x, y, axis, type(x).slice, lambda z, a: z.slice(a, z.shape[a] - 1, z.shape[a], -1))
        graph.output(f"along {axis}", graph.concat([piece.cast("f32") for piece in pieces], axis))
    model = lowfp.compile(graph, threads=3)
    for shape, at_end in [((4, 4, 5), True), ((5, 4, 35), False), ((7, 4, 1001), True)]:
        feeds = {"x": normal(*shape), "y": normal(*shape, seed=1)}
        with guard_pages(at_end):
            found = model.run(feeds)
        for axis, joined in enumerate(found.values()):
            pieces = assorted_pieces(*feeds.values(), axis, lambda z, a, at, n: z.take(range(at, at + n), a), np.flip)
            assert_same_bits(joined, np.concatenate(pieces, axis, dtype="f"))
    assert model.verify().ok


def test_ragged_and_empty_pieces_of_symbolic_size():
    parts = [f"p{number}" for number in range(18)]
    source = onnx_model(
        f"""(bool[n, 3] x) => (bool[n, 3] y) {{
            {", ".join(parts)} = Split<num_outputs = 18>(x)
            y = Concat<axis = 0>({", ".join(parts[::-1])})
        }}"""
    )
    model = lowfp.compile(source)
    for rows in (0, 5, 18, 200):
        x, each = normal(rows, 3) > 0, -(-rows // 18)
        assert_same_bits(model(x), np.concatenate([x[each * part :][:each] for part in reversed(range(18))]))


def test_a_bad_index_is_reported_for_its_own_piece():
    graph = lowfp.Graph()
    x, indices, pieces = graph.input("x", [4]), graph.input("i", [17], "i64"), []
    for number in range(17):
        with graph.layer(f"piece{number}"):
            pieces.append(x.gather(indices.slice(0, number, 1)))
    graph.output("y", graph.concat(pieces, 0))
    with pytest.raises(LowfpError, match=r"'piece11'.* index 9 is out of range"):
        lowfp.compile(graph)(normal(4), 9 * (np.arange(17) == 11))


def joined_inputs(count):
    graph = lowfp.Graph()
    pieces = [abs(graph.input(f"x{number}", ["rows", 5])) for number in range(count)]
    graph.output("y", graph.concat(pieces, 1) + 1)
    return lowfp.compile(graph, threads=1)


def test_a_narrow_concat_is_fused_and_a_wide_one_reuses_its_code():
    narrow, wide, wider = (joined_inputs(count) for count in (3, 64, 256))
    calls = [model.compilation.at("form-kernels").main.all(nn.CallOp) for model in (narrow, wide, wider)]
    assert [len(each) for each in calls] == [1, 3, 9]
    assert len({call.kernel for call in calls[2]}) == 2
    lines = [model.ir("llvm").count("\n") for model in (wide, wider)]
    assert lines[1] - lines[0] < 5 * (256 - 64)


def test_a_repeated_piece_adds_up_its_gradients():
    graph, weights, targets = lowfp.Graph(), normal(1, 16), normal(64, 16)
    graph.output("y", graph.concat([graph.weight("w", weights)] * 64, 0))
    found = lowfp.Trainer(graph, "mse").gradients({"targets": targets})["w"]
    terms = (weights - targets) * np.float32(2 / targets.size)
    # 64 pieces are a tree of two concats, and gradients flow through the later one first.
    assert_same_bits(found[0], np.add.accumulate(np.roll(terms, 32, 0))[-1])
