"""A shard's immutable files: its segments, and for each epoch a catalogue and a log of writes.

A writer acknowledges a write only if it still has no successor after the write is stored (see
`epochs.py`). So a successor, which reads the log after beginning its epoch, has every acknowledged
write. It then stores its own catalogue, and from then on nobody reads the old epoch, whatever a
stale writer puts there.
"""

import contextlib
import gzip
import logging
import math
import shutil
import sqlite3
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from earmark.api.errors import StorageError
from earmark.index.store import catalogue
from earmark.index.store.catalogue import Catalogue, translate_storage_errors
from earmark.index.store.directory import SEGMENTS_DIRECTORY
from earmark.index.store.operations import Transaction
from earmark.index.store.segment import SUFFIX
from earmark.index.store.views import USED_SEGMENTS_SQL
from earmark.shards import log_format
from earmark.shards.epochs import Claim, Lease
from earmark.shards.object_store import ObjectStore

logger = logging.getLogger(__name__)

MAX_EPOCH_WRITES = 2000
# An epoch's catalogue and log retain deleted rows, so the epoch ends this long after a delete.
ERASURE_DELAY_SECONDS = 240.0
_CATALOGUE_NAME = "catalogue.sqlite.gz"
_TRANSFER_THREADS = 8


class Publisher:
    """The `Mirror` of a shard's index. Construction takes the shard from any other writer."""

    def __init__(self, shard_store: ObjectStore, claim: Claim) -> None:
        self.lease = Lease(shard_store, claim)
        self._segments, self._logs = shard_store / SEGMENTS_DIRECTORY, shard_store / "logs"
        # None until the epoch has a catalogue, and whenever its log may differ from the index.
        self._write_count: int | None = None
        self._is_epoch_used = False
        self._erasure_deadline = math.inf
        self._garbage_lock = threading.Lock()
        self._obsolete_segment_files = set[str]()
        self._first_live_epoch: int | None = None  # Set while earlier logs await removal.

    @property
    def has_deleted_rows(self) -> bool:
        """Whether this epoch's files have rows that were since deleted or overwritten."""
        return self._erasure_deadline < math.inf

    @property
    def is_new_epoch_due(self) -> bool:
        """Whether the next transaction, even an empty one, begins a new epoch."""
        return (
            self._write_count is None
            or self._write_count >= MAX_EPOCH_WRITES
            or time.monotonic() >= self._erasure_deadline
        )

    def publish_directory(self, directory: Path) -> None:
        """Publish the catalogue of a closed index, and remove unreferenced segment files."""
        with (
            translate_storage_errors(directory),
            contextlib.closing(sqlite3.connect(directory / catalogue.FILENAME)) as database,
        ):
            self._publish_catalogue(database)
            referenced = {
                name + SUFFIX for (name,) in database.execute("SELECT name FROM segments")
            }
        orphans = set(self._segments.list_names(include_partial=True)) - referenced
        self.lease.renew()  # Otherwise they might be a successor's.
        self._obsolete_segment_files |= orphans
        self.remove_garbage()

    def add_file(self, path: Path) -> None:
        self._segments.upload(path.name, path)

    def remove_file(self, path: Path) -> None:
        self._obsolete_segment_files.add(path.name)
        self.remove_garbage()

    @contextlib.contextmanager
    def wrap_transaction(
        self, database: sqlite3.Connection
    ) -> Iterator[Callable[[Transaction], None]]:
        if self.is_new_epoch_due:
            self._publish_catalogue(database)
        entry_index = self._write_count or 0

        def publish(transaction: Transaction) -> None:
            # If this or the commit fails, the log may differ from the index, so its epoch ends.
            self._write_count = None
            if transaction.erases_data and not self.has_deleted_rows:
                self._erasure_deadline = time.monotonic() + ERASURE_DELAY_SECONDS
            log = self._logs / str(self.lease.epoch)
            content = log_format.encode_entry(transaction.operations)
            if not log.create(f"{entry_index}.json.gz", content):
                raise StorageError(f"{log} already has write {entry_index}")
            self.lease.renew()

        yield publish
        self._write_count = entry_index + 1
        self.remove_garbage()

    def remove_garbage(self) -> None:
        """Remove obsolete logs and segments. After a failure, the next call tries again."""
        with self._garbage_lock, contextlib.suppress(StorageError):
            if (first_live_epoch := self._first_live_epoch) is not None:
                for epoch in self._logs.list_numbers():
                    if epoch < first_live_epoch:
                        (self._logs / str(epoch)).remove_all()
                self._first_live_epoch = None
            names = [*self._obsolete_segment_files]
            # A log that differs from the index may reference a file that the index doesn't.
            if self._write_count is not None:
                for name in names:
                    self._segments.remove(name)
                    self._obsolete_segment_files.discard(name)

    def _publish_catalogue(self, database: sqlite3.Connection) -> None:
        self._write_count = None
        if self._is_epoch_used:
            self.lease.begin_next_epoch()
        self._is_epoch_used = True
        with tempfile.TemporaryDirectory(prefix="earmark-") as scratch:
            copy_path, gzip_path = Path(scratch, catalogue.FILENAME), Path(scratch, _CATALOGUE_NAME)
            with contextlib.closing(sqlite3.connect(copy_path)) as copy:
                database.backup(copy)
                copy.execute("VACUUM")  # The original may still have remnants of deleted rows.
            with copy_path.open("rb") as source, gzip.open(gzip_path, "wb", 1) as target:
                shutil.copyfileobj(source, target)
            (self._logs / str(self.lease.epoch)).upload(_CATALOGUE_NAME, gzip_path)
        self.lease.renew()
        self._write_count, self._erasure_deadline = 0, math.inf
        with self._garbage_lock:
            self._first_live_epoch = self.lease.epoch


