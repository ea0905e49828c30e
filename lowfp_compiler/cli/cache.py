"""`lowfp cache`."""

import click

from lowfp_compiler.errors import file_errors


@click.command()
@click.option("--clear", is_flag=True, help="Delete every entry.")
def cache(clear: bool) -> None:
    """Show or clear the cache of compiled models."""
    from lowfp_compiler.runtime import cache

    if clear:
        with file_errors("clear", cache.folder()):
            cache.trim(0)
    sizes = [size for _, size in cache.entries()]
    click.echo(f"{cache.folder()}: {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB")
