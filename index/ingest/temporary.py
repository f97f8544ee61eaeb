"""A snapshot of some audio that belongs to no index."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from earmark.api.audio import as_audio
from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.ingest.worker import write_batch
from earmark.index.model.runner import ModelRunner
from earmark.index.store.segment import Segment
from earmark.index.store.snapshot import TRACK_METADATA_DTYPE, Snapshot, View


def create_temporary_snapshot(recordings: Sequence[Samples], models: ModelRunner) -> Snapshot:
    """Analyse non-empty `recordings`. Each one's track has its index, which is also its id."""
    audios = [as_audio(samples, SAMPLE_RATE) for samples in recordings]
    with tempfile.TemporaryDirectory(prefix="earmark-") as directory:
        file, _ = write_batch(audios, Path(directory), models, False)
        assert file
        segment = Segment(Path(directory), file, models.primary_model.device)
    metadata = np.zeros(len(recordings), TRACK_METADATA_DTYPE)
    metadata["samples"] = [len(samples) for samples in recordings]
    ids = [str(index) for index in range(len(recordings))]
    return Snapshot([View(segment, 0, ids, metadata, metadata["samples"] > 0)])
