"""Disk space that is held back so that deletes can be committed when the disk is full."""

import contextlib
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

_FILENAME = "writer.reserve"
_MEBIBYTE = 1 << 20
_MAX_MEBIBYTES = 64


class DiskReserve:
    """A file about as large as the catalogue, whose size bounds what one transaction logs."""

    def __init__(self, catalogue_path: Path) -> None:
        self._catalogue_path, self._path = catalogue_path, catalogue_path.with_name(_FILENAME)
        self._lock = threading.RLock()

    def refill(self) -> None:
        """Grow the file to its full size. Raise `OSError` if the disk has no room for it."""
        with self._lock, self._path.open("ab") as file:
            if (missing_bytes := self._compute_size() - file.tell()) > 0:
                file.write(bytes(missing_bytes))

    @contextlib.contextmanager
    def borrow(self) -> Iterator[None]:
        """Free the reserved space for the duration of a write, if the disk is nearly full."""
        # The lock covers the check too: space that another borrower has freed is not free.
        with self._lock:
            if shutil.disk_usage(self._path.parent).free < self._compute_size():
                self._path.unlink(missing_ok=True)
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        self.refill()
                return
        yield

    def _compute_size(self) -> int:
        mebibytes = -(-self._catalogue_path.stat().st_size // _MEBIBYTE)
        return min(mebibytes, _MAX_MEBIBYTES) * _MEBIBYTE
