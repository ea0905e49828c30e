"""A pass from a user's package, written with the public names alone."""

import numpy as np
import pytest
from helpers import assert_same_bits, normal, onnx_model
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination

import lowfp_compiler as lowfp
from lowfp_compiler.extension import Builder, CompilerPass, lowfp_ops, nn, sweep, tidy

SOURCE = onnx_model(
    "(float[n,32] x) => (float[n,8] y) { a = Neg(x) b = Neg(a) [fc] c = MatMul(b, w) [act] d = Abs(c) y = Exp(d) }",
    w=normal(32, 8) / 8,
)
X = normal(3, 32)


class CancelNegations(CompilerPass):
    name = "cancel-negations"

    def transform(self, program):
        sweep(program.main, nn.FUNCTION_OPS["neg"], self.cancel)
        tidy(program.main)

    def cancel(self, builder, op):
        (x,) = builder.operands(op)
        return x.operands[0] if nn.is_function(x.op, "neg") else None


def pass_that(change):
    return type("Faulty", (CompilerPass,), {"name": "faulty", "transform": lambda self, program: change(program)})()


def negate_for_abs(program):
    for graph in nn.graphs(program.module).values():
        sweep(
            graph, nn.FUNCTION_OPS["abs"], lambda builder, op: -builder.operands(op)[0] if op.spec.rank == 2 else None
        )


def change_weights(program):
    program.weights["w"] = program.weights["w"] * 2


def negate_an_operand(program):
    (op,) = program.main.all(lowfp_ops.ScaledMatmulOp)
    builder = Builder(program.main)
    builder.anchor = op
    op.operands[0] = (-builder.operands(op)[0]).value


def test_a_pass_is_a_stage_and_its_work_is_saved(tmp_path):
    passes = {"after-raise": [CancelNegations(), CommonSubexpressionElimination()], "after-smooth": CancelNegations()}
    model = lowfp.compile(SOURCE, "e4m3+act", calibration=[{"x": X}], passes=passes)
    assert model.stages[1:4] == ["raise", "cancel-negations", "cse"] and "cancel-negations-3" in model.stages
    assert "nn.neg" in model.ir("raise") and "nn.neg" not in model.ir("cancel-negations")
    assert ["nn.neg" in text for text in model.compilation.diffs(["cancel-negations", "cse"])] == [True, False]
    assert model.verify().ok
    assert_same_bits(model(X), lowfp.compile(SOURCE, "e4m3+act", calibration=[{"x": X}])(X))
    model.save(tmp_path / "m.lowfp")
    assert "nn.neg" not in lowfp.load(tmp_path / "m.lowfp").ir()


@pytest.mark.parametrize(
    "stage, change",
    [
        *[(stage, negate_for_abs) for stage in ("import", "smooth", "apply-recipe", "expand-math", "select-tiles")],
        *[(stage, change_weights) for stage in ("raise", "select-accumulator", "hoist-constants")],
        ("fuse-scales", negate_an_operand),
    ],
)
def test_verify_blames_the_faulty_pass_alone(stage, change):
    passes = {"after-differentiate": CancelNegations(), "after-expand-quantize": CancelNegations()}
    report = lowfp.compile(SOURCE, "e4m3", passes=passes | {f"after-{stage}": pass_that(change)}).verify({"x": X})
    assert report.failures and all(check.what.endswith("after faulty") for check in report.failures)


def test_the_cache_follows_what_a_pass_does_rather_than_its_name(tmp_path):
    (tmp_path / "m.onnx").write_bytes(SOURCE.SerializeToString())
    changes = [lambda program: None, negate_for_abs, change_weights, lambda program: None]
    plain = lowfp.compile(tmp_path / "m.onnx")(X)
    models = [lowfp.compile(tmp_path / "m.onnx", passes={"after-raise": pass_that(change)}) for change in changes]
    assert [np.array_equal(model(X), plain) for model in models] == [True, False, False, True]
    assert models[3].compilation.from_cache
    passes = {"after-raise": pass_that(negate_for_abs)}
    assert_same_bits(lowfp.interpret(SOURCE, {"x": X}, passes=passes)["y"], models[1](X))


@pytest.mark.parametrize(
    "passes, cause",
    [
        ([CancelNegations()], "maps places"),
        ({"raise": CancelNegations()}, "after-raise"),
        ({"after-raise": CancelNegations}, "instance"),
        ({"after-raise": pass_that(lambda program: program.weights.update(w=np.zeros(1, "f")))}, "faulty left.*'w'"),
        ({"after-raise": pass_that(lambda program: program.main.all(nn.OutputOp)[0].detach())}, "faulty left"),
    ],
)
def test_what_is_refused(passes, cause):
    with pytest.raises(lowfp.LowfpError, match=cause):
        lowfp.compile(SOURCE, passes=passes)


def test_a_file_never_loses_a_pass_quietly(tmp_path):
    with pytest.raises(lowfp.LowfpError, match="would lose the pass cancel-negations"):
        lowfp.compile(SOURCE, passes={"after-expand-math": CancelNegations()}).save(tmp_path / "m.lowfp")
    lowfp.compile(SOURCE).save(tmp_path / "m.lowfp")
    with pytest.raises(lowfp.LowfpError, match="past raise"):
        lowfp.compile(tmp_path / "m.lowfp", passes={"after-raise": CancelNegations()})
