"""Presents each part of a file or a live stream (see `scanners`) to FFmpeg as a separate file."""

import io
import itertools
from collections.abc import Iterator
from typing import BinaryIO

from earmark.api.cancellation import raise_if_cancelled
from earmark.index.audio.scanners.base import Scanner

_SCAN_BYTES = 1 << 20
_SKIP_BYTES = 1 << 15


class FilePart:
    """A byte range of a seekable file. It has no name, so a path and its bytes are probed alike."""

    def __init__(self, file: BinaryIO, start_offset: int = 0, end_offset: int | None = None):
        self._file, self.start_offset = file, start_offset
        self._end_offset = file.seek(0, io.SEEK_END) if end_offset is None else end_offset
        self._offset = start_offset

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset - self.start_offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Return the new position, or -1 for an invalid one, which a corrupt header can cause."""
        offset += (self.start_offset, self._offset, self._end_offset)[whence]
        if offset < self.start_offset:
            return -1
        self._offset = offset
        return offset - self.start_offset

    def read(self, size: int) -> bytes:
        if self._offset >= self._end_offset:
            return b""
        self._file.seek(self._offset)
        data = self._file.read(min(size, self._end_offset - self._offset))
        self._offset += len(data)
        return data

    def split(self, scanner: Scanner) -> Iterator["FilePart"] | None:
        """Scan the whole file. Return its parts, or None, at the same position, if it has one."""
        position = self.tell()
        self.seek(0)
        while data := self.read(_SCAN_BYTES):
            raise_if_cancelled()
            scanner.feed(data)
        scanner.feed(b"")
        self.seek(position)
        if not scanner.boundaries:
            return None
        offsets = itertools.pairwise([0, *scanner.boundaries, self._end_offset])
        return (FilePart(self._file, start, end) for start, end in offsets)


class LivePart:
    """The current part of a stream that can't seek. `read` returns no bytes at a boundary."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._scanner: Scanner | None = None
        self.start_offset = self._offset = 0
        self._buffer = bytearray()  # Received, but not yet returned by `read`.
        self._probed: bytearray | None = bytearray()  # Returned before the format was known.
        self._has_ended = False

    def seekable(self) -> bool:
        return False

    def read(self, size: int) -> bytes:
        if self._scanner is None:
            data = self._stream.read(size)
            if self._probed is not None:
                self._probed += data
            return data
        scanner = self._scanner
        while not (self._has_ended or scanner.boundaries or self._count_readable(scanner) > 0):
            data = self._stream.read(size)
            scanner.feed(data)
            self._buffer += data
            self._has_ended = not data
        data = bytes(self._buffer[: max(0, min(size, self._count_readable(scanner)))])
        del self._buffer[: len(data)]
        self._offset += len(data)
        return data

    def end_probing(self) -> None:
        """Stop keeping the bytes that were read: the stream's format has only one part."""
        self._probed = None

    def split(self, scanner: Scanner) -> Iterator["LivePart"]:
        """Rewind to the start of the stream, and yield this object once for each part."""
        self._scanner, self._buffer = scanner, self._probed or bytearray()
        self.end_probing()
        scanner.feed(bytes(self._buffer))
        while True:
            yield self
            while self.read(_SKIP_BYTES):
                raise_if_cancelled()
            if not scanner.boundaries:
                return
            self.start_offset = scanner.boundaries.popleft()

    def _count_readable(self, scanner: Scanner) -> int:
        end_offset = scanner.boundaries[0] if scanner.boundaries else scanner.scanned_bytes
        return min(end_offset - self._offset, len(self._buffer))


type Part = FilePart | LivePart
