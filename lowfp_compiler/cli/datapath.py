"""`lowfp datapath`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from lowfp_compiler.cli import options
from lowfp_compiler.cli.common import echo_json, echo_result, feeds_or_sample, open_model, table
from lowfp_compiler.errors import LowfpError, positive_number

if TYPE_CHECKING:
    from lowfp_compiler.performance.datapath import Link, WeightLayout
    from lowfp_compiler.performance.flash import Flash

CAVEAT = "This is a model, not a measurement. Only the time to convert is measured, on this machine."
MOST_ELEMENTS = 2**30
MOST_TILES = 2**20
_COUNT = click.IntRange(1, MOST_ELEMENTS)
_FOR_SIZES = ("elements", "tile", "format", "group", "scale_type")
_FOR_MODELS = ("recipe", "calibration", "sizes", "more_files", "expert_memory")


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="[MODEL]", required=False)
@options.inputs
@options.recipe
@options.calibration
@options.size
@options.expert_memory
@options.threads
@click.option("--elements", type=_COUNT, default=32 * 3968, help="Without a MODEL: how many values there are.")
@click.option("--tile", type=_COUNT, default=3968, help="Without a MODEL: how many are stored and read together.")
@click.option("--format", default="e4m3", help="Without a MODEL: their format.")
@click.option("--group", type=click.IntRange(1, 2**20), default=128, help="Without a MODEL: how many share a scale.")
@click.option("--scale-type", default="bf16", help="Without a MODEL: the type of a scale.")
@click.option("--link-gbit", type=float, default=400.0, help="The link's speed, in Gb/s.")
@click.option("--ranks", type=click.IntRange(2, 2**16), help="Also predict what each of this many ranks sends.")
@options.wire
@click.option("--request-bytes", type=int, default=64, help="What the host reads from flash at a time.")
@click.option("--page-bytes", type=int, default=4096)
@click.option("--channels", type=int, default=16)
@click.option("--banks", type=int, default=1, help="In each channel.")
@click.option("--buffered-pages", type=int, default=2, help="In each bank.")
@click.option("--sense-us", type=float, default=5.0, help="The time to sense a page.")
@click.option("--host-gb-per-s", type=float, default=100.0, help="The bandwidth from flash to host.")
@options.json
@click.pass_context
def datapath(ctx: click.Context, /, source: str | None, link_gbit: float, **given: Any) -> None:
    """Model the bytes, link time and flash reads of a MODEL's weights, or of given sizes."""
    from lowfp_compiler.model.settings import page_size
    from lowfp_compiler.performance import datapath, traffic
    from lowfp_compiler.performance.flash import Flash
    from lowfp_compiler.recipes.recipe import Quantizer
    from lowfp_compiler.recipes.wire import Wire, find_wire
    from lowfp_compiler.runtime.limits import thread_count

    typed = {p.name: p for p in ctx.command.params if ctx.get_parameter_source(str(p.name)) != ParameterSource.DEFAULT}
    for name in _FOR_SIZES if source else _FOR_MODELS:
        if name in typed:
            raise LowfpError(f"{typed[name].opts[-1]} applies only {'without' if source else 'with'} a MODEL")
    flash = Flash(**{name: given[name] for name in asdict(Flash())})
    positive_number("--link-gbit", link_gbit)
    ranks, wire = given["ranks"], given["wire"]
    if wire and not ranks:
        raise LowfpError("--wire is for --ranks")
    if source and given["expert_memory"]:
        return _expert_reads(source, given, flash)
    link: Link | None
    if source:
        page_size(flash.page_bytes)
        model = open_model(
            source, given["threads"], lazy=True, recipe=given["recipe"], calibration=given["calibration"]
        )
        feeds = feeds_or_sample(model, given["files"], given["sizes"])
        signature = model.compilation.executable.signature
        inputs = signature.accept(feeds)
        layouts = datapath.of_model(model.compilation, inputs, flash)
        sent = ranks and traffic.of_model(model.compilation, signature.sizes(inputs), ranks, find_wire(wire or "e4m3"))
        link = datapath.model_link(model.compilation, layouts[0], link_gbit)
    else:
        elements, how = given["elements"], Quantizer(given["format"])
        is_amended = "group" in typed or "scale_type" in typed
        if is_amended or not (how.block_format and how.block_format.has_levels):
            how = Quantizer(given["format"], (1, given["group"]), given["scale_type"])
        if how.half or elements > MOST_TILES * given["tile"]:
            raise LowfpError(f"give a format of up to 8 bits, and at most {MOST_TILES} tiles")
        layouts = datapath.of_sizes(elements, given["tile"], how, flash)
        narrow = layouts[1].values + layouts[1].scales
        link = datapath.link(elements, narrow, how, link_gbit, thread_count(given["threads"]))
        sent = ranks and traffic.of_all_reduces(
            [[elements]], ranks, find_wire(wire) if wire else Wire(how.format, given["group"], given["scale_type"])
        )
    if options.wants_json():
        figures = link and asdict(link) | {
            "wide_seconds": link.seconds(link.wide_bytes),
            "narrow_seconds": link.seconds(link.narrow_bytes),
            "saved_seconds": link.saved_seconds,
            "pays_below_gbit_per_s": link.pays_below_gbit_per_s,
        }
        reads = {"flash": asdict(flash), "layouts": list(map(asdict, layouts))}
        return echo_json({"note": CAVEAT, **reads, "link": figures, "traffic": sent and asdict(sent)})
    columns = {layout.name: _layout_column(layout) for layout in layouts}
    click.echo("\n\n".join([CAVEAT, _side_by_side(columns), *([_link_text(link)] if link else [])]))
    if sent:
        ratio = sent.bfloat16_bytes / max(sent.bytes_sent, 1)
        click.echo(
            f"\nEach of {ranks} ranks sends {sent.bytes_sent:,} bytes in {sent.all_reduces} all-reduces on the wire "
            f"{sent.wire}; a bfloat16 wire takes {sent.bfloat16_bytes:,}, {ratio:.2f}x that."
        )
    if source:
        is_better = layouts[1].reads.seconds < layouts[0].reads.seconds
        advice = f"pages; compile with --page-bytes {flash.page_bytes}" if is_better else "panels, the default"
        click.echo(f"\nOn this flash, the faster layout is {advice}.")
    return None


