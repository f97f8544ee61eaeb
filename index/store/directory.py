"""An index directory: many readers, one writer, and the order in which writes become durable."""

import contextlib
import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Concatenate

import torch

from earmark.api.audio import is_url
from earmark.api.errors import AlreadyExistsError, InvalidInputError, NotFoundError, StorageError
from earmark.api.requests import DEFAULT_COLLECTION, EVERYTHING, Filter, NewRecording
from earmark.api.results import AddResult, Collection
from earmark.index.audio.errors import SKIPPED_TRACKS_NOTE
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.model.weights import Model, read_default_model
from earmark.index.store import catalogue, collections, recordings, staging
from earmark.index.store.catalogue import Catalogue, translate_storage_errors
from earmark.index.store.operations import DeleteSegments, InsertSegment, MoveTracks, Transaction
from earmark.index.store.reserve import DiskReserve
from earmark.index.store.segment import (
    SUFFIX,
    Segment,
    SegmentFile,
    remove_segment_files,
    sync_path,
)
from earmark.index.store.snapshot import Snapshot
from earmark.index.store.views import USED_SEGMENTS_SQL, SnapshotCache
from earmark.index.store.writer_lock import WriterLock

type Operation[Database, **Arguments, Result] = Callable[
    Concatenate[Database, collections.CollectionRow, Arguments], Result
]

SEGMENTS_DIRECTORY = "segments"
# Marks the directory of a sharded index.
SHARDS_FILENAME = "shards.json"
RESTORE_STAGING_NAME = "restore"
_USE_RAY = "open it with `earmark serve --ray` or `earmark add --ray`"
# The files that Earmark creates in `segments`. It removes no others.
_SEGMENT_FILENAME = re.compile(r"[0-9a-f]{32}\.(segment|assignments|checksums|partial|stop)")
_CREATE_TIMEOUT_SECONDS = 30


