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
    from lowfp_compiler.lm.generation.completion import Completion

_FOR_EACH_ANSWER = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "logprobs", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "skip_special_tokens"),
)


def _biases(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[int, float]:
    try:
        return {int(id): float(bias) for id, _, bias in (each.partition("=") for each in given)}
    except ValueError as error:
        raise click.BadParameter("it is a token id and a number, as in 13=-5") from error


@click.command()
@options.compiling
@click.argument("prompt", required=False)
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
@click.option("--min-p", type=float, help="Drop tokens under this share of the likeliest. [default: the checkpoint's]")
@click.option("--presence-penalty", type=float, default=0.0, help="Taken off the logit of each token in the answer.")
@click.option("--frequency-penalty", type=float, default=0.0, help="Likewise, for each time that it has come.")
@click.option("--logit-bias", multiple=True, metavar="ID=BIAS", callback=_biases, help="May be repeated.")
@click.option(
    "--stop",
    multiple=True,
    metavar="TEXT",
    callback=lambda context, option, texts: texts or None,
    help="End an answer before this text, as well as at the end tokens. May be repeated.",
)
@click.option("--logprobs", type=int, metavar="N", help="With --json, each token's log-probability and the N best.")
@click.option(
    "--keep-special-tokens", "skip_special_tokens", flag_value=False, default=True, help="Show them in the text."
)
@click.option("--seed", type=int, help="For sampling.")
@click.option(
    "--draft",
    default="auto",
    show_default=True,
    help="What guesses tokens, which only changes the speed: lookup, none, a recipe for MODEL, or another model.",
)
@options.json
def generate(source: str, prompt: str | None, chat: bool, system: str | None, raw: bool, **how: Any) -> None:
    """Stream a language model's answer. MODEL is a checkpoint folder, a .gguf or .lowfp file, or hf:OWNER/NAME."""
    if prompt is None and not chat:
        raise click.UsageError("Missing argument 'PROMPT'.")
    if chat and raw:
        raise LowfpError("--chat needs the chat template, which --raw turns off")
    if how["logprobs"] is not None and not options.wants_json():
        raise LowfpError("--logprobs needs --json")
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
        completion = lm.generate(ids, session=session, **sampling)
        answer = _stream(completion, len(ids) - session.length)
        messages.append({"role": "assistant", "content": answer.text})
        reads = lm.expert_stats
        if options.wants_json():
            figures = answer._asdict() | ({"experts": asdict(reads)} if reads else {})
            figures |= {"logprobs": [each._asdict() for each in completion.logprobs]} if completion.logprobs else {}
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
    is_model = draft.startswith("hf:") or path.is_dir() or path.suffix.lower() in (".lowfp", ".gguf")
    return compile_lm(draft, **machine) if is_model else compile_lm(source, draft, **machine)


class _Answer(NamedTuple):
    """`prompt_tokens` counts those that were not in the cache already."""

    text: str
    token_ids: list[int]
    finish_reason: str | None
    prompt_tokens: int
    prompt_tokens_per_second: float
    tokens_per_second: float | None

    @property
    def summary(self) -> str:
        rate = f" at {self.tokens_per_second:.1f} tokens/s" if self.tokens_per_second else ""
        read = f"read {self.prompt_tokens} tokens at {self.prompt_tokens_per_second:.0f} tokens/s"
        return f"[{read}; generated {len(self.token_ids)} tokens{rate}]"


def _stream(completion: "Completion", unread: int) -> _Answer:
    times, shown = [time.perf_counter()], 0

    def show() -> int:
        text = completion.text
        click.echo("" if options.wants_json() else text[shown:], nl=False)
        return len(text)

    for _ in completion:
        times.append(time.perf_counter())
        shown = show()
    show()
    ids = completion.ids
    prompt_rate = unread / ((times[1] if ids else time.perf_counter()) - times[0])
    rate = (len(ids) - 1) / (times[-1] - times[1]) if ids[1:] else None
    return _Answer(completion.text, ids, completion.finish_reason, unread, prompt_rate, rate)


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
