"""Transcribes up to 30 seconds of English speech with Whisper's published ONNX files. Needs the `all` extra.

python examples/transcribe.py speech.wav [RECIPE]
"""

import sys
import wave

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import lowfp_compiler as lowfp

REPOSITORY = "Xenova/whisper-tiny"
RATE, SECONDS, FRAME, HOP, BANDS = 16000, 30, 400, 160, 80
# Start, English, transcribe, and no timestamps.
PROMPT, END, MOST_TOKENS = [50258, 50259, 50359, 50363], 50257, 224


def read_samples(path):
    """One channel at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} must have 16-bit samples")
        frames = np.frombuffer(file.readframes(SECONDS * file.getframerate()), "<i2")
        samples, rate = frames.reshape(-1, file.getnchannels()).mean(1) / 2**15, file.getframerate()
    return np.fft.irfft(np.fft.rfft(samples), len(samples) * RATE // rate) * RATE / rate


def log_mel(samples):
    """Whisper's features. Its mel scale is linear up to 1 kHz, which is 15, and logarithmic above."""
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    bank = [np.interp(hertz, edges[n : n + 3], [0, 2 / (edges[n + 2] - edges[n]), 0]) for n in range(BANDS)]
    padded = np.pad(np.pad(samples, (0, SECONDS * RATE - len(samples))), FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[:-1:HOP] * np.hanning(FRAME + 1)[:-1]
    levels = np.log10(np.maximum(bank @ abs(np.fft.rfft(frames)).T ** 2, 1e-10))
    return (np.maximum(levels, levels.max() - 8)[None] + 4) / 4


def decode(decoder, heard):
    """The decoder's first call takes no cache. Later ones take its other branch, and keep the encoder's keys."""
    caches = {port.name: np.zeros((1, 6, 0, 64), np.float32) for port in decoder.inputs if "past" in port.name}
    tokens = []
    while len(tokens) < MOST_TOKENS:
        given = {
            "input_ids": [tokens[-1:] or PROMPT],
            "encoder_hidden_states": heard,
            "use_cache_branch": [bool(tokens)],
        }
        outputs = decoder.run(given | caches)
        for name in [name for name in caches if "decoder" in name or not tokens]:
            caches[name] = outputs[name.replace("past_key_values", "present")]
        if (token := int(outputs["logits"][0, -1, : END + 1].argmax())) == END:
            break
        tokens.append(token)
    return tokens


def main():
    if not sys.argv[1:]:
        raise SystemExit(__doc__)
    features, recipe = log_mel(read_samples(sys.argv[1])), (*sys.argv[2:], "int8+int8")[0]
    encoder = lowfp.compile(f"hf:{REPOSITORY}/onnx/encoder_model.onnx", recipe)
    decoder = lowfp.compile(f"hf:{REPOSITORY}/onnx/decoder_model_merged.onnx", recipe)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    print(tokenizer.decode(decode(decoder, encoder.run({"input_features": features})["last_hidden_state"])).strip())


if __name__ == "__main__":
    main()
