"""Compares files with the recordings in the index, and plans the changes that `add` makes."""

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from earmark.api.archive import Archive
from earmark.api.audio import Audio, Url, as_audio, is_url, parse_path
from earmark.api.checks import check_id
from earmark.api.errors import InvalidInputError, NotFoundError
from earmark.api.requests import Filter, NewRecording, Update, get_path_id
from earmark.api.results import Recording
from earmark.api.sources import hash_audio
from earmark.clients.file_discovery import RequestedFile, SkippedFile, get_version

_LOOKUP_BATCH_SIZE = 1000
# Under a directory with more recordings than this, deleting over half of them needs `--force`.
_MAX_UNGUARDED_RECORDINGS = 20


@dataclass
class AddPlan:
    """The changes for a list of files. Planning writes nothing.

    Attributes:
        updates: Changes of metadata. One with `new_id` follows a file that was moved.
        label_removals: Updates to apply before the upload with the same id.
        guard_errors: A message for each directory that would lose most of its recordings.
    """

    skipped: list[SkippedFile] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    label_removals: list[Update] = field(default_factory=list)
    uploads: list[NewRecording] = field(default_factory=list)
    deleted_ids: list[str] = field(default_factory=list)
    guard_errors: list[str] = field(default_factory=list)


def create_plan(
    archive: Archive,
    files: Sequence[RequestedFile | SkippedFile],
    prune_roots: Iterable[Path | str] = (),
) -> AddPlan:
    """Plan to add `files`, which must include the complete listing of each of `prune_roots`."""
    plan = AddPlan([file for file in files if isinstance(file, SkippedFile)])
    requests = {file.id: file for file in files if isinstance(file, RequestedFile)}
    failed_ids = {file.id for file in plan.skipped if file.status == "failed"}
    recordings_by_prefix = {
        prefix: _list_recordings(archive, Filter(id_prefix=prefix))
        for root in prune_roots
        if (isinstance(root, str) or root.is_dir()) and get_path_id(root) not in failed_ids
        for prefix in [get_path_id(root).rstrip("/") + "/"]
    }
    stored = {id: item for items in recordings_by_prefix.values() for id, item in items.items()}
    listed_ids = requests.keys() | (file.id for file in plan.skipped)
    missing = _MissingRecordings(
        item for id, item in stored.items() if id not in listed_ids and _is_file_gone(item)
    )
    unknown_ids = filter(_is_valid_id, requests.keys() - stored.keys())
    for ids in itertools.batched(unknown_ids, _LOOKUP_BATCH_SIZE, strict=False):
        stored |= _list_recordings(archive, Filter(ids))
    for request in requests.values():
        try:
            _plan_file(plan, request, stored.get(request.id), missing)
        except InvalidInputError as error:
            plan.skipped.append(SkippedFile(request.id, "failed", str(error)))
    plan.deleted_ids = sorted(missing.ids)
    for prefix, recordings in recordings_by_prefix.items():
        deleted_count = len(missing.ids & recordings.keys())
        if _MAX_UNGUARDED_RECORDINGS < len(recordings) < 2 * deleted_count:
            plan.guard_errors.append(
                f"--prune would delete {deleted_count} of the {len(recordings)} recordings under"
                f" {prefix!r}: check that its disk is mounted, or give --force"
            )
    return plan


class _MissingRecordings:
    """Recordings whose files are gone. `ids` has those that no moved file has claimed."""

    def __init__(self, recordings: Iterable[Recording]) -> None:
        self.ids, self._sizes = set[str](), set[int]()
        self._by_hash = defaultdict[str, list[Recording]](list)
        for recording in recordings:
            self.ids.add(recording.id)
            if recording.source:
                self._sizes.add(recording.source.size_bytes)
                self._by_hash[recording.source.sha256].append(recording)

    def claim_recording(self, audio: Audio, version: str) -> Recording | None:
        """Remove and return a recording of the same bytes as `audio`, if there is one."""
        if not self._sizes or audio.size() not in self._sizes:
            return None
        if not (candidates := self._by_hash.get(hash_audio(audio))):
            return None
        # Identical files may have different labels. A move keeps the version, and often the name.
        recording = max(
            candidates,
            key=lambda item: (
                item.source_version == version,
                item.id.endswith(f"/{audio.filename}"),
            ),
        )
        candidates.remove(recording)
        self.ids.remove(recording.id)
        return recording


