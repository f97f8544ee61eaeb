"""Retrieves the stored rows that are nearest to a batch's probes."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from earmark.index.features import embeddings
from earmark.index.features.columns import EMBEDDINGS_COLUMN
from earmark.index.features.embeddings import CODE_BITS, CODE_BYTES, COMMONNESS
from earmark.index.features.grid import STEP_SAMPLES
from earmark.index.matching.lists import (
    InvertedLists,
    get_lists,
    group_rows,
    score_centroids,
    select_centroid_count,
)
from earmark.index.matching.similarity import (
    NO_BITS,
    Bytes,
    Floats,
    Integers,
    Queries,
    compute_similarity,
    count_masked_differences,
    count_mismatches,
    load_code,
    load_large_weights,
)
from earmark.index.model.weights import Model
from earmark.index.runtime.compiler import compile_loop, inline_loop, prefetch
from earmark.index.store.snapshot import Snapshot, View

# A view is scanned whole if it has no more rows than this, or than its probed lists would have.
MAX_EXACT_ROWS = 1500
# A probe reads about `effort * sqrt(rows)` rows. Past this size, that grows by the fourth root.
_LARGE_INDEX_ROWS = 300_000
_MIN_LIST_COUNT = 4
_COST_SCALE, _CENTROID_BITS = 1 << 16, 10
_SCANNED_PLANES = 2
_PREFETCHED_LISTS = 3
_ROW_BITS = 40
_NO_NEIGHBOUR = np.iinfo(np.int64).max
# In a complete scan, a hit must reach this fraction of the probe's commonness.
_MIN_SCANNED_COMMONNESS = 1.0
# Its similarity is computed only if at most this fraction of the large weights has the wrong sign.
_MAX_MISMATCH_FRACTION = 0.42
_BLOCK_ROWS = 512  # They stay in the first-level cache while every probe reads them.

type Keys = NDArray[np.int32]


class Probes(NamedTuple):
    """The positions that are looked up."""

    windows: Integers
    positions: Integers


def create_probes(is_probe: NDArray[np.bool_]) -> Probes:
    """Return the probes of a `(windows, positions)` mask."""
    return Probes(*map(np.ascontiguousarray, is_probe.nonzero()))


class Hits(NamedTuple):
    """Pairs of a probe and a stored row near it. Each field is `(hits,)`."""

    windows: Integers
    positions: Integers
    rows: Integers  # Numbered across the snapshot's views.


class Retriever:
    """Looks up a batch's probes, any number of times. `embeddings` is `Batch.embeddings`."""

    def __init__(
        self,
        snapshot: Snapshot,
        model: Model,
        queries: Queries,
        probes: Probes,
        embeddings: Floats,
    ) -> None:
        self._snapshot, self._model, self._queries = snapshot, model, queries
        self._probes, self._bit_weights = probes, embeddings[*probes, :CODE_BITS]
        self._rankings: dict[int, Keys] = {}

    def retrieve_hits(self, indices: Integers, *, effort: float, neighbour_count: int) -> Hits:
        """Return the nearest rows, among their nearest lists, of the probes at `indices`."""
        snapshot, planes = self._snapshot, self._queries.planes
        windows, positions = (field[indices] for field in self._probes)
        fraction = effort * snapshot.get_derived(_compute_probed_fraction)
        heaps = np.full((len(indices), neighbour_count), _NO_NEIGHBOUR)
        probed_lists: dict[int, NDArray[np.int32]] = {}
        for view, first_row in zip(
            snapshot.views, snapshot.get_view_starts(EMBEDDINGS_COLUMN), strict=False
        ):
            probed_rows = len(view.segment.columns[EMBEDDINGS_COLUMN]) * fraction
            if view.selected_sample_count <= max(MAX_EXACT_ROWS, probed_rows) * STEP_SAMPLES:
                lists, allowed = view.get_derived(_build_single_list), np.zeros(0, np.uint8)
                list_indices = np.zeros((len(heaps), 1), np.int32)
            else:
                count = select_centroid_count(view.segment)
                if count not in probed_lists:
                    list_count = max(_MIN_LIST_COUNT, round(min(1, fraction) * count**2))
                    probed_lists[count] = _select_lists(
                        self._rank_centroids(count), indices, list_count
                    )
                lists, list_indices = get_lists(view.segment, self._model), probed_lists[count]
                allowed = view.get_derived(_build_allowed_bitmap)
            _scan_lists(*lists, allowed, first_row, list_indices, planes, windows, positions, heaps)
        probe_indices, ranks = np.nonzero(heaps != _NO_NEIGHBOUR)
        return Hits(
            windows[probe_indices],
            positions[probe_indices],
            heaps[probe_indices, ranks] & (1 << _ROW_BITS) - 1,
        )

    def _rank_centroids(self, centroid_count: int) -> Keys:
        if centroid_count not in self._rankings:
            centroids = self._model.host_centroids[centroid_count]
            scores = score_centroids(torch.from_numpy(self._bit_weights), centroids)
            self._rankings[centroid_count] = _sort_centroids(scores.numpy())
        return self._rankings[centroid_count]


