"""Turns the verifier's logits into runs of matching rows, and those into spans."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.index.features import embeddings
from earmark.index.features.columns import (
    CEPSTRA_COLUMN,
    CODES_COLUMN,
    EMBEDDINGS_COLUMN,
)
from earmark.index.features.embeddings import CLARITY, MAX_NON_STATIONARY_SCORE, STATIONARITY
from earmark.index.features.frames import CEPSTRA, SILENT
from earmark.index.features.grid import STEP_FRAMES
from earmark.index.kernels.zcr import BINS
from earmark.index.matching.alignment import (
    NEXT_SIMILARITY,
    PATH_MEASURE_COUNT,
    QUERY_AUXILIARY_OUTPUTS,
    SIMILARITY,
    STORED_AUXILIARY_OUTPUTS,
    Paths,
)
from earmark.index.matching.refinement import CONTOUR_COSINE, JITTER_COSINE, Cepstra, QueryFrames
from earmark.index.matching.similarity import Bytes, Floats, Integers
from earmark.index.matching.spans import Gap, Span
from earmark.index.matching.verifier import (
    MIN_PRESENT_FRACTION,
    PRESENT_COLUMN,
    STORED_QUERY_COLUMN,
)
from earmark.index.model.architecture import EVIDENCE_COUNT
from earmark.index.runtime.compiler import compile_loop, inline_loop
from earmark.index.store.segment import Segment
from earmark.index.store.snapshot import Snapshot

_MIN_LOGIT = -1.0
# A run continues through this many rows under `_MIN_LOGIT`.
_MAX_GAP_ROWS = 6
# A change of speed drifts less than this over so many rows.
_EDGE_ROWS, _MAX_EDGE_DRIFT_FRAMES = 5, 6
# If a query's mean stationarity is over this, a run needs non-stationary rows: many in the track,
# as for a copy under loud noise, or a few on both sides, as for a short sound in silence.
_MAX_QUERY_STATIONARITY, _MIN_TRACK_ROWS, _MIN_SHARED_ROWS = 0.8, 8, 2
# Fitted on training audio, to rank a copy above the other bars of its music. The next best
# position compensates for query positions that fall between the track's rows.
_AGREEMENT_WEIGHTS = {
    SIMILARITY: 0.47,
    NEXT_SIMILARITY: 0.47,
    PATH_MEASURE_COUNT + CONTOUR_COSINE: 0.16,
    PATH_MEASURE_COUNT + JITTER_COSINE: 0.03,
}


class Runs(NamedTuple):
    """Sequences of rows of a path that the verifier accepts."""

    bounds: Integers  # (runs, 3): the path, its first row, and the end.
    evidence: Floats  # (runs, EVIDENCE_COUNT), from which the model gives the confidence.
    mean_measures: Floats  # (runs, measures + 1), of the matching rows. The logit is last.


def find_runs(measures: Floats, logits: Floats) -> Runs:
    """Find the runs in `(paths, rows, measures)` and the `(paths, rows)` logits."""
    bounds, evidence, means = _find_runs(measures, logits)
    indices = np.flatnonzero(_mask_non_stationary_runs(measures, bounds))
    return Runs(bounds[indices], evidence[indices], means[indices])


@compile_loop
def _mask_non_stationary_runs(measures: Floats, bounds: Integers) -> NDArray[np.bool_]:
    """Return the `(runs,)` mask of runs that are non-stationary in the query or in the track."""
    results = np.empty(len(bounds), np.bool_)
    for run in range(len(bounds)):
        path, margin, track_count, shared_count = bounds[run, 0], 0.0, 0, 0
        for row in range(measures.shape[1]):
            stationarity = measures[path, row, QUERY_AUXILIARY_OUTPUTS + STATIONARITY]
            margin += (_MAX_QUERY_STATIONARITY - stationarity) * measures[path, row, PRESENT_COLUMN]
            track_stationarity = measures[path, row, STORED_AUXILIARY_OUTPUTS + STATIONARITY]
            is_inside = bounds[run, 1] <= row < bounds[run, 2]
            if is_inside and track_stationarity < MAX_NON_STATIONARY_SCORE:
                track_count += 1
                shared_count += stationarity < MAX_NON_STATIONARY_SCORE
        results[run] = (
            margin > 0 or track_count >= _MIN_TRACK_ROWS or shared_count >= _MIN_SHARED_ROWS
        )
    return results


@compile_loop
def _find_runs(measures: Floats, logits: Floats) -> tuple[Integers, Floats, Floats]:
    path_count, row_count, measure_count = measures.shape
    capacity, count = path_count * (row_count // (_MAX_GAP_ROWS + 2) + 1), 0
    bounds, evidence = (
        np.empty((capacity, 3), np.int64),
        np.empty((capacity, EVIDENCE_COUNT), np.float32),
    )
    means = np.empty((capacity, measure_count + 1), np.float32)
    for path in range(path_count):
        first_run, present_count = count, 0
        for row in range(row_count):
            is_present = measures[path, row, PRESENT_COLUMN] > MIN_PRESENT_FRACTION
            present_count += is_present
            if not is_present or logits[path, row] <= _MIN_LOGIT:
                continue
            if count == first_run or row - bounds[count - 1, 2] > _MAX_GAP_ROWS:
                bounds[count, 0], bounds[count, 1], means[count], evidence[count] = path, row, 0, 0
                evidence[count, 1] = _MIN_LOGIT
                count += 1
            bounds[count - 1, 2] = row + 1
            for column in range(measure_count):
                means[count - 1, column] += measures[path, row, column]
            means[count - 1, measure_count] += logits[path, row]
            evidence[count - 1, 0] += 1
            evidence[count - 1, 1] = max(evidence[count - 1, 1], logits[path, row])
        for run in range(first_run, count):
            length = evidence[run, 0]
            for column in range(measure_count + 1):
                means[run, column] /= length
            evidence[run, 0] = np.log(min(length, 24))
            evidence[run, 2] = means[run, measure_count]
            evidence[run, 3] = length / present_count
            evidence[run, 4] = min(length, 8) / min(present_count, 8)
            evidence[run, 5] = means[run, QUERY_AUXILIARY_OUTPUTS + CLARITY]
            evidence[run, 6] = means[run, STORED_AUXILIARY_OUTPUTS + STATIONARITY]
            evidence[run, 7] = means[run, PATH_MEASURE_COUNT + JITTER_COSINE]
            # Very close agreement outweighs the verifier's doubts about an unusual sound.
            similarity = means[run, SIMILARITY] - 0.15 * means[run, STORED_QUERY_COLUMN]
            for column, knot in enumerate((0.45, 0.6, 0.8), 8):
                evidence[run, column] = max(0, similarity - knot) * min(length, 16) / 16
            evidence[run, 11] = 1
    return bounds[:count], evidence[:count], means[:count]


def build_span(
    snapshot: Snapshot,
    frames: QueryFrames,
    paths: Paths,
    offsets: NDArray[np.float64],
    measures: Floats,
    logits: Floats,
    bounds: list[int],
    mean_measures: Floats,
    confidence: float,
) -> Span:
    """Return the span of one run, with query steps that count from its window's start."""
    path, first, end = bounds
    track_index, window, first_row = (
        int(field[path]) for field in (paths.tracks, paths.windows, paths.first_rows)
    )
    view, slot = snapshot.locate_track(track_index)
    columns = view.segment.get_columns_for_slots((CODES_COLUMN, CEPSTRA_COLUMN), [slot])
    track_start = int(view.segment.get_row_starts(EMBEDDINGS_COLUMN)[slot])
    start_row = track_start + first_row
    sums = np.zeros((2, BINS + CEPSTRA**2), np.float32)
    *times, gap_rows = _summarise_run(
        columns[CODES_COLUMN][start_row * STEP_FRAMES :],
        columns[CEPSTRA_COLUMN][start_row * STEP_FRAMES :],
        frames.codes[window, : frames.frame_counts[window]],
        frames.cepstra[window],
        offsets[path] - first_row * STEP_FRAMES,
        measures[path],
        logits[path],
        first,
        end,
        sums,
    )
    start, stop, query_start, query_end = times
    counts = view.segment.get_derived(_count_non_stationary_rows)
    return Span(
        *(
            track_index,
            view.get_track(slot),
            first_row + start,
            first_row + stop,
            query_start,
            query_end,
        ),
        *(confidence, _compute_agreement(mean_measures), mean_measures, sums),
        tuple(
            Gap(low, high, int(query), int(track)) for low, high, query, track in gap_rows.tolist()
        ),
        (
            int(counts[start_row + first] - counts[track_start]),
            int(counts[start_row + end] - counts[track_start]),
        ),
    )


