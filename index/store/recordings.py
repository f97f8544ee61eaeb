"""The catalogue's recordings. Each function runs inside the caller's transaction."""

import base64
import heapq
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import takewhile
from operator import attrgetter
from sqlite3 import Connection
from typing import Any

from earmark.api import checks, limits
from earmark.api.audio import Audio
from earmark.api.errors import AlreadyExistsError, InvalidInputError, NotFoundError, StorageError
from earmark.api.requests import Filter, NewRecording, Update
from earmark.api.results import Recording, RecordingPage, Source
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.store import schema, timestamps
from earmark.index.store.collections import CollectionRow
from earmark.index.store.operations import (
    RECORDING_COLUMNS,
    SOURCE_COLUMNS,
    DeleteRecordings,
    InsertRecording,
    RenameRecording,
    Transaction,
    UpdateRecording,
    compute_row_checksum,
)

# A page ends before its text exceeds this, so it fits in gRPC's default message size of 4 MiB.
MAX_PAGE_BYTES = 2 << 20

_COLUMNS = f"{RECORDING_COLUMNS}, {SOURCE_COLUMNS}"
_MICROSECONDS_PER_SAMPLE = 1_000_000 // SAMPLE_RATE
_MAX_DURATION_MICROSECONDS = limits.MAX_AUDIO_HOURS * 3600 * 1_000_000
# A label on at most this many recordings is looked up first. Any other is checked row by row.
_MAX_RARE_LABEL_COUNT = 5000


@dataclass(frozen=True)
class WrittenRecording:
    """A recording whose features are in a segment file that isn't yet committed."""

    slots: Mapping[int, int]  # Channel -> slot. Channel 0 is the mix.
    sample_count: int
    decode_errors: str
    source_size_bytes: int = 0
    source_sha256: str = ""  # Empty if the audio was not a file.


def build_filter_sql(
    database: Connection, collection: CollectionRow, filter: Filter, *, ordered: bool = False
) -> tuple[str, list[object]]:
    """Return the filter as a condition on `recordings`, and its parameters.

    For a page of rows `ordered` by id, scanning the index of ids beats the index of times.
    """
    if filter.channel and not collection.split_channels:
        raise InvalidInputError("the collection mixes channels, so a filter can't pick one")
    terms: list[tuple[Any, ...]] = []  # Each is a condition, followed by its parameters.
    has_selective_index = False
    if filter.ids:
        database.execute("DELETE FROM filter_ids")
        database.executemany("INSERT INTO filter_ids VALUES (?)", zip(filter.ids, strict=True))
        terms.append(("id IN filter_ids",))
    if filter.id_prefix:
        # UTF-8 never has the byte FF, so every id with the prefix sorts before this.
        upper_bound = filter.id_prefix.encode() + b"\xff"
        terms.append(("id >= ? AND id < CAST(? AS TEXT)", filter.id_prefix, upper_bound))
    for label in filter.labels.items():
        label_query = "SELECT recording FROM labels WHERE key = ? AND value = ?"
        is_common_query = f"{label_query} LIMIT 1 OFFSET {_MAX_RARE_LABEL_COUNT}"
        if database.execute(is_common_query, label).fetchone():
            terms.append((f"EXISTS ({label_query} AND recording = number)", *label))
        else:
            terms.append((f"number IN ({label_query})", *label))
            has_selective_index = True
    if filter.since:
        since_microseconds = timestamps.to_microseconds(filter.since)
        terms.append(("recorded_at >= ?", since_microseconds - _MAX_DURATION_MICROSECONDS))
        terms.append(
            (f"recorded_at + samples * {_MICROSECONDS_PER_SAMPLE} > ?", since_microseconds)
        )
    if filter.until:
        terms.append(("recorded_at < ?", timestamps.to_microseconds(filter.until)))
    if filter.channel:
        terms.append(("channels >= ?", filter.channel))
    has_selective_index |= bool(filter.since and filter.until and not ordered)
    # A unary plus keeps SQLite from choosing the index of ids.
    prefix = "+" if has_selective_index and not filter.ids else ""
    terms.append((f"{prefix}collection = ?", collection.row_id))
    return " AND ".join(term[0] for term in terms), [value for term in terms for value in term[1:]]


def get_recording(database: Connection, collection: CollectionRow, id: str) -> Recording:
    """Return the recording with this `id`, or raise `NotFoundError`."""
    query = f"""SELECT {_COLUMNS} FROM recordings {_build_sources_join(database)}
        WHERE collection = ? AND id = ?"""
    if row := database.execute(query, (collection.row_id, id)).fetchone():
        return _parse_recording(row)
    raise create_not_found_error(id)


def create_not_found_error(id: str) -> NotFoundError:
    """Return the error for an unknown recording `id`."""
    return NotFoundError(f"no recording has the id {id!r}")


