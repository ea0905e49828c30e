"""The data in which a family describes a decoder. `blocks/` turns each record into ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import Rope, stretched_context

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class AttentionNames:
    output: str = "o_proj"
    query_norm: str = "q_norm"
    key_norm: str = "k_norm"


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention. `scale` multiplies the scores, and `biased` names the projections with a bias.

    A token sees the last `window` tokens, itself included. A sink is a learned score that takes a share of each head's
    softmax and has no value. `score_cap` squeezes the scores with a tanh.

    Queries and keys may be normalised by head, or over their whole projection. If it `is_gated`, each head of `q_proj`
    also gives gates for that head's output. With `reads_cache_of`, it uses the keys and values of that earlier layer.
    """

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    scale: float
    window: int | None = None
    biased: tuple[str, ...] = ()
    norms_heads: bool = False
    norms_projections: bool = False
    norms_values: bool = False
    has_sinks: bool = False
    score_cap: float | None = None
    is_gated: bool = False
    projects_values: bool = True
    reads_cache_of: str | None = None
    query_growth: "QueryGrowth | None" = None
    names: AttentionNames = field(default_factory=AttentionNames)


@dataclass(frozen=True)
class QueryGrowth:
    """Multiplies a query by 1 + rate * log(1 + floor(position / period))."""

    rate: float
    period: int


@dataclass(frozen=True)
class LatentAttention:
    """Every head's key and value is a linear map of one latent vector, of `kv_rank` elements, for each token.

    A key has `plain_size` such elements, and then a part that `rope` turns and that all heads share. Queries pass
    through `query_rank` elements, if it is set.
    """

    heads: int
    query_rank: int | None
    kv_rank: int
    plain_size: int
    value_size: int
    rope: Rope
    scale: float
    is_biased: bool
    epsilon: float


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule, after a causal convolution of `taps` tokens. Several value heads may share a key head.

    Those that do are neighbours, unless the heads are `tiled`: then the key heads take turns.
    """

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int
    tiled: bool = False


@dataclass(frozen=True)
class Mamba2:
    """A state-space layer, after a causal convolution of `taps` tokens. Its time steps are clamped to `step_limits`."""

    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    is_biased: bool
    has_convolution_bias: bool
    step_limits: tuple[float, float]


@dataclass(frozen=True)
class ShortConvolution:
    """A causal convolution of `taps` tokens, with a gate before it and one after."""

    taps: int
    is_biased: bool


@dataclass(frozen=True)
class ClampedSwiglu:
    """Caps the gate and clamps the other branch at `limit`, and gives (up + 1) * gate * sigmoid(alpha * gate)."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)). `activation` is `silu`, `gelu` or `gelu-tanh`.

    `names` are those of gate, up and down. A checkpoint may have one `fused` layer for the first two.
    """

    inner_width: int
    activation: str | ClampedSwiglu
    is_biased: bool = False
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fused: str = "gate_up_proj"


@dataclass(frozen=True)
class SoftmaxRouter:
    """Picks the largest logits. The softmax is over those alone if it `normalizes`, and else over all experts.

    If it `has_own_norm`, it normalises and scales its input, and each expert's weight has a learned factor.
    """

    normalizes: bool = True
    is_biased: bool = False
    has_own_norm: bool = False


@dataclass(frozen=True)
class GroupedRouter:
    """Scores each expert with a sigmoid, and picks among the experts of the best `chosen_groups`.

    A stored correction of the scores steers the choice, but not the weights. `scale` multiplies the weights.
    """

    groups: int
    chosen_groups: int
    normalizes: bool
    scale: float


@dataclass(frozen=True)
class ExpertNames:
    """Where a checkpoint keeps a layer's router and experts.

    `separate` names the gate, up and down layers of `experts.N`. A checkpoint without those has the two `fused` tensors
    of all experts: gate and up together, and down. `block` and `shared` are names within the layer.
    """

    block: str = "mlp"
    router: str = "gate"
    separate: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fused: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    shared: str = "mlp.shared_experts"


@dataclass(frozen=True)
class Experts:
    """Each token goes through `chosen` of `count` MLPs like `each`, and the `shared` one, which may have a gate.

    Of `names`, the first whose router is in the checkpoint counts. Fused tensors that are `interleaved` are [E, K, N],
    and their gate and up columns alternate. Others are [E, N, K], with the gate's rows first.
    """

    count: int
    chosen: int
    each: Mlp
    router: SoftmaxRouter | GroupedRouter
    shared: Mlp | None = None
    gates_shared: bool = False
    names: tuple[ExpertNames, ...] = (ExpertNames(),)
    interleaved: bool = False


@dataclass(frozen=True)
class MlpBesideExperts:
    """The sum of both. Each has norms of its own, and the router reads the residual stream."""

    dense: Mlp
    experts: Experts


Mixer = Attention | LatentAttention | DeltaRule | Mamba2 | ShortConvolution
# Within a layer.
MIXER_NAMES = {
    Attention: "self_attn",
    LatentAttention: "self_attn",
    DeltaRule: "linear_attn",
    Mamba2: "mamba",
    ShortConvolution: "conv",
}


@dataclass(frozen=True)
class Layer:
    """The `mixer` is the block in which a token sees the earlier ones."""

    mixer: Mixer
    mlp: Mlp | Experts | MlpBesideExperts


@dataclass(frozen=True)
class Names:
    """Those of a layer's norms, or None where it has none; of its dense MLP; and of the norm before the head."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    mlp: str = "mlp"
    last_norm: str = "model.norm"


NORMS_AROUND = Names(
    "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
)


@dataclass(frozen=True)
class LayerEmbeddings:
    """Each token has `width` more numbers for each layer, which a third, gated block adds to the residual stream."""

    vocabulary: int
    width: int
    activation: str | ClampedSwiglu


@dataclass(frozen=True)
class Description:
    """Each layer adds its mixer and then its MLP to the residual stream, each times `residual_scale`.

    If it `scales_layers`, a learned number then multiplies the stream. `norm_offset` is added to every norm's weights.
    `logit_cap` squeezes the logits with a tanh. `rename` gives a stored tensor's name in the decoder, or None for one
    that is no part of it.
    """

    layers: Sequence[Layer]
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_divisor: float = 1
    logit_cap: float | None = None
    names: Names = field(default_factory=Names)
    norm_offset: float = 0
    layer_embeddings: LayerEmbeddings | None = None
    scales_layers: bool = False
    rename: Callable[[str], str | None] | None = None


@dataclass(frozen=True)
class Family:
    """`name` begins the names of transformers' classes, and `defaults` are its values for absent keys.

    `text_keys` finds the decoder's keys in a config that describes more than a decoder. `context` gives the most
    tokens that a sequence may have. `usual_keys` gives those that the family spells in its own way, as others do.
    `reads` names keys that other families refuse.
    """

    name: str
    defaults: Mapping[str, Any]
    describe: Callable[[Keys], Description]
    classes: tuple[str, ...] = ("ForCausalLM", "Model")
    text_keys: Callable[[Keys], Mapping[str, Any]] | None = None
    context: Callable[[Keys], int] = stretched_context
    usual_keys: Callable[[Keys], Mapping[str, Any]] | None = None
    reads: tuple[str, ...] = ()
