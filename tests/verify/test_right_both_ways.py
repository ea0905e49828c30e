"""`verify` passes correct code at the ends of float32's range, and names a wrong pass wherever it stands."""

from dataclasses import dataclass

import numpy as np
import pytest
from helpers import matmul_model, mlp, normal, onnx_model

import lowfp_compiler as lowfp
from lowfp_compiler.dialects import nn
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.legality import CompilerPass
from lowfp_compiler.ir.rewriting import replace, tidy
from lowfp_compiler.passes import pipeline
from lowfp_compiler.verify import verification


@pytest.mark.sweep
@pytest.mark.parametrize(
    "recipe", ["e4m3+act", "e4m3-block+act", "nvfp4+act", "mxfp8+act", "mxfp4+int8", "hif8+bf16", "e4m3+amx"]
)
def test_inputs_near_underflow(recipe):
    model = lowfp.compile(matmul_model(normal(300, 20) / 50), recipe)
    for size in (1e-33, 1e-37, 1e-40, 1e-44):
        assert model.verify({"x": (normal(5, 300) * np.float64(size)).astype("f")}).ok, size


def test_a_power_of_one_half_is_not_a_square_root():
    model = lowfp.compile(onnx_model("(float[3] x) => (y) { y = Pow(x, half) }", half=np.float32(0.5)))
    x = np.float32([-np.inf, 0, np.inf])
    assert model(x).tolist() == [np.inf, 0, np.inf]
    assert (report := model.verify({"x": x})).ok, report


@dataclass(frozen=True)
class SubtractsBias(CompilerPass):
    name = "subtracts-bias"
    illegal_before = ()

    def transform(self, program):
        builder = Builder(program.main)
        builder.anchor = op = next(op for op in program.main.ops if nn.is_function(op, "add") and op.at == "bias1")
        builder.layer_name = op.at
        replace(op, builder.apply("sub", *builder.operands(op)).value)


@dataclass(frozen=True)
class DropsLastBias(CompilerPass):
    name = "drops-last-bias"
    illegal_before = ()

    def transform(self, program):
        (output,) = program.main.all(nn.OutputOp)
        output.operands[0] = output.operands[0].owner.operands[0]
        tidy(program.main)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "wrong, after",
    [
        *((SubtractsBias, stage) for stage in ("raise", "sink-transposes", "smooth", "fuse-scales", "pack-weights")),
        (DropsLastBias, "select-accumulator"),
    ],
)
def test_a_wrong_pass_is_named(wrong, after, monkeypatch, empty_cache):
    passes, stages = list(pipeline.PASSES), list(pipeline.STAGES)
    passes.insert(stages.index(after), wrong)
    stages.insert(stages.index(after) + 1, wrong.name)
    monkeypatch.setattr(pipeline, "PASSES", tuple(passes))
    for module in (pipeline, verification):
        monkeypatch.setattr(module, "STAGES", tuple(stages))
    report = lowfp.compile(mlp(), "e4m3").verify()
    blamed = {check.what.rpartition("after ")[2] for check in report.code + report.rewrites if check.mismatch}
    assert not report.ok and blamed == {wrong.name}
