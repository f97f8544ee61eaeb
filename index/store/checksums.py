"""Verifies the blocks of a segment file at their first use.

The catalogue holds one CRC-32 for the whole file. A cache file beside a large segment holds one
for each block, so that a search reads only the blocks that it needs. Without a valid cache, the
first use verifies the whole file and writes the cache.
"""

import contextlib
import threading
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from earmark.api.errors import StorageError

BLOCK_BYTES = 256 << 10
# A smaller file is verified whole, in about a millisecond.
MIN_CACHED_FILE_BYTES = 1 << 20
_SUFFIX = ".checksums"


class BlockVerifier:
    """Verifies `content`, the bytes of the file at `path`, whose CRC-32 is `file_checksum`."""

    def __init__(self, path: Path, content: NDArray[np.uint8], file_checksum: int) -> None:
        self._path, self._content, self._file_checksum = path, content, file_checksum
        self._unverified_blocks = set(range(-(-len(content) // BLOCK_BYTES)))
        self._block_checksums: list[int] | None = None
        self._load_lock = threading.Lock()

    def verify_range(self, start_byte: int, end_byte: int) -> None:
        """Raise `StorageError` if a block that overlaps the range is corrupt."""
        for block_index in range(start_byte // BLOCK_BYTES, -(-end_byte // BLOCK_BYTES)):
            if block_index in self._unverified_blocks:
                self._verify_block(block_index)

    def verify_file(self) -> None:
        """Verify the whole file now, whatever was verified before."""
        if zlib.crc32(self._content.data) != self._file_checksum:
            raise self._create_error()

    def _verify_block(self, block_index: int) -> None:
        with self._load_lock:
            if self._block_checksums is None:
                self._block_checksums = self._load_block_checksums()
        if block_index in self._unverified_blocks:
            if zlib.crc32(self._get_block(block_index)) != self._block_checksums[block_index]:
                raise self._create_error()
            self._unverified_blocks.discard(block_index)

    def _load_block_checksums(self) -> list[int]:
        """Read the cache. Failing that, verify every block, after which no checksum is needed."""
        block_count = len(self._unverified_blocks)
        with contextlib.suppress(OSError):
            cache = self._path.with_suffix(_SUFFIX).read_bytes()
            if cache == _append_checksum(cache[: 4 * block_count], self._file_checksum):
                return list(np.frombuffer(cache[:-4], "<u4").tolist())
        self.verify_file()
        self._unverified_blocks.clear()
        if len(self._content) >= MIN_CACHED_FILE_BYTES and self._path.exists():
            blocks = map(self._get_block, range(block_count))
            save_block_checksums(self._path, blocks, self._file_checksum)
        return []

    def _get_block(self, block_index: int) -> memoryview:
        return self._content.data[block_index * BLOCK_BYTES :][:BLOCK_BYTES]

    def _create_error(self) -> StorageError:
        return StorageError(
            f"{self._path} is corrupt: its checksum is wrong."
            " `earmark verify` lists the recordings to restore or add again"
        )


def save_block_checksums(
    path: Path, blocks: Iterable[bytes | memoryview], file_checksum: int
) -> None:
    """Write the cache for the segment at `path`, if its directory allows that."""
    content = np.array([zlib.crc32(block) for block in blocks], "<u4").tobytes()
    with contextlib.suppress(OSError):
        path.with_suffix(_SUFFIX).write_bytes(_append_checksum(content, file_checksum))


def _append_checksum(content: bytes, file_checksum: int) -> bytes:
    """Append a CRC-32 that fails for a torn cache, and for the cache of another file."""
    return content + zlib.crc32(content, file_checksum).to_bytes(4, "little")