def _expert_reads(source: str, given: dict[str, Any], flash: "Flash") -> None:
    """Runs the model with its experts on disk, and sets the prediction beside what that measured."""
    from lowfp_compiler.api.language_model import LanguageModel
    from lowfp_compiler.performance.expert_reads import predicted

    model = open_model(source, **{name: given[name] for name in ("threads", "recipe", "calibration", "expert_memory")})
    if model.expert_stats is None:
        raise LowfpError("--expert-memory is for a model with experts, and this one has none")
    feeds = feeds_or_sample(model, given["files"], given["sizes"])
    signature = model.compilation.executable.signature
    sizes = signature.sizes(signature.with_state(signature.accept(feeds)))
    if model.texts:
        session, calls = LanguageModel(model).session(), [sizes | {"tokens": 1}] * len(feeds["ids"])
        for token in feeds["ids"]:
            session.feed([token])
    else:
        calls = [sizes]
        model.run(feeds)
    stats = {"predicted": asdict(predicted(model.compilation, calls, flash)), "measured": asdict(model.expert_stats)}
    columns = {
        heading: {name.replace("_", " "): f"{round(value, 4):,}" for name, value in each.items()}
        for heading, each in stats.items()
    }
    title = f"Experts read in {len(calls)} calls. The prediction assumes even routing, and the modelled flash.\n"
    echo_result({"calls": len(calls), "flash": asdict(flash), **stats}, title, _side_by_side(columns))


def _side_by_side(columns: dict[str, dict[str, str]]) -> str:
    rows = [[name, *(each[name] for each in columns.values())] for name in next(iter(columns.values()))]
    return table(rows, ["", *columns], colalign=["left", *["right"] * len(columns)], disable_numparse=True)


def _layout_column(layout: "WeightLayout") -> dict[str, str]:
    reads = layout.reads
    counts = {
        "bytes of values": layout.values,
        "bytes of scales": layout.scales,
        "bytes of padding": layout.padding,
        "bytes in all": layout.total,
        "requests": reads.requests,
        "bytes returned": reads.bytes_returned,
        "pages": reads.pages,
        "pages sensed again": reads.senses - reads.pages,
        "channels used": reads.channels_used,
        "rounds": reads.rounds,
    }
    rest = {"flash time": f"{1e6 * reads.seconds:,.1f} us", "first banks": " ".join(map(str, reads.bank_order))}
    return {name: f"{count:,}" for name, count in counts.items()} | rest


def _link_text(link: "Link") -> str:
    wide, narrow = link.wide_bytes, link.narrow_bytes
    verdict = "pays" if link.convert_seconds < link.saved_seconds else "does not pay"
    return (
        f"Link: {wide / 2**20:.4g} MiB of bfloat16 becomes {narrow / 2**20:.4g} MiB, {wide / narrow:.2f}x less. "
        f"At {link.gbit_per_s:g} Gb/s, {1e3 * link.seconds(wide):.3g} ms becomes {1e3 * link.seconds(narrow):.3g} ms, "
        f"which saves {1e3 * link.saved_seconds:.3g} ms.\nConverting there and back takes "
        f"{1e3 * link.convert_seconds:.3g} ms, so it {verdict}. It pays below {link.pays_below_gbit_per_s:.3g} Gb/s."
    )