class Store:
    """The catalogue and segments in `path`. A new index gets `model`, or the default model."""

    def __init__(
        self, path: Path, device: torch.device, *, create: bool, model: bytes = b""
    ) -> None:
        self.path, self.segment_directory, self.device = path, path / SEGMENTS_DIRECTORY, device
        self._writer_lock, self._acquire_lock = WriterLock(path), threading.Lock()
        self._reserve = DiskReserve(path / catalogue.FILENAME)
        # Once set, writes keep the index quick to search, at some cost to a bulk add.
        self.is_searched = False
        with translate_storage_errors(path):
            if not (path / catalogue.FILENAME).exists():
                self._create_directories(create)
        self.catalogue = Catalogue(path)
        self.views = SnapshotCache(self.catalogue, self.segment_directory, device)
        try:
            self.model_bytes = self.catalogue.load_model() or self._create_catalogue(model)
        except BaseException:
            self.close()
            raise

    @property
    def is_writer(self) -> bool:
        """Whether this holds the directory's writer lock."""
        return self._writer_lock.is_locked

    def acquire_writer_lock(self) -> None:
        """Become the directory's one writer, until `close`, and remove what a crash left."""
        self.catalogue.connections.check_usable()
        with self._acquire_lock, translate_storage_errors(self.path):
            if self._writer_lock.is_locked:
                return
            self._writer_lock.acquire()
            try:
                # Git and some archivers drop an empty directory.
                self.segment_directory.mkdir(exist_ok=True)
                self.remove_orphaned_files()
                staging.remove_abandoned_staging(self.path, RESTORE_STAGING_NAME)
                # A full disk must not keep a server from starting.
                with contextlib.suppress(OSError, sqlite3.OperationalError), self._reserve.borrow():
                    self.catalogue.connections.start_session()
            except BaseException:
                self._writer_lock.release()
                raise

    def remove_orphaned_files(self) -> None:
        """Remove the segment files that the catalogue doesn't name. Requires the writer lock."""
        with self.catalogue.read() as database:
            names = {name for (name,) in database.execute("SELECT name FROM segments")}
        for path in self._list_segment_files():
            if path.stem not in names or path.suffix == ".partial":
                path.unlink(missing_ok=True)

    def prepare_add(self, collection: str) -> collections.CollectionRow:
        """Become the writer, and return the collection's row."""
        self.acquire_writer_lock()
        with translate_storage_errors(self.path):
            self._reserve.refill()  # Adds must not use the space that deletes need.
        return self.read(collection, lambda _, row: row)

    @contextlib.contextmanager
    def prepare_write(self) -> Iterator[None]:
        """Become the writer, for a write that adds no segment and must work on a full disk."""
        self.acquire_writer_lock()
        with translate_storage_errors(self.path), self._reserve.borrow():
            yield

    def get_snapshot(
        self, collection: str = DEFAULT_COLLECTION, filter: Filter = EVERYTHING
    ) -> Snapshot:
        """Return the collection's tracks that match `filter`, as of the latest commit."""
        return self.views.get_snapshot(collection, filter)

    def list_collections(self) -> list[Collection]:
        """Return every collection with its size."""
        with self.catalogue.read() as database:
            return collections.list_collections(database)

    def list_collection_names(self) -> list[str]:
        """As `list_collections`, without reading any recording."""
        with self.catalogue.read() as database:
            return [name for (name,) in database.execute("SELECT name FROM collections")]

    def read[**Arguments, Result](
        self,
        collection: str,
        operation: Operation[Connection, Arguments, Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run `operation` on a collection in a read transaction."""
        with self.catalogue.read() as database:
            row = collections.get_collection(database, collection)
            return operation(database, row, *arguments, **keywords)

    def write[**Arguments, Result](
        self,
        collection: str,
        operation: Operation[Transaction, Arguments, Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run `operation` on a collection in a write transaction."""
        with self.prepare_write(), self.catalogue.write() as transaction:
            row = collections.get_collection(transaction.database, collection)
            return operation(transaction, row, *arguments, **keywords)

    def commit(
        self,
        collection: collections.CollectionRow,
        file: SegmentFile,
        written: Sequence[tuple[NewRecording, recordings.WrittenRecording]],
    ) -> list[AddResult]:
        """Make a synced segment file part of the index, in one transaction."""
        results = []
        self._add_to_mirror(file)
        with self.catalogue.write() as transaction:
            transaction.apply(InsertSegment(collection.row_id, file.name, file.size, file.checksum))
            for item, features in written:
                try:
                    _check_replacement(transaction.database, collection, item, features)
                    added = recordings.insert_recording(
                        transaction, collection, file.name, item, features
                    )
                    results.append(AddResult(item.id, added))
                except (AlreadyExistsError, InvalidInputError) as error:
                    results.append(AddResult(item.id, error=error))
        return results

    def commit_merge(
        self, collection: str, merged: Segment, moved: Sequence[tuple[str, int]]
    ) -> None:
        """Commit a segment whose slots hold the `moved` (segment name, slot) pairs.

        A recording deleted or replaced meanwhile no longer names its old slot, so it stays deleted.
        """
        self._add_to_mirror(merged.file)
        self.views.register_segment(merged)
        with self.catalogue.write() as transaction:
            row, file = collections.get_collection(transaction.database, collection), merged.file
            transaction.apply(InsertSegment(row.row_id, file.name, file.size, file.checksum))
            transaction.apply(MoveTracks(file.name, moved))

    def drop_unused_segments(self) -> None:
        """Remove segments that hold no recording. Searches that have them mapped continue."""
        with self.catalogue.read() as database:
            names = database.execute(
                f"SELECT name FROM segments WHERE NOT {USED_SEGMENTS_SQL}"
            ).fetchall()
        if names:
            with self._reserve.borrow(), self.catalogue.write() as transaction:
                transaction.apply(DeleteSegments([name for (name,) in names]))
        for (name,) in names:
            self.remove_files(name)

    def get_segment_path(self, name: str) -> Path:
        """Return the path of the segment file called `name`."""
        return self.segment_directory / (name + SUFFIX)

    def remove_files(self, name: str) -> None:
        """Remove a segment that the catalogue doesn't name, with its caches."""
        self.views.unregister_segment(name)
        remove_segment_files(self.segment_directory, name)
        if self.catalogue.mirror:
            self.catalogue.mirror.remove_file(self.get_segment_path(name))

    def discard_segment(self, file: SegmentFile, error: BaseException) -> None:
        """Remove a file whose commit ended with `error`, unless the commit may take effect."""
        if getattr(error.__cause__, "sqlite_errorcode", None) == sqlite3.SQLITE_IOERR_FSYNC:
            return  # The WAL holds the whole transaction, which recovery after a crash commits.
        with contextlib.suppress(StorageError), self.catalogue.read() as database:
            query = "SELECT 1 FROM segments WHERE name = ?"
            if not database.execute(query, (file.name,)).fetchone():
                self.remove_files(file.name)

    def measure_disk_bytes(self) -> int:
        """Return the total size of the catalogue, the segments and their caches."""
        total_bytes = 0
        for path in (*self.path.glob(f"{catalogue.FILENAME}*"), *self._list_segment_files()):
            with contextlib.suppress(FileNotFoundError):
                total_bytes += path.stat().st_size
        return total_bytes

    def close(self) -> None:
        """Close the catalogue, and release the writer lock."""
        try:
            self.catalogue.close()
        finally:
            self._writer_lock.release()

    def _list_segment_files(self) -> list[Path]:
        paths = self.segment_directory.glob("*")
        return [path for path in paths if _SEGMENT_FILENAME.fullmatch(path.name)]

    def _add_to_mirror(self, file: SegmentFile) -> None:
        if self.catalogue.mirror:
            self.catalogue.mirror.add_file(self.get_segment_path(file.name))

    def _create_directories(self, create: bool) -> None:
        if (self.path / SHARDS_FILENAME).exists():
            raise StorageError(f"{self.path} is sharded: {_USE_RAY}")
        if not create:
            raise StorageError(f"there is no index at {self.path}: `earmark add` makes one")
        if any(path.name != "lost+found" for path in self.segment_directory.glob("*")):
            raise StorageError(f"{self.path} has a segments directory but no {catalogue.FILENAME}")
        self.segment_directory.mkdir(parents=True, exist_ok=True)
        sync_path(self.path.parent)

    def _create_catalogue(self, model: bytes) -> bytes:
        """Return the index's model, which is another process's if that created it first."""
        deadline = time.monotonic() + _CREATE_TIMEOUT_SECONDS
        while not (stored_model := self.catalogue.load_model()):
            with translate_storage_errors(self.path):
                try:
                    self._writer_lock.acquire()
                except StorageError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.05)
                    continue
                try:
                    self._write_schema(model or read_default_model())
                finally:
                    self._writer_lock.release()
        return stored_model

    def _write_schema(self, model: bytes) -> None:
        if self.catalogue.load_model():
            return
        if self._list_segment_files():
            raise StorageError(f"{self.path / catalogue.FILENAME} is corrupt: it is empty")
        self.catalogue.create(model, Model.from_bytes(model).settings.architecture)
        sync_path(self.path)


def resolve_local_directory(path: str | os.PathLike[str]) -> Path:
    """Return an index's absolute path. Raise `InvalidInputError` for a URL."""
    if is_url(path):
        raise InvalidInputError(f"only a sharded index can be in an object store: {_USE_RAY}")
    return Path(path).absolute()


def _check_replacement(
    database: Connection,
    collection: collections.CollectionRow,
    item: NewRecording,
    written: recordings.WrittenRecording,
) -> None:
    """Refuse to replace a recording with a truncated or corrupt file that holds less audio."""
    notes = filter(None, written.decode_errors.split("; "))
    if not item.replace or all(note.startswith(SKIPPED_TRACKS_NOTE) for note in notes):
        return
    with contextlib.suppress(NotFoundError):
        stored = recordings.get_recording(database, collection, item.id)
        extra_samples = written.sample_count - round(stored.duration_seconds * SAMPLE_RATE)
        if extra_samples < 0 or (extra_samples == 0 and not stored.damage):
            raise InvalidInputError(
                f"the new audio has decode errors ({written.decode_errors}) and"
                f" {written.sample_count / SAMPLE_RATE:.1f} s, so the indexed"
                f" {stored.duration_seconds:.1f} s were kept: to replace them, delete the"
                " recording first"
            )
