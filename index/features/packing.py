"""Concatenates recordings into one array, so that one sequence of kernels analyses them all.

Each start_samples on a block boundary, at least a margin after the previous one's last step, so its
features don't depend on the other recordings.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earmark.index.audio.decode import Samples
from earmark.index.features.grid import BLOCK_SAMPLES, MARGIN_SAMPLES
from earmark.index.runtime.device import to_tensor


class PackedAudio(NamedTuple):
    """Concatenated recordings, and the position of each."""

    padded: Tensor  # (1, samples): whole blocks between two margins.
    block_sample_counts: Tensor  # (blocks,): how many of a block's samples aren't padding.
    block_recordings: Tensor  # (blocks,): the index of each block's recording.
    first_blocks: list[int]  # The first block of each recording.


def count_packed_blocks(sample_count: int) -> int:
    """Return the number of blocks that a recording and the gap after it occupy."""
    return -(-(sample_count + MARGIN_SAMPLES) // BLOCK_SAMPLES)


def pack_audio(
    recordings: Sequence[Samples], device: torch.device, *, margin_samples: int = 0
) -> PackedAudio:
    """Upload `recordings` in one transfer.

    A single recording may include `margin_samples` of context at each end, which replace zeros.
    """
    sample_counts = [len(samples) - 2 * margin_samples for samples in recordings]
    first_blocks = [0, *itertools.accumulate(map(count_packed_blocks, sample_counts[:-1]))]
    block_count = first_blocks[-1] + -(-sample_counts[-1] // BLOCK_SAMPLES)
    padded_size = block_count * BLOCK_SAMPLES + 2 * MARGIN_SAMPLES
    buffer = np.zeros(padded_size + 2 * block_count, np.float32)
    for samples, first_block in zip(recordings, first_blocks, strict=True):
        start_sample = first_block * BLOCK_SAMPLES + MARGIN_SAMPLES - margin_samples
        buffer[start_sample : start_sample + len(samples)] = samples
    blocks = np.arange(block_count)
    recording_indices = np.searchsorted(first_blocks, blocks, side="right") - 1
    end_samples = np.multiply(first_blocks, BLOCK_SAMPLES) + sample_counts
    counts = (end_samples[recording_indices] - blocks * BLOCK_SAMPLES).clip(0, BLOCK_SAMPLES)
    buffer[padded_size:] = np.concatenate([counts, recording_indices])  # Exact in float32.
    uploaded = to_tensor(buffer, device)
    block_sample_counts, block_recordings = uploaded[padded_size:].long().view(2, -1)
    return PackedAudio(
        uploaded[None, :padded_size], block_sample_counts, block_recordings, first_blocks
    )


def mask_present_rows(block_sample_counts: Tensor, row_samples: int) -> Tensor:
    """Return the `(blocks, rows)` mask of the rows that start inside their recording.

    `block_sample_counts` is `(blocks,)`, and a row is `row_samples` long.
    """
    start_samples = torch.arange(0, BLOCK_SAMPLES, row_samples, device=block_sample_counts.device)
    return start_samples < block_sample_counts[:, None]
