"""The data path's model, the real reads of kernels, and weights packed in pages."""

import numpy as np
import onnx
import pytest
from helpers import DISTINCT_PRESETS, RUNNABLE_TARGETS, assert_same_bits, figures, lowfp_, matmul_model, mlp, normal

import lowfp_compiler as lowfp
from lowfp_compiler import Quantizer, Recipe
from lowfp_compiler.performance.flash import Flash
from lowfp_compiler.performance.read_order import first_reads


def layouts(options):
    found = figures(f"datapath {options}")["layouts"]
    return [{"payload": each["values"] + each["scales"], **each, **each["reads"]} for each in found]


def test_a_scale_for_each_128_and_the_link():
    found = figures(f"datapath --elements {2**27}")["link"]
    assert (found["wide_bytes"], found["narrow_bytes"]) == (256 * 2**20, 130 * 2**20)
    assert found["narrow_bytes"] / 2**27 == 1.015625 and round(found["wide_bytes"] / found["narrow_bytes"], 2) == 1.97
    assert [round(1e3 * found[f"{name}_seconds"], 2) for name in ("wide", "narrow", "saved")] == [5.37, 2.73, 2.64]
    assert found["pays_below_gbit_per_s"] == pytest.approx(400 * found["saved_seconds"] / found["convert_seconds"])


def test_one_tile():
    wide, narrow, _ = layouts("--elements 3968")
    assert (wide["payload"], wide["pages"], wide["requests"]) == (7936, 2, 124)
    assert (narrow["payload"], narrow["pages"], narrow["requests"], narrow["bytes_returned"]) == (4030, 1, 63, 4032)
    assert round(100 * narrow["payload"] / (narrow["payload"] + narrow["padding"]), 2) == 98.39
    _, narrow, _ = layouts("--elements 4096 --tile 4096")
    assert (narrow["payload"], narrow["pages"]) == (4160, 2)


def test_32_tiles_on_16_channels_and_what_costs_more():
    wide, narrow, separate = layouts("--sense-us 10 --host-gb-per-s 1")
    assert (wide["rounds"], wide["bytes_returned"]) == (4, 253_952)
    assert (narrow["rounds"], narrow["bytes_returned"]) == (2, 129_024)
    assert narrow["seconds"] == pytest.approx(2 * 10e-6 + 129_024e-9)
    assert separate["rounds"] == 4 and layouts("--channels 1")[1]["rounds"] == 32
    assert layouts("--channels 4 --banks 4")[1]["rounds"] == 2


def test_a_third_page_evicts_one():
    def rounds(pages, **device):
        return Flash(channels=1, **device).read(np.array(pages) * 4096 + np.arange(len(pages)) * 64).rounds

    assert rounds([0, 1, 0, 1, 0, 1]) == 2 and rounds([0, 0, 1, 1, 2, 2]) == 3
    assert rounds([0, 1, 2, 0, 1, 2]) == 6 and rounds([0, 1, 2, 0, 1, 2], buffered_pages=3) == 3


def test_the_trace_is_what_the_kernel_reads():
    graph = lowfp.Graph()
    graph.output("y", graph.weight("table", normal(10, 32)).gather(graph.input("ids", ["n"], np.int64)))
    reads = first_reads(lowfp.compile(graph).compilation, {"ids": np.array([7, 2, 7])}, 64)
    assert sorted(reads[:2]) == [7 * 128, 7 * 128 + 64] and sorted(reads[2:]) == [2 * 128, 2 * 128 + 64]


@pytest.mark.long
def test_pages_stop_scales_from_being_evicted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(matmul_model(normal(2048, 64)), "m.onnx")
    panels, pages = layouts("m.onnx --recipe mxfp8 --channels 1 --buffered-pages 1")
    assert panels["values"] == pages["values"] == 2048 * 64 and panels["scales"] == pages["scales"] == 2048 * 2
    assert panels["bytes_returned"] == panels["payload"] == lowfp.compile("m.onnx", "mxfp8").weight_bytes
    assert pages["payload"] + pages["padding"] == lowfp.compile("m.onnx", "mxfp8", page_bytes=4096).weight_bytes
    assert pages["senses"] == pages["pages"] and panels["rounds"] > 2 * pages["rounds"]
    output = lowfp_("datapath m.onnx --recipe mxfp8 --channels 1 --buffered-pages 1")
    assert "a model, not a measurement" in output and "compile with --page-bytes 4096" in output


@pytest.mark.long
@pytest.mark.parametrize(
    "recipe",
    [
        *(name for name in DISTINCT_PRESETS if "+" not in name and name != "bf16"),
        Recipe(Quantizer("int4", (24, 5), "f16"), "int8"),
    ],
    ids=str,
)
def test_kernels_run_from_pages_with_the_same_bits(recipe):
    for target, page_bytes in (("host", 4096), (RUNNABLE_TARGETS[-2], 576)):
        paged = lowfp.compile(mlp(300), recipe, target=target, page_bytes=page_bytes)
        for x in normal(1, 300), normal(9, 300):
            assert_same_bits(paged(x), lowfp.interpret(mlp(300), {"x": x}, recipe)["y"])
    assert "lowfp.unpage" in paged.ir("pack-weights")


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["int3", "e5m1_ieee", "int5"])
def test_scales_in_a_page_follow_codes_that_end_within_a_word(format):
    source, x = matmul_model(normal(3, 5)), normal(2, 3)
    paged = lowfp.compile(source, Recipe(format), page_bytes=1024)
    assert_same_bits(paged(x), lowfp.interpret(source, {"x": x}, Recipe(format))["y"])


@pytest.mark.long
def test_paged_ir_is_interpreted_and_compiled_from_text(tmp_path):
    model, x = lowfp.compile(mlp(), "nvfp4", page_bytes=1024), normal(2, 200)
    model.save_ir(tmp_path / "m.mlir", "pack-weights")
    assert_same_bits(lowfp.interpret(tmp_path / "m.mlir", {"x": x})["y"], model(x))
    assert_same_bits(lowfp.compile(tmp_path / "m.mlir")(x), model(x))


@pytest.mark.parametrize(
    "options, message",
    [
        ("--channels 0", "channels must be a whole number"),
        ("--page-bytes 100", "whole requests"),
        ("--recipe e4m3", "--recipe applies only with a MODEL"),
        ("m.onnx --tile 8", "--tile applies only without a MODEL"),
        ("--link-gbit -1", "positive number"),
        ("--format e9m9", "unknown format"),
    ],
)
def test_refusals(options, message):
    assert message in lowfp_(f"datapath {options}", exit_code=1)
