"""Aligns candidates by their embeddings. A path follows slips, cut pauses and speed changes."""

from typing import NamedTuple

import numpy as np

from earmark.index.features.columns import EMBEDDINGS_COLUMN
from earmark.index.features.embeddings import CLARITY, CODE_BYTES, COMMONNESS
from earmark.index.matching.similarity import (
    Bytes,
    Floats,
    Integers,
    Queries,
    compare_codes,
    compute_similarity,
    load_code,
)
from earmark.index.matching.voting import Candidates
from earmark.index.runtime.compiler import compile_loop
from earmark.index.store.snapshot import Snapshot

# A path stays within this many positions of its candidate's diagonal.
BAND_RADIUS = 12
# The cost of moving the path forward in the query by a number of positions, from one row to the
# next. An advance of 2 keeps the diagonal. One of 0 skips a row, as in a cut pause.
_ADVANCE_COSTS = 0.4, 0.25, 0.0, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8
_MAX_CHANGE = 2 * BAND_RADIUS
_TRANSITION_COSTS = np.full(2 * _MAX_CHANGE + 1, np.inf, np.float32)
_TRANSITION_COSTS[_MAX_CHANGE - 2 :][: len(_ADVANCE_COSTS)] = _ADVANCE_COSTS
_CHANCE_FRACTION = 0.6
_AUXILIARY_OUTPUT_COUNT = 3

# A row's measures begin with the similarity on the path, and each side's auxiliary outputs.
SIMILARITY, STORED_AUXILIARY_OUTPUTS, QUERY_AUXILIARY_OUTPUTS = 0, 1, 1 + _AUXILIARY_OUTPUT_COUNT
# Then come the similarities 1, 2 and 4 positions off the path, the better of those 1 off, and the
# band's mean; the path's change of diagonal, and its size; and adjacent rows' similarity.
OFF_PATH_SIMILARITIES, NEXT_SIMILARITY, BAND_MEAN, _SHIFT, _SHIFT_SIZE, _CONTINUITY = (
    7,
    10,
    11,
    12,
    13,
    14,
)
PATH_MEASURE_COUNT = 15


class Paths(NamedTuple):
    """Path `n` covers `row_counts[n]` rows of its track, from `first_rows[n]` on."""

    windows: Integers
    tracks: Integers
    first_rows: Integers
    row_counts: Integers
    scores: Floats  # The evidence of the best run of rows, in units of its spread by chance.
    positions: Integers  # (paths, rows): where each row meets the window.
    measures: Floats  # (paths, rows, PATH_MEASURE_COUNT)

    def select(self, indices: Integers | slice) -> "Paths":
        """Return the paths at `indices`."""
        return Paths._make(field[indices] for field in self)


def align_candidates(snapshot: Snapshot, queries: Queries, candidates: Candidates) -> Paths:
    """Find each candidate's best path. One that repeats an earlier one of its track scores 0.

    Candidates of the same window and track must be adjacent, and in the order of their diagonals.
    """
    shape = len(candidates.windows), queries.planes.shape[1] // 2 + BAND_RADIUS + 1
    paths = Paths(
        candidates.windows,
        candidates.tracks,
        np.zeros(shape[0], np.int64),
        np.zeros(shape[0], np.int64),
        np.zeros(shape[0], np.float32),
        np.zeros(shape, np.int64),
        np.zeros((*shape, PATH_MEASURE_COUNT), np.float32),
    )
    for first_track, view in snapshot:
        stored, starts = (
            view.segment.columns[EMBEDDINGS_COLUMN],
            view.segment.get_row_starts(EMBEDDINGS_COLUMN),
        )
        _align_in_view(stored, starts, first_track, queries, candidates.diagonals, paths)
    return paths


