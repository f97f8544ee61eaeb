"""The arguments that name a command's queries: clips, or stored recordings."""

import functools
from collections.abc import Sequence
from typing import Any

import click

from earmark.api.archive import Archive
from earmark.api.audio import format_path
from earmark.api.requests import Stored
from earmark.clients.cli import options

# The name to print, and the path or the stored recording.
type NamedQuery = tuple[str, str | Stored]


def add_query_options(command: options.Command) -> options.Command:
    """Give a command the argument `named_queries`, from its clips or its `--id` options."""

    @click.argument("clips", nargs=-1, type=click.Path(readable=False))
    @click.option("--id", "ids", multiple=True, help="A stored recording, instead of a clip.")
    @click.option("--id-collection", metavar="NAME", help="Its collection, if it is another.")
    @click.option("--id-start", type=float, metavar="SECONDS", help="Where in it to start.")
    @click.option("--id-end", type=float, metavar="SECONDS", help="Where in it to end.")
    @click.option("--id-channel", type=int, help="One of its channels, from 1.")
    @functools.wraps(command)
    def run_command(
        archive: Archive, clips: Sequence[str], ids: Sequence[str], **arguments: Any
    ) -> None:
        values = [arguments.pop(f"id_{name}") for name in ("collection", "start", "end", "channel")]
        if bool(clips) == bool(ids) or (clips and any(value is not None for value in values)):
            raise click.UsageError("give either clips, or --id and the options that start with it")
        collection, start_seconds, end_seconds, channel = values
        ids = options.resolve_stored_ids(
            archive.collection(collection) if collection else archive, ids
        )
        stored: list[NamedQuery] = [
            (id, Stored(id, collection or "", start_seconds or 0, end_seconds, channel))
            for id in ids
        ]
        named_queries = stored or [(format_path(clip), clip) for clip in clips]
        command(archive, named_queries=named_queries, **arguments)

    return run_command


def get_single_query(named_queries: Sequence[NamedQuery]) -> NamedQuery:
    """Return the only query, or raise a usage error."""
    if len(named_queries) > 1:
        raise click.UsageError("give one clip or id")
    return named_queries[0]
