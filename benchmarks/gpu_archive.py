"""A synthetic index of any size for the GPU benchmark, which has no corpus."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from earmark.api.audio import Audio, as_audio
from earmark.api.requests import DEFAULT_COLLECTION, Method, NewRecording, SearchOptions
from earmark.api.results import SearchResult
from earmark.index.audio.decode import Samples
from earmark.index.backend.local import LocalBackend, create_two_stage_batcher
from earmark.index.features import recording
from earmark.index.features.columns import EMBEDDINGS_COLUMN
from earmark.index.features.embeddings import CODE_BYTES
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.matching.searcher import WindowSearcher
from earmark.index.model.runner import ModelRunner
from earmark.index.model.weights import Model, read_default_model
from earmark.index.queries import search
from earmark.index.sources.readers import AudioSource
from earmark.index.store.directory import Store
from earmark.index.store.recordings import WrittenRecording
from earmark.index.store.segment import Columns, SegmentWriter
from examples import sounds

_SECONDS, _SEGMENT_HOURS = 60, 100


class SyntheticIndex:
    """Twelve synthesised recordings and `hours` of filler, searched on `device`."""

    def __init__(self, directory: Path, device: torch.device, hours: float) -> None:
        self.models, self.store = (
            ModelRunner(read_default_model(), device),
            Store(directory, device, create=True),
        )
        self.recordings = [sounds.synthesise_music(index, _SECONDS) for index in range(4)]
        self.recordings += [
            sounds.synthesise_voice(index, _SECONDS, pitch=100 + 15 * index) for index in range(8)
        ]
        self._commit(
            "sound",
            [extract_columns(samples, self.models.primary_model) for samples in self.recordings],
        )
        filler = [
            extract_columns(samples[::-1].copy(), self.models.primary_model)
            for samples in self.recordings
        ]
        rng, count = np.random.default_rng(0), round(hours * 3600 / _SECONDS)
        for first_index in range(0, count, size := _SEGMENT_HOURS * 3600 // _SECONDS):
            indices = range(first_index, min(count, first_index + size))
            self._commit(
                str(first_index),
                (_shuffle_codes(filler[index % len(filler)], rng) for index in indices),
            )
        searcher, batcher = WindowSearcher(self.models), create_two_stage_batcher(self.models)
        self.backend = LocalBackend(self.store.get_snapshot(), searcher, batcher)

    def search(self, clips: Sequence[Audio], method: Method) -> list[SearchResult]:
        """Search for `clips` in one batch."""
        return search.search_queries(
            self.backend, [[AudioSource(clip)] for clip in clips], SearchOptions(method=method)
        )

    def cut_clips(self) -> list[Audio]:
        """Return a noisy 5 s clip of each synthesised recording."""
        excerpts = (samples[9 * SAMPLE_RATE : 14 * SAMPLE_RATE] for samples in self.recordings)
        return [as_audio(sounds.add_noise(excerpt, 25), SAMPLE_RATE) for excerpt in excerpts]

    def _commit(self, name: str, recordings: Iterable[list[Columns]]) -> None:
        with contextlib.closing(SegmentWriter(self.store.segment_directory)) as writer:
            slots = [writer.add(chunks) for chunks in recordings]
            file = writer.finish()
        rows = [
            (
                NewRecording(f"{name}/{slot}", Audio(b"")),
                WrittenRecording({0: slot}, _SECONDS * SAMPLE_RATE, ""),
            )
            for slot in slots
        ]
        self.store.commit(
            self.store.read(DEFAULT_COLLECTION, lambda _, collection_id: collection_id), file, rows
        )


def extract_columns(samples: Samples, model: Model) -> list[Columns]:
    """Return the stored columns of each chunk of 1-D `samples`, on the host."""
    chunks = recording.extract_columns([samples], model)
    return [{name: column.cpu().numpy() for name, column in chunk.items()} for chunk in chunks]


def _shuffle_codes(chunks: list[Columns], rng: np.random.Generator) -> list[Columns]:
    """Shuffle the codes' bytes, so that no two recordings are near each other."""
    order = [*rng.permutation(CODE_BYTES), *range(CODE_BYTES, CODE_BYTES + 3)]
    return [
        {
            name: column[:, order] if name == EMBEDDINGS_COLUMN else column
            for name, column in chunk.items()
        }
        for chunk in chunks
    ]
