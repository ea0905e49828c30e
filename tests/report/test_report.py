"""`lowfp report`: its figures against NumPy's, and its page in a browser."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import figures, lowfp_, matmul_model, mlp, normal, onnx_model, relative_error
from playwright.sync_api import sync_playwright

import lowfp_compiler as lowfp
from lowfp_compiler.files.hub import find_file

X, W = normal(50, 64) ** 5 * 10, normal(64, 24)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(matmul_model(W), "m.onnx")
    np.savez("x.npz", x=X)


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    if not (chromium or os.environ.get("CI")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 1280, "height": 800})


@pytest.mark.long
def test_the_figures_of_a_tensor():
    Path("r.toml").write_text('activations = { format = "e4m3", scale = 1.0 }')
    found = figures("report m.onnx --recipe r.toml --calibration x.npz")
    assert [row["recipe"] for row in found["recipes"]] == ["r.toml", "int8", "as written"] and not found["is_seeded"]
    row, rounded = found["recipes"][0], lowfp.decode(lowfp.encode(X, "e4m3"), "e4m3")
    (tensor,) = row["tensors"]
    assert row["error"] == pytest.approx(relative_error(rounded @ W, X @ W), rel=1e-4)
    assert tensor["snr_db"] == pytest.approx(-20 * np.log10(relative_error(rounded, X)), rel=1e-4)
    assert tensor["saturated"] == (abs(X) > 464).mean() and tensor["flushed"] == (rounded == 0).mean()
    assert tensor["denormal"] == ((rounded != 0) & (abs(rounded) < 2**-6)).mean()
    assert set(tensor["warnings"]) == {"saturated", "flushed", "denormal", "snr_db"}


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", ["hif4+int8", "mxfp4", "nvfp4+act", "int4"])
def test_four_bits_alone_draw_no_warning(recipe):
    np.savez("normal.npz", x=normal(50, 64))
    row = figures(f"report m.onnx --recipe {recipe} --calibration normal.npz --layers 0")["recipes"][0]
    assert max(tensor["flushed"] for tensor in row["tensors"]) > 0.05
    assert [tensor["warnings"] for tensor in row["tensors"] if tensor["warnings"]] == []


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["hif8", "hif8+act"])
def test_dot_fields_and_full_products(recipe):
    row = figures(f"report m.onnx --recipe {recipe} --calibration x.npz")["recipes"][0]
    x, w = lowfp.quantize(X, "hif8", (1, None)).codes & 0x7F, lowfp.quantize(W, "hif8", (None, 1)).codes & 0x7F
    edges = [0, 8, 16, 32, 64, 96, 128]
    assert list(row["dot_classes"]["weights"].values()) == list(np.histogram(w, edges)[0] / w.size)
    full_x, full_w = (((codes >= 8) & (codes < 64)).astype(float) for codes in (x, w))
    assert row["full_products"] == pytest.approx((full_x @ full_w).mean() / 64)


@pytest.mark.long
def test_names_stay_text_and_seeded_inputs_are_declared(page):
    model, name = mlp(), '</td><img src=x onerror="document.title=1"><script>document.title=2</script>{{ 6*7 }}'
    model.graph.node[0].name = name
    first = model.graph.initializer[0]
    first.raw_data = (onnx.numpy_helper.to_array(first) ** 5).tobytes()
    onnx.save(model, "<b>.onnx")
    assert "seeded" in lowfp_("report <b>.onnx --recipe nvfp4 -o r.html")
    page.goto(Path("r.html").resolve().as_uri())
    assert page.title() == "lowfp report: <b>.onnx" and page.locator("script, img[src=x]").count() == 0
    assert name in page.locator(".layers td").all_text_contents()
    assert "seeded inputs" in page.locator(".notice").first.inner_text()
    assert "flush to zero: use smaller blocks" in page.inner_text("body")


@pytest.mark.hub
def test_minilms_page_fits_a_laptop(from_hub, page):
    model = from_hub(find_file, "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    lowfp_(["report", model, "--recipe", "hif8", "-o", "r.html"])
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path("r.html").resolve().as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert requests == [page.url] and page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert page.locator(".layers").first.locator("tr").count() == 1 + 36
    assert page.locator("ins", has_text="lowfp.scaled_matmul").first.is_visible()
    assert "4x4 multiplier" in page.inner_text("body")


@pytest.mark.long
def test_the_layer_that_causes_the_error_is_named():
    """Both layers round alike, and the second one's result counts a tenth as much."""
    graph = """(float[n, 64] x) => (float[n, 24] y) {
        [loud] a = MatMul(x, w)  [quiet] b = MatMul(x, v)  c = Mul(b, tenth)  y = Add(a, c)
    }"""
    onnx.save(onnx_model(graph, w=W, v=normal(64, 24, seed=1), tenth=np.float32(0.1)), "m.onnx")
    Path("r.toml").write_text('preset = "int4"\n[[layers]]\nmatch = "loud"\npreset = "bf16"')
    alike, mixed, _, wide = (
        row["error_shares"] for row in figures("report m.onnx --recipe int4 --recipe r.toml")["recipes"]
    )
    assert list(alike) == ["loud", "quiet"] and alike["quiet"] == pytest.approx(0.01, rel=0.3)
    assert list(mixed) == ["quiet", "loud"] and mixed["quiet"] > 0.9 and not wide
    assert re.search(r"int4 +99% +loud", lowfp_("report m.onnx --recipe int4 --layers 1"))
    assert "loud" not in lowfp_("report m.onnx --recipe int4 --layers 0")