def _list_recordings(archive: Archive, filter: Filter) -> dict[str, Recording]:
    with contextlib.suppress(NotFoundError):  # The collection is created when the plan is applied.
        return {recording.id: recording for recording in archive.list(filter=filter)}
    return {}


def _is_file_gone(recording: Recording) -> bool:
    """Return whether the file of a recording that a listing omitted is known not to exist."""
    if recording.source and recording.source.location not in ("", recording.id):
        return False  # Its id only looks like a path.
    if is_url(recording.id):
        return True
    path = parse_path(recording.id)
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        # A dangling link to a directory is how an unmounted disk appears.
        ancestor = next((parent for parent in path.parents if os.path.lexists(parent)), path)
        return os.path.exists(ancestor)  # noqa: PTH110 - it raises no OSError.
    except (OSError, ValueError):
        pass
    return False


def _plan_file(
    plan: AddPlan, request: RequestedFile, stored: Recording | None, missing: _MissingRecordings
) -> None:
    """Plan no write of a value from `stored`, which another client may update meanwhile."""
    version = request.version or get_version(request.file, request.id)
    if stored and stored.source_version == version:
        if _has_new_metadata(request, stored):
            plan.updates.append(_create_update(request, stored))
        else:
            plan.skipped.append(SkippedFile(request.id, "unchanged"))
        return
    file = request.file
    audio = Audio(file, PurePath(file.text).name) if isinstance(file, Url) else as_audio(file)
    if stored is None and _is_valid_id(request.id):
        same_content = missing.claim_recording(audio, version)
    else:
        same_content = stored if stored and _is_source(audio, stored) else None
    if same_content:
        update = _create_update(request, same_content)
        new_id = None if stored else request.id
        location = get_path_id(file)
        plan.updates.append(
            replace(update, new_id=new_id, source_location=location, source_version=version)
        )
        return
    if stored and (remove_labels := _get_removed_labels(request, stored.labels)):
        plan.label_removals.append(Update(request.id, remove_labels=remove_labels))
    plan.uploads.append(
        NewRecording.of(
            audio,
            id=request.id,
            labels=request.labels,
            recorded_at=request.recorded_at,
            replace=True,
            source_version=version,
            keep_labels=True,
        )
    )


def _get_removed_labels(request: RequestedFile, labels: Mapping[str, str]) -> list[str]:
    return [key for key in request.remove_labels if key in labels and key not in request.labels]


def _has_new_metadata(request: RequestedFile, stored: Recording) -> bool:
    sets_time = request.recorded_at is not None or request.remove_recorded_at
    return (
        not request.labels.items() <= stored.labels.items()
        or bool(_get_removed_labels(request, stored.labels))
        # Compared as text, because a change of UTC offset alone is a change too.
        or (sets_time and str(request.recorded_at) != str(stored.recorded_at))
    )


def _create_update(request: RequestedFile, stored: Recording) -> Update:
    return Update(
        stored.id,
        request.labels,
        _get_removed_labels(request, stored.labels),
        request.recorded_at,
        request.remove_recorded_at and not request.recorded_at,
    )


def _is_source(audio: Audio, recording: Recording) -> bool:
    """Return whether `audio` has exactly the bytes that `recording` was analysed from."""
    source = recording.source
    return bool(source and source.size_bytes == audio.size() and source.sha256 == hash_audio(audio))


def _is_valid_id(text: str) -> bool:
    try:
        check_id(text)
    except InvalidInputError:
        return False
    return True
