"""The options of one request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lowfp_compiler.errors import LowfpError, whole_number
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.generation.config import GenerationConfig
from lowfp_compiler.lm.generation.sampling import Sampler

# Takes the ids that have been generated so far, and the next one's logits. It changes those, or returns others.
LogitsHook = Callable[[list[int], Array], Array | None]


@dataclass(frozen=True, kw_only=True)
class Options:
    """`top_k`, `top_p`, `min_p` and `repetition_penalty` default to the checkpoint's; 0, 1, 0 and 1 turn them off."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logits_hook: LogitsHook | None = None
    logprobs: int | None = None
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        if not (self.logits_hook is None or callable(self.logits_hook)):
            raise LowfpError(f"logits_hook is a function of the ids and the logits, not {self.logits_hook!r}")

    def sampler(self, config: GenerationConfig, seed: int) -> Sampler:
        usual = config.keys if self.temperature != 0 else {}
        top_k = usual.get("top_k") if self.top_k is None else self.top_k
        top_p = usual.get("top_p", 1) if self.top_p is None else self.top_p
        return Sampler(
            self.temperature, top_k, top_p, seed, usual.get("min_p", 0) if self.min_p is None else self.min_p
        )

    def top_logprobs(self, vocabulary: int) -> int | None:
        """How many of the likeliest tokens to report beside each chosen one; None for no report."""
        if self.logprobs is None or isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return whole_number("logprobs", self.logprobs, 0, vocabulary)
