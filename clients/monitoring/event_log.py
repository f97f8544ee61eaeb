"""The append-only log of events and outages, as JSON Lines, and the state beside it."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from earmark.api.errors import InvalidInputError
from earmark.api.json_encoding import encode_json
from earmark.clients.monitoring.records import Record

_LINE_START = b'{"kind": '


class EventLog:
    """A thread-safe log, which knows each stream's last record of each kind.

    A checkpoint holds those records and the log's size, so that a restart reads only the end of the
    log, and so that they survive its rotation.
    """

    def __init__(self, path: Path, file: BinaryIO, on_append: Callable[[Record], None]) -> None:
        self.path, self.state_directory = path, _get_state_directory(path)
        self._file, self._on_append, self._lock = file, on_append, threading.Lock()
        self._checkpoint_path = self.state_directory / "checkpoint.json"
        self._last_records: dict[tuple[str, str], Record] = {}
        self.size_bytes = 0
        self._recover()

    def append(self, record: Record) -> None:
        """Write a record durably, and then pass it to `on_append`."""
        line = (encode_json(record) + "\n").encode()
        with self._lock:
            self._file.write(line)
            self._file.flush()
            os.fsync(self._file.fileno())
            self.size_bytes = self._file.tell()
            self._remember(json.loads(line))
            self._write_checkpoint()
            self._on_append(record)

    def get_last_record(self, stream_id: str, kind: str) -> Record | None:
        """Return the stream's last record of `kind`, as it was parsed from the log."""
        return self._last_records.get((stream_id, kind))

    def read(self, stream_id: str) -> Iterator[Record]:
        """Yield the stream's records."""
        with self.path.open("rb") as file:
            yield from (r for r in map(json.loads, file) if r["stream_id"] == stream_id)

    def _remember(self, record: Record) -> None:
        self._last_records[record["stream_id"], record["kind"]] = record

    def _recover(self) -> None:
        # A checkpoint that a power failure has truncated is rebuilt from the whole log.
        with contextlib.suppress(FileNotFoundError, ValueError):
            checkpoint = json.loads(self._checkpoint_path.read_bytes())
            for record in checkpoint["last_records"]:
                self._remember(record)
            if checkpoint["size_bytes"] <= self._file.seek(0, os.SEEK_END):
                self.size_bytes = checkpoint["size_bytes"]
        self._file.seek(self.size_bytes)
        for line in self._file:
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                self._file.truncate(self.size_bytes)  # A crash interrupted this write.
                break
            try:
                self._remember(json.loads(line))
            except (ValueError, LookupError, TypeError):
                raise InvalidInputError(
                    f"{str(self.path)!r} isn't an event log: the line at byte {self.size_bytes}"
                    " isn't a record of `earmark monitor`"
                ) from None
            self.size_bytes += len(line)
        self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        checkpoint = {"size_bytes": self.size_bytes, "last_records": [*self._last_records.values()]}
        write_state_file(self._checkpoint_path, json.dumps(checkpoint))


def write_state_file(path: Path, text: str) -> None:
    """Replace a file in the state directory atomically."""
    temporary = path.with_suffix(".tmp")
    temporary.write_text(text)
    temporary.replace(path)


def _get_state_directory(path: Path) -> Path:
    return path.with_name(path.name + ".state")


@contextlib.contextmanager
def open_event_log(path: Path, on_append: Callable[[Record], None]) -> Iterator[EventLog]:
    """Open or create the log at `path`, and lock it against other monitors."""
    if path.exists() and not path.is_file():
        raise InvalidInputError(f"the log {str(path)!r} isn't a regular file")
    path = path.resolve()
    with path.open("a+b") as file, contextlib.ExitStack() as stack:
        _get_state_directory(path).mkdir(exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(_get_state_directory(path) / "lock", timeout=0))
        except filelock.Timeout:
            raise InvalidInputError(f"another monitor is writing to {str(path)!r}") from None
        yield EventLog(path, file, on_append)
