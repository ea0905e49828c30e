"""`lowfp formats`."""

from typing import Any

import click

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import echo_result, table


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, metavar="[NUMBER | BITS | A OP B]")
@click.option("--format", "names", multiple=True, metavar="NAME", help="Only this format. May be repeated.")
@click.option(
    "--rounding", help="nearest-even, nearest-away, toward-zero, stochastic or hybrid. [default: the format's]"
)
@click.option("--saturate/--no-saturate", default=True, help="What overflow does. [default: saturate]")
@click.option("--seed", type=int, help="For stochastic rounding.")
@options.json
def formats(words: tuple[str, ...], names: tuple[str, ...], **how: Any) -> None:
    """Compare the formats, or explain a number, a bit pattern or one operation.

    \b
      lowfp formats
      lowfp formats 0.3
      lowfp formats 0b00100010 --format e4m3
      lowfp formats 0.15625 + 0.0625 --format e4m3
      lowfp formats hif4 0.3 -1.2 5
    """
    from lowfp_compiler.cli import explain

    rows = explain.rows(words, names, **how)
    if "steps" in rows[0]:
        tables = [table(row["steps"].items(), (), tablefmt="plain", disable_numparse=True) for row in rows]
        text = "\n\n".join(f"{row['format']}\n{steps}" for row, steps in zip(rows, tables, strict=True))
    else:
        text = table([{key: explain.show(value) for key, value in row.items()} for row in rows], disable_numparse=True)
    echo_result(rows, text)
