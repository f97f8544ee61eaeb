"""The lock that admits one writer to an index directory."""

import contextlib
import fcntl
import os
import weakref
from pathlib import Path

from earmark.api.errors import StorageError

_LOCK_FILENAME = "writer.lock"
_HOLDER_FILENAME = "writer.txt"


class PathLock:
    """Exclusive `flock`s on existing files or directories. They end with their process."""

    def __init__(self, *paths: Path) -> None:
        self._paths = paths
        self._descriptors: list[int] = []
        self.is_locked = False
        _locks.add(self)

    def try_acquire(self) -> bool:
        """Take every lock without waiting, or none. Return whether they are held."""
        try:
            for path in self._paths:
                self._descriptors.append(descriptor := os.open(path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException as error:
            self.release()
            if isinstance(error, BlockingIOError):
                return False
            raise
        self.is_locked = True
        return True

    def release(self) -> None:
        """Release the locks, if they are held."""
        for descriptor in self._descriptors:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        self.close_descriptors()

    def close_descriptors(self) -> None:
        """Drop this process's references without unlocking, as a forked child must."""
        self.is_locked = False
        while self._descriptors:
            os.close(self._descriptors.pop())

    def __del__(self) -> None:
        self.close_descriptors()


class WriterLock(PathLock):
    """Locks the directory itself, so that removing a file admits no second writer.

    It also locks `writer.lock`, which is all that a writer of an earlier release holds.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, directory / _LOCK_FILENAME)
        self._directory = directory

    def acquire(self) -> None:
        """Take the lock, or raise a `StorageError` that names its holder."""
        holder_path, holder = self._directory / _HOLDER_FILENAME, "another process"
        (self._directory / _LOCK_FILENAME).open("ab").close()
        if not self.try_acquire():
            with contextlib.suppress(OSError, ValueError):
                holder = holder_path.read_text() or holder
            raise StorageError(
                f"{self._directory} is being written by {holder}: write through that process"
                " (--server), or stop it"
            )
        with contextlib.suppress(OSError):  # A full disk must not keep a server from starting.
            holder_path.write_text(f"process {os.getpid()} on {os.uname().nodename}")


def _close_inherited_descriptors() -> None:
    """A forked child would otherwise hold its parent's locks after the parent is killed."""
    for lock in _locks:
        lock.close_descriptors()


_locks = weakref.WeakSet[PathLock]()
os.register_at_fork(after_in_child=_close_inherited_descriptors)
