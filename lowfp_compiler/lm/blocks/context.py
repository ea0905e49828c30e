"""What every block of a decoder works with: the graph, the checkpoint's layers, and the tokens' positions."""

from typing import NamedTuple

import numpy as np

from lowfp_compiler.formats.catalog import E4M3
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32
from lowfp_compiler.frontends.graph import Graph
from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.checkpoint.folder import Checkpoint
from lowfp_compiler.lm.families.rope import Rope
from lowfp_compiler.lm.feeds import CAPACITY, LAGS, SEQUENCES
from lowfp_compiler.lm.independence import is_batch_invariant
from lowfp_compiler.lm.weights import CheckpointWeights
from lowfp_compiler.recipes.recipe import Quantizer, Recipe
from lowfp_compiler.shapes.spec import Part, Role

# As compressed-tensors and ModelOpt name it, and as transformers does.
_INPUT_SCALES = ("input_scale", "activation_scale")


class Cached(NamedTuple):
    """All tokens' keys, transposed, and values. `format` is the one that queries take to meet those keys."""

    keys: Tensor
    values: Tensor
    format: Format | str | None
    has_finite_values: bool


class Context:
    """Activations are [sequences, each, ...], where `each` is the number of tokens that the call has for a sequence."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, norm_offset: float) -> None:
        self.config, self.recipe, self._norm_offset = checkpoint.config, recipe, norm_offset
        self.is_batch_invariant = is_batch_invariant(recipe, self.config.layers)
        self.graph = graph = Graph()
        self.weights = CheckpointWeights(graph, checkpoint)
        ids = graph.input("ids", ["tokens"], np.int64)
        self.past, self.capacity, self.keep = map(graph.size_input, ("past", CAPACITY, "keep"))
        lags = graph.input(LAGS, [SEQUENCES], np.int64, Role.STATE)
        self.sequences = lags.shape[0]
        self.each = ids.shape[0] // self.sequences
        with graph.layer("positions"):
            self.ids = ids.reshape(self.sequences, self.each)
            self.offsets = 0 - lags
            self.positions = graph.iota(self.each) + self.past + self.offsets.unsqueeze(1)
        # What each attention has cached so far, for layers that read another's cache.
        self.cached: dict[str, Cached] = {}
        self._turns: dict[Rope, tuple[Tensor, Tensor]] = {}

    def norm(self, name: str, x: Tensor, epsilon: float | None = None) -> Tensor:
        with self.graph.layer(name):
            scale = self.weights.vector(f"{name}.weight", width_of(x))
            scale = scale + self._norm_offset if self._norm_offset else scale
            return composites.rms_norm(x, scale, epsilon or self.config.epsilon)

    def bare_norm(self, x: Tensor) -> Tensor:
        """A norm with no weights."""
        return x / composites.root_mean_square(x, [-1], self.config.epsilon)

    def linear(self, name: str, x: Tensor, outputs: int, is_biased: bool = False) -> Tensor:
        with self.graph.layer(name):
            y = self.weights.linear(name, self._with_input_scale(name, x), outputs)
            return self.plus_vector(f"{name}.bias", y) if is_biased else y

    def plus_vector(self, name: str, x: Tensor) -> Tensor:
        """Adds a bias. transformers starts one that is not stored at zero."""
        return x + self.weights.vector(name, width_of(x)) if name in self.weights else x

    def rotated(self, heads: Tensor, rope: Rope | None) -> Tensor:
        """The rotary embedding of [sequences, each, heads, size]."""
        if rope is None:
            return heads
        if rope not in self._turns:
            with self.graph.layer("rotary"):
                frequencies = self.graph.weight("rotary frequencies", np.array(rope.frequencies, np.float32))
                if rope.long_after is not None:
                    long = self.graph.weight("long rotary frequencies", np.array(rope.long_frequencies, np.float32))
                    lengths = (self.offsets + (self.past + self.each)).reshape(self.sequences, 1, 1, 1)
                    frequencies = (lengths > rope.long_after).select(long, frequencies)
                angles = self.positions.cast(F32).reshape(self.sequences, self.each, 1, 1) * frequencies
                cos, sin = (times(self.graph.apply(function, angles), rope.gain) for function in ("cos", "sin"))
                self._turns[rope] = cos, sin
        return composites.rotate(heads, *self._turns[rope], rope.interleaved)

    def _with_input_scale(self, name: str, x: Tensor) -> Tensor:
        """Quantizes `x` with the checkpoint's calibrated scale, if it has one and the recipe asks for plain E4M3."""
        how = (self.recipe.override_for([name, f"{name}.weight"]) or self.recipe).activations
        stored = [f"{name}.{part}" for part in _INPUT_SCALES if f"{name}.{part}" in self.weights]
        if not stored or f"{name}.weight_scale_2" in self.weights or how != Quantizer(E4M3):
            return x
        scale = self.weights.take(stored[0]).reshape(*(1,) * x.rank).cast(F32)
        return self.graph.quantize(x, Quantizer(E4M3), (None,) * x.rank, {Part.SCALES: scale}).dequantize()


def width_of(x: Tensor) -> int:
    width = x.shape[-1]
    assert isinstance(width, int)
    return width


def times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
