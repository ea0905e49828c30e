"""How a decoder differs when its tensors are as llama.cpp's converter leaves them.

Quantized weights cannot be converted back, so the description follows them instead.
"""

from dataclasses import replace

from lowfp_compiler.lm.families.description import Attention, DeltaRule, Description, Experts, Layer
from lowfp_compiler.lm.families.keys import Keys

# The key of a config that was made from a GGUF file.
CONVENTIONS = "gguf_conventions"


def as_converted(description: Description, conventions: Keys) -> Description:
    def converted(layer: Layer) -> Layer:
        mixer, mlp = layer.mixer, layer.mlp
        if isinstance(mixer, Attention) and mixer.rope and conventions.flag("interleaves_rope"):
            mixer = replace(mixer, rope=mixer.rope._replace(interleaved=True))
        if isinstance(mixer, DeltaRule):
            mixer = replace(mixer, tiled=conventions.flag("tiles_heads"))
        return Layer(mixer, replace(mlp, interleaved=False) if isinstance(mlp, Experts) else mlp)

    return replace(description, layers=list(map(converted, description.layers)), norm_offset=0)
