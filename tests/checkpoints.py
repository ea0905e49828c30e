"""Checkpoint folders for tests, in each quantized layout, and a plain NumPy decoder to hold them against."""

import json

import ml_dtypes
import numpy as np
from helpers import normal

from lowfp_compiler.files.tensor_file import write_tensors

E4M3 = ml_dtypes.float8_e4m3fn
LAYOUTS = [
    "deepseek",
    "deepseek-bf16",
    "deepseek-e8m0",
    "ct-tensor",
    "ct-channel",
    "ct-block",
    "ct-nvfp4",
    "modelopt",
    "modelopt-channel",
    "modelopt-nvfp4",
]


def random_checkpoint(kind="llama", **changes):
    config = {
        "model_type": kind,
        "architectures": [f"{kind.title()}ForCausalLM"],
        "vocab_size": 301,
        "hidden_size": 144,
    }
    config |= {"intermediate_size": 272, "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    config |= {
        "head_dim": 32 if kind == "qwen3" else 24,
        "rope_theta": 500.0,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 2,
    } | changes
    size, width, inner = config["head_dim"], config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"], *[config["num_key_value_heads"]] * 2
    shapes = {"model.embed_tokens.weight": (301, width), "model.norm.weight": (width,)}
    shapes |= {} if config.get("tie_word_embeddings") else {"lm_head.weight": (301, width)}
    for layer in range(config["num_hidden_layers"]):
        own = {
            "input_layernorm.weight": (width,),
            "post_attention_layernorm.weight": (width,),
            "mlp.down_proj.weight": (width, inner),
        }
        own |= {
            "mlp.gate_proj.weight": (inner, width),
            "mlp.up_proj.weight": (inner, width),
            "self_attn.o_proj.weight": (width, heads[0] * size),
        }
        for part, count in zip("qkv", heads, strict=True):
            own[f"self_attn.{part}_proj.weight"] = (count * size, width)
            own |= {f"self_attn.{part}_proj.bias": (count * size,)} if kind == "qwen2" else {}
            own |= {f"self_attn.{part}_norm.weight": (size,)} if kind == "qwen3" and part != "v" else {}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    tensors = {
        name: normal(*shape, seed=seed) / 10 + ("norm" in name) for seed, (name, shape) in enumerate(shapes.items())
    }
    return config, {name: array.astype(ml_dtypes.bfloat16) for name, array in tensors.items()}


def random_mixture(layers=1, experts=4, head_dim=16):
    """A Mixtral, 64 wide, whose experts are 96 wide."""
    config, dense = random_checkpoint(num_hidden_layers=layers, hidden_size=64, intermediate_size=96, head_dim=head_dim)
    config |= {"model_type": "mixtral", "architectures": None, "num_local_experts": experts, "num_experts_per_tok": 2}
    tensors = {name: array for name, array in dense.items() if ".mlp." not in name}
    for block in (f"model.layers.{layer}.block_sparse_moe" for layer in range(layers)):
        tensors[f"{block}.gate.weight"] = normal(experts, 64)
        for expert in range(experts):
            for part, shape in (("w1", (96, 64)), ("w3", (96, 64)), ("w2", (64, 96))):
                tensors[f"{block}.experts.{expert}.{part}.weight"] = normal(*shape, seed=len(tensors)) / 10
    return config, tensors


