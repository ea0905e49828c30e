"""The public API of `lm/`: a compiled decoder together with its config and tokenizer."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lowfp_compiler.api.model import Model
from lowfp_compiler.errors import LowfpError, choose, whole_number
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.feeds import SEQUENCES, decoder_feeds
from lowfp_compiler.lm.generation.batch import Batch
from lowfp_compiler.lm.generation.config import GenerationConfig, id_list
from lowfp_compiler.lm.generation.drafts import Draft, Lookup, ModelDraft, generate_alone
from lowfp_compiler.lm.generation.generation import Generation
from lowfp_compiler.lm.generation.penalties import Penalties
from lowfp_compiler.lm.generation.sampling import Sampler
from lowfp_compiler.lm.generation.session import Session, check_ids
from lowfp_compiler.lm.independence import is_batch_invariant
from lowfp_compiler.lm.text.tokenizer import Text
from lowfp_compiler.locks import cached_property
from lowfp_compiler.model.data import DataLike
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.model.source_files import read_language_model
from lowfp_compiler.recipes.recipe_file import RecipeLike
from lowfp_compiler.runtime.experts import ExpertStats

if TYPE_CHECKING:
    from lowfp_compiler.api.ranks import Ranks
    from lowfp_compiler.traces.trace import Trace
    from lowfp_compiler.verify.report import Report


class _Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None
    repetition_penalty: float | None


class LanguageModel:
    """A compiled decoder with its tokenizer, from `compile_lm`. `model` is its graph, with the `stages` and `ir`.

    ids = lm.text.chat([{"role": "user", "content": "Explain FP8."}])
    print("".join(lm.text.stream(lm.generate(ids))))
    """

    def __init__(self, model: Model) -> None:
        if not model.texts:
            raise LowfpError("this file holds a graph, not a language model; open it with load")
        self.model = model
        self.config = Config.parse(model.texts["config.json"])

    @property
    def expert_stats(self) -> ExpertStats | None:
        """The hits, reads and waits so far, if experts are read from disk."""
        return self.model.expert_stats

    @cached_property
    def text(self) -> Text:
        """The tokenizer and the chat template. Needs the `text` extra."""
        return Text(self.model.texts)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The checkpoint's end-of-sequence token ids."""
        return frozenset(GenerationConfig(self.model.texts).ids("eos_token_id"))

    def check_ids(self, token_ids: Any, already_cached: int = 0) -> Array:
        """The ids as an array, if they are in the vocabulary and fit the context after `already_cached` tokens."""
        return check_ids(self.config, token_ids, already_cached)

    def session(self) -> Session:
        """A new sequence with an empty KV cache, which `feed` extends."""
        return Session(self.model.executable, self.config, self.model.threads)

    def logits(self, token_ids: Any) -> Array:
        """The scores of the next token after each of these: float32, [tokens, vocabulary]."""
        return self.session().feed(token_ids)

    def generate(
        self,
        token_ids: Any,
        max_new_tokens: int = 64,
        stop: int | Iterable[int] | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        session: Session | None = None,
        draft: "str | LanguageModel | None" = "auto",
    ) -> Iterator[int]:
        """Yields ids as they come: greedily, unless there is a `temperature`.

        Ends before any id of `stop`, which is `end_tokens` by default, or when the context is full.
        `top_k`, `top_p` and `repetition_penalty` default to the checkpoint's; 0, 1 and 1 turn them off.
        A `session` keeps its cache for the tokens that `token_ids` begins with too, and forgets the rest.

        A `draft` guesses tokens, which one call then checks together. That changes the speed, and never a token.
        "lookup" guesses from the text so far, and another model with the same vocabulary by generating.
        "auto" is "lookup", unless the recipe ties rows together or the model has experts.
        """
        if session is not None and not (isinstance(session, Session) and session.decoder is self.model.executable):
            raise LowfpError("session must come from this model's session()")
        sampling = _Sampling(temperature, top_k, top_p, seed, repetition_penalty)
        (generation,) = self._generations([token_ids], max_new_tokens, stop, sampling)
        session = session or self.session()
        return generate_alone(generation, session, self._draft(draft, session))

    def _draft(self, draft: "str | LanguageModel | None", session: Session) -> Draft | None:
        if not isinstance(draft, LanguageModel | None) and choose("draft", draft, ("auto", "lookup")) == "auto":
            # Each row of a mixture reads experts of its own, so a guess is far from free.
            return Lookup() if self._is_batch_invariant and not self.model.executable.interface.stacks else None
        if draft is None:
            return None
        if not self._is_batch_invariant:
            raise LowfpError("this recipe is not batch-invariant, so a draft could change the tokens; use draft=None")
        if isinstance(draft, str):
            return Lookup()
        if draft.config.vocabulary != self.config.vocabulary:
            sizes = f"{draft.config.vocabulary} tokens, and the model's {self.config.vocabulary}"
            raise LowfpError(f"a draft needs the model's vocabulary, but its own has {sizes}")
        if session.draft is None or session.draft.decoder is not draft.model.executable:
            session.draft = draft.session()
        # A step is bound by memory. Each rank has its own share of the weights, and all must guess alike.
        cost = self.model.group.gather(draft.model.weight_bytes / self.model.weight_bytes)[0]
        return ModelDraft(session.draft, cost)

    @cached_property
    def _is_batch_invariant(self) -> bool:
        return is_batch_invariant(self.model.recipe, self.config.layers)

    def generate_many(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int = 64,
        stop: int | Iterable[int] | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        batch_size: int = 16,
    ) -> Iterator[tuple[int, int]]:
        """Yields (index of a prompt, id) as they come. Each prompt gets the ids that `generate` gives it.

        Up to `batch_size` sequences share a call, and the next prompt starts when one of them ends.
        """
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise LowfpError(f"prompts is a list of sequences of token ids, not {type(prompts).__name__}")
        width, decoder = whole_number("batch_size", batch_size, 1), self.model.executable
        sampling = _Sampling(temperature, top_k, top_p, seed, repetition_penalty)
        generations = self._generations(prompts, max_new_tokens, stop, sampling)
        if SEQUENCES in decoder.signature.symbols and self._is_batch_invariant:
            return Batch(decoder, self.model.threads, width).generate(generations)
        alone = (generate_alone(each, self.session()) for each in generations)
        return ((index, token) for index, tokens in enumerate(alone) for token in tokens)

    def _generations(
        self, prompts: Iterable[Any], max_new_tokens: int, stop: int | Iterable[int] | None, sampling: _Sampling
    ) -> list[Generation]:
        count, checked = whole_number("max_new_tokens", max_new_tokens, 0), list(map(self.check_ids, prompts))
        if not all(map(len, checked)):
            raise LowfpError("generation needs at least one token to go on from")
        temperature, top_k, top_p, seed, repetition_penalty = sampling
        config = GenerationConfig(self.model.texts)
        config.check_support(is_sampling=temperature != 0)
        stops = self.end_tokens if stop is None else frozenset(id_list("stop", stop))
        cuts = config.keys if temperature != 0 else {}
        # All ranks must draw the same tokens.
        seeds = self.model.group.gather([secrets.randbits(64) if seed is None else seed for _ in checked])[0]
        top_k, top_p = cuts.get("top_k") if top_k is None else top_k, cuts.get("top_p", 1) if top_p is None else top_p
        samplers = [Sampler(temperature, top_k, top_p, each, cuts.get("min_p", 0)) for each in seeds]
        penalties, context = Penalties(config, repetition_penalty, stops), self.config.context
        return [Generation(ids, count, context, penalties, how) for ids, how in zip(checked, samplers, strict=False)]

    def verify(self, token_ids: Any = None, full: bool = False) -> "Report":
        """`Model.verify`, on these tokens or on four seeded ones."""
        ids = (
            np.random.default_rng(0).integers(0, self.config.vocabulary, 4)
            if token_ids is None
            else self.check_ids(token_ids)
        )
        return self.model.verify(decoder_feeds(ids), full)

    def trace(self, token_ids: Any, match: str | Sequence[str] = "*") -> "Trace":
        """Golden values for these tokens, from an empty cache. See `Model.trace`."""
        return self.model.trace(decoder_feeds(self.check_ids(token_ids)), match)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes one file, tokenizer included, that `compile_lm` can open."""
        self.model.save(path)


def compile_lm(
    source: str | PathLike[str],
    recipe: RecipeLike = None,
    threads: int | None = None,
    *,
    target: str | None = None,
    calibration: DataLike | None = None,
    page_bytes: int | None = None,
    ranks: "Ranks | None" = None,
    expert_memory: int | str | None = None,
    expert_parallel: bool = False,
    passes: Mapping[str, Any] | None = None,
) -> LanguageModel:
    """Compiles a decoder's checkpoint: a folder, "hf:OWNER/NAME" or a saved .lowfp file.

    `expert_memory`, such as "128MB", bounds the memory that experts take; the others are read from disk when needed.
    With `expert_parallel`, `ranks` divide the experts among them, rather than each layer.
    """
    experts: dict[str, Any] = {"expert_memory": expert_memory, "expert_parallel": expert_parallel}
    settings = CompileSettings(recipe, target, calibration, page_bytes, ranks=ranks, passes=passes, **experts)
    return LanguageModel(Model(source, settings, threads, read=read_language_model))
