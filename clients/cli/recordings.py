"""The commands that list, change and maintain recordings and collections."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import click

from earmark.api.archive import Archive
from earmark.api.errors import InvalidInputError, NotFoundError
from earmark.api.json_encoding import get_present_fields
from earmark.api.requests import Filter
from earmark.clients.cli import options
from earmark.clients.output import (
    format_labels,
    print_error,
    print_json,
    print_row,
    print_table,
)


@click.command("list")
@options.pass_archive()
@options.add_filter_options()
def list_recordings(archive: Archive, filter: Filter, as_json: bool) -> None:
    """List the recordings."""
    recordings = archive.list(filter=filter)
    if as_json:
        for recording in recordings:
            print_json(recording)
        return
    rows = (
        [
            *(item.id, item.duration_seconds, item.channels, item.recorded_at),
            format_labels(item.labels),
            item.damage or None,
        ]
        for item in recordings
    )
    print_table(["recording", "seconds", "channels", "recorded at", "labels", "damage"], rows)


@click.command()
@click.argument("ids", nargs=-1, required=True)
@options.create_labels_option(help="Set this label.")
@click.option("--remove-label", "remove_labels", multiple=True, metavar="KEY")
@click.option("--recorded-at", type=options.TIME, help="Set when the recording starts.")
@click.option("--remove-recorded-at", is_flag=True, help="Remove the recording's time.")
@options.pass_archive()
def update(archive: Archive, ids: Sequence[str], as_json: bool, **change: Any) -> None:
    """Change the labels or the time of recordings, with no new upload."""
    if not any(change.values()):
        raise click.UsageError(
            "give --label, --remove-label, --recorded-at or --remove-recorded-at"
        )
    operation = functools.partial(archive.update, **change)
    _report_outcomes(_iter_outcomes(archive, ids, operation, "updated"), as_json)


@click.command()
@click.argument("ids", nargs=-1)
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and change nothing.")
@options.pass_archive()
@options.add_filter_options()
def delete(
    archive: Archive, ids: Sequence[str], filter: Filter, dry_run: bool, as_json: bool
) -> None:
    """Delete recordings: by id, by the path that they were added from, or by a filter."""
    if bool(ids) == bool(filter):
        raise click.UsageError("give either ids or a filter that isn't empty")
    status = "would be deleted" if dry_run else "deleted"
    if ids:
        operation = archive.get if dry_run else archive.delete
        _report_outcomes(_iter_outcomes(archive, ids, operation, status), as_json)
    if dry_run:
        filter.check_deletable()
        recordings = archive.list(filter=filter)
        _report_outcomes(({"id": item.id, "status": status} for item in recordings), as_json)
    if not (deleted_count := archive.delete_many(filter)):
        print_error("nothing was deleted", "no recording passes the filter")
    print_row({"deleted": deleted_count}, as_json)


def _iter_outcomes(
    archive: Archive, ids: Sequence[str], operation: Callable[[str], object], status: str
) -> Iterator[dict[str, str]]:
    for id in options.resolve_stored_ids(archive, ids):
        try:
            operation(id)
            yield {"id": id, "status": status}
        except (NotFoundError, InvalidInputError) as error:
            print_error(id, error)
            yield {"id": id, "status": "failed", "error": str(error)}


def _report_outcomes(outcomes: Iterator[dict[str, str]], as_json: bool) -> NoReturn:
    rows = []
    for outcome in outcomes:
        rows.append([outcome["id"], outcome["status"]])
        if as_json:
            print_json(outcome)
    if not as_json:
        print_table(["recording", "status"], rows)
    sys.exit(any(status == "failed" for _, status in rows))


@click.group()
def collections() -> None:
    """List, create and delete collections."""


@collections.command("list")
@options.pass_archive()
def list_collections(archive: Archive, as_json: bool) -> None:
    """List the collections."""
    entries = archive.list_collections()
    if as_json:
        for collection in entries:
            print_json(collection)
    else:
        print_table([*vars(entries[0])], ([*vars(entry).values()] for entry in entries))


@collections.command("create")
@click.argument("name")
@click.option("--split-channels", is_flag=True, help="Index each channel apart.")
@options.pass_archive(create=True)
def create_collection(archive: Archive, name: str, split_channels: bool, as_json: bool) -> None:
    """Create a collection."""
    archive.create_collection(name, split_channels=split_channels)
    print_row({"name": name, "split_channels": split_channels}, as_json)


@collections.command("delete")
@click.argument("name")
@click.option("--force", is_flag=True, help="Delete its recordings too.")
@options.pass_archive()
def delete_collection(archive: Archive, name: str, force: bool, as_json: bool) -> None:
    """Delete a collection."""
    archive.delete_collection(name, force=force)
    print_row({"name": name, "status": "deleted"}, as_json)


@click.command()
@options.pass_archive()
def stats(archive: Archive, as_json: bool) -> None:
    """Show a collection's size, and the device that serves it."""
    print_row(get_present_fields(result := archive.stats()), as_json)
    if result.better_model:
        print_error(result.better_model, "this release has a better model: see `earmark reindex`")


@click.command()
@options.pass_archive()
def verify(archive: Archive, as_json: bool) -> None:
    """Check the whole index by its checksums, and name the recordings that are corrupt."""
    result = archive.verify()
    for fault in result.faults:
        print_error(fault.collection or "the index", fault.message)
    if as_json:
        print_json(result)
    elif rows := [[fault.collection, id] for fault in result.faults for id in fault.ids]:
        print_table(["collection", "damaged recording"], rows)
    else:
        print_table(["files", "faults"], [[result.files, len(result.faults)]])
    sys.exit(bool(result.faults))
