"""A segment's inverted lists: its codes, grouped by the nearest centroid of each half.

Each half of a code has its own centroids, and a list is a pair of them. A larger segment uses more
centroids, so lists stay short. The model fixes the centroids, so an index never needs training.
"""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.index.features import embeddings
from earmark.index.features.columns import EMBEDDINGS_COLUMN
from earmark.index.features.embeddings import CODE_BYTES
from earmark.index.kernels.budget import split_by_budget
from earmark.index.matching.similarity import Bytes, Integers
from earmark.index.model.architecture import CENTROID_COUNTS
from earmark.index.model.weights import Model
from earmark.index.runtime.compiler import compile_loop
from earmark.index.runtime.device import to_tensor
from earmark.index.store.segment import Segment

_MAX_MEAN_LIST_ROWS = 30
# A smaller segment's rows are assigned faster than a file is worth.
MIN_SAVED_ROWS = 20_000
_SUFFIX = ".assignments"


class InvertedLists(NamedTuple):
    """The entries of every list, concatenated in list order."""

    starts: NDArray[np.int32]  # (lists + 1,): each list's first entry.
    rows: NDArray[np.int32]  # (entries,): in the segment. Stationary rows are in no list.
    codes: Bytes  # (entries, CODE_BYTES)


def select_centroid_count(segment: Segment) -> int:
    """Return the size of the segment's codebooks. Its square is the number of lists."""
    min_count = (len(segment.columns[EMBEDDINGS_COLUMN]) / _MAX_MEAN_LIST_ROWS) ** 0.5
    return next((count for count in CENTROID_COUNTS if count >= min_count), CENTROID_COUNTS[-1])


def score_centroids(bit_weights: Tensor, centroids: Tensor) -> Tensor:
    """Return the `(2, count, centroid_count)` similarities of `(count, 256)` bit weights."""
    return torch.bmm(torch.unflatten(bit_weights, 1, (2, -1)).transpose(0, 1), centroids)


def get_lists(segment: Segment, model: Model) -> InvertedLists:
    """Return the segment's lists, which are built at the first call."""
    return segment.get_derived(_build_lists, model)


def prepare_lists(segment: Segment, model: Model) -> None:
    """Assign the segment's rows to lists, and save that. Only the index's writer may call it."""
    if len(segment.columns[EMBEDDINGS_COLUMN]) >= MIN_SAVED_ROWS:
        segment.get_derived(_save_assignments, model)


def warm_lists(segment: Segment, model: Model) -> None:
    """As `prepare_lists`, and also build the lists in memory, ready for the next search."""
    prepare_lists(segment, model)
    get_lists(segment, model)


def _save_assignments(segment: Segment, model: Model) -> None:
    if _load_assignments(segment, model) is None:
        content, path = _assign_rows(segment, model).tobytes(), segment.path.with_suffix(_SUFFIX)
        partial = path.with_suffix(".partial")
        try:
            partial.write_bytes(content + _compute_checksum(content, segment, model))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _load_assignments(segment: Segment, model: Model) -> NDArray[np.uint32] | None:
    """Return None if the cache file is missing, corrupt, or from other centroids."""
    try:
        content = segment.path.with_suffix(_SUFFIX).read_bytes()
    except OSError:
        return None
    size = 4 * len(segment.columns[EMBEDDINGS_COLUMN])
    is_valid = content[size:] == _compute_checksum(content[:size], segment, model)
    return np.frombuffer(content, "<u4", size // 4) if is_valid else None


def _compute_checksum(content: bytes, segment: Segment, model: Model) -> bytes:
    centroids = model.host_centroids[select_centroid_count(segment)].numpy()
    return zlib.crc32(content, zlib.crc32(centroids.tobytes())).to_bytes(4, "little")


def _assign_rows(segment: Segment, model: Model) -> NDArray[np.uint32]:
    stored, centroid_count, parts = (
        segment.columns[EMBEDDINGS_COLUMN],
        select_centroid_count(segment),
        [],
    )
    for rows in split_by_budget(len(stored), item_bytes=8192, device=model.device):
        vectors = embeddings.unpack_rows(to_tensor(stored[rows], model.device), model).vectors
        bit_weights = embeddings.compute_bit_weights(vectors, model)
        scores = score_centroids(bit_weights, model[f"lists.centroids{centroid_count}"])
        # NumPy's argmax is several times as fast as torch's on a CPU.
        first, second = (
            scores.numpy().argmax(2) if scores.is_cpu else scores.argmax(2).cpu().numpy()
        )
        parts.append((first * centroid_count + second).astype("<u4"))
    return np.concatenate(parts)


def _build_lists(segment: Segment, model: Model) -> InvertedLists:
    assignments, stored = _load_assignments(segment, model), segment.columns[EMBEDDINGS_COLUMN]
    if assignments is None:
        assignments = _assign_rows(segment, model)
    rows = np.flatnonzero(embeddings.is_searchable(stored))
    return group_rows(stored, rows, assignments[rows], select_centroid_count(segment) ** 2)


def group_rows(
    stored: Bytes, rows: Integers, assignments: NDArray[np.uint32], list_count: int
) -> InvertedLists:
    """Group some `rows` of a segment's column into the lists that `assignments` name."""
    starts = np.zeros(list_count + 1, np.int32)
    starts[1:] = np.bincount(assignments, minlength=list_count).cumsum()
    lists = InvertedLists(
        starts, np.empty(len(rows), np.int32), np.empty((len(rows), CODE_BYTES), np.uint8)
    )
    _fill_lists(stored, rows, assignments, starts.copy(), lists.rows, lists.codes)
    return lists


@compile_loop
def _fill_lists(
    stored: Bytes,
    rows: Integers,
    assignments: NDArray[np.uint32],
    next_entries: NDArray[np.int32],
    entry_rows: NDArray[np.int32],
    codes: Bytes,
) -> None:
    for index in range(len(rows)):
        entry, row = next_entries[assignments[index]], rows[index]
        next_entries[assignments[index]] += 1
        entry_rows[entry] = row
        for byte in range(CODE_BYTES):
            codes[entry, byte] = stored[row, byte]
