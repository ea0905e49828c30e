"""Language models: a compiled decoder, the caches of its conversations, and generation."""

import secrets
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from lowfp_compiler.api.data import DataLike
from lowfp_compiler.api.model import Model
from lowfp_compiler.api.options import Settings
from lowfp_compiler.api.ranks import Ranks
from lowfp_compiler.api.sampling import Sampler
from lowfp_compiler.api.sources import open_language_model
from lowfp_compiler.api.text import Text
from lowfp_compiler.dialects import dims
from lowfp_compiler.errors import LowfpError, whole_number
from lowfp_compiler.files import parse_json
from lowfp_compiler.formats.arrays import as_elements
from lowfp_compiler.formats.recipe_file import RecipeLike
from lowfp_compiler.formats.wide import I64, Array
from lowfp_compiler.frontends.llama.config import Config
from lowfp_compiler.frontends.llama.decoder import decoder_feeds
from lowfp_compiler.runtime.buffers import zeros
from lowfp_compiler.verify.report import Report

# A long prompt goes through in pieces of this many tokens, which bounds the arena and changes no bit.
PROMPT_PIECE = 512
LEAST_CAPACITY = 256
# A capacity just off a power of two keeps the rows of a transposed cache out of each other's cache sets.
CAPACITY_SKEW = 16


class Session:
    """One sequence, with a KV cache of its own."""

    def __init__(self, language_model: "LanguageModel") -> None:
        self._language_model = language_model
        self._executable = language_model.model.compilation.executable
        self._state: dict[str, Array] = {}
        self._capacity = 0
        self.length = 0

    def feed(self, token_ids: Any, last_only: bool = False) -> Array:
        """Appends tokens. Gives their logits, [tokens, vocabulary]; or only the last one's, for much less work."""
        ids = self._language_model.check_ids(token_ids, room_after=self.length)
        self._reserve(self.length + len(ids))
        pieces = []
        for start in range(0, max(len(ids), 1), PROMPT_PIECE):
            piece = ids[start : start + PROMPT_PIECE]
            keep = min(len(piece), int(start + PROMPT_PIECE >= len(ids))) if last_only else len(piece)
            inputs = decoder_feeds(piece, self.length, self._capacity, keep) | self._state
            self._state = self._executable.run(inputs, self._language_model.model.threads)
            pieces.append(self._state.pop("logits"))
            self.length += len(piece)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _reserve(self, length: int) -> None:
        if self._state and length <= self._capacity:
            return
        self._capacity = max(LEAST_CAPACITY, 1 << (length - 1).bit_length()) + CAPACITY_SKEW
        for port in self._executable.signature.inputs:
            if port.role == "state":
                name, spec = port.name, port.spec
                grown = zeros(dims.concrete(spec.shape, {"capacity": self._capacity}), spec.element.storage)
                if name in self._state:
                    grown[tuple(map(slice, self._state[name].shape))] = self._state[name]
                self._state[name] = grown


class LanguageModel:
    """`model` is the compiled graph, with its `stages` and `ir`."""

    def __init__(self, model: Model) -> None:
        if "config.json" not in model.notes:
            raise LowfpError("this file holds a graph, not a language model; open it with load")
        self.model = model
        self.config = Config.parse(model.notes["config.json"])

    @cached_property
    def text(self) -> Text:
        """The tokenizer and the chat template. Needs the `text` extra."""
        return Text(self.model.notes)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The ids that the checkpoint says end a text."""
        names = [name for name in ("generation_config.json", "config.json") if name in self.model.notes]
        listed = [parse_json(self.model.notes[name], name).get("eos_token_id") for name in names]
        return _id_set("eos_token_id", next((ids for ids in listed if ids is not None), ()))

    def check_ids(self, token_ids: Any, room_after: int = 0) -> Array:
        ids = as_elements("token_ids", list(token_ids) if isinstance(token_ids, Iterator) else token_ids, I64)
        if ids.ndim != 1:
            raise LowfpError(f"token_ids is one sequence of integers, not an array of shape {list(ids.shape)}")
        if (outside := ids[(ids < 0) | (ids >= self.config.vocabulary)]).size:
            raise LowfpError(f"the token id {outside[0]} is outside the vocabulary of {self.config.vocabulary}")
        if room_after + len(ids) > self.config.context:
            raise LowfpError(f"{room_after + len(ids)} tokens exceed the model's context of {self.config.context}")
        return ids

    def session(self) -> Session:
        return Session(self)

    def logits(self, token_ids: Any) -> Array:
        """float32, [tokens, vocabulary]."""
        return self.session().feed(token_ids)

    def generate(
        self,
        token_ids: Any,
        max_new_tokens: int = 64,
        stop: int | Iterable[int] | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yields ids as they come: greedily, unless there is a `temperature`.

        Ends before any id of `stop`, which is `end_tokens` by default; `stop=()` never ends early.
        """
        count, ids = whole_number("max_new_tokens", max_new_tokens, 0), self.check_ids(token_ids).copy()
        if not len(ids):
            raise LowfpError("generation needs at least one token to go on from")
        stops = self.end_tokens if stop is None else _id_set("stop", stop)
        # All ranks must draw the same tokens.
        seed = self.model.group.gather(secrets.randbits(64) if seed is None else seed)[0]
        return self._generate(ids, count, stops, Sampler(temperature, top_k, top_p, seed))

    def _generate(self, ids: Array, count: int, stops: Collection[int], sampler: Sampler) -> Iterator[int]:
        session = self.session()
        for _ in range(count):
            token = sampler.pick(session.feed(ids, last_only=True)[0])
            if token in stops:
                return
            yield token
            ids = np.array([token], np.int64)

    def verify(self, token_ids: Any = None, full: bool = False) -> Report:
        ids = (
            np.random.default_rng(0).integers(0, self.config.vocabulary, 4)
            if token_ids is None
            else self.check_ids(token_ids)
        )
        return self.model.verify(decoder_feeds(ids), full)

    def save(self, path: str | PathLike[str]) -> None:
        """One file, tokenizer included, that `compile_lm` takes."""
        self.model.save(path)


def _id_set(what: str, ids: Any) -> frozenset[int]:
    return frozenset(whole_number(f"each id of {what}", id, 0) for id in (ids if isinstance(ids, Iterable) else [ids]))


def compile_lm(
    source: str | PathLike[str],
    recipe: RecipeLike = None,
    threads: int | None = None,
    *,
    target: str | None = None,
    calibration: DataLike | None = None,
    page_bytes: int | None = None,
    ranks: Ranks | None = None,
) -> LanguageModel:
    """Compiles a Llama, SmolLM2, Qwen2 or Qwen3 checkpoint: a folder, "hf:OWNER/NAME" or a saved .lowfp file."""
    settings = Settings(recipe, target, calibration, page_bytes, ranks=ranks)
    with settings.group.together():
        count = settings.thread_count(threads)
        return LanguageModel(Model(open_language_model(source, settings.recipe), settings, count))
