"""Segment files: the features of some recordings, immutable and memory-mapped."""

import contextlib
import copy
import functools
import math
import os
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.api.errors import StorageError
from earmark.index.runtime.device import reserve_memory, to_tensor
from earmark.index.store import checksums
from earmark.index.store.derived import Derivable
from earmark.index.store.segment_table import (
    ALIGNMENT_BYTES,
    STARTS_DTYPE,
    STARTS_SUFFIX,
    SegmentTable,
    TableEntry,
    parse_table,
    serialise_table,
)

type Columns = Mapping[str, NDArray[Any]]

SUFFIX = ".segment"
_COPY_BYTES = 1 << 20
_SPOOL_MEMORY_BYTES = 4 << 20
# The columns, and the tables that are derived from them.
_DEVICE_BYTES_PER_FILE_BYTE = 2


@dataclass(frozen=True)
class SegmentFile:
    """What the catalogue records of a file."""

    name: str
    size: int  # In bytes.
    checksum: int  # CRC-32


class _VerifiedColumns(Mapping[str, NDArray[Any]]):
    """A segment's columns. Getting one verifies all of it, the first time."""

    def __init__(self, table: SegmentTable, verifier: checksums.BlockVerifier, size: int) -> None:
        self._table, self._verifier, self._file_size = table, verifier, size
        self._verified_arrays: dict[str, NDArray[Any]] = {}

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._verified_arrays:
            self.verify_rows(name, 0, len(self._table.arrays[name]))
            self._verified_arrays[name] = self._table.arrays[name]
        return self._verified_arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.arrays)

    def __len__(self) -> int:
        return len(self._table.arrays)

    def verify_rows(self, name: str, start_row: int, end_row: int) -> None:
        """Verify a range of a column's rows, and the table that locates them."""
        self._verifier.verify_range(self._table.table_offset, self._file_size)
        offset, row_bytes = self._table.byte_offsets[name], self._table.arrays[name][:1].nbytes
        self._verifier.verify_range(offset + start_row * row_bytes, offset + end_row * row_bytes)


class Segment(Derivable):
    """An open file, and the tensors and caches derived from it, which live as long as it does.

    Every accessor verifies the bytes that it returns at their first use, and raises
    `StorageError` if they are corrupt.
    """

    def __init__(self, directory: Path, file: SegmentFile, device: torch.device) -> None:
        super().__init__()
        self.file, self.path, self.device = file, directory / (file.name + SUFFIX), device
        self._file_version = read_file_version(self.path)
        if self.path.stat().st_size != file.size:
            raise StorageError(f"{self.path} is corrupt: it should be {file.size} bytes long")
        self._content = _map_file(self.path, file.size)
        try:
            self._table = parse_table(self._content)
        except ValueError as error:
            raise StorageError(f"{self.path} is corrupt: {error}") from None
        self.slot_count = self._table.slot_count
        self._verifier = checksums.BlockVerifier(self.path, self._content, file.checksum)
        self.columns = _VerifiedColumns(self._table, self._verifier, file.size)
        self._verified_slots: dict[tuple[str, ...], set[int]] = {}

    @property
    def is_resident(self) -> bool:
        """Whether device memory is reserved for its tensors. Once true, it remains so."""
        return reserve_memory(self, _DEVICE_BYTES_PER_FILE_BYTE * self.file.size, self.device)

    def is_modified(self) -> bool:
        """Tell whether the file was overwritten since it was mapped. A removed one is intact."""
        try:
            return read_file_version(self.path) != self._file_version
        except OSError:
            return False

    def get_row_starts(self, column: str) -> NDArray[np.int64]:
        """Return `(slot_count + 1,)`: each slot's first row in `column`, and the last one's end."""
        return self.columns[column + STARTS_SUFFIX]

    def get_derived_on_device[Value](
        self, compute: Callable[..., Value], *arguments: object
    ) -> Value:
        """As `get_derived`, for a large value. It is cached only if the segment is resident."""
        if self.is_resident:
            return self.get_derived(compute, *arguments)
        return compute(self, *arguments)

    def get_tensor(self, column: str) -> Tensor:
        """Return a whole column on the device, with shape `(row_count, ...)`."""
        return self.get_derived_on_device(_load_tensor, column)

    def take_rows(self, column: str, rows: Tensor) -> Tensor:
        """Return the `(count,)` rows of a column on the device, with shape `(count, ...)`."""
        if self.is_resident:
            return self.get_tensor(column).index_select(0, rows)
        return to_tensor(self.columns[column][rows.cpu().numpy()], self.device)

    def to_device(self, device: torch.device) -> "Segment":
        """Return a copy that shares the mapping, and keeps its tensors on `device`."""
        return self.get_derived(_copy_to_device, device)

    def get_columns_for_slots(self, names: tuple[str, ...], slots: Iterable[int]) -> Columns:
        """Return whole columns, of which the caller may read only the rows of `slots`.

        Unlike `columns`, this verifies only those rows. Slots that are out of range are ignored.
        """
        verified_slots = self._verified_slots.setdefault(names, set())
        for slot in slots:
            if slot not in verified_slots and 0 <= slot < self.slot_count:
                self.get_track_columns(slot, names)
                verified_slots.add(slot)
        return {name: self._table.arrays[name] for name in names}

    def get_track_columns(self, slot: int, names: Sequence[str] = ()) -> Columns:
        """Return one slot's rows of the columns `names`, or of every column."""
        track_columns = {}
        for name in names or self._table.column_names:
            start_row, end_row = self.get_row_starts(name)[slot : slot + 2].tolist()
            self.columns.verify_rows(name, start_row, end_row)
            track_columns[name] = self._table.arrays[name][start_row:end_row]
        return track_columns

    def verify(self) -> None:
        """Raise `StorageError` unless the whole file matches its checksum now."""
        self._verifier.verify_file()

    def copy_file(self, directory: Path) -> None:
        """Verify the file, and write it durably into `directory` under the same name."""
        self.verify()
        write_file(directory, lambda _: [self._content.data], self.file.name)


