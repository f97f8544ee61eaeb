"""Analyses tracks into a segment, in order: long ones as they are decoded, short ones together."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from earmark.index.audio.decode import Decoder, Samples
from earmark.index.features.chunking import CHUNK_BLOCKS
from earmark.index.features.grid import BLOCK_SAMPLES
from earmark.index.features.packing import count_packed_blocks
from earmark.index.features.recording import Columns, extract_columns, extract_columns_batch
from earmark.index.model.runner import ModelRunner
from earmark.index.model.weights import Model
from earmark.index.store import segment
from earmark.index.store.segment import SegmentWriter


class TrackWriter:
    """Extracts the features of tracks, and appends them to `writer`."""

    def __init__(self, writer: SegmentWriter, models: ModelRunner) -> None:
        self._writer, self._models = writer, models
        self._max_blocks = CHUNK_BLOCKS[models.primary_model.device.type]
        self._pending, self._pending_blocks = list[Samples](), 0

    def add(self, create_decoder: Callable[[], Decoder]) -> tuple[int, Decoder]:
        """Return the track's slot and its finished decoder. A failed track takes no slot."""
        return self._models.run(functools.partial(self._add_track, create_decoder))

    def flush(self) -> None:
        """Analyse and append the short tracks that are pending."""
        if self._pending:
            for columns in self._models.run_batch(extract_columns_batch, self._pending):
                self._writer.add([_to_arrays(columns)])
        self._pending, self._pending_blocks = [], 0

    def _add_track(
        self, create_decoder: Callable[[], Decoder], model: Model
    ) -> tuple[int, Decoder]:
        chunks, head = iter(decoder := create_decoder()), []
        for chunk in chunks:
            head.append(chunk)
            if decoder.sample_count > self._max_blocks * BLOCK_SAMPLES:
                self.flush()
                column_chunks = extract_columns(itertools.chain(head, chunks), model)
                return self._writer.add(map(_to_arrays, column_chunks)), decoder
        block_count = count_packed_blocks(decoder.sample_count)
        if self._pending_blocks + block_count > self._max_blocks:
            self.flush()
        self._pending.append(np.concatenate(head))
        self._pending_blocks += block_count
        return self._writer.slot_count + len(self._pending) - 1, decoder


def _to_arrays(columns: Columns) -> segment.Columns:
    return {name: column.numpy() for name, column in columns.items()}
