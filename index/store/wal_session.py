"""Binds a write-ahead log (WAL) to the catalogue file that it was written for.

SQLite replays a WAL into whichever database file is beside it. A backup copied over the directory
of a killed writer would silently become a mixture of two states. So a writer stores a random
session id both in the catalogue file's header and in a marker file. Backups and cleanly closed
indexes have no marker, so copying one over the directory makes the two ids differ.
"""

import contextlib
import secrets
import sqlite3
from pathlib import Path

from earmark.api.errors import StorageError

_MAX_SESSION_ID = 2**31 - 1  # The header's `application_id` is a signed 32-bit integer.


def get_wal_path(path: Path) -> Path:
    """Return the path of the WAL of the catalogue at `path`."""
    return path.with_name(f"{path.name}-wal")


def has_wal_frames(path: Path) -> bool:
    """Tell whether the catalogue at `path` has a WAL that isn't empty."""
    try:
        return get_wal_path(path).stat().st_size > 0
    except OSError:
        return False


def read_session_id(path: Path) -> int:
    """Return the session id in the catalogue file itself, ignoring its WAL."""
    # Closing a descriptor outside SQLite would release all of this process's locks on the file.
    uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
        # During a checkpoint the header counts pages that the file lacks. This tolerates that.
        connection.execute("PRAGMA writable_schema = ON")
        return int(connection.execute("PRAGMA application_id").fetchone()[0])


def check_wal_belongs(path: Path) -> None:
    """Raise `StorageError` if the catalogue at `path` is beside the WAL of another file."""
    marker_id = _read_marker(path)
    if marker_id is None or not has_wal_frames(path):
        return
    try:
        is_foreign = read_session_id(path) != marker_id
    except sqlite3.Error as error:
        raise StorageError(f"can't use {path}: {error}") from error
    if is_foreign and _read_marker(path) == marker_id:  # Otherwise a new writer has just started.
        raise StorageError(
            f"{path} was replaced, but {get_wal_path(path).name} is the log of the previous"
            " catalogue: stop any server, and run `earmark restore BACKUP --index DIR --replace`"
        )


def start_session(path: Path, connection: sqlite3.Connection) -> int | None:
    """Return the writer's session id, or None if a long read kept it out of the catalogue file."""
    session_id = read_session_id(path)
    if has_wal_frames(path) and session_id == _read_marker(path):  # A killed writer's WAL.
        return session_id
    _get_marker_path(path).unlink(missing_ok=True)
    session_id = 1 + secrets.randbelow(_MAX_SESSION_ID)
    connection.execute(f"PRAGMA application_id = {session_id:d}")
    connection.execute("PRAGMA wal_checkpoint(FULL)")
    if read_session_id(path) != session_id:
        return None
    _get_marker_path(path).write_text(f"{session_id}\n")
    return session_id


def clear_session_id(connection: sqlite3.Connection) -> None:
    """Make a copy of a catalogue match no marker."""
    connection.execute("PRAGMA application_id = 0")


def end_session(path: Path) -> None:
    """Remove the marker, unless another process keeps the WAL open."""
    if not has_wal_frames(path):
        with contextlib.suppress(OSError):
            _get_marker_path(path).unlink()


def remove_wal(path: Path) -> None:
    """Remove the WAL, its index and the marker, before the catalogue at `path` is replaced."""
    for sidecar in get_wal_path(path), path.with_name(f"{path.name}-shm"), _get_marker_path(path):
        sidecar.unlink(missing_ok=True)


def _get_marker_path(path: Path) -> Path:
    return path.with_name(f"{path.name}-session")


def _read_marker(path: Path) -> int | None:
    try:
        return int(_get_marker_path(path).read_bytes())
    except (OSError, ValueError):
        return None
