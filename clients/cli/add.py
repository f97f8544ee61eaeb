"""`earmark add`."""

import contextlib
import dataclasses
import itertools
import sys
import zoneinfo
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any

import click

from earmark.api.archive import Archive
from earmark.api.errors import AlreadyExistsError, InvalidInputError, NotFoundError
from earmark.api.json_encoding import get_present_fields
from earmark.api.requests import Filter, Update
from earmark.clients.add_plan import AddPlan, create_plan
from earmark.clients.cli import options
from earmark.clients.file_discovery import RequestedFile, SkippedFile, walk_paths
from earmark.clients.manifest import read_manifest
from earmark.clients.output import format_cell, print_error, print_json, print_table

_STATUSES = "added", "updated", "unchanged", "skipped", "failed"
_PRUNE_STATUSES = "moved", "deleted"
_DELETE_BATCH_SIZE = 10_000


def _parse_zone(_: click.Context, __: click.Parameter, name: str | None) -> tzinfo | None:
    try:
        return None if name is None else zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise click.BadParameter(f"{name!r} isn't a zone such as UTC or Europe/Paris") from None


@click.command()
@click.argument("paths", nargs=-1, type=options.LOCATION)
@click.option("--manifest", type=options.PATH, metavar="FILE", help="CSV or JSON Lines.")
@click.option("--time-zone", callback=_parse_zone, help="For a manifest's times that have none.")
@click.option("--time-format", help="For a manifest's times, such as '%d/%m/%Y %H:%M'.")
@options.create_labels_option(help="Give every file this label.")
@click.option("--recorded-at", type=options.TIME, help="When the one file starts.")
@click.option("--split-channels", is_flag=True, help="In a new collection: index each apart.")
@click.option("--prune", is_flag=True, help="Follow moved files, and delete those that are gone.")
@click.option("--force", is_flag=True, help="Let --prune delete most of a directory's recordings.")
@click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")
@click.option("--watch", is_flag=True, help="Keep running, and add files once they stop changing.")
@click.option(
    "--settle-seconds",
    type=click.FloatRange(0, 86400),
    default=10,
    help="For --watch: how long a file must be unchanged.",
)
@options.ray_options
@options.pass_archive(create=True)
def add(
    archive: Archive,
    paths: tuple[Path | str, ...],
    manifest: Path | None,
    time_zone: tzinfo | None,
    time_format: str | None,
    labels: dict[str, str],
    recorded_at: datetime | None,
    split_channels: bool,
    prune: bool,
    force: bool,
    dry_run: bool,
    watch: bool,
    settle_seconds: float,
    as_json: bool,
) -> None:
    """Index files, directories and URLs, skipping what is unchanged. An id is the whole path."""
    if bool(paths) == bool(manifest):
        raise click.UsageError("give either paths or --manifest")
    if manifest and (prune or watch):
        raise click.UsageError("--prune and --watch take directories, not --manifest")
    if force and not prune:
        raise click.UsageError("--force goes with --prune")
    reporter = _Reporter(as_json=as_json, lists_changes=dry_run or watch)
    if watch:
        directories = [path for path in paths if isinstance(path, Path) and path.is_dir()]
        if dry_run or recorded_at or len(directories) < len(paths):
            raise click.UsageError(
                "--watch takes local directories, and no --dry-run or --recorded-at"
            )
        _open_collection(archive, split_channels)
        for plan in _plan_watched_changes(archive, directories, labels, prune, settle_seconds):
            if plan.guard_errors and not force:
                print_error("nothing was deleted", "; ".join(plan.guard_errors))
                plan.deleted_ids.clear()
            _apply_plan(archive, plan, reporter)
        return
    files = list(read_manifest(manifest, time_zone, time_format) if manifest else walk_paths(paths))
    if recorded_at and len({file.id for file in files if isinstance(file, RequestedFile)}) > 1:
        raise click.UsageError("--recorded-at takes one file: for more, use --manifest")
    plan = create_plan(archive, _set_metadata(files, labels, recorded_at), paths if prune else ())
    guard_error = "" if force else "; ".join(plan.guard_errors)
    if dry_run:
        _report_plan(plan, reporter)
    if guard_error:
        raise InvalidInputError(guard_error)
    if not dry_run:
        _open_collection(archive, split_channels)
        _apply_plan(archive, plan, reporter)
        if not as_json:
            statuses = [*_STATUSES, *(_PRUNE_STATUSES if prune else ())]
            row = [*map(reporter.counts.__getitem__, statuses), archive.stats().device]
            print_table([*statuses, "device"], [row])
    sys.exit(bool(reporter.counts["failed"]))


