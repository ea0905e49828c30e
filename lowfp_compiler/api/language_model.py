"""The public API of `lm/`: a compiled decoder together with its config and tokenizer."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lowfp_compiler.api.model import Model
from lowfp_compiler.errors import LowfpError, choose, whole_number
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.feeds import SEQUENCES, decoder_feeds
from lowfp_compiler.lm.generation.batch import Batch, Stop
from lowfp_compiler.lm.generation.completion import Completion
from lowfp_compiler.lm.generation.config import GenerationConfig, id_list
from lowfp_compiler.lm.generation.drafts import Draft, Lookup, ModelDraft, generate_alone
from lowfp_compiler.lm.generation.generation import Generation
from lowfp_compiler.lm.generation.options import Options
from lowfp_compiler.lm.generation.penalties import Penalties
from lowfp_compiler.lm.generation.session import Session, check_ids
from lowfp_compiler.lm.generation.slots import Slots
from lowfp_compiler.lm.independence import is_batch_invariant
from lowfp_compiler.lm.text.streams import TextStream
from lowfp_compiler.lm.text.tokenizer import Text
from lowfp_compiler.locks import cached_property
from lowfp_compiler.model.data import DataLike
from lowfp_compiler.model.settings import CompileSettings
from lowfp_compiler.model.source_files import adapted, read_language_model
from lowfp_compiler.recipes.recipe_file import RecipeLike
from lowfp_compiler.runtime.experts import ExpertStats

if TYPE_CHECKING:
    from lowfp_compiler.api.ranks import Ranks
    from lowfp_compiler.traces.trace import Trace
    from lowfp_compiler.verify.report import Report


MOST_SEQUENCES = 4096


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
        return frozenset(self._generation_config.ids("eos_token_id"))

    @cached_property
    def _generation_config(self) -> GenerationConfig:
        return GenerationConfig(self.model.texts)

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
        stop: Stop = None,
        *,
        session: Session | None = None,
        draft: "str | LanguageModel | None" = "auto",
        **options: Any,
    ) -> Completion:
        """An iterator of ids, which are picked greedily unless there is a `temperature`.

        It ends before any id or string of `stop`, or when the context is full. Ids replace `end_tokens`; strings add
        to them. A `session` keeps its cache for the tokens that `token_ids` begins with too, and forgets the rest.

        The `options` are `temperature`, `top_k`, `top_p`, `min_p`, `seed`, `repetition_penalty`, `presence_penalty`,
        `frequency_penalty`, `logit_bias`, `logits_hook`, `logprobs` and `skip_special_tokens`.

        A `draft` guesses tokens, which one call then checks together. That changes the speed, and never a token.
        "lookup" guesses from the text so far, and another model with the same vocabulary by generating.
        "auto" is "lookup", unless the recipe ties rows together or the model has experts.
        """
        if session is not None and not (isinstance(session, Session) and session.decoder is self.model.executable):
            raise LowfpError("session must come from this model's session()")
        completion, session = self._completion(token_ids, max_new_tokens, stop, **options), session or self.session()
        completion.run_by(
            partial(next, generate_alone(completion.generation, session, self._draft(draft, session)), None)
        )
        return completion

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

    @property
    def _takes_batches(self) -> bool:
        return SEQUENCES in self.model.executable.signature.symbols and self._is_batch_invariant

    def batch(self, batch_size: int = 16) -> Batch:
        """An empty batch, in which up to `batch_size` requests run at a time."""
        if not self._takes_batches:
            raise LowfpError("this model is not batch-invariant, so requests cannot share a call; use generate")
        width = whole_number("batch_size", batch_size, 1, MOST_SEQUENCES)
        return Batch(Slots(self.model.executable, self.config, self.model.threads, width), self._completion)

    def generate_many(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int = 64,
        stop: Stop = None,
        *,
        batch_size: int = 16,
        **options: Any,
    ) -> Iterator[tuple[int, int]]:
        """Yields (index of a prompt, id) as they come. Each prompt gets the ids that `generate` gives it.

        Up to `batch_size` sequences share a call, and the next prompt starts when one of them ends.
        """
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise LowfpError(f"prompts is a list of sequences of token ids, not {type(prompts).__name__}")
        width, stop = whole_number("batch_size", batch_size, 1), list(stop) if isinstance(stop, Iterator) else stop
        completions = [self._completion(ids, max_new_tokens, stop, **options) for ids in prompts]
        if self._takes_batches:
            return self.batch(max(min(width, len(completions), MOST_SEQUENCES), 1)).interleaved(completions)
        return self._in_turn(completions)

    def _in_turn(self, completions: list[Completion]) -> Iterator[tuple[int, int]]:
        for index, completion in enumerate(completions):
            completion.run_by(partial(next, generate_alone(completion.generation, self.session()), None))
            yield from ((index, token) for token in completion)

    def _completion(self, token_ids: Any, max_new_tokens: int, stop: Stop, **given: Any) -> Completion:
        count = whole_number("max_new_tokens", max_new_tokens, 0)
        ids = self.check_ids(token_ids)
        options = Options(**given)
        if not len(ids):
            raise LowfpError("generation needs at least one token to go on from")
        config, vocabulary = self._generation_config, self.config.vocabulary
        config.check_support(is_sampling=options.temperature != 0)
        stop_ids, stop_strings = self._stops(stop)
        # All ranks must draw the same tokens.
        seed = self.model.group.gather(secrets.randbits(64) if options.seed is None else options.seed)[0]
        penalties, sampler = Penalties(config, options, stop_ids, vocabulary), options.sampler(config, seed)
        generation = Generation(ids, count, self.config.context, penalties, sampler, options.logits_hook)

        def open_text() -> TextStream:
            return TextStream(partial(self.text.decode, skip_special_tokens=options.skip_special_tokens), ids.tolist())

        return Completion(generation, stop_strings, options.top_logprobs(vocabulary), open_text)

    def _stops(self, stop: Stop) -> tuple[frozenset[int], list[str]]:
        if stop is None:
            return self.end_tokens, []
        listed = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else [stop]
        strings = [each for each in listed if isinstance(each, str)]
        ids = frozenset(id_list("stop", [each for each in listed if not isinstance(each, str)]))
        if "" in strings:
            raise LowfpError("a stop string cannot be empty")
        if not strings:
            return ids, []
        # Text leaves special tokens out, so one that is named here counts by its id.
        special = {id for token, id in self.text.special_ids.items() if token in strings}
        return (ids or self.end_tokens) | special, strings

    def verify(self, token_ids: Any = None, full: bool = False) -> "Report":
        """`Model.verify`, on these tokens or on four seeded ones."""
        seeded = np.random.default_rng(0).integers(0, self.config.vocabulary, 4)
        ids = seeded if token_ids is None else self.check_ids(token_ids)
        return self.model.verify(decoder_feeds(ids), full)

    def trace(self, token_ids: Any, match: str | Sequence[str] = "*") -> "Trace":
        """Golden values for these tokens, from an empty cache. See `Model.trace`."""
        return self.model.trace(decoder_feeds(self.check_ids(token_ids)), match)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes one file, tokenizer included, that `compile_lm` can open."""
        self.model.save(path)

    def build(self, folder: str | PathLike[str], name: str = "model") -> list[Path]:
        """`Model.build`. The C program gives token ids and gets logits; the tokenizer is not built in."""
        return self.model.build(folder, name)


def compile_lm(
    source: str | PathLike[str],
    recipe: RecipeLike = None,
    threads: int | None = None,
    *,
    adapter: str | PathLike[str] | None = None,
    target: str | None = None,
    calibration: DataLike | None = None,
    page_bytes: int | None = None,
    ranks: "Ranks | None" = None,
    expert_memory: int | str | None = None,
    expert_parallel: bool = False,
    passes: Mapping[str, Any] | None = None,
) -> LanguageModel:
    """Compiles a decoder's checkpoint: a folder, a GGUF file, either of them on the hub, or a saved .lowfp file.

    `adapter` is a PEFT LoRA folder, which is merged into the weights before the recipe applies.
    `expert_memory`, such as "128MB", bounds the memory that experts take; the others are read from disk when needed.
    With `expert_parallel`, `ranks` divide the experts among them, rather than each layer.
    """
    experts: dict[str, Any] = {"expert_memory": expert_memory, "expert_parallel": expert_parallel}
    settings = CompileSettings(recipe, target, calibration, page_bytes, ranks=ranks, passes=passes, **experts)
    return LanguageModel(Model(adapted(source, adapter), settings, threads, read=read_language_model))
