"""GGUF files of a Llama or Granite MoE checkpoint, or of a seeded Qwen3.5, from llama.cpp's own quantizer."""

import json
from functools import partial

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from checkpoints import BLOCK, EMBEDDING_DEVIATION
from store import kept

from lowfp_compiler.lm.checkpoint.folder import read_checkpoint


def _describe(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _tensors(stored, config):
    """Yields each tensor's name in GGUF, its stored array, and any block scales."""
    architecture = gguf.MODEL_ARCH.GRANITE_MOE if config["model_type"] == "granitemoe" else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, array in stored.items():
        if name.endswith("input_linear.weight"):
            for part, half in zip(("gate", "up"), np.split(array, 2, 1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half, None
        elif name.endswith(".weight"):
            yield names.get_name(name, try_suffixes=(".weight",)), array, stored.get(f"{name}_scale_inv")


def _values(name, array, scales, head_size, dtype):
    if scales is not None:
        decoded = np.arange(256, dtype=np.uint8).view(array.dtype).astype(np.float32)[array.view(np.uint8)]
        array = (decoded.reshape(len(scales), BLOCK, -1, BLOCK) * scales[:, None, :, None]).reshape(array.shape)
    if name.endswith(("attn_q.weight", "attn_k.weight")):
        # llama.cpp rotates neighbours, where transformers rotates halves.
        array = array.reshape(-1, 2, head_size // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
    return np.ascontiguousarray(array, dtype).view(np.uint8)


def _write_unquantized(checkpoint, path):
    config = json.loads(checkpoint.texts["config.json"])
    writer, head_size = (
        gguf.GGUFWriter(path, config["model_type"]),
        config["hidden_size"] // config["num_attention_heads"],
    )
    _describe(writer, config)
    pending = []
    for name, array, scales in _tensors(checkpoint.tensors, config):
        is_wide = array.ndim == 1 or "ffn_gate_inp" in name
        dtype, kind = (np.float32, "F32") if is_wide else (ml_dtypes.bfloat16, "BF16")
        size = array.size * np.dtype(dtype).itemsize
        writer.add_tensor_info(name, array.shape, np.dtype(dtype), size, raw_dtype=gguf.GGMLQuantizationType[kind])
        pending.append(partial(_values, name, array, scales, head_size, dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in pending:
        writer.write_tensor_data(values())
    writer.close()


def _quantize(unquantized, path, kind):
    """The quantizer picks each tensor's type, as in published files."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(unquantized), bytes(path), settings):
        raise SystemExit(f"llama.cpp could not quantize {unquantized} to {kind}")


def quantized_gguf(source, kind):
    """The path of a file of a kind such as Q4_0."""

    def write(path):
        _write_unquantized(read_checkpoint(source), unquantized := path.with_name("bf16.gguf"))
        _quantize(unquantized, path, kind)

    return kept(f"{kind}.gguf", write, str(source), llama_cpp.__version__)


# The sizes of Qwen3.5-0.8B.
QWEN = {"block_count": 24, "context_length": 262144, "embedding_length": 1024, "feed_forward_length": 3584}
QWEN |= {"attention.head_count": 8, "attention.head_count_kv": 2, "attention.key_length": 256}
QWEN |= {"attention.value_length": 256, "rope.dimension_count": 64, "full_attention_interval": 4, "vocab_size": 248320}
QWEN |= {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 16,
    "ssm.inner_size": 2048,
}


def _qwen_shapes():
    width, inner, values = QWEN["embedding_length"], QWEN["feed_forward_length"], QWEN["ssm.inner_size"]
    usual = {"attn_norm": (width,), "post_attention_norm": (width,), "ffn_down": (width, inner)}
    usual |= dict.fromkeys(("ffn_gate", "ffn_up"), (inner, width))
    attention = {"attn_q": (4096, width), "attn_k": (512, width), "attn_v": (512, width), "attn_output": (width, 2048)}
    attention |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (256,))
    delta = {"attn_qkv": (3 * values, width), "attn_gate": (values, width), "ssm_out": (width, values)}
    delta |= {"ssm_alpha": (16, width), "ssm_beta": (16, width), "ssm_conv1d": (3 * values, 4), "ssm_norm": (128,)}
    yield from (("token_embd.weight", (QWEN["vocab_size"], width)), ("output_norm.weight", (width,)))
    for layer in range(QWEN["block_count"]):
        attends = (layer + 1) % QWEN["full_attention_interval"] == 0
        yield from (
            (f"blk.{layer}.{name}.weight", shape) for name, shape in (usual | (attention if attends else delta)).items()
        )
        yield from () if attends else ((f"blk.{layer}.{name}", (16,)) for name in ("ssm_a", "ssm_dt.bias"))


def seeded_qwen(kind):
    def write(path):
        writer, rng = gguf.GGUFWriter(unquantized := path.with_name("f16.gguf"), "qwen35"), np.random.default_rng(0)
        for key, size in QWEN.items():
            writer.add_uint32(f"qwen35.{key}", size)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_rope_freq_base(1e7)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_tokenizer_model("none")
        for name, shape in _qwen_shapes():
            if len(shape) == 1:
                writer.add_tensor(name, np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32))
            else:
                deviation = EMBEDDING_DEVIATION if name.startswith("token") else shape[1] ** -0.5
                values = rng.standard_normal(shape, np.float32) * np.float32(deviation)
                writer.add_tensor(name, values if "conv" in name else values.astype(np.float16))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        _quantize(unquantized, path, kind)

    return kept(f"qwen-{kind}.gguf", write, QWEN, llama_cpp.__version__)
