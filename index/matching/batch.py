"""The features of a batch of windows, padded to the longest."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.index.features import embeddings, frames
from earmark.index.features.embeddings import CODE_BITS, Embeddings
from earmark.index.features.grid import FRAME_SAMPLES, MARGIN_SAMPLES, STEP_FRAMES, STEP_SAMPLES
from earmark.index.kernels.budget import split_by_budget
from earmark.index.matching.refinement import QueryFrames
from earmark.index.matching.similarity import Floats, quantise_queries
from earmark.index.model.weights import Model
from earmark.index.runtime.stages import pad_length
from earmark.index.sources.windows import StoredFeatures, Window, WindowFeatures

# A query has an embedding every half step, so that one is within 32 ms of any stored row.
PHASES = 2
_LENGTH_CLASSES = 20, 32, 48


def get_batch_key(window: Window) -> tuple[int, type, bool]:
    """Windows with equal keys can share a batch: they have the same stages, with little padding."""
    return bisect.bisect(_LENGTH_CLASSES, window.step_count), type(window.content), window.is_stored


def embed_samples(padded: Tensor, model: Model) -> Tensor:
    """The stage from `(n, samples)` with margins to `Batch.embeddings`."""
    return join_fields(embeddings.compute_embeddings(padded, model, phases=PHASES), model)


def embed_stored_rows(rows: Tensor, model: Model) -> Tensor:
    """The stage from `(n, 1 + steps + 2, bytes)` stored rows to `Batch.embeddings`."""
    around = embeddings.unpack_rows(rows, model)
    return join_fields(embeddings.interpolate_half_steps(around), model)


def extract_frames(padded: Tensor, model: Model) -> Tensor:
    """The stage from `(n, samples)` with margins to `(n, frames, 1 + CEPSTRA)`: codes, MFCCs."""
    codes, cepstra = frames.extract_frame_features(padded, model)
    return torch.cat([codes.view(torch.int8)[..., None], cepstra], -1)


def join_fields(fields: Embeddings, model: Model) -> Tensor:
    """Return `(..., CODE_BITS + 3)`: the bit weights, then the auxiliary outputs."""
    return torch.cat(
        [embeddings.compute_bit_weights(fields.vectors, model), fields.auxiliary_outputs], -1
    )


def stack_arrays(arrays: Sequence[Any], length: int) -> NDArray[Any]:
    """Stack arrays, each padded with zeros to `length` along its first axis."""
    stacked = np.zeros((len(arrays), length, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)] = array
    return stacked


class Batch:
    """Embeddings are computed at once, and frames on demand: a window with no path needs none.

    `embeddings` is `(windows, positions, CODE_BITS + 3)`: bit weights, then auxiliary outputs.
    """

    def __init__(self, windows: Sequence[Window], model: Model) -> None:
        self.windows, self.model = windows, model
        self.step_count = pad_length(max(window.step_count for window in windows), model.device)
        self.sample_counts = np.array([window.sample_count for window in windows])
        # Positions whose centres are inside the window, or at least one.
        position_counts = np.maximum(1, -(-self.sample_counts * PHASES // STEP_SAMPLES) - 1)
        self.embeddings = self._compute_embeddings()
        is_inside = np.arange(self.step_count * PHASES) < position_counts[:, None]
        self._auxiliary_outputs = self.embeddings[..., CODE_BITS:]
        self.queries = quantise_queries(
            self.embeddings, self._auxiliary_outputs * is_inside[..., None], position_counts
        )
        shape = len(windows), self.step_count * STEP_FRAMES
        self._frames = QueryFrames(
            np.zeros(shape, np.uint8),
            np.zeros((*shape, frames.CEPSTRA), np.int8),
            -(-self.sample_counts // FRAME_SAMPLES),
        )
        self._framed_windows: set[int] = set()

    def get_frames(self, indices: Sequence[int]) -> QueryFrames:
        """Return the batch's frames, set at least for the windows at `indices`."""
        for part in self._split(sorted({*indices} - self._framed_windows)):
            self._frames.codes[part], self._frames.cepstra[part] = self._compute_frames(part)
        self._framed_windows.update(indices)
        return self._frames

    def find_non_stationary_steps(self) -> NDArray[np.bool_]:
        """Return `(windows, steps)`: whether each step is non-stationary."""
        return (
            self._auxiliary_outputs[:, ::PHASES, embeddings.STATIONARITY]
            < embeddings.MAX_NON_STATIONARY_SCORE
        )

    def export_features(self, indices: Sequence[int]) -> list[Window]:
        """Return the windows at `indices` with their features, so that none is analysed again."""
        codes, cepstra, _ = self.get_frames(indices)
        columns = codes, cepstra, self.embeddings
        by_step: list[NDArray[Any]] = [
            column.reshape(len(column), self.step_count, -1, *column.shape[2:])
            for column in columns
        ]
        return [
            window._replace(
                content=WindowFeatures(*(column[index, : window.step_count] for column in by_step))
            )
            for index, window in ((index, self.windows[index]) for index in indices)
        ]

    def _compute_embeddings(self) -> Floats:
        indices, content = range(len(self.windows)), self.windows[0].content
        if isinstance(content, WindowFeatures):
            return self._stack_steps(indices, "embeddings")
        if isinstance(content, StoredFeatures):
            rows = self._stack(indices, self.step_count + 3, "embeddings")
            return self.model.run_stage(embed_stored_rows, rows)
        parts = [
            self.model.run_stage(embed_samples, self._stack_samples(part))
            for part in self._split(indices)
        ]
        return np.concatenate(parts) if parts[1:] else parts[0]

    def _compute_frames(self, indices: Sequence[int]) -> tuple[NDArray[np.uint8], NDArray[np.int8]]:
        if isinstance(self.windows[0].content, WindowFeatures | StoredFeatures):
            return self._stack_steps(indices, "codes"), self._stack_steps(indices, "cepstra")
        joined = self.model.run_stage(extract_frames, self._stack_samples(indices))
        return joined[..., 0].view(np.uint8), joined[..., 1:]

    def _split(self, indices: Sequence[int]) -> list[Sequence[int]]:
        item_bytes = 24 * (self.step_count * STEP_SAMPLES + 2 * MARGIN_SAMPLES)
        return [
            indices[part]
            for part in split_by_budget(
                len(indices), item_bytes=item_bytes, device=self.model.device
            )
        ]

    def _stack_samples(self, indices: Sequence[int]) -> Floats:
        return self._stack(indices, self.step_count * STEP_SAMPLES + 2 * MARGIN_SAMPLES)

    def _stack_steps(self, indices: Sequence[int], field: str) -> NDArray[Any]:
        stacked = self._stack(indices, self.step_count, field)
        return stacked.reshape(len(stacked), -1, *stacked.shape[3:])

    def _stack(self, indices: Sequence[int], length: int, field: str = "") -> NDArray[Any]:
        contents: list[Any] = [self.windows[index].content for index in indices]
        arrays = [getattr(content, field) for content in contents] if field else contents
        return stack_arrays(arrays, length)
