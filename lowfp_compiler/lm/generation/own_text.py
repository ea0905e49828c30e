"""Text that a language model writes itself, to calibrate on when the user gives none."""

from itertools import count

import numpy as np

from lowfp_compiler.driver.compilation import Compilation
from lowfp_compiler.files.mapping import unchanged
from lowfp_compiler.formats.wide import Array
from lowfp_compiler.ir.program import Program
from lowfp_compiler.lm.checkpoint.config import Config
from lowfp_compiler.lm.generation.config import GenerationConfig
from lowfp_compiler.lm.generation.generation import Generation
from lowfp_compiler.lm.generation.options import Options
from lowfp_compiler.lm.generation.penalties import Penalties
from lowfp_compiler.lm.generation.sampling import Sampler
from lowfp_compiler.lm.generation.slots import Slots
from lowfp_compiler.lm.text.tokenizer import first_tokens
from lowfp_compiler.passes.pipeline import PassOptions
from lowfp_compiler.progress import progress
from lowfp_compiler.runtime.cache import recall, remember
from lowfp_compiler.runtime.keys import key_of

SEQUENCES, TOKENS = 32, 256


def own_text(program: Program, texts: dict[str, str], threads: int) -> list[Array]:
    """Seeded samples from the unquantized model, each from a random first token. They are the same on every CPU."""
    key = key_of(["own text", program, texts], program.used_weights().values())
    if (sequences := recall(key)) is None:
        with unchanged(program.weights.values()):
            sequences = _sampled(program, texts, threads)
        remember(key, sequences)
    return [np.array(tokens, np.int64) for tokens in sequences]


def _sampled(program: Program, texts: dict[str, str], threads: int) -> list[list[int]]:
    config, random = Config.parse(texts["config.json"]), np.random.default_rng(0)
    length = min(TOKENS, config.context)
    penalties = Penalties(GenerationConfig({"config.json": "{}"}), Options(), frozenset(), config.vocabulary)
    generations = []
    for seed in range(SEQUENCES):
        prompt = np.array([*first_tokens(texts), random.integers(config.vocabulary)][-length:], np.int64)
        sampler = Sampler(1.0, None, 1, seed, 0)
        generations.append(Generation(prompt, length - len(prompt), config.context, penalties, sampler))
    decoder = Compilation(program, PassOptions(), threads).executable
    slots = Slots(decoder, config, threads, SEQUENCES)
    slots.waiting.extend(generations)
    steps = (each for _ in count() for each in zip(slots.step(), slots.serving, strict=True))
    for _ in progress(range(SEQUENCES * (length - len(prompt))), "writing calibration text"):
        logits, generation = next(steps)
        generation.advance(logits)
    return [generation.tokens for generation in generations]
