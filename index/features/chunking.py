"""Splits a stream of samples into chunks with margins, so that memory use is bounded."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from earmark.index.audio.decode import Samples
from earmark.index.features.grid import BLOCK_SAMPLES, MARGIN_SAMPLES, STEP_SAMPLES
from earmark.index.runtime.device import to_tensor

# Blocks per chunk, by device type. About a minute fits a CPU core's cache. A GPU needs far more per
# launch: with its margins, this is just under the power of two that FFT batches are padded to.
CHUNK_BLOCKS = {"cpu": 64, "cuda": 1022}


class PaddedChunk(NamedTuple):
    """Whole steps of audio between two margins. Samples outside the stream are zeros."""

    padded_samples: Tensor  # (steps * STEP_SAMPLES + 2 * MARGIN_SAMPLES,)
    sample_count: int  # Excludes the margins, and the zeros that complete the last step.


class SampleBuffer:
    """Holds the tail of a stream, so that spans can be read with their margins.

    Positions count samples from the stream's start. The margin before that start is zeros.
    """

    def __init__(self) -> None:
        self.sample_count = 0  # Appended so far, including those that were discarded.
        self._arrays = [np.zeros(MARGIN_SAMPLES, np.float32)]

    def append(self, samples: Samples) -> None:
        """Add `samples` at the end of the stream."""
        self._arrays.append(samples)
        self.sample_count += len(samples)

    def has_margin_after(self, end_sample: int) -> bool:
        """Return whether the whole margin after `end_sample` has been appended."""
        return end_sample + MARGIN_SAMPLES <= self.sample_count

    def read_padded(self, start_sample: int, sample_count: int) -> Samples:
        """Return a span with its margins. The stream's current end may truncate the second one."""
        return self._read_tail(start_sample)[: sample_count + 2 * MARGIN_SAMPLES]

    def discard_before(self, start_sample: int) -> None:
        """Release the samples before the margin that precedes `start_sample`."""
        self._arrays = [self._read_tail(start_sample)]

    def _read_tail(self, start_sample: int) -> Samples:
        if len(self._arrays) > 1:
            self._arrays = [np.concatenate(self._arrays)]
        return self._arrays[0][start_sample - MARGIN_SAMPLES - self.sample_count :]


def split_padded_chunks(chunks: Iterable[Samples], device: torch.device) -> Iterator[PaddedChunk]:
    """Yield the arrays of `split_samples` on `device`, each padded to a whole number of steps."""
    for padded in split_samples(chunks, device):
        sample_count = len(padded) - 2 * MARGIN_SAMPLES
        padding = np.zeros(-sample_count % STEP_SAMPLES, np.float32)
        yield PaddedChunk(to_tensor(np.concatenate([padded, padding]), device), sample_count)


def split_samples(chunks: Iterable[Samples], device: torch.device) -> Iterator[Samples]:
    """Regroup `chunks` into host arrays of the size that suits `device`, with two margins each."""
    chunk_samples = CHUNK_BLOCKS[device.type] * BLOCK_SAMPLES
    buffer, start_sample = SampleBuffer(), 0
    for chunk in chunks:
        buffer.append(chunk)
        while buffer.has_margin_after(start_sample + chunk_samples):
            yield buffer.read_padded(start_sample, chunk_samples)
            start_sample += chunk_samples
            buffer.discard_before(start_sample)
    if remaining_samples := buffer.sample_count - start_sample:
        buffer.append(np.zeros(MARGIN_SAMPLES, np.float32))
        yield buffer.read_padded(start_sample, remaining_samples)