def write_checkpoint(folder, config, tensors, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    places = {
        name: f"part-{n % shards}.safetensors" if shards > 1 else "model.safetensors" for n, name in enumerate(tensors)
    }
    for file in set(places.values()):
        write_tensors(folder / file, {name: array for name, array in tensors.items() if places[name] == file}, {})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def _block_amax(w, rows, columns):
    by_rows = np.maximum.reduceat(np.abs(w), np.arange(0, w.shape[0], rows), 0)
    return np.maximum.reduceat(by_rows, np.arange(0, w.shape[1], columns), 1)


def _spread(scales, w, rows, columns):
    return scales.astype("f").repeat(rows, 0).repeat(columns, 1)[: w.shape[0], : w.shape[1]]


def _quantize_layer(w, layout):
    """A layer's tensors by suffix, and the values that they stand for."""
    if layout.endswith("nvfp4"):
        whole = np.abs(w).max() / np.float32(2688)
        scales = np.maximum(_block_amax(w, 1, 16) / (6 * whole), 2**-9).astype(E4M3)
        codes = (w / (_spread(scales, w, 1, 16) * whole)).astype(ml_dtypes.float4_e2m1fn)
        pairs, values = (
            codes.view("B")[:, ::2] | codes.view("B")[:, 1::2] << 4,
            codes.astype("f") * _spread(scales, w, 1, 16),
        )
        if layout == "ct-nvfp4":
            return {
                "weight_packed": pairs,
                "weight_scale": scales,
                "weight_global_scale": np.array([1 / whole]),
            }, values / (1 / whole)
        return {
            "weight": pairs,
            "weight_scale": scales,
            "weight_scale_2": np.array(whole),
            "input_scale": np.array(whole),
        }, values * whole
    block = (1, w.shape[1]) if "channel" in layout else w.shape if layout in ("ct-tensor", "modelopt") else (128, 128)
    scales = _block_amax(w, *block) / np.float32(448)
    if layout.startswith("deepseek-"):
        scales = (
            (2 ** np.ceil(np.log2(scales))).astype(ml_dtypes.float8_e8m0fnu)
            if "e8m0" in layout
            else scales.astype(ml_dtypes.bfloat16)
        )
    codes = (w / _spread(scales, w, *block)).clip(-448, 448).astype(E4M3)
    shape = {"ct-tensor": (1,), "modelopt": (), "modelopt-channel": (-1,)}.get(layout, scales.shape)
    stored = {"weight": codes, "weight_scale_inv" if "deepseek" in layout else "weight_scale": scales.reshape(shape)}
    stored |= {"input_scale": np.array(0.02, "f")} if "modelopt" in layout else {}
    return stored, codes.astype("f") * _spread(scales, w, *block)


def quantize_checkpoint(config, tensors, layout):
    """The config and tensors in `layout`, and the same weights as plain float32."""
    stored, plain = {}, dict(tensors)
    for name, array in tensors.items():
        if name.endswith("proj.weight"):
            parts, plain[name] = _quantize_layer(array.astype("f"), layout)
            stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        else:
            stored[name] = array
    if "deepseek" in layout:
        table = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    elif layout.startswith("ct"):
        weights = {
            "block_structure": [128, 128] if "block" in layout else None,
            "group_size": 16 if "nvfp4" in layout else None,
        }
        table = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    else:
        table = {"quant_method": "modelopt"}
    return config | {"quantization_config": table}, stored, plain


def reference_logits(config, tensors, ids):
    w = {name.removeprefix("model."): array.astype(np.float64) for name, array in tensors.items()}
    size, count = config["head_dim"], len(ids)
    turns = np.exp(1j * np.outer(np.arange(count), config["rope_theta"] ** -np.arange(0, 1, 2 / size)[: size // 2]))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def heads(x, name):
        split = linear(x, f"{name}_proj").reshape(count, -1, size).transpose(1, 0, 2)
        split = split.repeat(config["num_attention_heads"] // len(split), 0)
        if name.endswith("v"):
            return split
        real, imaginary = np.split(norm(split, f"{name}_norm") if f"{name}_norm.weight" in w else split, 2, -1)
        turned = (real + 1j * imaginary) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    x = w["embed_tokens.weight"][ids]
    for layer in (f"layers.{n}" for n in range(config["num_hidden_layers"])):
        q, k, v = (heads(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{part}") for part in "qkv")
        scores = np.tril(np.exp(q @ k.transpose(0, 2, 1) / size**0.5))
        attended = (scores / scores.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(count, -1)
        x = x + linear(attended, f"{layer}.self_attn.o_proj")
        gate, up = (
            linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{part}_proj") for part in ("gate", "up")
        )
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return norm(x, "norm") @ w.get("lm_head.weight", w["embed_tokens.weight"]).T
