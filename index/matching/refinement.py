"""Refines paths to a fraction of a frame, and measures how the two sides' MFCCs agree."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.index.features.columns import CEPSTRA_COLUMN, CODES_COLUMN
from earmark.index.features.frames import CEPSTRA
from earmark.index.features.grid import STEP_FRAMES
from earmark.index.matching.alignment import SIMILARITY, Paths, find_best_path
from earmark.index.matching.similarity import Bytes, Floats, Integers
from earmark.index.runtime.compiler import compile_loop
from earmark.index.store.snapshot import Snapshot

type Cepstra = NDArray[np.int8]

# A frame is padded to a whole number of vector registers.
_FRAME_WIDTH = 16
_ROW_WIDTH = STEP_FRAMES * _FRAME_WIDTH
_POSITION_FRAMES = STEP_FRAMES // 2
_SEARCH_RADIUS_FRAMES = 6
_TREND_RADIUS_FRAMES = 12
# Zeros on each side of a query's features, which a row at its end may read.
_MARGIN_FRAMES = 4 * STEP_FRAMES
_MAX_CHANGE_FRAMES = 64
_TRANSITION_COSTS = np.minimum(
    0.22 * np.abs(np.arange(-_MAX_CHANGE_FRAMES, _MAX_CHANGE_FRAMES + 1, dtype=np.float32)) ** 0.6,
    0.9,
)
# Per frame from the embeddings' path, which decides where the MFCCs are uninformative.
_DEPARTURE_COST = 0.008
# Rows whose MFCCs move with less energy than this have hardly anything to compare.
_MIN_ENERGY = 100
# A channel shifts the MFCCs, so a copy keeps how they move: their contours. It also keeps their
# jitter from frame to frame, which a second take of the same words doesn't.
_CEPSTRA, _CONTOURS, _JITTER = range(3)

CONTOUR_COSINE, JITTER_COSINE, PRESENT_FRACTION = range(3)
# Energies: of the difference in each of the three, and of each side's contours and jitter.
_DIFFERENCE_ENERGIES, _STORED_ENERGIES, _QUERY_ENERGIES = 3, 6, 8
_STORED_LEVEL, _QUERY_LEVEL, _MIN_QUERY_LEVEL, _EQUAL_CODES, _SHIFT_SIZE, _PHASE = range(10, 16)
FRAME_MEASURE_COUNT = 16


class QueryFrames(NamedTuple):
    """The frame features of a batch of windows, padded to the longest."""

    codes: Bytes  # (windows, frames)
    cepstra: Cepstra  # (windows, frames, CEPSTRA)
    frame_counts: Integers  # (windows,)


class Refinement(NamedTuple):
    """The alignment of each row of some paths, and how well its MFCCs agree there."""

    offsets: NDArray[np.float64]  # (paths, rows): the track's frame less the window's.
    measures: Floats  # (paths, rows, FRAME_MEASURE_COUNT)


def refine_paths(snapshot: Snapshot, frames: QueryFrames, paths: Paths) -> Refinement:
    """Align each path's MFCCs with its window's, within `_SEARCH_RADIUS_FRAMES` of the path."""
    shape = paths.positions.shape
    refinement = Refinement(np.zeros(shape), np.zeros((*shape, FRAME_MEASURE_COUNT), np.float32))
    for first_track, view in snapshot:
        columns = view.segment.get_columns_for_slots(
            (CODES_COLUMN, CEPSTRA_COLUMN), (paths.tracks - first_track).tolist()
        )
        starts = view.segment.get_row_starts(CODES_COLUMN)
        _refine_in_view(
            columns[CODES_COLUMN],
            columns[CEPSTRA_COLUMN],
            starts,
            first_track,
            frames,
            paths,
            refinement,
        )
    return refinement


@compile_loop
def _refine_in_view(
    codes: Bytes,
    cepstra: Cepstra,
    starts: Integers,
    first_track: int,
    frames: QueryFrames,
    paths: Paths,
    refinement: Refinement,
) -> None:
    window, query = -1, np.zeros((0, 0), np.float32)
    for index in range(len(paths.tracks)):
        slot, row_count = paths.tracks[index] - first_track, paths.row_counts[index]
        if not 0 <= slot < len(starts) - 1:
            continue
        frame_count = frames.frame_counts[paths.windows[index]]
        if paths.windows[index] != window:
            window = paths.windows[index]
            query = compute_features(frames.cepstra[window, :frame_count], 0, frame_count)
        refine_path(
            codes[starts[slot] : starts[slot + 1]],
            cepstra[starts[slot] : starts[slot + 1]],
            frames.codes[window, :frame_count],
            query,
            paths.first_rows[index],
            paths.positions[index, :row_count],
            np.maximum(paths.measures[index, :row_count, SIMILARITY], np.float32(0.1)),
            refinement.offsets[index],
            refinement.measures[index],
        )
        _trim_shared_silence(refinement.measures[index, :row_count])


@compile_loop
def _trim_shared_silence(measures: Floats) -> None:
    """If most rows are silent on both sides, mark those around the sound as absent.

    Such rows agree on any path, so they would dilute the evidence of a short sound.
    """
    first, end = len(measures), 0
    for row in range(len(measures)):
        if measures[row, _STORED_LEVEL] or measures[row, _QUERY_LEVEL]:
            first, end = min(first, row), row + 1
    if 2 * (end - first) < len(measures):
        for row in range(len(measures)):
            measures[row, PRESENT_FRACTION] *= first <= row < end


@compile_loop
def compute_features(cepstra: Cepstra, first_frame: int, frame_count: int) -> Floats:
    """Return the MFCCs, contours and jitter of some frames, flattened, between margins of zeros.

    The result is `(3, (frame_count + 2 * _MARGIN_FRAMES) * _FRAME_WIDTH)`. Frames that aren't in
    `cepstra` are zeros.
    """
    features = np.zeros((3, frame_count + 2 * _MARGIN_FRAMES, _FRAME_WIDTH), np.float32)
    shift = _MARGIN_FRAMES - first_frame
    first = max(0, first_frame - _TREND_RADIUS_FRAMES) + shift
    end = min(len(cepstra), first_frame + frame_count + _TREND_RADIUS_FRAMES) + shift
    values, trend = features[_CEPSTRA], np.zeros(_FRAME_WIDTH, np.float32)
    for frame in range(first, end):
        for column in range(CEPSTRA):
            values[np.uint64(frame), column] = cepstra[np.uint64(frame - shift), column]
    for frame in range(first - _TREND_RADIUS_FRAMES, end):
        entering, leaving = frame + _TREND_RADIUS_FRAMES, max(0, frame - _TREND_RADIUS_FRAMES - 1)
        for column in range(_FRAME_WIDTH):
            trend[column] += (
                values[np.uint64(entering), column] - values[np.uint64(leaving), column]
            )
        if frame >= first:
            scale = np.float32(1 / (min(end, entering + 1) - max(first, leaving + 1)))
            current = np.uint64(frame)
            before, after = np.uint64(max(first, frame - 1)), np.uint64(min(end - 1, frame + 1))
            for column in range(_FRAME_WIDTH):
                value = values[current, column]
                features[_CONTOURS, current, column] = value - trend[column] * scale
                features[_JITTER, current, column] = (
                    values[before, column] + values[after, column] - value - value
                )
    return features.reshape(3, -1)


@compile_loop
def refine_path(
    codes: Bytes,
    cepstra: Cepstra,
    query_codes: Bytes,
    query: Floats,
    first_row: int,
    positions: Integers,
    weights: Floats,
    offsets: NDArray[np.float64],
    measures: Floats,
) -> None:
    """Fill the `offsets` and `measures` of one track's rows, which meet the query near `positions`.

    `query` is from `compute_features`, and `weights` tells how far to trust each row.
    """
    row_count, state_count = len(positions), 2 * _SEARCH_RADIUS_FRAMES + 1
    stored = compute_features(cepstra, first_row * STEP_FRAMES, row_count * STEP_FRAMES)
    # A state's value is the query's frame that meets the row's first, less that frame's index.
    bases, gains = np.empty(row_count, np.int64), np.empty((row_count, state_count), np.float32)
    for row in range(row_count):
        bases[row] = positions[row] * _POSITION_FRAMES - row * STEP_FRAMES - _SEARCH_RADIUS_FRAMES
        row_start = np.uint64((_MARGIN_FRAMES + row * STEP_FRAMES) * _FRAME_WIDTH)
        for state in range(state_count):
            other = np.uint64(
                (_MARGIN_FRAMES + row * STEP_FRAMES + bases[row] + state) * _FRAME_WIDTH
            )
            product, stored_energy, query_energy = np.float32(0), np.float32(0), np.float32(0)
            for element in range(_ROW_WIDTH):
                left = stored[_CONTOURS, row_start + np.uint64(element)]
                right = query[_CONTOURS, other + np.uint64(element)]
                product += left * right
                stored_energy += left * left
                query_energy += right * right
            cosine = product / np.sqrt((stored_energy + _MIN_ENERGY) * (query_energy + _MIN_ENERGY))
            gains[row, state] = weights[row] * cosine - _DEPARTURE_COST * abs(
                state - _SEARCH_RADIUS_FRAMES
            )
    states = find_best_path(gains, bases, _TRANSITION_COSTS)

    # Of the gains around the path, whose parabola peaks between frames.
    slope, curvature = 0.0, 1e-3
    for row in range(row_count):
        state = states[row]
        if 0 < state < state_count - 1:
            before, after = (
                gains[row, state - 1] + _DEPARTURE_COST * abs(state - 1 - _SEARCH_RADIUS_FRAMES),
                gains[row, state + 1] + _DEPARTURE_COST * abs(state + 1 - _SEARCH_RADIUS_FRAMES),
            )
            slope += after - before
            curvature += 2 * (
                gains[row, state] + _DEPARTURE_COST * abs(state - _SEARCH_RADIUS_FRAMES)
            )
            curvature -= before + after
    fraction = min(0.5, max(-0.5, slope / (2 * max(curvature, 1e-3))))
    for row in range(row_count):
        lag = bases[row] + states[row]
        offsets[row] = first_row * STEP_FRAMES - lag - fraction
        first, end = (
            max(0, -lag - row * STEP_FRAMES),
            min(STEP_FRAMES, len(query_codes) - lag - row * STEP_FRAMES),
        )
        if first < end:
            frame = row * STEP_FRAMES + first
            _measure_frames(
                stored, query, frame, frame + lag + fraction, end - first, measures[row]
            )
            for index in range(frame, frame + end - first):
                measures[row, _EQUAL_CODES] += (
                    codes[first_row * STEP_FRAMES + index] == query_codes[index + lag]
                ) / STEP_FRAMES
            measures[row, _SHIFT_SIZE] = min(
                4, abs(lag - bases[max(row - 1, 0)] - states[max(row - 1, 0)])
            )
            measures[row, _PHASE] = abs(fraction)


@compile_loop
def _measure_frames(
    stored: Floats,
    query: Floats,
    frame: int,
    query_frame: float,
    frame_count: int,
    measures: Floats,
) -> None:
    """Compare up to a row of frames, reading the query between its frames."""
    first = np.uint64((_MARGIN_FRAMES + frame) * _FRAME_WIDTH)
    other = np.uint64(int(_MARGIN_FRAMES + query_frame) * _FRAME_WIDTH)
    blend = np.float32((_MARGIN_FRAMES + query_frame) % 1)
    for feature in range(3):
        product, stored_energy, query_energy = np.float32(0), np.float32(0), np.float32(0)
        for element in range(frame_count * _FRAME_WIDTH):
            left, right = (
                stored[feature, first + np.uint64(element)],
                query[feature, other + np.uint64(element)],
            )
            right += blend * (query[feature, other + np.uint64(element + _FRAME_WIDTH)] - right)
            product += left * right
            stored_energy += left * left
            query_energy += right * right
        measures[_DIFFERENCE_ENERGIES + feature] = _compress_energy(
            stored_energy + query_energy - 2 * product
        )
        if feature != _CEPSTRA:
            measures[feature - 1] = product / np.sqrt(stored_energy * query_energy + 400)
            measures[_STORED_ENERGIES + feature - 1] = _compress_energy(stored_energy)
            measures[_QUERY_ENERGIES + feature - 1] = _compress_energy(query_energy)
    measures[PRESENT_FRACTION] = frame_count / STEP_FRAMES
    measures[_MIN_QUERY_LEVEL] = np.inf
    for index in range(frame_count):  # The first coefficient is the level.
        level = query[_CEPSTRA, other + np.uint64(index * _FRAME_WIDTH)] / 40
        measures[_STORED_LEVEL] += (
            stored[_CEPSTRA, first + np.uint64(index * _FRAME_WIDTH)] / 40 / frame_count
        )
        measures[_QUERY_LEVEL] += level / frame_count
        measures[_MIN_QUERY_LEVEL] = min(measures[_MIN_QUERY_LEVEL], level)


@compile_loop
def _compress_energy(energy: np.float32) -> np.float32:
    return np.float32(np.log(max(energy, np.float32(0)) + np.float32(10)) / 3 - 2.5)
