"""SQLite connections to one catalogue file, and the checks that it is still the same file."""

import contextlib
import errno
import os
import shutil
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from earmark.api.errors import StorageError
from earmark.index.store import wal_session

_MAX_READERS = 8
_BUSY_TIMEOUT_SECONDS = 30
_PRAGMAS = """PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;
    PRAGMA journal_size_limit = 4194304; PRAGMA schema_version;"""
# With less free space than this, an I/O error is attributed to a full disk.
_MIN_FREE_BYTES = 64 << 10
# The results of failing to create or extend the WAL or its shared-memory index.
_WAL_ERROR_CODES = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_FULL,
)

type _FileVersions = list[tuple[int, int] | None]


class _Reader(NamedTuple):
    connection: sqlite3.Connection
    # None if the connection takes SQLite's locks. Otherwise it is valid only for these versions.
    file_versions: _FileVersions | None


class ConnectionPool:
    """One write connection and several read connections, each opened at its first use.

    `setup_sql` runs on every new connection. Reads wait for no write and no slow read.
    """

    def __init__(self, path: Path, setup_sql: str) -> None:
        self._path, self._setup_sql = path, f"{_PRAGMAS} {setup_sql}"
        self._wal_path = wal_session.get_wal_path(path)
        self._process_id, self.is_closed = os.getpid(), False
        self._idle_readers: list[sqlite3.Connection] = []
        self._writer: sqlite3.Connection | None = None
        self._reader_slots, self._write_lock = threading.Semaphore(_MAX_READERS), threading.Lock()
        self._file_id = _get_file_id(path)
        self._wal_file_id: tuple[int, int] | None = None
        self._session_id: int | None = None
        self._is_replaced = False
        for pool in list(_open_pools):
            if self._file_id and pool._file_id == self._file_id:
                pool._check_process()  # SQLite would share the inherited, invalid lock state.
        wal_session.check_wal_belongs(path)
        _open_pools.add(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the pool."""
        return os.getpid() != self._process_id

    @contextlib.contextmanager
    def read(self) -> Iterator[sqlite3.Connection]:
        """Run a transaction, which sees the catalogue as it is at its first statement."""
        self._check_process()
        with self._reader_slots:
            self.check_usable()
            reader = self._take_reader()
            try:
                reader.connection.execute("BEGIN")
                yield reader.connection
            finally:
                reader.connection.rollback()
                if reader.file_versions is None:
                    self._idle_readers.append(reader.connection)
                else:  # Closed later, it would release the locks of connections opened meanwhile.
                    reader.connection.close()
            if reader.file_versions and reader.file_versions != self._read_file_versions():
                raise StorageError(f"{self._path} changed while it was being read: try again")

    @contextlib.contextmanager
    def write(self) -> Iterator[sqlite3.Connection]:
        """Lend the write connection, outside any transaction.

        Raises `StorageError` afterwards if what was written is no longer in the file at the path.
        """
        self._check_process()
        with self._write_lock, _detect_full_disk(self._path.parent):
            self._check_writable()
            self._writer = self._writer or self._connect("mode=rwc")
            yield self._writer
            self._wal_file_id = self._wal_file_id or _get_file_id(self._wal_path)
            self._check_writable()

    def start_session(self) -> None:
        """Bind the WAL to the catalogue file. Only the directory's writer may call this."""
        if self._session_id is None:
            with self.write() as connection:
                self._session_id = wal_session.start_session(self._path, connection)

    def is_replaced(self) -> bool:
        """Tell whether the catalogue file was deleted, moved or overwritten since it was opened."""
        if self._file_id and _get_file_id(self._path) != self._file_id:
            self._is_replaced = True
        return self._is_replaced

    def detect_overwrite(self) -> None:
        """Update `is_replaced` for a copy onto the file, which changes only its session id."""
        if self._session_id is not None and not self.is_replaced():
            with contextlib.suppress(sqlite3.Error):  # The transaction reports an unreadable file.
                self._is_replaced = wal_session.read_session_id(self._path) != self._session_id

    def check_usable(self) -> None:
        """Raise `StorageError` if the pool is closed or inherited, or its file was replaced."""
        self._check_process()
        if self.is_closed and not self._is_replaced:
            raise StorageError("the index is closed")
        if self.is_replaced():
            raise StorageError(
                f"{self._path} was deleted or replaced while the index was open:"
                " reopen the index, or restart its server"
            )

    def close(self) -> None:
        """Wait for running transactions, and close every connection."""
        with self._write_lock:
            if self.is_closed:
                return
            self.is_closed = True
            for _ in range(_MAX_READERS):
                self._reader_slots.acquire()
            self.detect_overwrite()
            for connection in filter(None, [*self._idle_readers, self._writer]):
                # A checkpoint would write this WAL's pages into the replacement.
                connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, self.is_replaced())
                connection.close()
            if self._session_id is not None and not self.is_replaced():
                wal_session.end_session(self._path)
            _open_pools.discard(self)
            self._reader_slots.release(_MAX_READERS)

    def _check_process(self) -> None:
        if self.is_inherited:
            raise StorageError(
                f"{self._path.parent} was open when this process was forked, and its threads and"
                " locks don't survive a fork: open the index in a process that was started with"
                " the 'spawn' or 'forkserver' method, or close it before forking"
            )

    def _check_writable(self) -> None:
        if not self.is_closed:
            self.detect_overwrite()
        self.check_usable()
        if self._wal_file_id and _get_file_id(self._wal_path) != self._wal_file_id:
            raise StorageError(
                f"{self._wal_path} was deleted or replaced while the index was open:"
                " reopen the index, or restart its server"
            )

    def _take_reader(self) -> _Reader:
        with contextlib.suppress(IndexError):
            return _Reader(self._idle_readers.pop(), None)
        try:
            return _Reader(self._connect("mode=rwc"), None)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in _WAL_ERROR_CODES or not self._file_id:
                raise
        # The directory is read-only or its disk is full, so there is no shared WAL index. Without
        # locks, and in exclusive mode, SQLite builds a private one in memory.
        file_versions = self._read_file_versions()
        if wal_session.has_wal_frames(self._path):
            connection = self._connect("mode=ro&vfs=unix-none", "PRAGMA locking_mode = EXCLUSIVE;")
        else:
            connection = self._connect("mode=ro&immutable=1")
        return _Reader(connection, file_versions)

    def _read_file_versions(self) -> _FileVersions:
        statuses = _stat_if_exists(self._path), _stat_if_exists(self._wal_path)
        return [(status.st_size, status.st_mtime_ns) if status else None for status in statuses]

    def _connect(self, uri_query: str, first_sql: str = "") -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self._path.absolute().as_uri()}?{uri_query}",
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            connection.executescript(first_sql + self._setup_sql)
        except BaseException:
            connection.close()
            raise
        self._file_id = self._file_id or _get_file_id(self._path)
        return connection


_open_pools = weakref.WeakSet[ConnectionPool]()


@contextlib.contextmanager
def _detect_full_disk(directory: Path) -> Iterator[None]:
    """Raise `ENOSPC` for a full disk, which SQLite often reports as a generic I/O error."""
    try:
        yield
    except sqlite3.OperationalError as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL or (
            code in _WAL_ERROR_CODES and shutil.disk_usage(directory).free < _MIN_FREE_BYTES
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise


def _stat_if_exists(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _get_file_id(path: Path) -> tuple[int, int] | None:
    status = _stat_if_exists(path)
    return (status.st_dev, status.st_ino) if status else None
