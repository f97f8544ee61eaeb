"""Copies recordings from one index to others, by their features."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from earmark.api.errors import AlreadyExistsError
from earmark.api.requests import NewRecording
from earmark.index.store import collections, maintenance, recordings
from earmark.index.store.catalogue import translate_storage_errors
from earmark.index.store.directory import Store
from earmark.index.store.recordings import WrittenRecording
from earmark.index.store.segment import Segment, SegmentFile, SegmentWriter


def copy_recordings(
    source: Store, targets: Sequence[Store], get_target_index: Callable[[str], int]
) -> Iterator[tuple[Store, SegmentFile]]:
    """Copy the source as it is at one moment. Yield each new file once it is committed.

    `get_target_index` maps a recording's id to an index into `targets`.
    """
    with maintenance.open_consistent_copy(source) as (database, segments):
        for collection in collections.list_collections(database):
            _create_collection(
                targets, collection.name, collection.split_channels, collection.recordings
            )
        for segment in segments:
            segment.verify()
            name = maintenance.get_segment_collection(database, segment.file)
            rows_by_target = defaultdict(list)
            for recording, written in recordings.iter_segment_recordings(
                database, segment.file.name
            ):
                target = targets[get_target_index(recording.id)]
                rows_by_target[target].append((recordings.create_new_recording(recording), written))
            for target, rows in rows_by_target.items():
                yield target, _copy_slots(segment, rows, target, name)


def _create_collection(
    targets: Sequence[Store], name: str, split_channels: bool, recording_count: int
) -> None:
    """If two collections of one name differ in `split_channels`, the non-empty one decides."""
    if any(
        existing.name == name and existing.recordings and existing.split_channels != split_channels
        for target in targets
        for existing in target.list_collections()
    ):
        if recording_count:
            raise AlreadyExistsError(f"{name!r} has its channels apart in only one of the indexes")
        return
    for target in targets:
        with target.catalogue.write() as transaction:
            collections.create_collection(transaction, name, split_channels)


def _copy_slots(
    segment: Segment,
    rows: Sequence[tuple[NewRecording, WrittenRecording]],
    target: Store,
    collection: str,
) -> SegmentFile:
    moved = []
    with (
        translate_storage_errors(target.path),
        contextlib.closing(SegmentWriter(target.segment_directory)) as writer,
    ):
        for item, written in rows:
            slots = {
                channel: writer.add([segment.get_track_columns(slot)])
                for channel, slot in written.slots.items()
            }
            moved.append((item, dataclasses.replace(written, slots=slots)))
        file = writer.finish()
    for result in target.commit(target.read(collection, lambda _, row: row), file, moved):
        if result.error:
            raise AlreadyExistsError(
                f"{result.id!r} is in the collection {collection!r} of two indexes: delete one"
            )
    return file
