"""The data in which a family describes a decoder. `blocks/` turns each record into ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowfp_compiler.lm.families.keys import Keys
from lowfp_compiler.lm.families.rope import Rope, stretched_context

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention. `scale` multiplies the scores, and `biased` names the projections with a bias.

    A token sees the last `window` tokens, itself included. A sink is a learned score that takes a share of each head's
    softmax and has no value.
    """

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    scale: float
    window: int | None = None
    biased: tuple[str, ...] = ()
    norms_heads: bool = False
    has_sinks: bool = False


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
class ClampedSwiglu:
    """Caps the gate and clamps the other branch at `limit`, and gives (up + 1) * gate * sigmoid(alpha * gate)."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)). `activation` is `silu`, `gelu` or `gelu-tanh`."""

    inner_width: int
    activation: str | ClampedSwiglu
    is_biased: bool = False


@dataclass(frozen=True)
class SoftmaxRouter:
    """Picks the largest logits. The softmax is over those alone if it `normalizes`, and else over all experts."""

    normalizes: bool = True
    is_biased: bool = False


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
    of all experts: gate and up together, and down.
    """

    block: str = "mlp"
    router: str = "gate"
    separate: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fused: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True)
class Experts:
    """Each token goes through `chosen` of `count` MLPs like `each`, and through the `shared` one.

    Of `names`, the first whose router is in the checkpoint counts. Fused tensors that are `interleaved` are [E, K, N],
    and their gate and up columns alternate. Others are [E, N, K], with the gate's rows first.
    """

    count: int
    chosen: int
    each: Mlp
    router: SoftmaxRouter | GroupedRouter
    shared: Mlp | None = None
    names: tuple[ExpertNames, ...] = (ExpertNames(),)
    interleaved: bool = False


@dataclass(frozen=True)
class Layer:
    attention: Attention | LatentAttention
    mlp: Mlp | Experts


@dataclass(frozen=True)
class Description:
    """Each layer adds its attention and then its MLP to the residual stream, each times `residual_scale`.

    Both take a normalised input, and with `norms_outputs` their outputs are normalised too. `norm_offset` is added to
    every norm's weights. `logit_cap` squeezes the logits with a tanh. `rename` gives a stored tensor's name in the
    decoder, or None for one that is no part of it.
    """

    layers: Sequence[Layer]
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_divisor: float = 1
    logit_cap: float | None = None
    norms_outputs: bool = False
    norm_offset: float = 0
    rename: Callable[[str], str | None] | None = None


@dataclass(frozen=True)
class Family:
    """`name` begins the names of transformers' classes, and `defaults` are its values for absent keys.

    `text_keys` finds the decoder's keys in a config that describes more than a decoder. `context` gives the most
    tokens that a sequence may have.
    """

    name: str
    defaults: Mapping[str, Any]
    describe: Callable[[Keys], Description]
    classes: tuple[str, ...] = ("ForCausalLM", "Model")
    text_keys: Callable[[Keys], Mapping[str, Any]] | None = None
    context: Callable[[Keys], int] = stretched_context
