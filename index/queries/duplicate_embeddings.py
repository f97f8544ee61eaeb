"""Stored embeddings of the audio that tracks share, for direct comparisons at known offsets."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from earmark.index.features import embeddings
from earmark.index.kernels.intervals import Interval
from earmark.index.model.weights import Model
from earmark.index.sources.readers import StoredSource
from earmark.index.sources.windows import StoredFeatures
from earmark.index.store.snapshot import Track

type Steps = NDArray[np.float64]

# Rows are loaded this far beyond a track's matched interval.
_MARGIN_STEPS = 256
_MAX_SAMPLED_STEPS = 192


class EmbeddingSequence(NamedTuple):
    """A track's embeddings at some positions."""

    vectors: NDArray[np.float32]  # (positions, size): of unit length, or 0 where not present.
    is_present: NDArray[np.bool_]  # (positions,): whether the position is in the loaded rows.
    is_non_stationary: NDArray[np.bool_]  # (positions,)

    def measure_similarity(self, other: "EmbeddingSequence") -> float:
        """Return the mean cosine where both are present and either is non-stationary, or 0."""
        mask = self.is_present & other.is_present
        mask &= self.is_non_stationary | other.is_non_stationary
        return float(np.vecdot(self.vectors, other.vectors) @ mask / max(1, mask.sum()))


class EmbeddingTable:
    """Holds the stored rows around one interval of each track: about 1 MB for an hour."""

    def __init__(
        self, sources: Iterable[StoredSource], intervals: Mapping[Track, Interval], model: Model
    ) -> None:
        self._model = model
        self._rows: dict[Track, tuple[int, NDArray[np.uint8]]] = {}  # The first step, and the rows.
        for source in sources:
            if interval := intervals.get(source.track):
                self._load_rows(source, interval[0] - _MARGIN_STEPS, interval[1] + _MARGIN_STEPS)

    def __contains__(self, track: Track) -> bool:
        return track in self._rows

    def interpolate_steps(self, track: Track, steps: Steps) -> EmbeddingSequence:
        """Return the embeddings at `(positions,)` fractional steps. Row n is centred on n + 0.5."""
        first_step, rows = self._rows[track]
        positions = steps - first_step
        is_present = (positions >= 0) & (positions <= len(rows))
        positions = (positions - 0.5).clip(0, len(rows) - 1)
        pairs = rows.take(positions.astype(np.intp) + np.arange(2)[:, None], 0, mode="clip")
        lower, upper = embeddings.unpack_rows(torch.from_numpy(pairs), self._model).vectors.numpy()
        fractions = (positions % 1).astype(np.float32)
        vectors = lower + fractions[:, None] * (upper - lower)
        vectors *= (is_present / np.sqrt(np.vecdot(vectors, vectors) + 1e-9))[:, None]
        nearest_rows = rows[positions.round().astype(np.intp)]
        return EmbeddingSequence(vectors, is_present, embeddings.is_non_stationary(nearest_rows))

    def sample_interval(self, track: Track, interval: Interval, count: int) -> EmbeddingSequence:
        """Return the embeddings at the centres of `count` equal parts of `interval`, in steps."""
        start_step, end_step = interval
        fractions = (np.arange(count) + 0.5) / count
        return self.interpolate_steps(track, start_step + (end_step - start_step) * fractions)

    def compare_intervals(
        self, first: tuple[Track, Interval], second: tuple[Track, Interval]
    ) -> float:
        """Return the mean similarity of two intervals, in steps, under a linear alignment."""
        count = count_sampled_steps(first[1])
        return self.sample_interval(*first, count).measure_similarity(
            self.sample_interval(*second, count)
        )

    def _load_rows(self, source: StoredSource, start_step: float, end_step: float) -> None:
        parts, first_step, next_step = list[NDArray[np.uint8]](), 0, 0
        for window in source.iter_windows():
            if window.first_step > end_step:
                break
            window_end_step = window.first_step + window.step_count
            if window_end_step > start_step and isinstance(window.content, StoredFeatures):
                if not parts:
                    first_step = next_step = window.first_step
                parts.append(window.content.embeddings[1 + next_step - window.first_step : -2])
                next_step = window_end_step
        if parts:
            self._rows[source.track] = first_step, np.concatenate(parts)


def count_sampled_steps(interval: Interval) -> int:
    """Return the number of positions at which `interval`, in steps, is compared."""
    return max(1, min(_MAX_SAMPLED_STEPS, math.ceil(interval[1] - interval[0])))
