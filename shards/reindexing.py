"""Rebuilds an index, sharded or not, from its recordings' sources. It needs no Ray.

The new index is built in a work directory, which survives a kill. Each run brings that up to date
with the old index, so it analyses only the recordings that are missing there or were replaced.
"""

import contextlib
import itertools
import shutil
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.api.audio import as_audio, is_url, parse_path
from earmark.api.errors import InvalidInputError, StorageError
from earmark.api.requests import Filter, NewRecording
from earmark.api.results import Recording
from earmark.index import Index
from earmark.index.features.columns import CODES_COLUMN
from earmark.index.kernels.budget import HOST
from earmark.index.model.weights import read_default_model
from earmark.index.store import backup, catalogue, staging
from earmark.index.store.catalogue import translate_storage_errors
from earmark.index.store.directory import Store, resolve_local_directory
from earmark.index.store.segment import Segment
from earmark.index.store.writer_lock import PathLock, WriterLock
from earmark.shards.combining import Location, combine_indexes
from earmark.shards.layout import read_layout
from earmark.shards.object_store import ObjectStore

_WORK_DIRECTORY_SUFFIX = ".reindex"
# Without a stored hash, audio is unchanged if most ZCR codes agree in every block of about 1 s.
_COMPARED_BLOCK_FRAMES = 64
_MIN_AGREEING_FRACTION = 0.9
_BATCH_SIZE = 1000


class SourceProblem(NamedTuple):
    """A recording whose source is missing or has changed."""

    collection: str
    id: str
    message: str


class ReindexResult(NamedTuple):
    """With any `problems`, the old index is still in use."""

    recording_count: int
    analysed_count: int  # In this run.
    problems: list[SourceProblem]


@dataclass(frozen=True)
class ReindexOptions:
    """How to find and analyse sources."""

    # By id: a path as `format_path` gives it, or a URL. It overrides the stored location.
    locations: Mapping[str, str] = field(default_factory=dict)
    # For a recording without a hash: whether its `source_version` fits the file that its id names.
    has_same_version: Callable[[Recording], bool] = lambda _: False
    # Receives the counts of finished and of all recordings that one collection needs analysed.
    report_progress: Callable[[int, int], object] = lambda *_: None
    device: str = "auto"


def reindex(location: Location, target: Location | None, options: ReindexOptions) -> ReindexResult:
    """Rebuild the index at `location` with the default model, in place or else as `target`."""
    layout = read_layout(root := ObjectStore(location))
    if target is not None:
        return _reindex_into(location, target, layout.shards if layout else None, options)
    if layout:
        raise InvalidInputError(f"{root} is sharded: --into names the location of the new index")
    return _reindex_in_place(resolve_local_directory(location), options)


def _reindex_in_place(path: Path, options: ReindexOptions) -> ReindexResult:
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(Index(path, device="cpu", create=False))
        work_directory = stack.enter_context(_lock_work_directory(path / _WORK_DIRECTORY_SUFFIX))
        with _open_new_index(work_directory, options.device) as new:
            builder = _Builder(old, new, options)
            if (result := builder.synchronise()).problems:
                return result
            stack.enter_context(_exclude_writers(path))
            if (result := builder.synchronise()).problems:  # The writes made during the first pass.
                return result
        with translate_storage_errors(path):
            shutil.copymode(path / catalogue.FILENAME, new.path / catalogue.FILENAME)
            backup.install_index(new.path, path)
            shutil.rmtree(work_directory)
        return result


def _reindex_into(
    location: Location, target: Location, shard_count: int | None, options: ReindexOptions
) -> ReindexResult:
    if ObjectStore(target).list_names():
        raise InvalidInputError(f"{target} already exists, and isn't an empty directory")
    sibling = Path(Path(target).name if is_url(target) else target).absolute()
    work_directory = sibling.with_name(f".{sibling.name}{_WORK_DIRECTORY_SUFFIX}")
    with (
        _lock_work_directory(work_directory),
        staging.create_staging_directory(work_directory, "old") as old_path,
    ):
        combine_indexes([location], old_path)
        with (
            Index(old_path, device="cpu", create=False) as old,
            _open_new_index(work_directory, options.device) as new,
        ):
            if (result := _Builder(old, new, options).synchronise()).problems:
                return result
        staging.restrict_permissions(new.path, [old_path])
        combine_indexes([new.path], target, shards=shard_count)
    shutil.rmtree(work_directory)
    return result


@contextlib.contextmanager
def _lock_work_directory(path: Path) -> Iterator[Path]:
    lock = PathLock(path)
    with translate_storage_errors(path):
        path.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        path.chmod(stat.S_IRWXU)
        if not lock.try_acquire():
            raise StorageError(f"another `earmark reindex` is using {path}")
    try:
        yield path
    finally:
        lock.release()


@contextlib.contextmanager
def _exclude_writers(path: Path) -> Iterator[None]:
    lock = WriterLock(path)
    with translate_storage_errors(path):
        try:
            lock.acquire()
        except StorageError:
            raise StorageError(
                f"the new index is ready, but {path} has a running writer: stop it, and run"
                " `earmark reindex` again to apply its last writes and switch"
            ) from None
    try:
        yield
    finally:
        lock.release()


def _open_new_index(work_directory: Path, device: str) -> Index:
    """Open what an earlier run built, unless it is unusable or has another release's model."""
    path, is_resumable = work_directory / "index", False
    with (
        contextlib.suppress(StorageError),
        contextlib.closing(Store(path, HOST, create=False)) as store,
    ):
        is_resumable = store.model_bytes == read_default_model()
    if not is_resumable:
        shutil.rmtree(path, ignore_errors=True)
    index = Index(path, device=device)
    index.acquire_writer_lock()
    return index


