"""Prefix sums of ZCR codes, from which the histogram of any span is ones subtraction."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.kernels.budget import split_by_budget
from earmark.index.kernels.zcr import BINS

# Window starts form runs of this many frames. Runs form groups, and groups form blocks. These units
# count non-silent frames, and are unrelated to the blocks of `features/grid.py`.
RUN = 32
BLOCK_RUNS = 1024
CACHE_LINE_BYTES = 64
# int16 prefix sums wrap, so their differences are valid only for spans up to 32,767 frames.
MAX_WINDOW_FRAMES = 31_000
# The coarse tables: the longest window that each ones serves, its runs per group, and its dtype.
# A span of the first is under 512 frames, so at most ones of its bins overflows uint8.
_COARSE_LEVELS = (385, 2, torch.uint8), (MAX_WINDOW_FRAMES, 4, torch.int16)


class CoarseTable(NamedTuple):
    """Prefix sums at every group, bin-major, so that a query reads only its max_counts bins."""

    max_window_frames: int
    group_runs: int
    counts: Tensor  # (BINS, groups + padding)
    may_overflow: Tensor  # (blocks, groups per block) a bin of its span may exceed the dtype


class CodeTable(NamedTuple):
    """The codes of many recordings, each starting at a multiple of `RUN`."""

    codes: Tensor  # ((runs + 1) * RUN,) uint8
    counts: Tensor  # (runs + 1, BINS) int16: prefix sums before each run
    first_runs: Tensor  # (recordings,)
    frame_counts: Tensor  # (recordings,)
    run_recordings: Tensor  # (runs,) int32
    coarse_tables: tuple[CoarseTable, ...]

    def get_coarse_table(self, window_frames: int) -> CoarseTable:
        """Return the finest coarse table that serves windows of `window_frames`."""
        return next(
            table for table in self.coarse_tables if window_frames <= table.max_window_frames
        )

    def compute_end_frames(self, is_allowed: Tensor) -> Tensor:
        """Return each recording's end in `codes`, or 0 outside the `(recordings,)` mask."""
        return (self.first_runs * RUN + self.frame_counts) * is_allowed


def build_code_table(codes: Tensor, frame_counts: Tensor) -> tuple[CodeTable, Tensor]:
    """Build the table of `(frames,)` codes: concatenated recordings of `(recordings,)` lengths.

    Also returns the `(frames,)` index of each code in the table's `codes`.
    """
    run_counts = (frame_counts + RUN - 1) // RUN
    first_runs = run_counts.cumsum(0) - run_counts
    shifts = first_runs * RUN - (frame_counts.cumsum(0) - frame_counts)
    positions = torch.arange(len(codes), device=codes.device) + shifts.repeat_interleave(
        frame_counts
    )
    run_count = int(run_counts.sum())
    table_codes = codes.new_zeros((run_count + 1) * RUN).index_copy_(0, positions, codes)
    counts = _allocate_zeros((run_count + 1, BINS), torch.int16, codes.device)
    ones = counts.new_ones(1).expand(len(codes))
    counts.view(-1).index_add_(0, (positions // RUN + 1) * BINS + codes, ones)
    counts.cumsum_(0)
    coarse_tables = tuple(_build_coarse_table(counts, *level) for level in _COARSE_LEVELS)
    run_recordings = torch.repeat_interleave(run_counts).int()
    table = CodeTable(table_codes, counts, first_runs, frame_counts, run_recordings, coarse_tables)
    return table, positions


def count_span_units[Size: (int, Tensor)](window_frames: Size, unit_runs: int) -> Size:
    """Return how many units of `unit_runs` runs cover all the windows that start in ones unit."""
    return 1 + (window_frames + unit_runs * RUN - 2) // (unit_runs * RUN)


def _allocate_zeros(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate for fast random reads: on the host, in NumPy's huge pages, on a cache line."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    size_bytes = shape[0] * shape[1] * dtype.itemsize
    buffer = np.zeros(size_bytes + CACHE_LINE_BYTES, np.uint8)
    aligned = buffer[-buffer.ctypes.data % CACHE_LINE_BYTES :][:size_bytes]
    return torch.from_numpy(aligned).view(dtype).view(shape)


def _build_coarse_table(
    counts: Tensor, max_window_frames: int, group_runs: int, dtype: torch.dtype
) -> CoarseTable:
    """Subsample and transpose the `(runs + 1, BINS)` prefix sums `counts`."""
    run_count, block_groups = len(counts) - 1, BLOCK_RUNS // group_runs
    group_count = -(-run_count // BLOCK_RUNS) * block_groups
    span_groups = count_span_units(max_window_frames, group_runs)
    runs = group_runs * torch.arange(group_count + span_groups, device=counts.device)
    runs.clamp_(max=run_count)
    transposed = _allocate_zeros((BINS, len(runs)), dtype, counts.device)
    may_overflow = torch.empty_like(runs, dtype=torch.bool)
    end_runs = F.pad(runs[span_groups:], (0, span_groups), value=run_count)
    for chunk in split_by_budget(len(runs), item_bytes=32 * BINS, device=counts.device):
        first_counts = counts.index_select(0, runs[chunk])
        transposed[:, chunk] = first_counts.T
        max_counts = counts.index_select(0, end_runs[chunk]).sub_(first_counts).amax(1)
        may_overflow[chunk] = max_counts > torch.iinfo(dtype).max
    may_overflow = may_overflow[:group_count].view(-1, block_groups)
    return CoarseTable(max_window_frames, group_runs, transposed, may_overflow)
