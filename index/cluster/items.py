"""What is clustered: whole tracks, or the audio segments between changes of audio class."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.features import audio_class, wavelet
from earmark.index.features.columns import (
    AUDIO_CLASS_COLUMN,
    WAVELET_COLUMN,
)
from earmark.index.features.grid import BLOCK_STEPS
from earmark.index.store.segment import Segment

# A change is measured between the blocks just before and just after it, and is the largest near it.
_CONTRAST_BLOCKS = 7
_MIN_SEGMENT_BLOCKS = 4
_MIN_CLASS_CHANGE = 0.42
_MIN_VOICE_CHANGE = 0.9


class Items(NamedTuple):
    """Runs of one segment's blocks."""

    segment: Segment
    slots: Tensor
    start_block: Tensor
    end_block: Tensor

    def sum_column(self, column: str) -> Tensor:
        """Return the `(items, width)` sums of a column that has a row for each block."""
        prefix_sums = compute_prefix_sums(self.segment.get_tensor(column))
        return prefix_sums[self.end_block] - prefix_sums[self.start_block]

    def get_block_ranges(self) -> Tensor:
        """Return `(items, 2)`: the start and end blocks of each, counted from its track's start."""
        return (
            torch.stack([self.start_block, self.end_block], 1)
            - _get_start_blocks(self.segment)[self.slots, None]
        )


def create_track_items(segment: Segment, slots: Tensor) -> Items:
    """Return one item for each of the `(items,)` track slots."""
    return Items(
        segment, slots, _get_start_blocks(segment)[slots], _get_start_blocks(segment)[slots + 1]
    )


def create_segment_items(segment: Segment, slots: Tensor, *, by_voice: bool) -> Items:
    """Split tracks where the audio class changes, and `by_voice` where its spectrum does."""
    starts, class_sums = _get_start_blocks(segment), segment.get_tensor(AUDIO_CLASS_COLUMN).float()
    block_slots = torch.repeat_interleave(starts.diff())
    block = torch.arange(len(block_slots), device=block_slots.device)
    low = (block - _CONTRAST_BLOCKS).maximum(starts[block_slots])
    high = (block + _CONTRAST_BLOCKS).minimum(starts[block_slots + 1])

    def sum_sides(blocks: Tensor) -> tuple[Tensor, Tensor]:
        prefix_sums = compute_prefix_sums(blocks)
        return prefix_sums[:-1] - prefix_sums[low], prefix_sums[high] - prefix_sums[:-1]

    # Silence counts as one more class, once it fills most of a block.
    audible = (2 * class_sums[:, :1] / BLOCK_STEPS).clamp(max=1)
    class_steps = sum_sides(
        torch.cat([audio_class.compute_class_probabilities(class_sums) * audible, 1 - audible], 1)
    )
    before, after = (F.normalize(side, p=1) for side in class_steps)
    change = (before - after).abs().sum(1) / (2 * _MIN_CLASS_CHANGE)
    if by_voice:
        has_sound = torch.maximum(before[:, -1], after[:, -1]) < 0.5
        before, after = (
            wavelet.compute_features(side)[:, 3:]
            for side in sum_sides(segment.get_tensor(WAVELET_COLUMN))
        )
        change = change.maximum(
            has_sound * (before - after).square().mean(1).sqrt() / _MIN_VOICE_CHANGE
        )
    change = change * ((block - low).minimum(high - block) >= _MIN_SEGMENT_BLOCKS)
    _, largest = F.max_pool1d_with_indices(
        change[None], [2 * _MIN_SEGMENT_BLOCKS - 1], [1], [_MIN_SEGMENT_BLOCKS - 1]
    )
    start_blocks = (
        (change > 1) & (largest[0] == block) | (block == starts[block_slots])
    ).nonzero()[:, 0]
    end = torch.cat([start_blocks[1:], starts[-1:]])
    is_requested = torch.isin(block_slots[start_blocks], slots)
    return Items(
        segment,
        block_slots[start_blocks][is_requested],
        start_blocks[is_requested],
        end[is_requested],
    )


def _get_start_blocks(segment: Segment) -> Tensor:
    return segment.get_tensor(f"{WAVELET_COLUMN}.starts")


def compute_prefix_sums(blocks: Tensor) -> Tensor:
    """Return the `(blocks + 1, width)` sums of the rows before each of `(blocks, width)`."""
    return F.pad(blocks.cumsum(0, dtype=torch.float64), (0, 0, 1, 0))
