"""What a model has besides its graph and its weights."""

from dataclasses import dataclass, field

from lowfp_compiler.formats.wide import Array
from lowfp_compiler.recipes.recipe import Recipe


@dataclass(frozen=True)
class Metadata:
    """The `recipe` that its IR has built in, and the `state` that it goes on from.

    A language model has the `texts` of its checkpoint, such as config.json, by name. A trainer's checkpoint has the
    settings and progress of its `training`, as JSON.
    """

    recipe: Recipe = field(default_factory=Recipe)
    state: dict[str, Array] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    training: str | None = None
