"""Removes every copy of deleted rows from the catalogue file and its write-ahead log (WAL).

`PRAGMA secure_delete` zeroes a row where it is, and a truncating checkpoint drops the earlier
versions of its pages. But when SQLite rebalances a b-tree, it leaves copies of the moved rows in
the unallocated space of their former pages, and about one deleted id in 1,000 survives there.
`VACUUM` would rewrite the whole file for each delete. So this module zeroes the unused bytes of the
pages that have changed. SQLite never reads those bytes, so an interrupted write is harmless.

The offsets are those of https://www.sqlite.org/fileformat2.html.
"""

import itertools
import os
import sqlite3
import struct
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from earmark.index.store.wal_session import get_wal_path

_CHECKPOINT_TIMEOUT_MILLISECONDS = 100
_PAGE_BYTES, _PAGES_PER_READ = 4096, 32
_WAL_HEADER_BYTES, _WAL_FRAME_HEADER_BYTES = 32, 24
# By the first byte of a b-tree page: interior pages have 12, and leaves 8.
_PAGE_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
# An overflow page starts with a page number, whose first byte is 0 or 1 below this.
_MAX_PAGE_COUNT = 2 << 24
# From page 2, each pointer map is followed by the pages that its 5-byte entries describe.
_POINTER_MAP_INTERVAL = _PAGE_BYTES // 5 + 1

# Closing any descriptor of a file releases all of this process's locks on it, SQLite's too. So the
# erasers of one path share their descriptors, which stay open until the last eraser is closed.
_registry_lock = threading.Lock()
_eraser_counts = Counter[Path]()
_descriptors: dict[Path, list[int]] = {}


class Eraser:
    """Erases one catalogue. Create it before the file's connections, and close it after them."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_closed = path.resolve(), False
        # The pages written since the last erasure, or None if any page may have stale bytes.
        self._dirty_pages: set[int] | None = None
        with _registry_lock:
            _eraser_counts[self._path] += 1

    def record_dirty_pages(self) -> None:
        """Note the pages in the WAL. Call this after each commit, since SQLite reuses the WAL."""
        dirty_pages, self._dirty_pages = self._dirty_pages, None
        if dirty_pages is None:
            return
        try:
            wal = np.memmap(get_wal_path(self._path), ">u4", "r")
        except (OSError, ValueError):
            return  # The next erasure reads every page.
        # Each frame starts with its page number. `wal` has an element for every 4 bytes.
        frame_bytes = _WAL_FRAME_HEADER_BYTES + _PAGE_BYTES
        dirty_pages.update(wal[_WAL_HEADER_BYTES // 4 :: frame_bytes // 4].tolist())
        self._dirty_pages = dirty_pages

    def erase(self, writer: sqlite3.Connection) -> bool:
        """Erase deleted rows, or return False if a reader still needs them.

        `writer` is the directory's only write connection, outside any transaction.
        """
        if not _truncate_wal(writer):
            return False
        writer.execute("PRAGMA shrink_memory")  # Its cached pages would bring stale bytes back.
        (page_bytes,) = writer.execute("PRAGMA page_size").fetchone()
        (page_count,) = writer.execute("PRAGMA page_count").fetchone()
        if page_count >= _MAX_PAGE_COUNT or page_bytes != _PAGE_BYTES:
            writer.execute("VACUUM")
            return _truncate_wal(writer)
        # Page 1 has only the schema, and a pointer map can start with a b-tree page's first byte.
        (has_pointer_maps,) = writer.execute("PRAGMA auto_vacuum").fetchone()
        self._zero_unused_bytes(
            page
            for page in (range(page_count + 1) if self._dirty_pages is None else self._dirty_pages)
            if 1 < page <= page_count
            and not (has_pointer_maps and (page - 2) % _POINTER_MAP_INTERVAL == 0)
        )
        self._dirty_pages = set()
        return True

    def close(self) -> None:
        """Release the descriptors, unless this process has the catalogue open elsewhere."""
        with _registry_lock:
            if self._is_closed:
                return
            self._is_closed = True
            _eraser_counts[self._path] -= 1
            if not _eraser_counts[self._path]:
                del _eraser_counts[self._path]
                for descriptor in _descriptors.pop(self._path, ()):
                    os.close(descriptor)

    def _get_descriptor(self) -> int:
        with _registry_lock:
            descriptors = _descriptors.setdefault(self._path, [])
            if not (descriptors and os.path.samestat(os.fstat(descriptors[-1]), self._path.stat())):
                descriptors.append(os.open(self._path, os.O_RDWR))
            return descriptors[-1]

    def _zero_unused_bytes(self, page_numbers: Iterable[int]) -> None:
        descriptor, has_written = self._get_descriptor(), False
        for chunk_index, chunk_pages in itertools.groupby(
            sorted(page_numbers), lambda page_number: (page_number - 1) // _PAGES_PER_READ
        ):
            chunk_offset = chunk_index * _PAGES_PER_READ * _PAGE_BYTES
            chunk = os.pread(descriptor, _PAGES_PER_READ * _PAGE_BYTES, chunk_offset)
            for page_number in chunk_pages:
                page_offset = (page_number - 1) * _PAGE_BYTES
                page_start = page_offset - chunk_offset
                page = chunk[page_start : page_start + _PAGE_BYTES]
                for start, end in _iter_unused_ranges(page):
                    if page[start:end] != (zeros := bytes(end - start)):
                        os.pwrite(descriptor, zeros, page_offset + start)
                        has_written = True
        if has_written:
            os.fsync(descriptor)


def _truncate_wal(writer: sqlite3.Connection) -> bool:
    """Checkpoint and empty the WAL. This blocks other writes, so it waits only briefly."""
    (busy_timeout,) = writer.execute("PRAGMA busy_timeout").fetchone()
    writer.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MILLISECONDS}")
    try:
        is_busy, _, _ = writer.execute("PRAGMA main.wal_checkpoint(TRUNCATE)").fetchone()
    finally:
        writer.execute(f"PRAGMA busy_timeout = {busy_timeout:d}")
    return not is_busy


def _iter_unused_ranges(page: bytes) -> Iterator[tuple[int, int]]:
    """Yield the `(start, end)` offsets of a b-tree page's unallocated space and freeblocks."""
    if not page or page[0] not in _PAGE_HEADER_BYTES:
        return
    freeblock_start, cell_count, content_start = struct.unpack_from(">3H", page, 1)
    cell_pointers_end = _PAGE_HEADER_BYTES[page[0]] + 2 * cell_count
    if not cell_pointers_end <= content_start <= len(page):
        return  # The page is corrupt, which `verify` reports.
    yield cell_pointers_end, content_start
    # A freeblock starts with the offset of the next one and its own size. Those of a release
    # without `secure_delete` still hold their rows.
    previous_end = content_start
    while previous_end <= freeblock_start <= len(page) - 4:
        next_start, size = struct.unpack_from(">2H", page, freeblock_start)
        if size < 4 or (previous_end := freeblock_start + size) > len(page):
            return
        yield freeblock_start + 4, previous_end
        freeblock_start = next_start
