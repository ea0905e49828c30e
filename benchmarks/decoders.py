"""SmolLM2-135M against llama.cpp."""

import tempfile
from pathlib import Path

import numpy as np
from harness import Contender, Row, race

import lowfp_compiler as lowfp
from lowfp_compiler.analysis import machine
from lowfp_compiler.lm.checkpoint import read_checkpoint

NAME = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = Path(__file__).parents[1] / "tests/fixtures/prose.txt"
PROMPT, DECODED = 256, 32


def write_q8_0(path):
    import gguf

    checkpoint = read_checkpoint(NAME)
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
    for name, stored in checkpoint.tensors.items():
        array, kind = stored.astype(np.float32), gguf.GGMLQuantizationType["Q8_0" if stored.ndim == 2 else "F32"]
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbours, where transformers rotates halves.
            array = array.reshape(-1, 2, config.head_size // 2, config.width).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight",)), gguf.quants.quantize(array, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def smollm(threads):
    import llama_cpp

    lm, wide = lowfp.compile_lm(NAME, "e4m3", threads), lowfp.compile_lm(NAME)
    ids = lm.text.encode(PROSE.read_text())[:PROMPT]
    with tempfile.TemporaryDirectory() as folder:
        write_q8_0(path := Path(folder, "q8_0.gguf"))
        settings = {"n_ctx": 512, "n_threads": threads, "n_threads_batch": threads, "use_mmap": False, "verbose": False}
        llamas = {
            f"llama.cpp Q8_0{' (flash)' * flash}": llama_cpp.Llama(str(path), flash_attn=flash, **settings)
            for flash in (False, True)
        }

    def ours(pieces):
        session = lm.session()
        return [session.feed(piece, last_only=True) for piece in pieces][-1]

    def theirs(llama, pieces):
        llama.reset()
        for piece in pieces:
            llama.eval(piece)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (lm.config.vocabulary,))

    for work, pieces, target in (
        (f"decoding {DECODED} tokens", [[i] for i in ids[:DECODED]], 1.3),
        (f"{PROMPT}-token prompt", [ids], 2),
    ):
        contender = Contender("lowfp e4m3", lambda pieces=pieces: ours(pieces), 0.3)
        rivals = [
            Contender(name, lambda llama=llama, pieces=pieces: theirs(llama, pieces), 0.3)
            for name, llama in llamas.items()
        ]
        race([contender, *rivals], wide.logits(np.concatenate(pieces))[-1], threads)
        config = lm.config
        if len(pieces) > 1:
            # The embedding table is stored too, but only one row of it is read.
            read = lm.model.weight_bytes - 2 * config.vocabulary * config.width
            limit = f"{read * DECODED / contender.seconds / machine.read_bandwidth(threads, read):.0%} of bandwidth"
        else:
            feeds = {"ids": ids, "past": 0, "capacity": PROMPT, "keep": 1}
            operations = sum(kernel.operations for kernel in lm.model.profile(feeds, runs=1))
            limit = f"{operations / contender.seconds / machine.fma_peak(threads):.0%} of FMA peak"
        yield Row(f"SmolLM2-135M, e4m3, {work}", threads, contender, rivals, target, limit)