@compile_loop
def find_best_path(gains: Floats, bases: Integers, costs: Floats) -> Integers:
    """Return the state in each row of `(rows, states)` gains that maximises their sum less costs.

    State `s` of row `r` has the value `bases[r] + s`. `costs` is indexed by the change of value,
    with no change in its middle, and covers every change.
    """
    row_count, state_count = gains.shape
    totals = gains.copy()
    best = np.empty(state_count, np.float32)
    for row in range(1, row_count):
        best[:] = -np.inf
        for previous in range(state_count):
            total = totals[row - 1, previous]
            first = np.uint64(len(costs) // 2 + bases[row] - bases[row - 1] - previous)
            for state in range(state_count):
                new_total = total - costs[first + np.uint64(state)]
                best[state] = new_total if new_total > best[state] else best[state]
        for state in range(state_count):
            totals[row, state] += best[state]
    states = np.zeros(row_count, np.int64)
    for row in range(row_count - 1, -1, -1):
        best_total = -np.inf
        for state in range(state_count):
            total = totals[row, state]
            if row + 1 < row_count:
                total -= costs[
                    len(costs) // 2 + bases[row + 1] + states[row + 1] - bases[row] - state
                ]
            if total > best_total:
                best_total, states[row] = total, state
    return states


@compile_loop
def _align_in_view(
    stored: Bytes,
    starts: Integers,
    first_track: int,
    queries: Queries,
    diagonals: Integers,
    paths: Paths,
) -> None:
    planes, factors, auxiliary_outputs, position_counts = queries
    max_rows, state_count = paths.positions.shape[1], 2 * BAND_RADIUS + 1
    band, bases = np.empty((max_rows, state_count), np.float32), np.zeros(max_rows, np.int64)
    for index in range(len(diagonals)):
        slot, window = paths.tracks[index] - first_track, paths.windows[index]
        if not 0 <= slot < len(starts) - 1:
            continue
        position_count, track_rows = position_counts[window], starts[slot + 1] - starts[slot]
        first = max(0, (diagonals[index] - BAND_RADIUS + 1) // 2)
        end = min(track_rows, (diagonals[index] + position_count + BAND_RADIUS + 1) // 2)
        origin = 2 * first - diagonals[index] - BAND_RADIUS  # The position of the band's corner.
        for row in range(end - first):
            code, lowest = load_code(stored, starts[slot] + first + row), origin + 2 * row
            for state in range(state_count):
                # The window's ends repeat, so that a path gains nothing by waiting at one.
                nearest = min(max(lowest + state, 0), position_count - 1)
                band[row, state] = compute_similarity(code, planes, factors, window, nearest)
        states = find_best_path(band[: end - first], bases, _TRANSITION_COSTS)

        count, run_score, run_variance = 0, 0.0, 0.0
        for row in range(end - first):
            state, position = states[row], origin + 2 * row + states[row]
            if not -1 <= position <= position_count:
                continue
            paths.first_rows[index] = first + row - count
            paths.positions[index, count] = position
            nearest = min(max(position, 0), position_count - 1)
            stored_row, measures = starts[slot] + first + row, paths.measures[index, count]
            measures[SIMILARITY] = band[row, state]
            for output in range(_AUXILIARY_OUTPUT_COUNT):
                measures[STORED_AUXILIARY_OUTPUTS + output] = (
                    stored[stored_row, CODE_BYTES + output] / 255
                )
                measures[QUERY_AUXILIARY_OUTPUTS + output] = auxiliary_outputs[
                    window, nearest, output
                ]
            for column, distance in enumerate((1, 2, 4), OFF_PATH_SIMILARITIES):
                before, after = max(state - distance, 0), min(state + distance, state_count - 1)
                measures[column] = (band[row, before] + band[row, after]) / 2
            measures[NEXT_SIMILARITY] = max(
                band[row, max(state - 1, 0)], band[row, min(state + 1, state_count - 1)]
            )
            total = np.float32(0)
            for other in range(state_count):
                total += band[row, other]
            measures[BAND_MEAN] = total / state_count
            measures[_SHIFT] = min(2, states[row] - states[max(row - 1, 0)])
            measures[_SHIFT_SIZE] = abs(measures[_SHIFT])
            previous_code = load_code(stored, max(stored_row - 1, starts[slot]))
            measures[_CONTINUITY] = compare_codes(load_code(stored, stored_row), previous_code)
            count += 1

            clarity, commonness = (
                auxiliary_outputs[window, nearest, CLARITY],
                auxiliary_outputs[window, nearest, COMMONNESS],
            )
            run_score += clarity * (
                band[row, state] - _CHANCE_FRACTION * commonness - 0.2 * measures[_SHIFT_SIZE]
            )
            run_variance += (clarity * commonness) ** 2
            if run_score <= 0:
                run_score = run_variance = 0.0
            paths.scores[index] = max(paths.scores[index], run_score / np.sqrt(run_variance + 0.02))
        paths.row_counts[index] = count
        _drop_repeated_path(paths, index)


@compile_loop
def _drop_repeated_path(paths: Paths, index: int) -> None:
    """Of two paths of one window that mostly coincide, give the worse a score of 0."""
    for other in range(index - 1, max(index - 6, -1), -1):
        if (
            paths.windows[other] != paths.windows[index]
            or paths.tracks[other] != paths.tracks[index]
        ):
            break
        shift, shared, total = paths.first_rows[index] - paths.first_rows[other], 0.0, 1e-6
        for row in range(paths.row_counts[index]):
            weight = max(0.0, paths.measures[index, row, SIMILARITY]) ** 2
            total += weight
            if 0 <= row + shift < paths.row_counts[other]:
                shared += weight * (
                    abs(paths.positions[index, row] - paths.positions[other, row + shift]) <= 1
                )
        if shared > 0.8 * total:
            paths.scores[index if paths.scores[index] <= paths.scores[other] else other] = 0
