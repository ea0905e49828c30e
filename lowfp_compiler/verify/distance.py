"""How far a model's outputs lie from those of another, summed over many calls in compiled kernels."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from lowfp_compiler.dialects import nn
from lowfp_compiler.dialects.types import spec_of
from lowfp_compiler.driver.snippets import compiled, symbolic
from lowfp_compiler.formats.catalog import Element
from lowfp_compiler.formats.narrow import Format
from lowfp_compiler.formats.wide import F32, F64, I64, Array
from lowfp_compiler.ir.builder import Builder
from lowfp_compiler.ir.tensor import Tensor


def float_outputs(graph: nn.GraphOp) -> dict[str, Element]:
    outputs = {name: spec_of(value).element for name, value in graph.data_outputs.items()}
    return {name: element for name, element in outputs.items() if isinstance(element, Format) or element.is_float}


class Distance:
    """`error` is the worst output's relative error."""

    def __init__(self, outputs: Mapping[str, Element], threads: int) -> None:
        self._outputs, self._threads = outputs, threads
        self._sums = {name: np.zeros(2) for name in outputs}

    def add(self, found: Mapping[str, Array], wanted: Mapping[str, Array]) -> None:
        for name, element in self._outputs.items():
            # Where data decides a size, rounding may change it.
            if found[name].shape != wanted[name].shape:
                self._sums[name][0] = math.inf
                continue
            pair = {"found": found[name].reshape(-1), "wanted": wanted[name].reshape(-1)}
            self._sums[name] += list(compiled(_squares, element).run(pair, self._threads).values())

    @property
    def error(self) -> float:
        ratios = [part / whole if whole else math.inf if part else 0.0 for part, whole in self._sums.values()]
        return math.inf if any(map(math.isnan, ratios)) else math.sqrt(max(ratios))


class Predictions:
    """Compares a language model's logits with a reference's. `error` is the mean KL divergence, in nats."""

    def __init__(self, threads: int) -> None:
        self._threads, self._sums = threads, defaultdict[str, float](float)

    def add(self, found: Mapping[str, Array], wanted: Mapping[str, Array], following: Array | None = None) -> None:
        """`following` has the token that really came after each row, or after all but the last few."""
        (name,), known = wanted, np.zeros(0, np.int64) if following is None else following
        inputs = {"found": found[name], "wanted": wanted[name], "following": known}
        rows = {"rows": len(wanted[name]), "scored": len(known)}
        for total, value in (compiled(_compared).run(inputs, self._threads) | rows).items():
            self._sums[total] += float(value)

    @property
    def error(self) -> float:
        divergence = self._sums["divergence"] / max(self._sums["rows"], 1)
        return math.inf if math.isnan(divergence) else max(divergence, 0)

    @property
    def figures(self) -> dict[str, float]:
        """Top-1 agreement is the share of positions at which both think the same token the likeliest."""
        sums = self._sums
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(sums["surprise"] / sums["scored"])) if sums["scored"] else math.nan
        return {"perplexity": perplexity, "top1_agreement": sums["agreed"] / max(sums["rows"], 1)}


def _squares(builder: Builder, element: Element) -> dict[str, Tensor]:
    """The squared norms of the error and of the reference. Matching infinities and NaNs, as in masks, add nothing."""
    found, wanted = (builder.input(name, symbolic(1), element).cast(F64) for name in ("found", "wanted"))
    difference = (found.eq(wanted) | (found.is_nan() & wanted.is_nan())).select(0.0, found - wanted)
    finite = (abs(wanted) < math.inf).select(wanted, 0.0)
    return {"part": (difference * difference).sum(keepdims=False), "whole": (finite * finite).sum(keepdims=False)}


def _compared(builder: Builder) -> dict[str, Tensor]:
    *shape, scored = symbolic(3)
    logits = [builder.input(name, shape) for name in ("found", "wanted")]
    shifted = [x - x.max(-1) for x in logits]
    found, wanted = (x - x.exp().cast(F64).sum(-1).log().cast(F32) for x in shifted)
    following = builder.input("following", [scored], I64).unsqueeze(1)
    terms = {
        "divergence": wanted.exp() * (wanted - found),
        "agreed": logits[0].top_k(1).eq(logits[1].top_k(1)),
        "surprise": -found.slice(0, 0, scored).gather(following, -1, pointwise=True),
    }
    return {name: term.cast(F64).sum(keepdims=False) for name, term in terms.items()}
