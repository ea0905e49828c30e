"""What a newcomer sees of the presets."""

import pytest
from helpers import assert_exact, figures, lowfp_, matmul_model, mlp, normal

import lowfp_compiler as lowfp
from lowfp_compiler.recipes.presets import PRESETS, RECOMMENDED


def test_the_list_has_each_presets_size_and_speed():
    rows = {row["name"]: row for row in figures("recipes --target x86-64-v4-vnni")}
    assert rows.keys() == PRESETS.keys()
    sizes = {"bf16": 16, "int8-block+int8": 8.5, "hif4": 4.5, "mxfp4": 4.25, "q4_k": 4.5, "q6_k": 6.5625, "int3": 3.5}
    assert {name: rows[name]["bits_a_weight"] for name in sizes} == sizes
    assert [rows[name]["is_fast"] for name in (*RECOMMENDED, "int4", "e4m3+amx")] == [
        True,
        True,
        False,
        True,
        False,
        False,
    ]


@pytest.mark.long
def test_the_table_leads_with_the_recommended_ones():
    lines = [line.split() for line in lowfp_("recipes --target x86-64-v4-amx").splitlines()]
    assert [words[0] for words in lines[2:6]] == list(RECOMMENDED)
    assert next(words for words in lines if words[:1] == ["e4m3"])[2:6] == ["+act", "+amx", "+bf16", "+amx"]


def test_an_unknown_name_gets_a_short_answer():
    with pytest.raises(lowfp.LowfpError, match=r"did you mean 'hif4\+int8'.*int8-block\+int8.*lowfp recipes") as error:
        lowfp.compile(mlp(), "hif4+int")
    assert len(str(error.value)) < 200
    with pytest.raises(lowfp.LowfpError, match="those for training are float32, bfloat16, fp8"):
        lowfp.Trainer(mlp(), "mse", "fp9")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["bf16", "bf16+bf16", "bf16+amx"])
def test_bf16_halves_the_weights(name):
    source = matmul_model(w := normal(128, 64))
    assert lowfp.compile(source, name).weight_bytes == w.nbytes // 2
    assert_exact(source, {"x": normal(3, 128)}, recipe=name, threads=[1])
