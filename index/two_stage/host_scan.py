"""`intersection.search_windows` with a fixed threshold, compiled for the host.

It applies the same bounds and returns the same windows. On a CPU, the batched kernel spends most of
its time on intermediate tensors, which these loops don't need.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.index.kernels.code_table import CACHE_LINE_BYTES, RUN, CodeTable, count_span_units
from earmark.index.kernels.intersection import COARSE_BIN_COUNT, Windows
from earmark.index.kernels.zcr import BINS
from earmark.index.runtime.compiler import compile_loop, inline_loop, prefetch

type _Counts = NDArray[np.int16]
type _Indices = NDArray[np.int64]
type _Mask = NDArray[np.bool_]

# The deficits of this many groups fit in the L1 cache.
_TILE_GROUPS = 16_384
# How many groups or runs ahead of their use their prefix sums are prefetched.
_PREFETCH_DISTANCE = 6


def scan_windows(
    table: CodeTable, queries: Tensor, *, thresholds: Tensor, is_allowed: Tensor
) -> Windows:
    """Return each run's best window, if it shares at least `thresholds` frames with a query.

    `queries` is `(queries, BINS)` with at least one row, `thresholds` is `(queries,)`, and
    `is_allowed` is `(recordings,)`. All, and `table`, are on the host. Results are sorted by query.
    """
    counts, codes = table.counts.numpy(), table.codes.numpy()
    run_recordings = table.run_recordings.numpy()
    end_frames = table.compute_end_frames(is_allowed).numpy()
    histograms = queries.numpy().astype(np.int16)
    parts, bound_count, window_count = [], 0, 0
    for histogram, threshold in zip(histograms, thresholds.tolist(), strict=True):
        frame_count = int(histogram.sum())
        group_runs = table.get_coarse_table(frame_count).group_runs
        groups, group_count = _prefilter_groups(table, histogram, threshold, is_allowed.numpy())
        span_runs = count_span_units(frame_count, 1)
        runs = _prefilter_runs(counts, groups, group_runs, span_runs, histogram, threshold)
        rows, evaluated_count = _evaluate_runs(
            counts, codes, run_recordings, end_frames, runs, histogram, threshold
        )
        parts.append(rows)
        bound_count += group_count + len(groups) * group_runs
        window_count += evaluated_count
    query_indices = np.arange(len(parts)).repeat([len(rows) for rows in parts])
    fields = torch.from_numpy(np.vstack([query_indices, np.concatenate(parts).T]))
    return Windows._make([*fields.contiguous(), bound_count, window_count])


def _prefilter_groups(
    table: CodeTable, histogram: _Counts, threshold: int, is_allowed: _Mask
) -> tuple[_Indices, int]:
    """Return the groups in which a window may pass, and the number of groups tested."""
    frame_count, run_count = int(histogram.sum()), len(table.run_recordings)
    coarse = table.get_coarse_table(frame_count)
    coarse_counts, bins = coarse.counts.numpy(), np.argsort(-histogram)[:COARSE_BIN_COUNT]
    may_pass = np.zeros(-(-run_count // coarse.group_runs), np.bool_)
    tested_count = _mark_groups(
        may_pass,
        coarse_counts,
        coarse.may_overflow.numpy().ravel(),
        coarse.group_runs,
        count_span_units(frame_count, coarse.group_runs),
        bins,
        histogram[bins].clip(max=np.iinfo(coarse_counts.dtype).max).astype(coarse_counts.dtype),
        frame_count - threshold,
        table.run_recordings.numpy(),
        is_allowed,
    )
    return np.flatnonzero(may_pass), tested_count


@compile_loop
def _mark_groups(
    may_pass: _Mask,
    coarse_counts: NDArray[Any],
    may_overflow: _Mask,
    group_runs: int,
    span_groups: int,
    bins: _Indices,
    query_counts: NDArray[Any],
    max_deficit: int,
    run_recordings: NDArray[np.int32],
    is_allowed: _Mask,
) -> int:
    """Set `(groups,)` `may_pass` where a span lacks at most `max_deficit` frames of the query.

    `query_counts` are the query's counts in `bins`, largest first, in the dtype of `coarse_counts`.
    Tiles with no allowed recording are skipped. Returns the number of groups that were tested.
    """
    dtype, tested_count = coarse_counts.dtype.type, 0
    max_count = np.iinfo(dtype).max
    # At most one bin of a span overflows, and adds at most the query's largest count.
    limit = dtype(min(max_count, max_deficit))
    overflow_limit = dtype(min(max_count, max_deficit + query_counts[0]))
    for first in range(0, len(may_pass), _TILE_GROUPS):
        end = min(first + _TILE_GROUPS, len(may_pass))
        recordings = run_recordings[first * group_runs : end * group_runs]
        if max_deficit < 0 or not is_allowed[recordings[0] : recordings[-1] + 1].any():
            continue
        deficits = np.zeros(end - first, dtype)
        for rank in range(len(bins)):
            before = coarse_counts[bins[rank], first:end]
            after = coarse_counts[bins[rank], first + span_groups : end + span_groups]
            query_count = query_counts[rank]
            for group in range(len(deficits)):
                deficit = dtype(query_count - min(dtype(after[group] - before[group]), query_count))
                # The sum saturates, so it is a lower bound that fits the narrowest vector lanes.
                deficits[group] += min(deficit, dtype(max_count - deficits[group]))
        tile_may_pass, tile_may_overflow = may_pass[first:end], may_overflow[first:end]
        for group in range(len(deficits)):
            group_limit = overflow_limit if tile_may_overflow[group] else limit
            tile_may_pass[group] = deficits[group] <= group_limit
        tested_count += len(deficits)
    return tested_count


@compile_loop
def _prefilter_runs(
    counts: _Counts,
    groups: _Indices,
    group_runs: int,
    span_runs: int,
    histogram: _Counts,
    threshold: int,
) -> _Indices:
    """Return the runs of `groups` whose span of `span_runs` shares at least `threshold` frames."""
    runs, passing_count = np.empty(len(groups) * group_runs, np.int64), 0
    run_count = len(counts) - 1
    for index in range(len(groups)):
        upcoming_group = groups[min(index + _PREFETCH_DISTANCE, len(groups) - 1)]
        for offset in range(min(group_runs, run_count - groups[index] * group_runs)):
            _prefetch_counts(counts, upcoming_group * group_runs + offset)
            _prefetch_counts(counts, upcoming_group * group_runs + offset + span_runs)
            run = groups[index] * group_runs + offset
            before, after = counts[run], counts[min(run + span_runs, run_count)]
            bound = np.int16(0)
            for code in range(BINS):
                bound = np.int16(bound + min(np.int16(after[code] - before[code]), histogram[code]))
            runs[passing_count] = run
            passing_count += int(bound >= threshold)
    return runs[:passing_count]


@compile_loop
def _evaluate_runs(
    counts: _Counts,
    codes: NDArray[np.uint8],
    run_recordings: NDArray[np.int32],
    end_frames: _Indices,
    runs: _Indices,
    histogram: _Counts,
    threshold: int,
) -> tuple[_Indices, int]:
    """Find the best window of each of `runs`. Of equal windows, the first wins.

    Returns the `(n, 3)` recording index, start frame and shared frames (eq. 1) of those that reach
    `threshold`, and the number of windows evaluated.
    """
    rows, row_count, evaluated_count = np.empty((len(runs), 3), np.int64), 0, 0
    frame_count, surplus = histogram.sum(), np.empty(BINS, np.int16)
    for index in range(len(runs)):
        upcoming_run = runs[min(index + _PREFETCH_DISTANCE, len(runs) - 1)]
        for run in (upcoming_run, upcoming_run + frame_count // RUN):
            _prefetch_counts(counts, run)
            prefetch(np.int64(codes.ctypes.data) + run * RUN)
        prefetch(np.int64(run_recordings.ctypes.data) + upcoming_run * run_recordings.itemsize)
        recording, start_frame = np.int64(run_recordings[runs[index]]), runs[index] * RUN
        window_count = min(RUN, end_frames[recording] - frame_count + 1 - start_frame)
        if window_count <= 0:
            continue
        evaluated_count += window_count
        tail_run = runs[index] + frame_count // RUN
        before, after = counts[runs[index]], counts[tail_run]
        for code in range(BINS):
            surplus[code] = after[code] - before[code] - histogram[code]
        for code in codes[tail_run * RUN : start_frame + frame_count]:
            surplus[code] += 1
        deficit = np.int16(0)
        for code in range(BINS):
            deficit = np.int16(deficit - min(surplus[code], np.int16(0)))
        shared = max_shared = frame_count - deficit
        best_offset, leaving, entering = 0, codes[start_frame:], codes[start_frame + frame_count :]
        for offset in range(window_count - 1):
            # A frame counts when it leaves a bin with no surplus, or enters one with a deficit.
            surplus[leaving[offset]] -= 1
            shared -= surplus[leaving[offset]] < 0
            surplus[entering[offset]] += 1
            shared += surplus[entering[offset]] <= 0
            if shared > max_shared:
                max_shared, best_offset = shared, offset + 1
        if max_shared >= threshold:
            rows[row_count, 0], rows[row_count, 1] = recording, start_frame + best_offset
            rows[row_count, 2] = max_shared
            row_count += 1
    return rows[:row_count], evaluated_count


@inline_loop
def _prefetch_counts(counts: _Counts, run: int) -> None:
    """Start loading the prefix sums before `run` into the cache."""
    row_bytes = BINS * counts.itemsize
    for offset in range(0, row_bytes, CACHE_LINE_BYTES):
        prefetch(np.int64(counts.ctypes.data) + run * row_bytes + offset)
