"""Every change that a transaction can make to the catalogue, as a typed value.

An operation is already validated, and deterministic: applying a transaction's operations to a copy
of the catalogue reproduces it, row ids included. Shard logs store them, so the field names are part
of the log format (`shards/log_format.py`).
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from sqlite3 import Connection
from typing import Protocol

from earmark.api.errors import NotFoundError

# The columns of `recordings` and `sources` that their checksums cover, in order.
RECORDING_COLUMNS = (
    "id, samples, labels, source_version, damage, recorded_at, utc_offset_seconds, channels"
)
SOURCE_COLUMNS = "location, size_bytes, sha256"


class Operation(Protocol):
    """One change to the catalogue."""

    def execute(self, database: Connection) -> None:
        """Make the change, in the caller's transaction."""


@dataclass
class Transaction:
    """A write transaction. Read through `database`, and make every change through `apply`."""

    database: Connection
    operations: list[Operation] = field(default_factory=list)
    erases_data: bool = False

    def apply(self, operation: Operation, *, erases_data: bool = False) -> None:
        """Execute and record `operation`. With `erases_data`, what it removes is erased."""
        operation.execute(self.database)
        self.operations.append(operation)
        self.erases_data |= erases_data


@dataclass(frozen=True)
class InsertCollection:
    """Adds an empty collection."""

    name: str
    split_channels: bool

    def execute(self, database: Connection) -> None:
        query = "INSERT INTO collections VALUES (NULL, ?, ?)"
        database.execute(query, (self.name, self.split_channels))


@dataclass(frozen=True)
class DeleteCollection:
    """Removes a collection and its recordings."""

    name: str

    def execute(self, database: Connection) -> None:
        database.execute("DELETE FROM collections WHERE name = ?", (self.name,))


@dataclass(frozen=True)
class InsertSegment:
    """Registers a segment file. Raises `NotFoundError` if its collection no longer exists."""

    collection_row_id: int
    name: str
    size_bytes: int
    checksum: int

    def execute(self, database: Connection) -> None:
        query = "INSERT INTO segments SELECT ?, ?, ?, number FROM collections WHERE number = ?"
        values = self.name, self.size_bytes, self.checksum, self.collection_row_id
        if not database.execute(query, values).rowcount:
            raise NotFoundError("the collection was deleted or changed during this call")


@dataclass(frozen=True)
class MoveTracks:
    """Moves the track at `sources[slot]`, if it still exists, to that slot of `segment`."""

    segment: str
    sources: Sequence[tuple[str, int]]  # Each is a segment name and a slot.

    def execute(self, database: Connection) -> None:
        database.executemany(
            "UPDATE tracks SET segment = ?, slot = ? WHERE segment = ? AND slot = ?",
            ((self.segment, slot, *source) for slot, source in enumerate(self.sources)),
        )


@dataclass(frozen=True)
class DeleteSegments:
    """Unregisters segment files that no track references."""

    names: Sequence[str]

    def execute(self, database: Connection) -> None:
        database.executemany("DELETE FROM segments WHERE name = ?", zip(self.names, strict=True))


@dataclass(frozen=True)
class InsertRecording:
    """Adds a recording whose id is unused in its collection."""

    collection_row_id: int
    id: str
    sample_count: int
    labels: Mapping[str, str]
    source_version: str
    decode_errors: str
    recorded_at_microseconds: int | None
    utc_offset_seconds: int | None
    segment: str
    tracks: Sequence[tuple[int, int]]  # Each is a channel and its slot. Channel 0 is the mix.
    source: tuple[str, int, str] | None  # The values of `SOURCE_COLUMNS`.

    def get_row(self) -> tuple[object, ...]:
        """Return the values of `RECORDING_COLUMNS`."""
        return (
            self.id,
            self.sample_count,
            json.dumps(self.labels),
            self.source_version,
            self.decode_errors,
            self.recorded_at_microseconds,
            self.utc_offset_seconds,
            max(channel for channel, _ in self.tracks),
        )

    def execute(self, database: Connection) -> None:
        row = self.get_row()
        row_id = database.execute(
            f"""INSERT INTO recordings (collection, checksum, {RECORDING_COLUMNS})
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
            (self.collection_row_id, compute_row_checksum(row), *row),
        ).lastrowid
        _index_labels(database, row_id, self.labels)
        database.executemany(
            "INSERT INTO tracks VALUES (?, ?, ?, ?)",
            ((self.segment, slot, row_id, channel) for channel, slot in self.tracks),
        )
        if self.source:
            _store_source(database, row_id, self.source)


@dataclass(frozen=True)
class UpdateRecording:
    """Replaces all of a recording's labels, and its time."""

    row_id: int
    labels: Mapping[str, str]
    recorded_at_microseconds: int | None
    utc_offset_seconds: int | None

    def execute(self, database: Connection) -> None:
        _update_columns(
            database,
            self.row_id,
            labels=json.dumps(self.labels),
            recorded_at=self.recorded_at_microseconds,
            utc_offset_seconds=self.utc_offset_seconds,
        )
        database.execute("DELETE FROM labels WHERE recording = ?", (self.row_id,))
        _index_labels(database, self.row_id, self.labels)


@dataclass(frozen=True)
class RenameRecording:
    """Replaces a recording's id, which must be its own or unused, and its source."""

    row_id: int
    id: str
    source_version: str
    source: tuple[str, int, str] | None  # The values of `SOURCE_COLUMNS`, if it has a source.

    def execute(self, database: Connection) -> None:
        _update_columns(database, self.row_id, id=self.id, source_version=self.source_version)
        if self.source:
            _store_source(database, self.row_id, self.source)


@dataclass(frozen=True)
class DeleteRecordings:
    """Removes recordings, with their labels, tracks and sources."""

    row_ids: Sequence[int]

    def execute(self, database: Connection) -> None:
        query = "DELETE FROM recordings WHERE number = ?"
        database.executemany(query, zip(self.row_ids, strict=True))


def compute_row_checksum(row: Sequence[object]) -> int:
    """Return the CRC-32 of a row's values. A corrupt row may have values of any type."""
    return zlib.crc32(json.dumps(row, default=repr).encode())


def _update_columns(database: Connection, row_id: int, **columns: object) -> None:
    assignments = ", ".join(f"{name} = ?" for name in columns)
    query = f"UPDATE recordings SET {assignments} WHERE number = ? RETURNING {RECORDING_COLUMNS}"
    (row,) = database.execute(query, (*columns.values(), row_id))
    query = "UPDATE recordings SET checksum = ? WHERE number = ?"
    database.execute(query, (compute_row_checksum(row), row_id))


def _store_source(database: Connection, row_id: int | None, source: tuple[str, int, str]) -> None:
    values = row_id, *source, compute_row_checksum(source)
    database.execute("INSERT OR REPLACE INTO sources VALUES (?, ?, ?, ?, ?)", values)


def _index_labels(database: Connection, row_id: int | None, labels: Mapping[str, str]) -> None:
    rows = ((row_id, key, value) for key, value in labels.items())
    database.executemany("INSERT INTO labels VALUES (?, ?, ?)", rows)
