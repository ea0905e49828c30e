"""`lowfp generate`."""

import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import echo_json, with_ranks
from lowfp_compiler.errors import LowfpError, file_errors
from lowfp_compiler.ranks.group import RankGroup

if TYPE_CHECKING:
    from lowfp_compiler.api.language_model import LanguageModel

_FOR_EACH_ANSWER = ("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed")


@click.command()
@options.source
@click.argument("prompt", required=False)
@options.recipe
@options.threads
@options.target
@options.calibration
@options.expert_memory
@options.parallel
@click.option("--max-new-tokens", type=int, default=256, show_default=True)
@click.option(
    "--chat", is_flag=True, help="Hold a conversation: PROMPT, if given, and then each line of input is a turn."
)
@click.option("--system", help="A system message for the chat template.")
@click.option("--raw", is_flag=True, help="Continue PROMPT with no chat template. It may spell special tokens.")
@click.option("--temperature", type=float, default=0.0, help="0, the default, is greedy.")
@click.option("--top-k", type=int, help="Sample among this many tokens; 0 for all. [default: the checkpoint's]")
@click.option("--top-p", type=float, help="Sample within this share of the probability. [default: the checkpoint's]")
@click.option("--repetition-penalty", type=float, help="1 for none. [default: the checkpoint's]")
@click.option("--seed", type=int, help="For sampling.")
@click.option(
    "--draft",
    default="auto",
    show_default=True,
    help="What guesses tokens, which only changes the speed: lookup, none, a recipe for MODEL, or another model.",
)
@options.json
def generate(source: str, prompt: str | None, chat: bool, system: str | None, raw: bool, **how: Any) -> None:
    """Stream a language model's answer. MODEL is a checkpoint folder, hf:OWNER/NAME or a .lowfp file."""
    if prompt is None and not chat:
        raise click.UsageError("Missing argument 'PROMPT'.")
    if chat and raw:
        raise LowfpError("--chat needs the chat template, which --raw turns off")
    from lowfp_compiler.api.language_model import compile_lm

    sampling = {name: how.pop(name) for name in _FOR_EACH_ANSWER}
    draft, settings = how.pop("draft"), with_ranks(**how)
    lm = compile_lm(source, **settings)
    has_template = not raw and bool(lm.text.chat_templates)
    if not has_template and (chat or system is not None):
        raise LowfpError(f"{'--chat' if chat else '--system'} needs a chat template, and none is in use")

    session, sampling["draft"] = lm.session(), _open_draft(draft, source, settings)
    messages = [{"role": "system", "content": system}] if system is not None else []
    typed = _typed_turns(lm.model.group) if chat else []
    for turn in chain([] if prompt is None else [prompt], typed):
        messages.append({"role": "user", "content": turn})
        ids = lm.text.chat(messages) if has_template else lm.text.encode(turn, sanitize_control_tokens=not raw)
        # The template may spell earlier turns otherwise than they were generated, so only a prefix may still hold.
        session.rewind(ids[:-1])
        tokens = lm.generate(ids, session=session, **sampling)
        answer = _stream(lm, tokens, ids, len(ids) - session.length)
        messages.append({"role": "assistant", "content": answer.text})
        reads = lm.expert_stats
        if options.wants_json():
            figures = answer._asdict() | ({"experts": asdict(reads)} if reads else {})
            echo_json(figures | ({"bytes_sent": settings["ranks"].bytes_sent} if "ranks" in settings else {}))
        elif not lm.model.group.rank:
            click.echo()
            click.echo(answer.summary + (f"\n[{reads}]" if reads else ""), err=True)


def _open_draft(draft: str, source: str, settings: dict[str, Any]) -> "str | LanguageModel | None":
    from lowfp_compiler.api.language_model import compile_lm

    if (word := draft.strip().lower()) in ("auto", "lookup", "none"):
        return None if word == "none" else word
    machine = {name: settings[name] for name in ("threads", "target")}
    path = Path(draft).expanduser()
    is_model = draft.startswith("hf:") or path.is_dir() or path.suffix.lower() == ".lowfp"
    return compile_lm(draft, **machine) if is_model else compile_lm(source, draft, **machine)


class _Answer(NamedTuple):
    """`prompt_tokens` counts those that were not in the cache already."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    prompt_tokens_per_second: float
    tokens_per_second: float | None

    @property
    def summary(self) -> str:
        rate = f" at {self.tokens_per_second:.1f} tokens/s" if self.tokens_per_second else ""
        read = f"read {self.prompt_tokens} tokens at {self.prompt_tokens_per_second:.0f} tokens/s"
        return f"[{read}; generated {len(self.token_ids)} tokens{rate}]"


def _stream(lm: "LanguageModel", tokens: Iterator[int], prompt: list[int], unread: int) -> _Answer:
    ids: list[int] = []
    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in tokens:
            ids.append(token)
            times.append(time.perf_counter())
            yield token

    text = ""
    for piece in lm.text.stream(timed(), after=prompt):
        text += piece
        click.echo("" if options.wants_json() else piece, nl=False)
    prompt_rate = unread / ((times[1] if ids else time.perf_counter()) - times[0])
    return _Answer(text, ids, unread, prompt_rate, (len(ids) - 1) / (times[-1] - times[1]) if ids[1:] else None)


def _typed_turns(group: RankGroup) -> Iterator[str]:
    """The lines of standard input that are not blank. Only rank 0 has the input, and it tells the others."""

    def read() -> str:
        if sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        with file_errors("read", "standard input", UnicodeError):
            return sys.stdin.readline()

    while True:
        with group.together():
            line = group.gather("" if group.rank else read())[0]
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")
