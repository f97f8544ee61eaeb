"""The table at the end of a segment file, which locates its columns.

A file is its columns, each aligned to 64 bytes, then a JSON table of them, then that table's
length in 8 bytes. The table maps a name to `[dtype, shape, byte offset]`. Column `NAME.starts`
holds the first row of each slot in column `NAME`, and the end of the last.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from earmark.index.features.columns import CODES_COLUMN

STARTS_SUFFIX = ".starts"
STARTS_DTYPE = "<i8"
ALIGNMENT_BYTES = 64
_LENGTH_BYTES = 8
_DTYPES = "|b1", "|i1", "|u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<u8", "<f2", "<f4", "<f8"

type TableEntry = tuple[str, list[int], int]


class SegmentTable(NamedTuple):
    """A parsed table. `arrays` are views of the file's content."""

    arrays: Mapping[str, NDArray[Any]]
    byte_offsets: Mapping[str, int]
    column_names: list[str]  # Without the `.starts` columns.
    slot_count: int
    table_offset: int


def serialise_table(entries: Mapping[str, TableEntry]) -> bytes:
    """Return the bytes that end a segment file."""
    text = json.dumps(entries).encode()
    return text + len(text).to_bytes(_LENGTH_BYTES, "little")


def parse_table(content: NDArray[np.uint8]) -> SegmentTable:
    """Parse the table of a whole file's `content`. Raise `ValueError` if it is inconsistent."""
    table_length = int.from_bytes(content[-_LENGTH_BYTES:].tobytes(), "little")
    table_offset = len(content) - _LENGTH_BYTES - table_length
    if table_offset < 0:
        raise ValueError(f"its table length is {table_length}")
    try:
        entries = json.loads(content[table_offset:-_LENGTH_BYTES].tobytes())
    except (ValueError, RecursionError):
        raise ValueError("its table isn't valid JSON") from None
    if not isinstance(entries, dict) or CODES_COLUMN not in entries:
        raise ValueError(f"its table has no column {CODES_COLUMN!r}")
    arrays = {
        name: _map_array(name, entry, content[:table_offset]) for name, entry in entries.items()
    }
    column_names = [name for name in arrays if not name.endswith(STARTS_SUFFIX)]
    slot_counts = {_count_slots(name, arrays) for name in column_names}
    if len(slot_counts) > 1:
        raise ValueError("its columns differ in their slot counts")
    byte_offsets = {name: offset for name, (_, _, offset) in entries.items()}
    return SegmentTable(arrays, byte_offsets, column_names, slot_counts.pop(), table_offset)


def _map_array(name: str, entry: object, content: NDArray[np.uint8]) -> NDArray[Any]:
    match entry:
        case [str(dtype), [_, *_] as shape, int(offset)] if (
            dtype in _DTYPES
            and all(type(length) is int and length > 0 for length in shape)
            and offset % ALIGNMENT_BYTES == 0
        ):
            lengths = cast(list[int], shape)
            end_offset = offset + np.dtype(dtype).itemsize * math.prod(lengths)
            if offset >= 0 and end_offset <= len(content):
                return content[offset:end_offset].view(dtype).reshape(lengths)
    raise ValueError(f"its table's entry for {name[:40]!r} is invalid")


def _count_slots(name: str, arrays: Mapping[str, NDArray[Any]]) -> int:
    starts = arrays.get(name + STARTS_SUFFIX)
    if (
        starts is None
        or (starts.dtype.str, starts.ndim) != (STARTS_DTYPE, 1)
        or (starts[0], starts[-1]) != (0, len(arrays[name]))
        or not (starts[1:] > starts[:-1]).all()
    ):
        raise ValueError(f"the row starts of {name[:40]!r} are invalid")
    return len(starts) - 1
