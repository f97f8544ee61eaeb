"""Temporary directories in which a copy of an index is built, and the permissions of copies."""

import contextlib
import glob
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from earmark.index.store import catalogue
from earmark.index.store.writer_lock import PathLock

_SUFFIX = ".partial"
# Keeps the temporary name within a file system's 255 bytes.
_MAX_PREFIX_CHARACTERS = 50


@contextlib.contextmanager
def create_staging_directory(parent: Path, name: str) -> Iterator[Path]:
    """Yield a private, temporary directory in `parent`, for the operation called `name`."""
    remove_abandoned_staging(parent, name)
    with tempfile.TemporaryDirectory(_SUFFIX, _get_prefix(name), parent) as staging:
        lock = PathLock(Path(staging))
        try:
            lock.try_acquire()
            (directory := Path(staging, "index")).mkdir()
            yield directory
        finally:
            lock.release()


def remove_abandoned_staging(parent: Path, name: str) -> None:
    """Remove the staging directories that killed operations called `name` left in `parent`."""
    for path in parent.glob(f"{glob.escape(_get_prefix(name))}????????{_SUFFIX}/"):
        with contextlib.suppress(OSError):
            if (lock := PathLock(path)).try_acquire():
                shutil.rmtree(path, ignore_errors=True)
                lock.release()


def restrict_permissions(directory: Path, sources: Sequence[Path]) -> None:
    """Deny the group and other users whatever one of the index directories `sources` denies."""
    status = directory.stat()
    mode = stat.S_IMODE(status.st_mode)
    for source in sources:
        mode &= source.stat().st_mode | ~(stat.S_IRWXG | stat.S_IRWXO)
        for path in filter(Path.exists, [source, source / catalogue.FILENAME]):
            source_status = path.stat()
            if not source_status.st_mode & stat.S_IROTH:
                mode &= ~stat.S_IRWXO
                if source_status.st_gid != status.st_gid:
                    mode &= ~stat.S_IRWXG
            if not source_status.st_mode & stat.S_IRGRP:
                mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(status.st_mode):
        directory.chmod(mode)


def _get_prefix(name: str) -> str:
    return f".{name[:_MAX_PREFIX_CHARACTERS]}."
