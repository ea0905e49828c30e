"""Seeded models in transformers' own code. With the arguments NAME X.npy PATH, this exports one for that input."""

import sys

import numpy as np
import torch
import transformers
from zoo_models import Function

VOCABULARY = 8000
# torch's exporter fails on the fused attention of models that add a bias to their scores.
PLAIN = {"attn_implementation": "eager"}


def _first_output(model, call=lambda model, x: model(x)):
    return Function(lambda x, model: call(model, x)[0], model)


def swin():
    return _first_output(transformers.SwinModel(transformers.SwinConfig(depths=[2, 2, 2, 2], **PLAIN)))


def segformer():
    return _first_output(transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150)))


def t5():
    """The encoder on all tokens, and the decoder on the first 32."""
    model = transformers.T5Model(transformers.T5Config(vocab_size=VOCABULARY, num_layers=3, use_cache=False, **PLAIN))
    return _first_output(model, lambda model, x: model(x, decoder_input_ids=x[:, :32]))


def deberta():
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6, "num_hidden_layers": 4}
    positions = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    config = transformers.DebertaV2Config(vocab_size=VOCABULARY, share_att_key=True, **sizes, **positions)
    return _first_output(transformers.DebertaV2Model(config))


def conformer():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 4}
    config = transformers.Wav2Vec2ConformerConfig(max_source_positions=512, **sizes, **PLAIN)
    return _first_output(transformers.Wav2Vec2ConformerModel(config).encoder)


if __name__ == "__main__":
    name, example, path = sys.argv[1:]
    torch.manual_seed(0)
    module, x = globals()[name]().eval(), torch.from_numpy(np.load(example))
    torch.onnx.export(module, (x,), path, input_names=["x"], external_data=False, verbose=False)
