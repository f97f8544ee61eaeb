"""The SQLite catalogue: the source of truth for which recordings exist, and where."""

import contextlib
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from earmark.api.errors import StorageError
from earmark.index.store import schema
from earmark.index.store.connections import ConnectionPool
from earmark.index.store.erasure import Eraser
from earmark.index.store.operations import Transaction

logger = logging.getLogger(__name__)

FILENAME = "catalogue.sqlite"
# The formats differ only in their embeddings, so an index's format is its model's architecture.
FORMAT_VERSION = 2
# How long a write waits for older reads to end, so that it can erase the rows that they still see.
ERASURE_TIMEOUT_SECONDS = 30.0
ERASURE_RETRY_SECONDS = 5.0
_ERASURE_POLL_SECONDS = 0.05
_SETUP_SQL = """PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;
    CREATE TEMP TABLE filter_ids (id TEXT)"""


class Mirror(Protocol):
    """Replicates an index elsewhere. Its methods raise `StorageError` on failure."""

    def add_file(self, path: Path) -> None:
        """Copy a segment file, before the transaction that references it."""

    def remove_file(self, path: Path) -> None:
        """Remove, now or later, a segment file that the catalogue doesn't reference."""

    def wrap_transaction(
        self, database: sqlite3.Connection
    ) -> contextlib.AbstractContextManager[Callable[[Transaction], None]]:
        """Surround a transaction, which calls the yielded function just before it commits."""


class Catalogue:
    """Runs transactions on the catalogue of an index directory. Opening it writes nothing."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / FILENAME
        with translate_storage_errors(self.path):
            self.connections = ConnectionPool(self.path, _SETUP_SQL)
            self._eraser = Eraser(self.path)
        self.mirror: Mirror | None = None
        self._is_erasure_pending = False
        self._erasure_retry: threading.Thread | None = None
        self._closing = threading.Event()

    @contextlib.contextmanager
    def read(self) -> Iterator[sqlite3.Connection]:
        """Run a transaction, which sees the catalogue as it is at its first statement."""
        with translate_storage_errors(self.path), self.connections.read() as database:
            yield database

    def read_with_files[Result](self, read: Callable[[sqlite3.Connection], Result]) -> Result:
        """Run a `read` that opens segment files. Retry it if compaction has just removed one."""
        previous_message = ""
        while True:
            try:
                with self.read() as database:
                    return read(database)
            except StorageError as error:
                if previous_message == str(error):
                    raise
                previous_message = str(error)

    @contextlib.contextmanager
    def write(self) -> Iterator[Transaction]:
        """Run a transaction on the current schema, mirror and commit it, and erase its deletes."""
        with translate_storage_errors(self.path), contextlib.ExitStack() as stack:
            database = stack.enter_context(self.connections.write())
            publish = self.mirror and stack.enter_context(self.mirror.wrap_transaction(database))
            with database:
                database.execute("BEGIN IMMEDIATE")
                schema.migrate_schema(database, self._check_schema_version(database))
                database.execute("UPDATE state SET generation = generation + 1")
                yield (transaction := Transaction(database))
                if publish:
                    publish(transaction)
            self._eraser.record_dirty_pages()
            self._is_erasure_pending |= transaction.erases_data
        if transaction.erases_data:
            self._wait_for_erasure()

    def read_format_version(self) -> int:
        """Return the index's format, or 0 if the catalogue is new."""
        with self.read() as database:
            return int(database.execute("PRAGMA user_version").fetchone()[0])

    def load_model(self) -> bytes | None:
        """Return the index's model, or None if the catalogue is new."""
        if not (format_version := self.read_format_version()):
            return None
        check_version(self.path.parent, "index format", format_version, FORMAT_VERSION)
        with self.read() as database:
            self._check_schema_version(database)
            return bytes(database.execute("SELECT content FROM model").fetchone()[0])

    def create(self, model: bytes, format_version: int) -> None:
        """Create the tables in an empty file, and store the serialised `model`."""
        with translate_storage_errors(self.path), self.connections.write() as database, database:
            database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("BEGIN IMMEDIATE")
            schema.migrate_schema(database, from_version=0)
            database.execute(f"PRAGMA user_version = {format_version:d}")
            database.execute("INSERT INTO model VALUES (?)", (model,))

    def check_open(self) -> None:
        """Raise `StorageError` if the catalogue can no longer be used."""
        self.connections.check_usable()

    def close(self) -> None:
        """Finish a pending erasure if that is possible, and close every connection."""
        self._closing.set()
        if self._is_erasure_pending:
            with contextlib.suppress(StorageError):
                self._try_erasure()
        self.connections.close()
        self._eraser.close()

    def _check_schema_version(self, database: sqlite3.Connection) -> int:
        version = schema.read_schema_version(database)
        check_version(self.path.parent, "catalogue schema", version, schema.SCHEMA_VERSION)
        return version

    def _try_erasure(self) -> bool:
        with translate_storage_errors(self.path), self.connections.write() as database:
            self._is_erasure_pending = self._is_erasure_pending and not self._eraser.erase(database)
            return not self._is_erasure_pending

    def _wait_for_erasure(self) -> None:
        """The transaction is committed, so a failure here is logged and retried, not raised."""
        deadline = time.monotonic() + ERASURE_TIMEOUT_SECONDS
        try:
            while not self._try_erasure():
                if time.monotonic() > deadline:
                    raise StorageError("a long read transaction still uses them")
                time.sleep(_ERASURE_POLL_SECONDS)
        except StorageError as error:
            logger.warning("deleted rows will be erased from %s later: %s", self.path, error)
            if not self._erasure_retry:
                self._erasure_retry = threading.Thread(target=self._retry_erasure, daemon=True)
                self._erasure_retry.start()

    def _retry_erasure(self) -> None:
        while not self._closing.wait(ERASURE_RETRY_SECONDS):
            with contextlib.suppress(StorageError):
                self._try_erasure()


def check_version(location: object, name: str, version: int, max_version: int) -> None:
    """Refuse stored data whose `version` is newer than this release reads."""
    if version > max_version:
        raise StorageError(
            f"{location} has {name} {version}, and this release reads up to {max_version}:"
            " upgrade Earmark"
        )


@contextlib.contextmanager
def translate_storage_errors(path: Path) -> Iterator[None]:
    """Report a full disk, a missing file or a corrupt database as a `StorageError`."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"can't use {path}: {error}") from error