def list_page(
    database: Connection,
    collection: CollectionRow,
    filter: Filter,
    page_size: int,
    page_token: str,
    max_bytes: int = MAX_PAGE_BYTES,
) -> RecordingPage:
    """Return at most `page_size` recordings in id order, with at most `max_bytes` of text.

    A page has at least one recording if any is left, however large that is.
    """
    start_id = max(_decode_page_token(page_token), filter.id_prefix)
    condition, values = build_filter_sql(database, collection, filter, ordered=True)
    # SQLite starts from the first lower bound that it is given. The subquery keeps the labels out
    # of the sort, and a cross join keeps its order.
    query = f"""SELECT {_COLUMNS} FROM (
            SELECT number AS row_id FROM recordings WHERE id >= ? AND {condition}
            ORDER BY id LIMIT ?)
        CROSS JOIN recordings ON number = row_id {_build_sources_join(database)}"""
    rows = database.execute(query, (start_id, *values, page_size + 1))
    try:
        return _fill_page(map(_parse_recording, rows), page_size, max_bytes)
    finally:
        rows.close()  # An unfinished statement would keep its snapshot after the transaction.


def merge_pages(pages: Sequence[RecordingPage], page_size: int) -> RecordingPage:
    """Merge the pages that several shards returned for one page token."""
    next_ids = [_decode_page_token(page.next_page_token) for page in pages if page.next_page_token]
    # From this id on, some shard has recordings that it did not return.
    end_id = min(next_ids, default="")
    merged = heapq.merge(*(page.recordings for page in pages), key=attrgetter("id"))
    complete = takewhile(lambda recording: not end_id or recording.id < end_id, merged)
    return _fill_page(complete, page_size, MAX_PAGE_BYTES, end_id)


def check_id_available(database: Connection, collection: CollectionRow, item: NewRecording) -> None:
    """Raise `AlreadyExistsError` if `item.id` is in use and `item.replace` is false."""
    if not item.replace and _find_row_id(database, collection, item.id) is not None:
        raise AlreadyExistsError(f"a recording has the id {item.id!r}: ask to replace it")


def insert_recording(
    transaction: Transaction,
    collection: CollectionRow,
    segment: str,
    item: NewRecording,
    written: WrittenRecording,
) -> Recording:
    """Add or replace a recording. Every error about `item` is raised before any change."""
    database, labels = transaction.database, dict(item.labels)
    if (replaced_row_id := _find_row_id(database, collection, item.id)) is not None:
        check_id_available(database, collection, item)
        if item.keep_labels:
            labels = get_recording(database, collection, item.id).labels | labels
            checks.check_labels(labels)
        transaction.apply(DeleteRecordings([replaced_row_id]), erases_data=True)
    source = item.source_location, written.source_size_bytes, written.source_sha256
    insertion = InsertRecording(
        collection.row_id,
        item.id,
        written.sample_count,
        labels,
        item.source_version,
        written.decode_errors,
        *timestamps.to_columns(item.recorded_at),
        segment,
        list(written.slots.items()),
        source if written.source_sha256 else None,
    )
    transaction.apply(insertion)
    return _parse_recording((*insertion.get_row(), *source))


def apply_update(recording: Recording, update: Update) -> Recording:
    """Return `recording` with the changes in `update`. One without a source doesn't gain one."""
    labels = {
        key: value for key, value in recording.labels.items() if key not in update.remove_labels
    }
    labels |= update.labels
    checks.check_labels(labels)
    recorded_at = None if update.remove_recorded_at else update.recorded_at or recording.recorded_at
    recording = replace(
        recording, id=update.new_id or recording.id, labels=labels, recorded_at=recorded_at
    )
    if update.source_version is not None:
        recording = replace(recording, source_version=update.source_version)
    if update.source_location is not None and recording.source:
        source = replace(recording.source, location=update.source_location)
        recording = replace(recording, source=source)
    return recording


def update_recording(
    transaction: Transaction, collection: CollectionRow, update: Update
) -> Recording:
    """Change a recording's labels, time, id or source, and return the result."""
    database = transaction.database
    if (row_id := _find_row_id(database, collection, update.id)) is None:
        raise create_not_found_error(update.id)
    old = get_recording(database, collection, update.id)
    new = apply_update(old, update)
    if (new.id, new.source_version, new.source) != (old.id, old.source_version, old.source):
        if _find_row_id(database, collection, new.id) not in (None, row_id):
            raise AlreadyExistsError(f"a recording already has the new_id {new.id!r}")
        source = astuple(new.source) if new.source else None
        transaction.apply(
            RenameRecording(row_id, new.id, new.source_version, source), erases_data=True
        )
    transaction.apply(
        UpdateRecording(row_id, new.labels, *timestamps.to_columns(new.recorded_at)),
        erases_data=not old.labels.items() <= new.labels.items()
        or old.recorded_at not in (None, new.recorded_at),
    )
    return get_recording(database, collection, new.id)