@dataclasses.dataclass
class _Reporter:
    """Counts and prints outcomes. Without JSON, `lists_changes` prints a line for each change."""

    as_json: bool
    lists_changes: bool
    counts: Counter[str] = dataclasses.field(default_factory=Counter)

    def report_outcome(self, id: str, status: str, **details: Any) -> None:
        self.counts[status] += 1
        if message := details.get("error") or details.get("damage"):
            from tqdm import tqdm

            with tqdm.external_write_mode(sys.stderr):
                print_error(id, message)
        if self.as_json:
            print_json({"id": id, "status": status, **details})
        elif self.lists_changes and status not in ("unchanged", "skipped", "failed"):
            click.echo(f"{status}: {format_cell(id)}")

    def report_skipped(self, plan: AddPlan) -> None:
        for file in plan.skipped:
            self.report_outcome(
                file.id, file.status, **({"error": file.error} if file.error else {})
            )

    def report_update(self, update: Update, status_prefix: str = "") -> None:
        if update.new_id:
            self.report_outcome(update.new_id, f"{status_prefix}moved", previous_id=update.id)
        else:
            self.report_outcome(update.id, f"{status_prefix}updated")


def _set_metadata(
    files: list[RequestedFile | SkippedFile], labels: dict[str, str], recorded_at: datetime | None
) -> list[RequestedFile | SkippedFile]:
    """Apply `--label`, under a manifest's labels, and `--recorded-at`."""
    return [
        dataclasses.replace(
            file, labels={**labels, **file.labels}, recorded_at=recorded_at or file.recorded_at
        )
        if isinstance(file, RequestedFile) and (labels or recorded_at)
        else file
        for file in files
    ]


def _plan_watched_changes(
    archive: Archive,
    directories: list[Path],
    labels: dict[str, str],
    prune: bool,
    settle_seconds: float,
) -> Iterator[AddPlan]:
    from earmark.clients.watching import watch_directories

    for settled_files, has_removals in watch_directories(directories, settle_seconds):
        prune_roots = directories if prune and has_removals else []
        files = list(walk_paths(prune_roots)) if prune_roots else settled_files
        plan = create_plan(archive, _set_metadata(files, labels, None), prune_roots)
        # Pruning lists every file, including those that are still being written.
        settled_ids = {file.id for file in settled_files}
        plan.uploads = [item for item in plan.uploads if item.id in settled_ids]
        plan.skipped = [file for file in plan.skipped if file.id in settled_ids]
        yield plan


def _report_plan(plan: AddPlan, reporter: _Reporter) -> None:
    reporter.report_skipped(plan)
    for update in plan.updates:
        reporter.report_update(update, "would be ")
    for item in plan.uploads:
        reporter.report_outcome(item.id, "would be added")
    for id in plan.deleted_ids:
        reporter.report_outcome(id, "would be deleted")


def _apply_plan(archive: Archive, plan: AddPlan, reporter: _Reporter) -> None:
    from tqdm import tqdm

    reporter.report_skipped(plan)
    for update in plan.updates:
        try:
            archive.update(**vars(update))
            reporter.report_update(update)
        except (InvalidInputError, NotFoundError, AlreadyExistsError) as error:
            reporter.report_outcome(update.new_id or update.id, "failed", error=str(error))
    for update in plan.label_removals:
        with contextlib.suppress(NotFoundError):
            archive.update(**vars(update))
    for ids in itertools.batched(plan.deleted_ids, _DELETE_BATCH_SIZE, strict=False):
        archive.delete_many(Filter(ids))
        for id in ids:
            reporter.report_outcome(id, "deleted")
    results = archive.add_stream(plan.uploads) if plan.uploads else iter(())
    hides_bar = reporter.lists_changes or None  # None hides it unless stderr is a terminal.
    for result in tqdm(
        results, total=len(plan.uploads), unit="file", disable=hides_bar, leave=False
    ):
        if result.recording:
            reporter.report_outcome(status="added", **get_present_fields(result.recording))
        else:
            reporter.report_outcome(result.id, "failed", error=str(result.error))


def _open_collection(archive: Archive, split_channels: bool) -> None:
    try:
        archive.list_page(page_size=1)
        if not split_channels:
            return
    except NotFoundError:
        pass
    archive.create_collection(archive.collection_name, split_channels=split_channels)