def read_file_version(path: Path) -> tuple[int, int, int]:
    """Return a value that changes when the file is written or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _map_file(path: Path, size: int) -> NDArray[np.uint8]:
    """Map a file copy-on-write. Unlike `mmap` in Python 3.12, torch keeps no descriptor open."""
    filename = cast(str, os.fsencode(path))  # As a string, it would have to be valid UTF-8.
    try:
        return torch.from_file(filename, False, size, dtype=torch.uint8, device="cpu").numpy()
    except (RuntimeError, UnicodeError) as error:
        raise StorageError(f"can't map {path}: {error}") from error


def _copy_to_device(segment: Segment, device: torch.device) -> Segment:
    device_segment = copy.copy(segment)
    Derivable.__init__(device_segment)
    device_segment.device = device
    return device_segment


def _load_tensor(segment: Segment, column: str) -> Tensor:
    return to_tensor(segment.columns[column], segment.device)


@dataclass
class _ColumnSpool:
    file: IO[bytes]
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    row_starts: list[int]

    def discard_partial_slot(self) -> None:
        row_bytes = self.dtype.itemsize * math.prod(self.row_shape)
        self.file.truncate(self.file.seek(self.row_starts[-1] * row_bytes))


class SegmentWriter:
    """Buffers tracks column by column, spilling to disk, and then writes the file."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._spools: dict[str, _ColumnSpool] = {}
        self.slot_count = 0

    def add(self, chunks: Iterable[Columns]) -> int:
        """Append one track and return its slot. If `chunks` raises, nothing of it is written."""
        row_counts = dict.fromkeys(self._spools, 0)
        for spool in self._spools.values():
            spool.discard_partial_slot()
        for chunk in chunks:
            for name, array in chunk.items():
                if name not in self._spools:
                    directory = str(self._directory)
                    file = tempfile.SpooledTemporaryFile(_SPOOL_MEMORY_BYTES, dir=directory)  # noqa: SIM115
                    self._spools[name] = _ColumnSpool(file, array.dtype, array.shape[1:], [0])
                self._spools[name].file.write(np.ascontiguousarray(array).data)
                row_counts[name] = row_counts.get(name, 0) + len(array)
        for name, spool in self._spools.items():
            spool.row_starts.append(spool.row_starts[-1] + row_counts[name])
        self.slot_count += 1
        return self.slot_count - 1

    def finish(self) -> SegmentFile:
        """Write the segment file durably."""
        return write_file(self._directory, self._iter_content)

    def close(self) -> None:
        """Release the buffers."""
        for spool in self._spools.values():
            with contextlib.suppress(OSError):  # On a full disk, closing fails to flush.
                spool.file.close()

    def _iter_content(self, get_offset: Callable[[], int]) -> Iterator[bytes]:
        entries: dict[str, TableEntry] = {}
        for name, spool in self._spools.items():
            yield bytes(-get_offset() % ALIGNMENT_BYTES)
            entries[name + STARTS_SUFFIX] = STARTS_DTYPE, [len(spool.row_starts)], get_offset()
            yield np.array(spool.row_starts, STARTS_DTYPE).tobytes()
            yield bytes(-get_offset() % ALIGNMENT_BYTES)
            entries[name] = spool.dtype.str, [spool.row_starts[-1], *spool.row_shape], get_offset()
            spool.discard_partial_slot()
            spool.file.seek(0)
            yield from iter(functools.partial(spool.file.read, _COPY_BYTES), b"")
        yield serialise_table(entries)


def write_file(
    directory: Path,
    iter_content: Callable[[Callable[[], int]], Iterable[bytes | memoryview]],
    name: str = "",
) -> SegmentFile:
    """Write a segment file durably. Until the catalogue names it, it is no part of the index.

    `iter_content` receives a function that returns the byte offset. `name` defaults to a new one.
    """
    name, checksum = name or uuid.uuid4().hex, 0
    path = directory / (name + SUFFIX)
    try:
        with path.open("x+b") as file:
            for data in iter_content(file.tell):
                file.write(data)
                checksum = zlib.crc32(data, checksum)
            file.flush()
            os.fsync(file.fileno())
            sync_path(directory)
            if (size := file.tell()) >= checksums.MIN_CACHED_FILE_BYTES:
                file.seek(0)
                blocks = iter(functools.partial(file.read, checksums.BLOCK_BYTES), b"")
                checksums.save_block_checksums(path, blocks, checksum)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return SegmentFile(name, size, checksum)


def remove_segment_files(directory: Path, name: str) -> None:
    """Remove a segment file and its caches."""
    for path in directory.glob(f"{name}.*"):
        path.unlink(missing_ok=True)


def sync_path(path: Path) -> None:
    """Make a file's content, or a directory's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