def restore_shard(shard_store: ObjectStore, directory: Path) -> None:
    """Build an index directory from a shard's files. Intact segments in `directory` are reused."""
    (directory / SEGMENTS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    epochs = sorted((shard_store / "logs").list_numbers(), reverse=True)
    logs = (shard_store / f"logs/{epoch}" for epoch in epochs)
    if not (log := next((log for log in logs if log.exists(_CATALOGUE_NAME)), None)):
        raise StorageError(f"{shard_store} is corrupt: it has no catalogue")
    with ThreadPoolExecutor(_TRANSFER_THREADS) as executor:
        try:
            segments = _restore_catalogue(log, directory, executor)
        except (gzip.BadGzipFile, zlib.error, EOFError, ValueError, KeyError, TypeError) as error:
            raise StorageError(f"{log} is corrupt: {error}") from error
        list(executor.map(lambda row: _restore_segment(shard_store, directory, *row), segments))


def _restore_catalogue(
    log: ObjectStore, directory: Path, executor: ThreadPoolExecutor
) -> list[tuple[str, int]]:
    """Replay `log` on its catalogue. Return the name and the checksum of each segment in use."""
    entry_indices = sorted(log.list_numbers())
    if entry_indices != list(range(len(entry_indices))):
        raise ValueError("one of its writes is missing")
    with translate_storage_errors(directory):
        for path in directory.glob(f"{catalogue.FILENAME}*"):
            path.unlink()
        log.download(_CATALOGUE_NAME, gzip_path := directory / _CATALOGUE_NAME)
    with gzip.open(gzip_path) as source, (directory / catalogue.FILENAME).open("wb") as target:
        shutil.copyfileobj(source, target)
    gzip_path.unlink()
    entries = executor.map(lambda index: log.read(f"{index}.json.gz"), entry_indices)
    with contextlib.closing(Catalogue(directory)) as restored, restored.write() as transaction:
        for entry in entries:
            for operation in log_format.decode_entry(entry, log):
                transaction.apply(operation, erases_data=True)
        # A writer that has begun a new epoch may have removed entries before they were listed.
        if not log.exists(_CATALOGUE_NAME):
            raise StorageError(f"{log} changed while it was read: try again")
        query = f"SELECT name, checksum FROM segments WHERE {USED_SEGMENTS_SQL}"
        return transaction.database.execute(query).fetchall()


def _restore_segment(shard_store: ObjectStore, directory: Path, name: str, checksum: int) -> None:
    """A missing or corrupt file is left out: the index then reports the ids that it held."""
    relative_path = f"{SEGMENTS_DIRECTORY}/{name}{SUFFIX}"
    with translate_storage_errors(path := directory / relative_path):
        if path.exists() and _compute_checksum(path) == checksum:
            return
        if shard_store.exists(relative_path):
            shard_store.download(relative_path, path)
            if _compute_checksum(path) == checksum:
                return
        logger.error("%s is missing or corrupt", shard_store / relative_path)
        path.unlink(missing_ok=True)


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
