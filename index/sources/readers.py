"""The sources of a query: audio that is decoded, or a track's stored features."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

import numpy as np
from torch import Tensor

from earmark.api.audio import Audio
from earmark.api.errors import InvalidInputError, NotFoundError
from earmark.api.requests import Stored
from earmark.index.audio.decode import Decoder
from earmark.index.features.chunking import split_padded_chunks
from earmark.index.features.columns import (
    CEPSTRA_COLUMN,
    CODES_COLUMN,
    EMBEDDINGS_COLUMN,
    STORED_FEATURE_COLUMNS,
)
from earmark.index.features.grid import FRAME_SAMPLES, SAMPLE_RATE, STEP_FRAMES, STEP_SAMPLES
from earmark.index.features.recording import extract_chunk_features
from earmark.index.model.weights import Model
from earmark.index.runtime.device import to_tensor
from earmark.index.sources.windows import StoredFeatures, Window, iter_window_extents, split_windows
from earmark.index.store import recordings
from earmark.index.store.snapshot import Snapshot, View

_CHUNK_SAMPLES = 1 << 21

# A chunk's `(frames * phases,)` ZCR codes, its `(frames, CEPSTRA)` MFCCs, and its sample count.
type FrameChunk = tuple[Tensor, Tensor, int]


class Origin(NamedTuple):
    """The properties of a query that its matches report."""

    channel: int | None = None
    time: datetime | None = None  # The clock time at 0 s of the query.


class AudioSource:
    """A query that is decoded on each read. `decode_errors` lists those of the latest read."""

    origin, first_step = Origin(), 0

    def __init__(self, audio: Audio) -> None:
        self._audio, self.decode_errors = audio, list[str]()

    def iter_windows(self) -> Iterator[Window]:
        """Yield the windows of samples that cover the query."""
        return split_windows(self._open_decoder())

    def iter_frames(self, model: Model, *, phases: int = 1) -> Iterator[FrameChunk]:
        """Yield the frame features of each chunk, with `phases` codes per frame."""
        for chunk in split_padded_chunks(self._open_decoder(), model.device):
            yield *extract_chunk_features(chunk, model, phases=phases), chunk.sample_count

    def _open_decoder(self) -> Decoder:
        decoder = Decoder(self._audio, SAMPLE_RATE)
        self.decode_errors = decoder.decode_errors
        return decoder


class StoredSource:
    """A query that is a span of a stored track. Its start is rounded to a step boundary."""

    def __init__(
        self, view: View, slot: int, start_sample: float = 0, end_sample: float = np.inf
    ) -> None:
        self.track, self.decode_errors = view.get_track(slot), list[str]()
        self.origin = Origin(self.track.channel, self.track.recorded_at)
        self._end_sample = int(min(end_sample, view.track_metadata["samples"][slot]))
        if start_sample >= self._end_sample:
            raise InvalidInputError(
                f"the span holds no audio: {self.track.id!r}"
                f" is {self.track.duration_seconds} s long"
            )
        last_step = (self._end_sample - 1) // STEP_SAMPLES
        self.first_step = min(round(start_sample / STEP_SAMPLES), last_step)
        self.sample_count = self._end_sample - self.first_step * STEP_SAMPLES
        # The source may be sent to a shard, so it holds only the steps that its windows read.
        self._base_step = max(0, self.first_step - 1)
        end_step = self._end_sample // STEP_SAMPLES + 3
        self._columns = {
            name: column[self._base_step * rows_per_step : end_step * rows_per_step]
            for (name, column), rows_per_step in zip(
                view.segment.get_track_columns(slot, STORED_FEATURE_COLUMNS).items(),
                (STEP_FRAMES, STEP_FRAMES, 1),
                strict=True,
            )
        }

    def iter_windows(self) -> Iterator[Window]:
        """Yield the windows of stored features that cover the span."""
        for first_step, sample_count in iter_window_extents(self.first_step, self._end_sample):
            start_row = first_step - self._base_step
            end_row = start_row - (-sample_count // STEP_SAMPLES)
            embeddings = self._columns[EMBEDDINGS_COLUMN].take(
                np.arange(start_row - 1, end_row + 2), 0, mode="clip"
            )
            frames = slice(start_row * STEP_FRAMES, end_row * STEP_FRAMES)
            codes = self._columns[CODES_COLUMN][frames].reshape(-1, STEP_FRAMES)
            cepstra = self._columns[CEPSTRA_COLUMN][frames].reshape(*codes.shape, -1)
            content = StoredFeatures(codes, cepstra, embeddings)
            yield Window(content, first_step, sample_count, is_stored=True)

    def iter_frames(self, model: Model, *, phases: int = 1) -> Iterator[FrameChunk]:
        """Yield the stored frame features of each chunk, with each code repeated `phases` times."""
        base_frame = (self.first_step - self._base_step) * STEP_FRAMES
        for start_sample in range(0, self.sample_count, _CHUNK_SAMPLES):
            sample_count = min(_CHUNK_SAMPLES, self.sample_count - start_sample)
            start_frame = base_frame + start_sample // FRAME_SAMPLES
            frames = slice(start_frame, start_frame - (-sample_count // FRAME_SAMPLES))
            yield (
                to_tensor(self._columns[CODES_COLUMN][frames].repeat(phases), model.device),
                to_tensor(self._columns[CEPSTRA_COLUMN][frames].copy(), model.device),
                sample_count,
            )


type Source = AudioSource | StoredSource


def load_stored_sources(snapshot: Snapshot, query: Stored) -> list[StoredSource]:
    """Return a source for each requested channel. `snapshot` must select only `query.id`."""
    if not snapshot.views:
        raise recordings.create_not_found_error(query.id)
    (view,) = snapshot.views
    slots = [
        slot
        for slot in view.slots.tolist()
        if query.channel in (None, view.get_track(slot).channel)
    ]
    if not slots:
        raise NotFoundError(
            f"{query.id!r} has no channel {query.channel} that is indexed separately"
        )
    start_sample = query.start_seconds * SAMPLE_RATE
    end_sample = np.inf if query.end_seconds is None else query.end_seconds * SAMPLE_RATE
    return [StoredSource(view, slot, start_sample, end_sample) for slot in slots]
