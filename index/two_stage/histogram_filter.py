"""Stage one: the windows whose ZCR histogram is similar to the query's (eq. 1 and 3)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from earmark.index.features import frames
from earmark.index.features.columns import CODES_COLUMN
from earmark.index.features.grid import FRAME_SAMPLES
from earmark.index.kernels import intersection
from earmark.index.kernels.code_table import CodeTable, build_code_table
from earmark.index.model.weights import Model
from earmark.index.runtime.device import to_tensor
from earmark.index.store.segment import Segment
from earmark.index.store.snapshot import View
from earmark.index.two_stage import host_scan

_MIN_THRESHOLD_FRACTION = 0.4


class NonSilentFrames(NamedTuple):
    """A segment with its silent frames removed, and the map back to its rows."""

    table: CodeTable
    rows: Tensor  # (table codes,) the segment's row of each code in the table


def remove_silence(segment: Segment) -> NonSilentFrames:
    """Build the code table of the non-silent frames of `segment`, with slots as recordings."""
    codes = segment.get_tensor(CODES_COLUMN)
    rows = frames.is_non_silent_code(codes).nonzero()[:, 0]
    frame_counts = torch.searchsorted(rows, segment.get_tensor(f"{CODES_COLUMN}.starts")).diff()
    table, positions = build_code_table(codes[rows], frame_counts)
    table_rows = torch.zeros_like(table.codes, dtype=torch.int32)
    return NonSilentFrames(table, table_rows.index_copy_(0, positions, rows.int()))


def compute_thresholds(frame_counts: Tensor, model: Model) -> Tensor:
    """Return the `(n,)` thresholds S_T of eq. 3, in frames, for histograms of `(n,)` frames.

    Short histograms are noisier, so their threshold is a lower fraction.
    """
    max_fraction, tolerance = model["two_stage.threshold"]
    fraction: Tensor = max_fraction - tolerance / frame_counts.sqrt()
    return (frame_counts * fraction.clamp(min=_MIN_THRESHOLD_FRACTION)).ceil().long().clamp(min=1)


def find_candidate_windows(
    view: View, histograms: Tensor, model: Model, *, variable: bool = False
) -> tuple[NonSilentFrames, intersection.Windows]:
    """Find the windows of `view` that pass the threshold for `(queries, BINS)` histograms.

    The result has the best window of every run of starts. With the paper's `variable` threshold
    it has only each recording's best, selected before the view's time range is applied.
    """
    non_silent = view.segment.get_derived_on_device(remove_silence)
    frame_counts = histograms.sum(-1)
    search: Callable[..., intersection.Windows] = host_scan.scan_windows
    if variable or not histograms.is_cpu:
        search = functools.partial(intersection.search_windows, variable=variable)
    thresholds = compute_thresholds(frame_counts, model)
    windows = search(
        non_silent.table, histograms, thresholds=thresholds, is_allowed=view.selected_mask
    )
    if any(view.period):
        middle_rows = non_silent.rows[windows.start_frame + frame_counts[windows.query_index] // 2]
        is_in_period = view.compute_row_mask(CODES_COLUMN, FRAME_SAMPLES)
        windows = windows.select(to_tensor(is_in_period, middle_rows.device)[middle_rows])
    return non_silent, windows
