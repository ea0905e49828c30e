"""Published speech models from the hub, as they are."""

import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_bits, normal, relative_error, run_onnxruntime

import lowfp_compiler as lowfp
from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.files.hub import find_file

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error::UserWarning")]
PIPER = "hf:rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
DECODER = "hf:Xenova/whisper-tiny/onnx/decoder_model_merged.onnx"
PHONEMES = "ðə wˈɛðɚɹ ɪz vˈɛɹi nˈaɪs tədˈeɪ."  # noqa: RUF001


def test_piper_speaks_as_in_onnxruntime_and_whisper_understands(from_hub, tmp_path, monkeypatch):
    ids = json.loads(from_hub(find_file, f"{PIPER}.json").read_text(encoding="utf-8"))["phoneme_id_map"]
    lowfp.compile(path := from_hub(find_file, PIPER)).save(tmp_path / "piper.lowfp")
    piper = lowfp.load(tmp_path / "piper.lowfp")
    monkeypatch.setattr(Compilation, "__init__", None)
    for count in (2, 11, len(PHONEMES)):
        tokens = [ids[each][0] for each in "_".join(f"^{PHONEMES[:count]}$")]
        feeds = {"input": np.array([tokens]), "input_lengths": np.array([len(tokens)]), "scales": np.float32([0, 1, 0])}
        assert relative_error(piper(**feeds), run_onnxruntime(path, feeds)[0]) < 1e-3
    feeds["scales"] = np.float32([0.667, 1, 0.8])
    assert_same_bits(speech := piper(**feeds, seed=0), piper(**feeds, seed=0))

    with wave.open(str(tmp_path / "speech.wav"), "w") as file:
        file.setparams((1, 2, 22050, 0, "NONE", ""))
        file.writeframes((speech * 32767).astype("<i2").tobytes())
    example = Path(__file__).parents[1] / "examples" / "transcribe.py"
    printed = subprocess.check_output([sys.executable, example, tmp_path / "speech.wav"], text=True)
    assert "weather is very nice today" in printed


def test_a_merged_decoder_runs_both_branches_with_one_compile(from_hub, monkeypatch):
    decoder = lowfp.compile(path := from_hub(find_file, DECODER))
    monkeypatch.setattr(Compilation, "__init__", None)
    for tokens, past in ((4, 0), (3, 1), (1, 5), (1, 60)):
        feeds = {port.name: normal(2, 6, past if "decoder" in port.name else 90, 64) for port in decoder.inputs}
        feeds |= {"input_ids": np.arange(2 * tokens).reshape(2, tokens), "encoder_hidden_states": normal(2, 90, 384)}
        feeds |= {"use_cache_branch": np.array([tokens == 1])}
        for found, wanted in zip(decoder.run(feeds).values(), run_onnxruntime(path, feeds), strict=True):
            assert found.shape == wanted.shape and (not found.size or relative_error(found, wanted) < 1e-4)
