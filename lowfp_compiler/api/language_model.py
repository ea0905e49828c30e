"""The public API of `lm/`: a compiled decoder together with its config and tokenizer."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from lowfp_compiler.api.quick_start import Recalled, note_start, recall_start, start_key
from lowfp_compiler.codegen.targets import find_target
from lowfp_compiler.errors import LowfpError, byte_count, collected_warnings, whole_number
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.frontends import hub
from lowfp_compiler.frontends.tensor_file import read_tensors
from lowfp_compiler.lm.batch import Batch, takes_batches
from lowfp_compiler.lm.checkpoint import read_checkpoint
from lowfp_compiler.lm.config import Config
from lowfp_compiler.lm.feeds import decoder_feeds
from lowfp_compiler.lm.generation_config import GenerationConfig, id_list
from lowfp_compiler.lm.independence import ties_rows
from lowfp_compiler.lm.penalties import Penalties
from lowfp_compiler.lm.sampling import Sampler
from lowfp_compiler.lm.session import Generation, Session, check_ids
from lowfp_compiler.lm.text import Text
from lowfp_compiler.locks import COMPILING, cached_property
from lowfp_compiler.recipes.recipe import Recipe
from lowfp_compiler.recipes.recipe_file import RecipeLike, find_recipe, to_json
from lowfp_compiler.runtime.executable import Executable
from lowfp_compiler.runtime.experts import ExpertStats
from lowfp_compiler.runtime.pool import thread_count

if TYPE_CHECKING:
    from lowfp_compiler.api.data import DataLike
    from lowfp_compiler.api.model import Model
    from lowfp_compiler.api.ranks import Ranks
    from lowfp_compiler.verify.report import Report


class _Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None
    repetition_penalty: float | None


class LanguageModel:
    """`model` is the compiled graph, with its `stages` and `ir`."""

    def __init__(self, model: "Model") -> None:
        if "config.json" not in model.notes:
            raise LowfpError("this file holds a graph, not a language model; open it with load")
        self.model = model
        self._notes, self._recipe, self._threads = model.notes, model.recipe, model.threads
        self.config = Config.parse(model.notes["config.json"])

    @property
    def _decoder(self) -> Executable:
        return self.model.compilation.executable

    def _agreed(self, seeds: list[int]) -> list[int]:
        return self.model.group.gather(seeds)[0]

    @property
    def expert_stats(self) -> ExpertStats | None:
        """The hits, reads and waits so far, if experts are read from disk."""
        return self._decoder.expert_stats

    @cached_property
    def text(self) -> Text:
        """The tokenizer and the chat template. Needs the `text` extra."""
        return Text(self._notes)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The checkpoint's end-of-sequence token ids."""
        return frozenset(GenerationConfig(self._notes).ids("eos_token_id"))

    def check_ids(self, token_ids: Any, room_after: int = 0) -> Array:
        return check_ids(self.config, token_ids, room_after)

    def session(self) -> Session:
        return Session(self._decoder, self.config, self._threads)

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
        top_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        session: Session | None = None,
    ) -> Iterator[int]:
        """Yields ids as they come: greedily, unless there is a `temperature`.

        Ends before any id of `stop`, which is `end_tokens` by default, or when the context is full.
        `top_k`, `top_p` and `repetition_penalty` default to the checkpoint's; 0, 1 and 1 turn them off.
        A `session` keeps its cache for the tokens that `token_ids` begins with too, and forgets the rest.
        """
        fresh = self.session()
        if session is not None and not (isinstance(session, Session) and session.decoder is fresh.decoder):
            raise LowfpError("session must come from this model's session()")
        sampling = _Sampling(temperature, top_k, top_p, seed, repetition_penalty)
        return self._generations([token_ids], max_new_tokens, stop, sampling)[0].alone(session or fresh)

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
        width, decoder = whole_number("batch_size", batch_size, 1), self.session().decoder
        sampling = _Sampling(temperature, top_k, top_p, seed, repetition_penalty)
        generations = self._generations(prompts, max_new_tokens, stop, sampling)
        if takes_batches(decoder) and not ties_rows(self._recipe, self.config.layers):
            return Batch(decoder, self.config, self._threads, width).generate(generations)
        return ((index, token) for index, each in enumerate(generations) for token in each.alone(self.session()))

    def _generations(
        self, prompts: Iterable[Any], max_new_tokens: int, stop: int | Iterable[int] | None, sampling: _Sampling
    ) -> list[Generation]:
        count, checked = whole_number("max_new_tokens", max_new_tokens, 0), list(map(self.check_ids, prompts))
        if not all(map(len, checked)):
            raise LowfpError("generation needs at least one token to go on from")
        temperature, top_k, top_p, seed, repetition_penalty = sampling
        config = GenerationConfig(self._notes)
        config.check_support(is_sampling=temperature != 0)
        stops = self.end_tokens if stop is None else frozenset(id_list("stop", stop))
        cuts = config.keys if temperature != 0 else {}
        # All ranks must draw the same tokens.
        seeds = self._agreed([secrets.randbits(64) if seed is None else seed for _ in checked])
        top_k, top_p = cuts.get("top_k") if top_k is None else top_k, cuts.get("top_p", 1) if top_p is None else top_p
        samplers = [Sampler(temperature, top_k, top_p, each, cuts.get("min_p", 0)) for each in seeds]
        penalties, context = Penalties(config, repetition_penalty, stops), self.config.context
        return [Generation(ids, count, context, penalties, how) for ids, how in zip(checked, samplers, strict=False)]

    def verify(self, token_ids: Any = None, full: bool = False) -> "Report":
        ids = (
            np.random.default_rng(0).integers(0, self.config.vocabulary, 4)
            if token_ids is None
            else self.check_ids(token_ids)
        )
        return self.model.verify(decoder_feeds(ids), full)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes one file, tokenizer included, that `compile_lm` can open."""
        self.model.save(path)


class _RecalledLanguageModel(LanguageModel):
    """Runs from a cache entry alone. The compiler is imported, and the graph built, only if `model` is used."""

    def __init__(
        self, recalled: Recalled, notes: dict[str, str], threads: int, open_lazily: Callable[[], "Model"]
    ) -> None:
        self._recalled, self._open_lazily = recalled, open_lazily
        self._notes, self._recipe, self._threads = notes, recalled.recipe, threads
        self.config = Config.parse(notes["config.json"])

    @cached_property
    def model(self) -> "Model":
        model = self._open_lazily()
        model.compilation.adopt(self._recalled.entry, self._decoder)
        return model

    @property
    def _decoder(self) -> Executable:
        return self._recalled.executable

    def _agreed(self, seeds: list[int]) -> list[int]:
        return seeds

    def __reduce__(self) -> NoReturn:
        raise LowfpError("a compiled model holds native code, and cannot be pickled; use save and compile_lm")


def compile_lm(
    source: str | PathLike[str],
    recipe: RecipeLike = None,
    threads: int | None = None,
    *,
    target: str | None = None,
    calibration: "DataLike | None" = None,
    page_bytes: int | None = None,
    ranks: "Ranks | None" = None,
    expert_memory: int | str | None = None,
    expert_parallel: bool = False,
) -> LanguageModel:
    """Compiles a decoder's checkpoint: a folder, "hf:OWNER/NAME" or a saved .lowfp file.

    `expert_memory`, such as "128MB", bounds the memory that experts take; the others are read from disk when needed.
    With `expert_parallel`, `ranks` divide the experts among them, rather than each layer.
    """

    def open_model(stored: Any, lazy: bool = False) -> "Model":
        with COMPILING:
            from lowfp_compiler.api.model import Model
            from lowfp_compiler.api.settings import CompileSettings
            from lowfp_compiler.api.sources import open_language_model

        settings = CompileSettings(
            recipe,
            target,
            calibration,
            page_bytes,
            ranks=ranks,
            expert_memory=expert_memory,
            expert_parallel=expert_parallel,
        )
        with settings.group.together():
            count = settings.thread_count(threads)
            return Model(open_language_model(stored, settings.recipe), settings, count, lazy)

    # Calibration data and the other ranks are not part of a start's key, so those go by way of the graph.
    if calibration is not None or ranks is not None or expert_parallel or not isinstance(source, str | PathLike):
        return LanguageModel(open_model(source))
    recipe, count, cpu = find_recipe(recipe), thread_count(threads), find_target(target)
    memory = None if expert_memory is None else byte_count("expert_memory", expert_memory)
    stored, tensors, texts, notes = _stored(source)
    key = start_key(texts, tensors, (to_json(recipe), cpu.name, cpu.identity, repr(page_bytes)))
    if cpu.runs_here and (recalled := recall_start(key, memory)):
        return _RecalledLanguageModel(recalled, notes, count, partial(open_model, stored, lazy=True))

    with collected_warnings() as warnings:
        lm = LanguageModel(open_model(stored))
    # A recipe that leaves a seed open gets a new one at each start.
    if cpu.runs_here and (lm.model.recipe == recipe or recipe == Recipe()):
        note_start(key, lm.model.compilation.key, lm.model.recipe, warnings, lm._decoder.worker_loop())
    return lm


def _stored(source: str | PathLike[str]) -> tuple[Any, dict[str, Array], dict[str, str], dict[str, str]]:
    """What to compile, its tensors, all its texts, and those of them that a language model keeps."""
    if Path(source).suffix.lower() != ".lowfp":
        checkpoint = read_checkpoint(source)
        return checkpoint, checkpoint.tensors, checkpoint.texts, checkpoint.texts
    tensors, metadata = read_tensors(path := hub.find_file(source))
    notes = {name.removeprefix("note "): text for name, text in metadata.items() if name.startswith("note ")}
    return source if hub.parse(source) else path.absolute(), tensors, metadata, notes