def _sort_centroids(scores: Floats) -> Keys:
    """Turn `(2, probes, centroids)` scores into sorted keys: a cost, then the centroid's index."""
    keys = (scores * -_COST_SCALE).astype(np.int32)
    keys <<= _CENTROID_BITS
    keys |= np.arange(scores.shape[2], dtype=np.int32)
    keys.sort()
    return keys


def _compute_probed_fraction(snapshot: Snapshot) -> float:
    """Return the fraction of the lists that a probe reads at an effort of 1."""
    row_count = 1 + sum(view.selected_sample_count for view in snapshot.views) / STEP_SAMPLES
    return float((row_count * min(row_count, _LARGE_INDEX_ROWS)) ** 0.25 / row_count)


def scan_rows(view: View, rows: Integers, queries: Queries, probes: Probes) -> Hits:
    """Compare every one of `rows` with every probe. Each row gives at most its best hit."""
    stored = view.segment.columns[EMBEDDINGS_COLUMN]
    rows = rows[embeddings.is_searchable(stored, rows)]
    best_probes = _find_best_probes(stored, rows, queries, *probes)
    indices = best_probes[best_probes >= 0]
    return Hits(probes.windows[indices], probes.positions[indices], rows[best_probes >= 0])


def _build_single_list(view: View) -> InvertedLists:
    stored, rows = (
        view.segment.columns[EMBEDDINGS_COLUMN],
        view.list_selected_rows(EMBEDDINGS_COLUMN, STEP_SAMPLES, view.slots),
    )
    rows = rows[embeddings.is_searchable(stored, rows)]
    return group_rows(stored, rows, np.zeros(len(rows), np.uint32), 1)


def _build_allowed_bitmap(view: View) -> Bytes:
    """Return a bit for each row, or no bytes if every row is allowed."""
    if view.is_whole:
        return np.zeros(0, np.uint8)
    return np.packbits(view.compute_row_mask(EMBEDDINGS_COLUMN, STEP_SAMPLES), bitorder="little")


@compile_loop
def _select_lists(rankings: Keys, probes: Integers, list_count: int) -> NDArray[np.int32]:
    """Return about the best `list_count` lists for each of `probes`.

    A list's cost is the sum of its two centroids' keys. Bisection finds the threshold.
    """
    selected, centroid_count = np.empty((len(probes), list_count), np.int32), rankings.shape[2]
    depth, mask = min(centroid_count, list_count), (1 << _CENTROID_BITS) - 1
    for index in range(len(probes)):
        first, second = rankings[0, probes[index]], rankings[1, probes[index]]
        side = int(np.sqrt(list_count - 1))  # The square up to here holds enough lists.
        low, high = np.int64(first[0] + second[0]), np.int64(first[side] + second[side] + 1)
        for _ in range(8):
            middle, count, width = (low + high) // 2, 0, depth
            for rank in range(depth):
                while width and first[rank] + second[width - 1] > middle:
                    width -= 1
                count += width
                if not width or count >= list_count:
                    break
            low, high = (low, middle) if count >= list_count else (middle, high)
        count = 0
        for rank in range(depth):
            for other in range(depth):
                if first[rank] + second[other] > high or count == list_count:
                    break
                selected[index, count] = (first[rank] & mask) * centroid_count + (
                    second[other] & mask
                )
                count += 1
    return selected