def delete_recordings(transaction: Transaction, collection: CollectionRow, filter: Filter) -> int:
    """Delete the recordings that `filter` selects, and return their count."""
    condition, values = build_filter_sql(transaction.database, collection, filter)
    rows = transaction.database.execute(f"SELECT number FROM recordings WHERE {condition}", values)
    row_ids = [row_id for (row_id,) in rows]
    # Erase even if nothing matches: this may repeat a delete that crashed before its erasure.
    transaction.apply(DeleteRecordings(row_ids), erases_data=True)
    return len(row_ids)


def iter_segment_recordings(
    database: Connection, segment: str
) -> Iterator[tuple[Recording, WrittenRecording]]:
    """Yield each recording that has tracks in `segment`, in slot order."""
    query = f"""SELECT slots, {_COLUMNS} FROM (
            SELECT recording AS row_id, json_group_array(json_array(channel, slot)) AS slots
            FROM tracks WHERE segment = ? GROUP BY recording ORDER BY min(slot) LIMIT -1)
        CROSS JOIN recordings ON number = row_id {_build_sources_join(database)}"""
    for slots_json, *row in database.execute(query, (segment,)):
        recording, slots = _parse_recording(row), dict(sorted(json.loads(slots_json)))
        yield recording, create_written_recording(recording, slots)


def create_new_recording(recording: Recording) -> NewRecording:
    """Return the request, without audio, that adds a copy of a stored `recording`."""
    return NewRecording(
        recording.id,
        Audio(b""),
        recording.labels,
        source_version=recording.source_version,
        recorded_at=recording.recorded_at,
        source_location=recording.source.location if recording.source else "",
    )


def create_written_recording(recording: Recording, slots: Mapping[int, int]) -> WrittenRecording:
    """Describe the features of a stored `recording`, which are in `slots` of some segment."""
    sample_count = round(recording.duration_seconds * SAMPLE_RATE)
    source = recording.source or Source("", 0, "")
    return WrittenRecording(slots, sample_count, recording.damage, source.size_bytes, source.sha256)


def find_corrupt_ids(database: Connection, collection: CollectionRow) -> list[str]:
    """Return the ids whose rows don't match their checksums."""
    query = f"""SELECT recordings.checksum, sources.checksum, {_COLUMNS}
        FROM recordings {_build_sources_join(database)} WHERE collection = ?"""
    rows = database.execute(query, (collection.row_id,))
    return [
        str(row[0])
        for checksum, source_checksum, *row, location, size_bytes, sha256 in rows
        if checksum != compute_row_checksum(row)
        or source_checksum not in (None, compute_row_checksum((location, size_bytes, sha256)))
    ]


def _find_row_id(database: Connection, collection: CollectionRow, id: str) -> int | None:
    query = "SELECT number FROM recordings WHERE collection = ? AND id = ?"
    row = database.execute(query, (collection.row_id, id)).fetchone()
    return int(row[0]) if row else None


def _build_sources_join(database: Connection) -> str:
    """Reads never migrate, so a catalogue of schema 1 has no `sources` table: join nulls."""
    if schema.read_schema_version(database) == 1:
        nulls = "NULL AS location, NULL AS size_bytes, NULL AS sha256, NULL AS checksum"
        return f"LEFT JOIN (SELECT {nulls}) AS sources"
    return "LEFT JOIN sources ON sources.recording = number"


def _parse_recording(row: Sequence[Any]) -> Recording:
    """Convert the values of `_COLUMNS`."""
    id, sample_count, labels_json, source_version, decode_errors = row[:5]
    microseconds, utc_offset_seconds, channel_count, location, size_bytes, sha256 = row[5:]
    try:
        recorded_at = timestamps.from_columns(microseconds, utc_offset_seconds)
        labels = json.loads(labels_json)
    except (ValueError, OverflowError):
        raise StorageError(f"the catalogue's row for {id!r} is corrupt: delete it") from None
    return Recording(
        id,
        sample_count / SAMPLE_RATE,
        labels,
        source_version,
        decode_errors,
        recorded_at,
        channel_count or None,
        Source(location, size_bytes, sha256) if sha256 else None,
    )


def _fill_page(
    recordings: Iterable[Recording], page_size: int, max_bytes: int, end_id: str = ""
) -> RecordingPage:
    """Take `recordings` up to the limits. `end_id` is the id that follows the last of them."""
    page: list[Recording] = []
    total_bytes = 0
    for recording in recordings:
        total_bytes += _count_text_bytes(recording)
        if len(page) == page_size or (page and total_bytes > max_bytes):
            end_id = recording.id
            break
        page.append(recording)
    return RecordingPage(page, base64.urlsafe_b64encode(end_id.encode()).decode())


def _count_text_bytes(recording: Recording) -> int:
    location = recording.source.location if recording.source else ""
    texts = recording.id, recording.source_version, recording.damage, location
    return len("".join((*texts, *recording.labels, *recording.labels.values())).encode())


def _decode_page_token(page_token: str) -> str:
    """Return the first id of the page."""
    try:
        return base64.b64decode(page_token, b"-_", validate=True).decode()
    except ValueError:
        raise InvalidInputError("page_token is not one that this service returned") from None
