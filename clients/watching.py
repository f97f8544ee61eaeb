"""Watches directories, and reports files once they have stopped changing."""

# ruff: noqa: PTH110 - `os.path.exists` raises no OSError.

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import watchfiles

from earmark.api.audio import parse_path
from earmark.api.errors import InvalidInputError
from earmark.api.requests import get_path_id
from earmark.clients.file_discovery import RequestedFile, SkippedFile, is_skipped, walk_paths

_MAX_POLL_MILLISECONDS = 1000


class SettledChanges(NamedTuple):
    """Files that have stopped changing, and whether any path was removed since the last report."""

    files: list[RequestedFile | SkippedFile]
    has_removals: bool


def watch_directories(roots: Sequence[Path], settle_seconds: float) -> Iterator[SettledChanges]:
    """Yield each file, existing or new, once its size and time are constant for `settle_seconds`.

    The first report has `has_removals` set, since files may have gone before watching began.
    """
    roots = [parse_path(get_path_id(root)) for root in roots]
    pending: dict[str, tuple[RequestedFile | SkippedFile, float]] = {}  # With its monotonic time.
    removal_time: float | None = None
    for index, changed_paths in enumerate(_watch_paths(roots, settle_seconds)):
        now = monotonic()
        # The first scan starts after the watcher, so that no file arrives unseen between them.
        changed_paths = changed_paths if index else roots
        existing_paths = [path for path in changed_paths if os.path.exists(path)]
        if removal_time is None and (not index or len(existing_paths) < len(changed_paths)):
            removal_time = now
        for file in walk_paths(existing_paths):
            if file.id not in pending or pending[file.id][0] != file:
                pending[file.id] = file, now
        settled: list[RequestedFile | SkippedFile] = []
        for file, change_time in list(pending.values()):
            if now - change_time < settle_seconds:
                continue
            del pending[file.id]
            if isinstance(file, SkippedFile):
                settled.append(file)
            elif os.path.exists(path := parse_path(file.id)):
                for current in walk_paths([path]):  # Some file systems send no event for a write.
                    if current == file:
                        settled.append(file)
                    else:
                        pending[current.id] = current, now
        if settled or (removal_time is not None and now - removal_time >= settle_seconds):
            yield SettledChanges(settled, removal_time is not None)
            removal_time = None


def _watch_paths(roots: Sequence[Path], settle_seconds: float) -> Iterator[list[Path]]:
    """Yield the changed paths that `add` would not skip, or none after a timeout."""
    poll_milliseconds = max(1, min(_MAX_POLL_MILLISECONDS, round(500 * settle_seconds)))
    changes = watchfiles.watch(
        *roots,
        watch_filter=None,
        rust_timeout=poll_milliseconds,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    try:
        with contextlib.closing(changes):
            for batch in changes:
                yield list(_filter_paths({Path(path) for _, path in batch}, roots))
    except OSError as error:  # Such as the system's limit on watches.
        raise InvalidInputError(f"can't watch for changes: {error}") from error


def _filter_paths(paths: Iterable[Path], roots: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if (root := next(filter(path.is_relative_to, roots), None)) is None:
            yield from roots  # Some systems report a path with its links resolved.
            return
        lineage = path, *path.parents
        if not any(map(is_skipped, lineage[: lineage.index(root)])):
            yield path
