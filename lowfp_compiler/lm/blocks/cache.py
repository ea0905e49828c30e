"""A layer's KV cache, as states of the graph. It lies in memory as attention's matmuls read it."""

from typing import NamedTuple

from lowfp_compiler.formats.narrow import IntFormat
from lowfp_compiler.ir.tensor import Tensor
from lowfp_compiler.lm.blocks.context import Context, width_of
from lowfp_compiler.numerics.attention import narrowed, widened
from lowfp_compiler.recipes.recipe import Quantizer
from lowfp_compiler.shapes import dims
from lowfp_compiler.shapes.spec import Role

# The keys of this many tokens lie side by side, as the columns of a panel do. A cache is whole pages.
PAGE = 64


class Cache(NamedTuple):
    """`how` rounds what it stores, with a scale for each token and head. With a `window`, it may lose older tokens."""

    context: Context
    layer: str
    how: Quantizer | None
    window: int | None

    @property
    def _word(self) -> int:
        """How many consecutive terms of a sum a dot product's lane takes."""
        if self.how is None or self.how.half:
            return 1 if self.how is None else 2
        return 4 if isinstance(self.how.element, IntFormat) and self.context.recipe.attention else 1

    def keys(self, new: Tensor) -> Tensor:
        """Appends [sequences, heads, each, size], and gives all tokens' keys, transposed."""
        tile = PAGE, self._word if width_of(new) % self._word == 0 else 1
        return self._widened(self._appended("keys", new, tile).move_axis(-1, -2))

    def values(self, new: Tensor) -> Tensor:
        return self._widened(self._appended("values", new, (self._word, 1)))

    def _widened(self, stored: Tensor) -> Tensor:
        return widened(stored, self.how) if self.how else stored

    def _appended(self, name: str, new: Tensor, tile: tuple[int, int]) -> Tensor:
        stored = narrowed(new, self.how) if self.how else new
        if len(parts := stored.parts()) == 1:
            return self._updated(name, stored, tile)
        codes, scales = self._updated(f"{name} codes", parts.codes, tile), self._updated(f"{name} scales", parts.scales)
        return new.builder.assemble(codes, scales, (1, 1, 1, None))

    def _updated(self, name: str, new: Tensor, tile: tuple[int, int] = (1, 1)) -> Tensor:
        context, (sequences, heads, _, size) = self.context, new.shape
        tokens, name, is_tiled = dims.round_up(context.capacity, PAGE), f"{self.layer}.{name}", tile != (1, 1)
        shape = (tokens // tile[0], size // tile[1], *tile) if is_tiled else (tokens, size)
        state = context.graph.input(name, (sequences, heads, *shape), new.element, Role.STATE)
        state.op.configure({"window": self.window})
        updated = state.update(new, 2, context.past, context.offsets)
        context.graph.output(name, updated, Role.STATE)
        whole = updated.move_axis(-2, -3).reshape(sequences, heads, tokens, size) if is_tiled else updated
        return whole.slice(2, 0, context.past + context.each)
