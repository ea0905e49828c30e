"""`lowfp recipes`."""

from typing import Any

import click

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import echo_result, table

_SUFFIXES = """\
Alone, a name narrows only the weights. A suffix narrows the activations too, which is what makes many rows fast:
  +int8  to int8, summed by integer instructions
  +bf16  to bfloat16, for AMD Zen 4 and later
  +amx   to bfloat16, for Intel Xeons with AMX
  +act   to the weights' own format, as an accelerator would
After those, +fit chooses the weights' codes from data, +rot spreads their outliers, and +attn narrows attention."""


@click.command()
@options.target
@options.json
def recipes(target: str | None) -> None:
    """List the presets: their size, what each is for, and which are fast on this CPU."""
    from lowfp_compiler.codegen.targets import find_target
    from lowfp_compiler.recipes.presets import RECOMMENDED
    from lowfp_compiler.report.presets import preset_facts

    cpu = find_target(target)
    facts = {each.name: each for each in preset_facts(cpu)}
    first = [
        [name, f"{facts[name].bits_a_weight:.3g}", "yes" if facts[name].is_fast else "no", purpose]
        for name, purpose in RECOMMENDED.items()
    ]
    rest: list[list[Any]] = []
    for name in [name for name in facts if "+" not in name and name not in RECOMMENDED]:
        suffixed = {other.removeprefix(name): each for other, each in facts.items() if other.startswith(f"{name}+")}
        fast = [suffix for suffix, each in suffixed.items() if each.is_fast]
        rest.append(
            [name, f"{facts[name].bits_a_weight:.3g}", " ".join(suffixed), " ".join(fast) or "-", facts[name].purpose]
        )
    echo_result(
        [each._asdict() | {"is_recommended": name in RECOMMENDED} for name, each in facts.items()],
        table(first, ["start with", "bits a weight", f"fast on {cpu.cpu}", "for"], disable_numparse=True),
        "",
        table(rest, ["weights", "bits a weight", "suffixes", "fast with", "for"], disable_numparse=True),
        "",
        _SUFFIXES,
    )
