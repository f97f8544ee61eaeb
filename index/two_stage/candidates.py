"""Turns the filter's windows into candidates: offsets at which the clip's frames are in order.

A histogram and a covariance ignore the order of frames, so any number of other windows can score
as well as a copy in both. So every window is aligned coarsely, and none is dropped by rank.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.api.cancellation import raise_if_cancelled
from earmark.index.features.columns import CEPSTRA_COLUMN, CODES_COLUMN
from earmark.index.kernels import alignment
from earmark.index.kernels.budget import split_by_budget
from earmark.index.model.weights import Model
from earmark.index.store.segment import Segment
from earmark.index.store.snapshot import Snapshot, View
from earmark.index.two_stage.clip import Clip
from earmark.index.two_stage.histogram_filter import find_candidate_windows

# Windows that put the clip's start in one block of frames are aligned together, over the block
# and a margin on each side.
_BLOCK_FRAMES = 64
_MARGIN_FRAMES = 48
_MAX_LAG_FRAMES = _BLOCK_FRAMES + 2 * _MARGIN_FRAMES
# The coarse alignment reads every 8th stored frame, and tries every 2nd lag.
_ROW_STRIDE = 8
_LAG_STRIDE = 2
_PEAK_RADIUS_LAGS = 2
_MIN_COARSE_CORRELATION = 0.45


class Candidates(NamedTuple):
    """Offsets of one clip in a snapshot's tracks. Each field is `(n,)`."""

    track_index: Tensor
    first_frame: Tensor  # Of the track, at the clip's first frame.
    similarity: Tensor  # Eq. 1, from 0 to 1.

    def select(self, indices: Tensor | slice) -> "Candidates":
        """Return the candidates at `indices`."""
        return Candidates(*(field[indices] for field in self))


def find_candidates(snapshot: Snapshot, model: Model, clips: Sequence[Clip]) -> list[Candidates]:
    """Return each clip's candidates, to within `_LAG_STRIDE` frames. Clips must have probes."""
    parts: list[list[Candidates]] = [[] for _ in clips]
    get_bank = functools.cache(lambda index: _build_coarse_bank(clips[index]))
    for first_track_index, view in snapshot:
        raise_if_cancelled()
        clip_windows = _iter_passing_windows(view, model, clips)
        for index, (clip_parts, windows) in enumerate(zip(parts, clip_windows, strict=True)):
            aligned = windows
            if len(windows.track_index):
                aligned = _align_coarsely(view.segment, get_bank(index), windows)
            clip_parts.append(aligned._replace(track_index=first_track_index + aligned.track_index))
    return [_concatenate_candidates(clip_parts) for clip_parts in parts]


def _iter_passing_windows(view: View, model: Model, clips: Sequence[Clip]) -> Iterator[Candidates]:
    """Yield each clip's windows that pass the histogram filter, with slots as track indices."""
    histograms = torch.stack([probe.histogram for clip in clips for probe in clip.probes])
    non_silent, windows = find_candidate_windows(view, histograms, model)
    first_rows = view.segment.get_tensor(f"{CODES_COLUMN}.starts")[windows.recording_index]
    similarities = windows.shared_frames / histograms.sum(-1)[windows.query_index]
    window_counts = windows.query_index.bincount(minlength=len(histograms)).tolist()
    fields = windows.recording_index, windows.start_frame, first_rows, similarities
    by_probe = zip(*(torch.split(field, window_counts) for field in fields), strict=True)
    for clip in clips:
        parts = []
        for probe in clip.probes:
            slots, start_frames, first_row, similarity = next(by_probe)
            anchor_frames = non_silent.rows[start_frames + probe.anchor_index] - first_row
            parts.append(Candidates(slots, anchor_frames - probe.anchor_frame, similarity))
        yield _concatenate_candidates(parts)


def _align_coarsely(segment: Segment, bank: alignment.LagBank, windows: Candidates) -> Candidates:
    """Return the offsets near `windows` at which the MFCC differences correlate with `bank`."""
    blocks = _merge_windows(windows)
    row_offsets = _ROW_STRIDE * torch.arange(bank.mask.shape[1] + 1, device=segment.device)
    first_frames = blocks.first_frame - _MARGIN_FRAMES
    first_rows = segment.get_tensor(f"{CODES_COLUMN}.starts")[blocks.track_index] + first_frames
    last_row, parts = len(segment.columns[CEPSTRA_COLUMN]) - 1, []
    for chunk in split_by_budget(
        len(first_rows), item_bytes=16 * bank.features.shape[1], device=segment.device
    ):
        raise_if_cancelled()
        # Rows of a neighbouring track affect only lags at which the clip overhangs this one.
        rows = (first_rows[chunk, None] + row_offsets).clamp_(0, last_row)
        cepstra = segment.take_rows(CEPSTRA_COLUMN, rows.flatten()).view(*rows.shape, -1)
        correlations = alignment.correlate_lags(bank, cepstra.float().diff(dim=1))
        block_indices = (correlations.amax(1) >= _MIN_COARSE_CORRELATION).nonzero()[:, 0]
        if len(block_indices):
            peak_blocks, lags = _find_peaks(correlations[block_indices])
            peaks = blocks.select(chunk).select(block_indices[peak_blocks])
            shifts = lags * _LAG_STRIDE - _MARGIN_FRAMES
            parts.append(peaks._replace(first_frame=peaks.first_frame + shifts))
    return _concatenate_candidates(parts) if parts else blocks.select(slice(0))


def _merge_windows(windows: Candidates) -> Candidates:
    """Return the start of each block that has a window, with its windows' maximum similarity."""
    block_frames = windows.first_frame - windows.first_frame % _BLOCK_FRAMES
    keys, block_indices = torch.unique(
        (windows.track_index << 40) + block_frames, return_inverse=True
    )
    fields = windows.track_index, block_frames, windows.similarity
    return Candidates(
        *(
            field.new_empty(len(keys)).scatter_reduce_(
                0, block_indices, field, "amax", include_self=False
            )
            for field in fields
        )
    )


def _build_coarse_bank(clip: Clip) -> alignment.LagBank:
    """Return the clip's differences over `_ROW_STRIDE` frames, at every lag of a block.

    Each coefficient is weighted by its inverse variance, or else the level would dominate.
    """
    smoothed = alignment.compute_moving_average(clip.cepstra.float(), radius_frames=1)
    differences = smoothed[_ROW_STRIDE:] - smoothed[:-_ROW_STRIDE]
    mask = clip.is_signal[_ROW_STRIDE:] & clip.is_signal[:-_ROW_STRIDE]
    return alignment.build_lag_bank(
        differences,
        mask,
        max_lag=_MAX_LAG_FRAMES,
        lag_stride=_LAG_STRIDE,
        row_stride=_ROW_STRIDE,
        weights=((differences * mask[:, None]).square().mean(0) + 1).reciprocal(),
    )


def _find_peaks(correlations: Tensor) -> tuple[Tensor, ...]:
    """Return the row and the column of each local maximum of `(n, lags)` over the threshold."""
    maxima = F.max_pool1d(correlations, 2 * _PEAK_RADIUS_LAGS + 1, 1, _PEAK_RADIUS_LAGS)
    return (correlations >= maxima.clamp_(min=_MIN_COARSE_CORRELATION)).nonzero().unbind(1)


def _concatenate_candidates(parts: Sequence[Candidates]) -> Candidates:
    return parts[0] if len(parts) == 1 else Candidates(*map(torch.cat, zip(*parts, strict=True)))