@compile_loop
def _scan_lists(
    starts: NDArray[np.int32],
    rows: NDArray[np.int32],
    codes: Bytes,
    allowed: Bytes,
    first_row: int,
    probed_lists: NDArray[np.int32],
    planes: NDArray[np.uint64],
    windows: Integers,
    positions: Integers,
    heaps: Integers,
) -> None:
    """Update each probe's max-heap of keys: the mismatches, then the row, of its nearest rows."""
    address, list_count = np.int64(codes.ctypes.data), probed_lists.shape[1]
    firsts, ends = np.zeros(list_count, np.int64), np.zeros(list_count, np.int64)
    for probe in range(len(heaps)):
        for rank, index in enumerate(probed_lists[probe]):
            firsts[rank], ends[rank] = starts[index], starts[index + 1]
        window, position = windows[probe], positions[probe]
        limit = heaps[probe, 0] >> _ROW_BITS
        for rank in range(-_PREFETCHED_LISTS, list_count):
            # Lists are short and far apart, so the scan would otherwise wait for memory.
            ahead = min(rank + _PREFETCHED_LISTS, list_count - 1)
            for entry in range(firsts[ahead], min(ends[ahead] + 1, firsts[ahead] + 24), 2):
                prefetch(address + entry * CODE_BYTES)
            if rank < 0:
                continue
            for entry in range(firsts[rank], ends[rank]):
                code = load_code(codes, entry)
                mismatches = count_mismatches(code, planes, window, position, _SCANNED_PLANES)
                if mismatches > limit:
                    continue
                row = rows[entry]
                key = mismatches << _ROW_BITS | first_row + row
                is_allowed = not len(allowed) or allowed[row >> 3] >> (row & 7) & 1
                if is_allowed and key < heaps[probe, 0]:
                    _replace_maximum(heaps, probe, key)
                    limit = heaps[probe, 0] >> _ROW_BITS


@inline_loop
def _replace_maximum(heaps: Integers, heap: int, key: int) -> None:
    parent, size = 0, heaps.shape[1]
    while 2 * parent + 1 < size:
        left = 2 * parent + 1
        child = left + 1 if left + 1 < size and heaps[heap, left + 1] > heaps[heap, left] else left
        if heaps[heap, child] <= key:
            break
        heaps[heap, parent], parent = heaps[heap, child], child
    heaps[heap, parent] = key


@compile_loop
def _find_best_probes(
    stored: Bytes, rows: Integers, queries: Queries, windows: Integers, positions: Integers
) -> Integers:
    """Return each row's most similar probe, or -1 if it is no more similar than by chance."""
    planes, factors, auxiliary_outputs, _ = queries
    best_probes, best_margins = np.full(len(rows), -1), np.zeros(len(rows), np.float32)
    for first in range(0, len(rows), _BLOCK_ROWS):
        for probe in range(len(windows)):
            window, position = windows[probe], positions[probe]
            signs, mask = load_large_weights(planes, window, position)
            max_mismatches = _MAX_MISMATCH_FRACTION * count_masked_differences(mask, NO_BITS, mask)
            chance = _MIN_SCANNED_COMMONNESS * auxiliary_outputs[window, position, COMMONNESS]
            for index in range(first, min(first + _BLOCK_ROWS, len(rows))):
                code = load_code(stored, rows[np.uint64(index)])
                if count_masked_differences(code, signs, mask) <= int(max_mismatches):
                    margin = compute_similarity(code, planes, factors, window, position) - chance
                    if margin > best_margins[index]:
                        best_margins[index], best_probes[index] = margin, probe
    return best_probes