class _CodeReader:
    """Reads the stored ZCR codes of one collection, which don't depend on the embedding network."""

    def __init__(self, store: Store, collection: str) -> None:
        self._tracks = defaultdict[str, list[tuple[Segment, int]]](list)
        for view in store.views.list_readable_views(collection):
            for slot in view.slots.tolist():  # A recording's slots are in channel order.
                self._tracks[view.ids[slot]].append((view.segment, slot))

    def read_codes(self, id: str) -> NDArray[np.uint8] | None:
        """Return a code for each frame of each channel in turn, or None if they are lost."""
        try:
            channels = [
                segment.get_track_columns(slot, [CODES_COLUMN])[CODES_COLUMN]
                for segment, slot in self._tracks[id]
            ]
        except StorageError:
            return None
        return np.concatenate(channels) if channels else None


class _Builder:
    """Makes the index `new` hold the recordings of `old`."""

    def __init__(self, old: Index, new: Index, options: ReindexOptions) -> None:
        self._old, self._new, self._options = old, new, options
        self._analysed_count = 0

    def synchronise(self) -> ReindexResult:
        """Apply every difference between the indexes."""
        collections = self._old.list_collections()
        settings = {collection.name: collection.split_channels for collection in collections}
        for existing in self._new.list_collections():
            if settings.get(existing.name) != existing.split_channels:
                self._new.delete_collection(existing.name, force=True)
        problems = []
        for name, split_channels in settings.items():
            self._new.create_collection(name, split_channels=split_channels)
            messages = self._synchronise_collection(name)
            problems += [SourceProblem(name, *item) for item in sorted(messages.items())]
        recording_count = sum(collection.recordings for collection in self._new.list_collections())
        return ReindexResult(recording_count, self._analysed_count, problems)

    def _synchronise_collection(self, name: str) -> dict[str, str]:
        """Return a message for each id whose source is missing or has changed."""
        originals = {recording.id: recording for recording in self._old.collection(name).list()}
        current_ids = self._reconcile_recordings(name, originals)
        pending = [recording for id, recording in originals.items() if id not in current_ids]
        if not pending:
            return {}
        messages = self._add_recordings(name, pending)
        for id in originals.keys() - self._reconcile_recordings(name, originals):
            messages.setdefault(id, f"its source has changed: {self._get_location(originals[id])}")
        return messages

    def _reconcile_recordings(self, name: str, originals: Mapping[str, Recording]) -> set[str]:
        """Update the metadata of the rebuilt recordings that have their originals' audio.

        Delete the others, and return the ids of those that remain.
        """
        archive, current_ids, stale_ids = self._new.collection(name), set(), []
        with _open_store(self._old) as old_store, _open_store(self._new) as new_store:
            readers = _CodeReader(old_store, name), _CodeReader(new_store, name)
        for rebuilt in archive.list():
            original = originals.get(rebuilt.id)
            if not (original and self._has_same_audio(original, rebuilt, readers)):
                stale_ids.append(rebuilt.id)
                continue
            current_ids.add(rebuilt.id)
            # Times are compared as text, so that their UTC offsets count.
            is_same_time = str(original.recorded_at) == str(rebuilt.recorded_at)
            if not (is_same_time and original.labels == rebuilt.labels):
                archive.update(
                    rebuilt.id,
                    labels=original.labels,
                    remove_labels=list(rebuilt.labels.keys() - original.labels.keys()),
                    recorded_at=original.recorded_at,
                    remove_recorded_at=not original.recorded_at,
                )
        for ids in itertools.batched(stale_ids, _BATCH_SIZE):
            archive.delete_many(Filter(ids=ids))
        return current_ids

    def _has_same_audio(
        self, original: Recording, rebuilt: Recording, readers: Sequence[_CodeReader]
    ) -> bool:
        if not rebuilt.source or original.source_version != rebuilt.source_version:
            return False
        if original.source:
            return original.source.sha256 == rebuilt.source.sha256
        if rebuilt.source.location == original.id and self._options.has_same_version(original):
            return True
        old_codes, new_codes = (reader.read_codes(original.id) for reader in readers)
        if old_codes is None or new_codes is None or len(old_codes) != len(new_codes):
            return False
        blocks = np.array_split(
            old_codes == new_codes, -(-len(old_codes) // _COMPARED_BLOCK_FRAMES)
        )
        return all(block.mean() >= _MIN_AGREEING_FRACTION for block in blocks)

    def _get_location(self, recording: Recording) -> str:
        stored_location = recording.source.location if recording.source else ""
        return self._options.locations.get(recording.id) or stored_location or recording.id

    def _add_recordings(self, name: str, originals: Sequence[Recording]) -> dict[str, str]:
        """Analyse the sources of `originals`. Return a message for each id that failed."""
        items, messages = [], {}
        for original in originals:
            location = self._get_location(original)
            if not (is_url(location) or parse_path(location).is_absolute()):
                messages[original.id] = "no source is recorded: name one with --manifest"
                continue
            items.append(
                NewRecording(
                    original.id,
                    as_audio(location if is_url(location) else parse_path(location)),
                    original.labels,
                    source_version=original.source_version,
                    recorded_at=original.recorded_at,
                    source_location=location,
                )
            )
        for finished_count, result in enumerate(self._new.collection(name).add_stream(items), 1):
            if result.error:
                messages[result.id] = str(result.error)
            else:
                self._analysed_count += 1
            self._options.report_progress(finished_count, len(items))
        return messages


def _open_store(index: Index) -> contextlib.closing[Store]:
    return contextlib.closing(Store(index.path, HOST, create=False))
