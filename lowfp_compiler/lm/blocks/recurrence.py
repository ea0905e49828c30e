"""What recurrent layers carry from token to token: the last inputs of a short convolution, and a matrix.

Both walk the tokens one by one, so a prompt gets the bits that decoding does.
"""

from functools import reduce
from operator import add
from typing import NamedTuple

from lowfp_compiler.formats.wide import F32
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.context import Context, width_of
from lowfp_compiler.shapes.dims import Dim
from lowfp_compiler.shapes.spec import Role


def _state(context: Context, name: str, *shape: Dim) -> Tensor:
    """Zeros for a sequence that has no tokens yet, whatever an earlier one left."""
    stored = context.graph.input(name, (context.sequences, *shape), F32, Role.STATE)
    is_new = (context.offsets + context.past).eq(0)
    return is_new.reshape(context.sequences, *(1,) * len(shape)).select(0.0, stored)


def causal_convolution(context: Context, name: str, x: Tensor, taps: int, is_biased: bool) -> Tensor:
    """Each channel of [sequences, each, channels] on its own, over the last `taps` tokens."""
    graph, channels = context.graph, width_of(x)
    with graph.layer(name):
        weights = context.weights.floats(f"{name}.weight", channels, taps).transpose()
        seen = graph.concat([_state(context, f"{name}.inputs", taps - 1, channels), x], 1)
        graph.output(f"{name}.inputs", seen.slice(1, context.each, taps - 1), Role.STATE)
        y: Tensor = reduce(add, (seen.slice(1, tap, context.each) * weights.slice(0, tap, 1) for tap in range(taps)))
        return context.plus_vector(f"{name}.bias", y) if is_biased else y


class Tokens(NamedTuple):
    """Each is [sequences, each, key heads, ...]. The value heads that share a key head lie side by side as columns.

    `queries` and `keys` end in the size of a key, and the others have a number for each column.
    """

    queries: Tensor
    keys: Tensor
    values: Tensor
    decays: Tensor
    rates: Tensor | None = None


def linear_attention(context: Context, name: str, tokens: Tokens) -> Tensor:
    """Each key head has a matrix M, of key size by columns. For each token:

        M = decay * M
        u = value, or with the delta rule, rate * (value - key @ M)
        M = M + outer(key, u)
        output = query @ M

    The output is worked out from the old M, so that one pass over it serves the query and the key.
    """
    graph, (queries, keys, values, decays, rates) = context.graph, tokens
    probes = graph.concat([x.unsqueeze(3) for x in ([queries] if rates is None else [queries, keys])], 3)

    def step(token: Tensor, matrix: Tensor) -> list[Tensor]:
        key, decay, update = (x.gather(token, 1).unsqueeze(2) for x in (keys, decays, values))
        read = probes.gather(token, 1) @ matrix * decay
        if rates is not None:
            update = rates.gather(token, 1).unsqueeze(2) * (update - read.slice(2, 1, 1))
        return [matrix * decay + key.move_axis(2, 3) * update, read.slice(2, 0, 1), update]

    start = _state(context, f"{name}.state", *keys.shape[2:], width_of(values))
    last, *stacked = graph.loop(context.each, [start], step)
    graph.output(f"{name}.state", last, Role.STATE)
    read, updates = (x.move_axis(0, 1).reshape(*values.shape) for x in stacked)
    return read + (queries * keys).sum(-1) * updates
