"""`earmark merge` and `earmark reshard`."""

from collections.abc import Sequence
from pathlib import Path

import click

from earmark.api.audio import format_path
from earmark.clients.cli import options
from earmark.clients.cli.termination import exit_on_termination
from earmark.clients.output import print_row

_into_option = click.option(
    "--into", type=options.LOCATION, metavar="DIR", required=True, help="The new index."
)


@click.command()
@click.argument("sources", nargs=-1, required=True, type=options.LOCATION)
@click.option("--shards", type=options.SHARDS, metavar="N", help="By default, it isn't sharded.")
@options.combine_decorators(_into_option, options.as_json)
def merge(
    sources: Sequence[Path | str], into: Path | str, shards: int | None, as_json: bool
) -> None:
    """Make one new index of several, sharded or not, without their audio."""
    _run_combine(sources, into, shards, as_json)


@click.command()
@click.argument("source", type=options.LOCATION)
@click.option("--shards", type=options.SHARDS, metavar="N", required=True)
@options.combine_decorators(_into_option, options.as_json)
def reshard(source: Path | str, into: Path | str, shards: int, as_json: bool) -> None:
    """Copy an index, sharded or not, into a new one of N shards, without its audio."""
    _run_combine([source], into, shards, as_json)


def _run_combine(
    sources: Sequence[Path | str], into: Path | str, shards: int | None, as_json: bool
) -> None:
    from earmark.shards.combining import combine_indexes

    with exit_on_termination():
        count = combine_indexes(sources, into, shards=shards)
    print_row({"index": format_path(into), "shards": shards, "recordings": count}, as_json)
