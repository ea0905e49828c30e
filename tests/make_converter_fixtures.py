"""Makes `fixtures/gguf`: tiny seeded models as llama.cpp's converter writes them, with transformers' logits.

.venv-torch/bin/python tests/make_converter_fixtures.py PATH/TO/llama.cpp [KIND ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from peers_families import CONFIGS, FULL, YARN, saved, their_logits

FOLDER = Path(__file__).parent / "fixtures" / "gguf"
IDS = np.random.default_rng(0).integers(3, 16, 30)
SMALL = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "head_dim": 8, "rms_norm_eps": 1e-3}
NARROW = {"moe_intermediate_size": 4, "shared_expert_intermediate_size": 4, "shared_intermediate_size": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
DELTA = {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
LONG_ROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.5, "short_factor": [1, 1.5], "long_factor": [2, 5]}
# GGUF has no place for some of what a config can say, and the converter expects some keys of published ones.
CHANGES = {
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32, "rope_theta": 100.0}},
    "qwen2": {"head_dim": 4},
    "granite": {"head_dim": 4},
    "granitemoe": {"head_dim": 4},
    "qwen3": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 8},
    "gemma3_text": {"query_pre_attn_scalar": 8, "num_hidden_layers": 6, "layer_types": None}
    | {"rope_parameters": {FULL: {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_theta": 1e4}}},
    "gemma4_text": {"vocab_size_per_layer_input": 16},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_next": DELTA | {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA,
    "gpt_oss": {"swiglu_limit": 7.0},
    "deepseek_v3": {"scoring_func": "sigmoid", "rms_norm_eps": 1e-6, "qk_nope_head_dim": 4, "v_head_dim": 4}
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "rope_parameters": YARN | {"mscale": 1.2, "mscale_all_dim": 1.2}},
    "granitemoehybrid": {"mamba_d_state": 4, "head_dim": 4},
    "phi3": {"rope_parameters": LONG_ROPE, "hidden_size": 32, "original_max_position_embeddings": 24},
    "ministral3": {
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3}
        | {"mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "lfm2": {"conv_bias": False, "head_dim": 4},
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
}


def _no_tokenizer(model):
    model.gguf_writer.add_tokenizer_model("none")


def convert(folder, path):
    import conversion
    import gguf

    config = json.loads((folder / "config.json").read_text())
    # The converter looks for what published checkpoints have.
    if "mamba_d_state" in config:
        config["layer_types"] = ["attention" if each == FULL else "mamba" for each in config["layer_types"]]
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": dict.fromkeys(range(config["vocab_size"]))}, "added_tokens": []})
    )
    kind = conversion.get_model_class(config["architectures"][0])
    kind.no_mtp = True
    kind.set_vocab = conversion.get_model_class("LlamaForCausalLM").set_vocab = _no_tokenizer
    kind(folder, gguf.LlamaFileType.ALL_F32, path, model_name=path.stem).write()


def main(llama_cpp, *kinds):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    FOLDER.mkdir(exist_ok=True)
    for kind in kinds or CONFIGS | CHANGES:
        with tempfile.TemporaryDirectory() as folder:
            narrow = {key: value for key, value in NARROW.items() if key in CONFIGS.get(kind, {})}
            saved(Path(folder), kind, SMALL | narrow | CHANGES.get(kind, {}))
            np.savez(FOLDER / f"{kind}.npz", ids=IDS, logits=their_logits(folder, IDS))
            convert(Path(folder), FOLDER / f"{kind}.gguf")


if __name__ == "__main__":
    main(*sys.argv[1:])
