"""Turns a Llama checkpoint into a GGUF file, with llama.cpp's own quantizer."""

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from store import kept

from lowfp_compiler.lm.checkpoint import read_checkpoint


def _write_unquantized(checkpoint, path):
    config, writer = checkpoint.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.inner_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.epsilon)
    writer.add_rope_freq_base(config.rope["rope_theta"])
    writer.add_vocab_size(config.vocabulary)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name, array in checkpoint.tensors.items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbours, where transformers rotates halves.
            array = array.reshape(-1, 2, config.head_size // 2, config.width).swapaxes(1, 2).reshape(array.shape)
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if array.ndim == 2:
            raw = array.astype(ml_dtypes.bfloat16, copy=False).view(np.uint8)
            writer.add_tensor(gguf_name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(gguf_name, array.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized_gguf(source, kind):
    """The path of a file of a kind such as Q4_0. The quantizer picks each tensor's type, as in published files."""

    def write(path):
        _write_unquantized(read_checkpoint(source), unquantized := path.with_name("bf16.gguf"))
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(unquantized), bytes(path), settings):
            raise SystemExit(f"llama.cpp could not quantize {source} to {kind}")

    return kept(f"{kind}.gguf", write, str(source), llama_cpp.__version__)
