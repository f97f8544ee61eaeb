"""Renames a recording whose new id belongs to another shard, by moving its stored features."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple, Protocol

from earmark.api.errors import NotFoundError, UnavailableError
from earmark.api.requests import Filter, Update
from earmark.api.results import Recording
from earmark.index import Index
from earmark.index.ingest.worker import SerialisedBatch
from earmark.index.kernels.budget import HOST
from earmark.index.store import collections, recordings
from earmark.index.store.catalogue import translate_storage_errors
from earmark.index.store.segment import SUFFIX, Segment, SegmentFile, SegmentWriter
from earmark.shards.calls import bind_arguments


class ShardCaller(Protocol):
    """Runs a picklable `operation` on one collection, in the shard of the recording `id`."""

    def __call__[Result](self, id: str, operation: Callable[[Index], Result]) -> Result: ...


class _ExportedRecording(NamedTuple):
    recording: Recording
    features: SerialisedBatch


def rename_across_shards(call_shard: ShardCaller, update: Update) -> Recording:
    """Add the updated recording to its new shard, and then delete the original.

    A failure in between leaves both. If another call changes the original meanwhile, the copy is
    deleted instead, so that call's write is not lost.
    """
    original = call_shard(update.id, bind_arguments(_export_recording, update.id))
    item = recordings.create_new_recording(recordings.apply_update(original.recording, update))
    add_copy = bind_arguments(Index.add_analysed_batch, [item], original.features)
    (result,) = call_shard(item.id, add_copy)
    copy = original._replace(recording=result.unwrap())
    if call_shard(update.id, bind_arguments(_delete_if_unchanged, original)):
        return copy.recording
    call_shard(item.id, bind_arguments(_delete_if_unchanged, copy))
    raise UnavailableError(f"{update.id!r} changed while it was being renamed: try again")


def _export_recording(index: Index, id: str) -> _ExportedRecording:
    return index._store.catalogue.read_with_files(functools.partial(_read_recording, index, id))


def _delete_if_unchanged(index: Index, expected: _ExportedRecording) -> bool:
    store, id = index._store, expected.recording.id
    with store.prepare_write(), store.catalogue.write() as transaction:
        try:
            if _read_recording(index, id, transaction.database) != expected:
                return False
        except NotFoundError:
            return False
        collection = collections.get_collection(transaction.database, index.collection_name)
        recordings.delete_recordings(transaction, collection, Filter(ids=[id]))
    index._compactor.notify(index.collection_name)
    return True


def _read_recording(index: Index, id: str, database: Connection) -> _ExportedRecording:
    """The result doesn't depend on which segment and slots the recording occupies."""
    collection = collections.get_collection(database, index.collection_name)
    recording = recordings.get_recording(database, collection, id)
    query = """SELECT channel, slot, name, size, segments.checksum
        FROM recordings JOIN tracks ON recording = number JOIN segments ON name = segment
        WHERE recordings.collection = ? AND id = ? ORDER BY channel"""
    tracks = database.execute(query, (collection.row_id, id)).fetchall()
    with (
        translate_storage_errors(index.path),
        tempfile.TemporaryDirectory(prefix="earmark-") as scratch,
        contextlib.closing(SegmentWriter(Path(scratch))) as writer,
    ):
        slots = {}
        for channel, slot, *file_fields in tracks:
            segment = Segment(index._store.segment_directory, SegmentFile(*file_fields), HOST)
            slots[channel] = writer.add([segment.get_track_columns(slot)])
        content = Path(scratch, writer.finish().name + SUFFIX).read_bytes()
    written = recordings.create_written_recording(recording, slots)
    return _ExportedRecording(
        recording, SerialisedBatch(content, [written], collection.split_channels)
    )
