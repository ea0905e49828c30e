"""`lowfp generate`."""

import time
from collections.abc import Iterator
from typing import Any

import click

from lowfp_compiler.cli.common import (
    calibration_option,
    echo_json,
    join_ranks,
    json_option,
    parallel_options,
    recipe_option,
    target_option,
    threads_option,
)
from lowfp_compiler.errors import LowfpError


@click.command()
@click.argument("source", metavar="MODEL")
@click.argument("prompt")
@recipe_option
@threads_option
@target_option
@calibration_option
@parallel_options
@click.option("--max-new-tokens", type=int, default=256, show_default=True)
@click.option("--system", help="A system message for the chat template.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, with no chat template.")
@click.option("--temperature", type=float, default=0.0, help="0, the default, is greedy.")
@click.option("--top-k", type=int, help="Sample among this many tokens; 0 for all. [default: the checkpoint's]")
@click.option("--top-p", type=float, help="Sample within this share of the probability. [default: the checkpoint's]")
@click.option("--repetition-penalty", type=float, help="1 for none. [default: the checkpoint's]")
@click.option("--seed", type=int, help="For sampling.")
@json_option
def generate(
    source: str,
    prompt: str,
    recipe: str | None,
    threads: int | None,
    target: str | None,
    calibration: tuple[str, ...],
    tensor_parallel: bool,
    wire: str | None,
    max_new_tokens: int,
    system: str | None,
    raw: bool,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Stream a language model's answer. MODEL is a checkpoint folder, hf:OWNER/NAME or a .lowfp file."""
    from lowfp_compiler.api.language_model import compile_lm

    ranks = join_ranks(tensor_parallel, wire)
    lm = compile_lm(source, recipe, threads, target=target, calibration=calibration or None, ranks=ranks)
    if raw or lm.text.chat_template is None:
        if system is not None:
            raise LowfpError("--system needs a chat template, and none is in use")
        prompt_ids = lm.text.encode(prompt)
    else:
        messages = [{"role": "system", "content": system}] if system is not None else []
        prompt_ids = lm.text.chat([*messages, {"role": "user", "content": prompt}])

    ids: list[int] = []
    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in lm.generate(prompt_ids, max_new_tokens, **sampling):
            ids.append(token)
            times.append(time.perf_counter())
            yield token

    text = ""
    for piece in lm.text.stream(timed(), after=prompt_ids):
        text += piece
        click.echo("" if as_json else piece, nl=False)
    prompt_rate = len(prompt_ids) / ((times[1] if ids else time.perf_counter()) - times[0])
    rate = (len(ids) - 1) / (times[-1] - times[1]) if ids[1:] else None
    if as_json:
        figures = {"prompt_tokens": len(prompt_ids), "prompt_tokens_per_second": prompt_rate, "tokens_per_second": rate}
        sent = {"bytes_sent": ranks.bytes_sent} if ranks else {}
        return echo_json({"text": text, "token_ids": ids, **figures, **sent})
    if ranks and ranks.rank:
        return None
    click.echo()
    generated = f"generated {len(ids)} tokens" + (f" at {rate:.1f} tokens/s" if rate else "")
    return click.echo(f"[read {len(prompt_ids)} tokens at {prompt_rate:.0f} tokens/s; {generated}]", err=True)
