"""Turns hits into candidates: the diagonals on which a window may lie in a track.

On diagonal `d`, the track's row `r` meets the window's position `2 * r - d`.
"""

from typing import NamedTuple

import numpy as np

from earmark.index.features.columns import EMBEDDINGS_COLUMN
from earmark.index.features.embeddings import CLARITY, COMMONNESS
from earmark.index.matching.retrieval import Hits
from earmark.index.matching.similarity import (
    Bytes,
    Floats,
    Integers,
    Queries,
    compute_similarity,
    load_code,
)
from earmark.index.runtime.compiler import compile_loop, prefetch
from earmark.index.store.snapshot import Snapshot

# Hits within this many positions of a diagonal vote for it, which covers a change of speed.
_VOTE_RADIUS = 4
# A similarity counts from this fraction of the commonness, that of the nearest unrelated row.
_CHANCE_FRACTION = 0.45
# More than a window's positions, so that the diagonals of two tracks never meet.
_TRACK_PADDING = 256
_WINDOW_SHIFT = 44


class Candidates(NamedTuple):
    """Diagonals that may hold a copy. Each field is `(candidates,)`."""

    windows: Integers
    tracks: Integers  # In the snapshot.
    diagonals: Integers
    scores: Floats

    def select(self, indices: Integers | slice) -> "Candidates":
        """Return the candidates at `indices`."""
        return Candidates._make(field[indices] for field in self)


def vote_for_candidates(
    snapshot: Snapshot, queries: Queries, hits: Hits, excluded_tracks: Integers
) -> Candidates:
    """Score the diagonal of each hit, and keep those that beat their neighbours.

    One hit is enough for a candidate: a faint copy may have no more. `excluded_tracks` has a
    track, or -1, for each window.
    """
    starts = snapshot.get_track_starts(EMBEDDINGS_COLUMN)
    tracks = starts.searchsorted(hits.rows, "right") - 1
    diagonals = 2 * hits.rows - hits.positions
    keys = (hits.windows << _WINDOW_SHIFT) + diagonals + (tracks + 1) * _TRACK_PADDING
    order = keys.argsort()
    diagonal_scores, votes = np.zeros((2, len(keys)), np.float32)
    for view, first_row in zip(
        snapshot.views, snapshot.get_view_starts(EMBEDDINGS_COLUMN), strict=False
    ):
        stored = view.segment.columns[EMBEDDINGS_COLUMN]
        _score_diagonals(
            stored, first_row, starts, queries, hits, tracks, keys, order, diagonal_scores, votes
        )
    scores = _suppress_neighbours(keys, order, diagonal_scores, votes)
    candidates = Candidates(hits.windows, tracks, diagonals - 2 * starts[tracks], scores)
    return candidates.select(
        np.flatnonzero((scores > 0) & (tracks != excluded_tracks[hits.windows]))
    )


def select_best(windows: Integers, scores: Floats, count: int) -> Integers:
    """Return the indices of each window's `count` highest scores, window by window."""
    order = np.lexsort((-scores, windows))
    ordered = windows[order]
    best: Integers = order[np.arange(len(order)) - ordered.searchsorted(ordered) < count]
    return best


def compute_chance_scores(queries: Queries) -> Floats:
    """Return `(windows,)`: the score of a diagonal of the nearest unrelated rows."""
    weighted = (
        queries.auxiliary_outputs[:, ::2, CLARITY] * queries.auxiliary_outputs[:, ::2, COMMONNESS]
    )
    return np.asarray((1 - _CHANCE_FRACTION) * weighted.sum(1), np.float32)


@compile_loop
def _score_diagonals(
    stored: Bytes,
    first_row: int,
    starts: Integers,
    queries: Queries,
    hits: Hits,
    tracks: Integers,
    keys: Integers,
    order: Integers,
    diagonal_scores: Floats,
    votes: Floats,
) -> None:
    """For the hits in one view, score each hit, and the best run of rows along its diagonal."""
    planes, factors, auxiliary_outputs, position_counts = queries
    address = np.int64(stored.ctypes.data)
    for rank in range(len(order)):
        # The rows of a later hit are far away in memory.
        ahead = order[min(rank + 2, len(order) - 1)]
        offset = (hits.rows[ahead] - hits.positions[ahead] // 2 - first_row) * stored.shape[1]
        for byte in range(offset, offset + planes.shape[1] // 2 * stored.shape[1], 64):
            prefetch(address + byte)
        hit = order[rank]
        window, hit_row = hits.windows[hit], hits.rows[hit]
        if not 0 <= hit_row - first_row < len(stored):
            continue
        diagonal = 2 * hit_row - hits.positions[hit]
        first = max(starts[tracks[hit]], (diagonal + 1) // 2)
        end = min(starts[tracks[hit] + 1], (diagonal + position_counts[window] + 1) // 2)
        if rank and keys[order[rank - 1]] == keys[hit]:  # The diagonal has been scored.
            first, end = hit_row, hit_row + 1
        run_score = best_score = 0.0
        for row in range(first, end):
            position = 2 * row - diagonal
            code = load_code(stored, row - first_row)
            gain = compute_similarity(code, planes, factors, window, position)
            gain -= _CHANCE_FRACTION * auxiliary_outputs[window, position, COMMONNESS]
            gain *= auxiliary_outputs[window, position, CLARITY]
            run_score = max(0.0, run_score + gain)
            best_score = max(best_score, run_score)
            if row == hit_row:
                votes[hit] = max(0.0, gain)
        diagonal_scores[hit] = best_score


@compile_loop
def _suppress_neighbours(
    keys: Integers, order: Integers, diagonal_scores: Floats, votes: Floats
) -> Floats:
    """Add the votes of nearby diagonals to each one's score, or give 0 if one is better."""
    scores, first = np.zeros(len(order), np.float32), 0
    for hit in order:
        while keys[order[first]] < keys[hit] - _VOTE_RADIUS:
            first += 1
        score = diagonal_scores[hit]
        for rank in range(first, len(order)):
            other = order[rank]
            if keys[other] > keys[hit] + _VOTE_RADIUS:
                break
            if (diagonal_scores[other], other) > (diagonal_scores[hit], hit):
                score = 0
                break
            if keys[other] != keys[hit]:
                score += votes[other]
        scores[hit] = score
    return scores
