"""The layers that take the place of attention in hybrids: the gated delta rule, Mamba-2 and a gated convolution."""

from lowfp_compiler.ir import composites
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.context import Context, width_of
from lowfp_compiler.lm.blocks.recurrence import Tokens, causal_convolution, linear_attention
from lowfp_compiler.lm.families.description import DeltaRule, Mamba2, ShortConvolution

# Under the root of the norms of queries and keys.
L2_EPSILON = 1e-6


def _decay_rates(context: Context, name: str, heads: int) -> Tensor:
    """Negative. GGUF stores these, and transformers the logarithms of their magnitudes."""
    if f"{name}.A" in context.weights:
        return context.weights.floats(f"{name}.A", heads)
    return -context.weights.floats(f"{name}.A_log", heads).exp()


def _time_steps(context: Context, name: str, projected: Tensor) -> Tensor:
    return composites.softplus(projected + context.weights.floats(f"{name}.dt_bias", width_of(projected)))


def _delta_projections(context: Context, name: str, x: Tensor, how: DeltaRule) -> list[Tensor]:
    """Queries, keys and values together, then the gates, the rates and the time steps.

    Qwen3-Next stores them as two layers, in which all that belongs to a key head lies together.
    """
    lead, group = x.shape[:2], how.value_heads // how.key_heads

    def by_key_head(layer: str, *widths: int) -> list[Tensor]:
        fused = context.linear(f"{name}.{layer}", x, how.key_heads * sum(widths))
        pieces = fused.reshape(*lead, how.key_heads, sum(widths)).split(*widths)
        return [piece.reshape(*lead, how.key_heads * width_of(piece)) for piece in pieces]

    keys, values = how.key_heads * how.key_size, how.value_heads * how.value_size
    if context.weights.has_layer(f"{name}.in_proj_qkvz"):
        *parts, gates = by_key_head("in_proj_qkvz", *(how.key_size,) * 2, *(group * how.value_size,) * 2)
        mixed = context.graph.concat(parts, -1)
    else:
        mixed = context.linear(f"{name}.in_proj_qkv", x, 2 * keys + values)
        gates = context.linear(f"{name}.in_proj_z", x, values)
    if context.weights.has_layer(f"{name}.in_proj_ba"):
        return [mixed, gates, *by_key_head("in_proj_ba", group, group)]
    return [mixed, gates, *(context.linear(f"{name}.in_proj_{part}", x, how.value_heads) for part in "ba")]


def delta_rule(context: Context, name: str, x: Tensor, how: DeltaRule) -> Tensor:
    lead, group, size = x.shape[:2], how.value_heads // how.key_heads, how.value_size

    def unit(heads: Tensor) -> Tensor:
        heads = heads.reshape(*lead, how.key_heads, how.key_size)
        return heads / ((heads * heads).sum(-1) + L2_EPSILON).sqrt()

    def columns(heads: Tensor) -> Tensor:
        """From a number or a value for each value head."""
        each = width_of(heads) // how.value_heads
        if how.tiled:
            heads = heads.reshape(*lead, group, how.key_heads, each).move_axis(2, 3)
        return heads.reshape(*lead, how.key_heads, group * each).repeat(-1, size // each)

    with context.graph.layer(name):
        mixed, gates, rates, steps = _delta_projections(context, name, x, how)
        mixed = composites.silu(causal_convolution(context, f"{name}.conv1d", mixed, how.taps, is_biased=False))
        queries, keys, values = mixed.split(*(how.key_heads * how.key_size,) * 2, how.value_heads * size)
        decays = (_decay_rates(context, name, how.value_heads) * _time_steps(context, name, steps)).exp()
        by_column = map(columns, (values, decays, composites.sigmoid(rates)))
        y = linear_attention(context, name, Tokens(unit(queries) * how.key_size**-0.5, unit(keys), *by_column))
        y = y.reshape(*lead, how.key_heads, group, size)
        y = context.bare_norm(y.move_axis(2, 3) if how.tiled else y)
        y = y * context.weights.floats(f"{name}.norm.weight", size)
        gated = y.reshape(*gates.shape) * composites.silu(gates)
    return context.linear(f"{name}.out_proj", gated, context.config.width)


def mamba2(context: Context, name: str, x: Tensor, how: Mamba2) -> Tensor:
    """Linear attention, whose keys are Mamba's B and whose queries its C."""
    lead, width, keys_width = x.shape[:2], how.heads * how.head_size, how.groups * how.state_size

    def grouped(y: Tensor) -> Tensor:
        return y.reshape(*lead, how.groups, width_of(y) // how.groups)

    with context.graph.layer(name):
        widths = width, width + 2 * keys_width, how.heads
        gates, mixed, steps = context.linear(f"{name}.in_proj", x, sum(widths), how.is_biased).split(*widths)
        mixed = causal_convolution(context, f"{name}.conv1d", mixed, how.taps, how.has_convolution_bias)
        inputs, keys, queries = composites.silu(mixed).split(width, keys_width, keys_width)
        steps = _time_steps(context, name, steps).clamp(*how.step_limits)
        decays = (_decay_rates(context, name, how.heads) * steps).exp().repeat(-1, how.head_size)
        tokens = Tokens(*map(grouped, (queries, keys, inputs * steps.repeat(-1, how.head_size), decays)))
        skipped = inputs * context.weights.floats(f"{name}.D", how.heads).repeat(-1, how.head_size)
        y = (linear_attention(context, name, tokens) + grouped(skipped)) * composites.silu(grouped(gates))
        scales = context.weights.floats(f"{name}.norm.weight", how.groups, width // how.groups)
        y = (context.bare_norm(y) * scales).reshape(*lead, width)
    return context.linear(f"{name}.out_proj", y, context.config.width, how.is_biased)


def short_convolution(context: Context, name: str, x: Tensor, how: ShortConvolution) -> Tensor:
    width = width_of(x)
    with context.graph.layer(name):
        before, after, inputs = context.linear(f"{name}.in_proj", x, 3 * width, how.is_biased).split(*(width,) * 3)
        y = after * causal_convolution(context, f"{name}.conv", before * inputs, how.taps, how.is_biased)
    return context.linear(f"{name}.out_proj", y, width, how.is_biased)