def _compute_agreement(mean_measures: Floats) -> float:
    measures = mean_measures.tolist()
    agreement = math.sumprod(
        (measures[column] for column in _AGREEMENT_WEIGHTS), _AGREEMENT_WEIGHTS.values()
    )
    return max(0.01, agreement)


def _count_non_stationary_rows(segment: Segment) -> NDArray[np.int32]:
    """Return the number of non-stationary rows before each row, and before the end."""
    is_non_stationary = embeddings.is_non_stationary(segment.columns[EMBEDDINGS_COLUMN])
    return np.cumulative_sum(is_non_stationary, dtype=np.int32, include_initial=True)


@inline_loop
def _is_outlier_row(
    offsets: NDArray[np.float64], measures: Floats, row: int, inner_row: int
) -> bool:
    """Return whether a row is off the diagonal of one further inside its run, and agrees poorly."""
    is_off_diagonal = abs(offsets[row] - offsets[inner_row]) > _MAX_EDGE_DRIFT_FRAMES
    cosine = measures[row, PATH_MEASURE_COUNT + CONTOUR_COSINE]
    return bool(is_off_diagonal and min(cosine, 2 * measures[row, SIMILARITY]) < 0.9)


@compile_loop
def _summarise_run(
    codes: Bytes,
    cepstra: Cepstra,
    query_codes: Bytes,
    query_cepstra: Cepstra,
    offsets: NDArray[np.float64],
    measures: Floats,
    logits: Floats,
    first: int,
    end: int,
    sums: Floats,
) -> tuple[float, float, float, float, NDArray[np.float64]]:
    """Fill `sums`. Return the run's ends on both sides, in steps, and the fields of its gaps.

    The track's frames and times count from the path's first row.
    """
    # Outside a copy, a path follows chance similarities. Such rows would bias the ends.
    for _ in range(min(_EDGE_ROWS, (end - first - _EDGE_ROWS) // 3)):
        first += _is_outlier_row(offsets, measures, first, first + _EDGE_ROWS)
        end -= _is_outlier_row(offsets, measures, end - 1, end - 1 - _EDGE_ROWS)
    gaps, gap_count, is_in_gap = np.zeros((end - first, 4)), 0, False
    for row in range(first, end):
        if logits[row] <= _MIN_LOGIT:
            query_step = row - offsets[row] / STEP_FRAMES
            if not is_in_gap:
                gaps[gap_count, 0] = query_step
                gap_count += 1
            gaps[gap_count - 1, 1] = max(query_step + 1, gaps[gap_count - 1, 0])
            gaps[gap_count - 1, 2] += (
                measures[row, QUERY_AUXILIARY_OUTPUTS + STATIONARITY] < MAX_NON_STATIONARY_SCORE
            )
            gaps[gap_count - 1, 3] += (
                measures[row, STORED_AUXILIARY_OUTPUTS + STATIONARITY] < MAX_NON_STATIONARY_SCORE
            )
        is_in_gap = logits[row] <= _MIN_LOGIT
    # A partial row at an end of the window belongs to the run of its neighbour.
    first -= first > 0 and 0 < measures[first - 1, PRESENT_COLUMN] <= MIN_PRESENT_FRACTION
    end += end < len(logits) and 0 < measures[end, PRESENT_COLUMN] <= MIN_PRESENT_FRACTION
    start = max(first * STEP_FRAMES, offsets[first])
    stop = min(end * STEP_FRAMES, offsets[end - 1] + len(query_codes))

    # Frames count where the track has sound, so that both sides sum the same frames.
    values, count = np.ones((2, CEPSTRA, (end - first) * STEP_FRAMES), np.float32), 0
    for frame in range(first * STEP_FRAMES, end * STEP_FRAMES):
        query_frame = frame - offsets[frame // STEP_FRAMES]
        if codes[frame] < SILENT and -0.5 <= query_frame < len(query_codes) - 0.5:
            before = min(max(int(query_frame), 0), max(len(query_codes) - 2, 0))
            blend = np.float32(min(max(query_frame - before, 0), 1))
            sums[0, codes[frame]] += 1
            sums[1, query_codes[int(query_frame + 0.5)] % SILENT] += 1
            for column in range(1, CEPSTRA):
                left, right = (
                    np.float32(query_cepstra[before, column]),
                    np.float32(query_cepstra[before + 1, column]),
                )
                values[0, column, count] = cepstra[frame, column]
                values[1, column, count] = left + blend * (right - left)
            count += 1
    for side in range(2):
        for column in range(CEPSTRA):
            for other in range(column + 1):
                total = np.float32(0)
                for frame in range(count):
                    total += values[side, column, frame] * values[side, other, frame]
                sums[side, BINS + column * CEPSTRA + other] = sums[
                    side, BINS + other * CEPSTRA + column
                ] = total
    query_start = start - offsets[first]
    query_stop = max(stop - offsets[end - 1], query_start + 1)
    return (
        start / STEP_FRAMES,
        stop / STEP_FRAMES,
        query_start / STEP_FRAMES,
        query_stop / STEP_FRAMES,
        gaps[:gap_count],
    )
