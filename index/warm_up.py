"""Compiles the matcher's loops, or loads them from their cache, before a search needs them."""

import functools
import logging

import numpy as np
import torch

from earmark.api.errors import StorageError
from earmark.index.features.grid import SAMPLE_RATE, STEP_SAMPLES
from earmark.index.ingest.temporary import create_temporary_snapshot
from earmark.index.matching import pipeline
from earmark.index.matching.retrieval import MAX_EXACT_ROWS
from earmark.index.model.runner import ModelRunner
from earmark.index.model.weights import read_default_model
from earmark.index.sources.windows import split_windows

logger = logging.getLogger(__name__)


@functools.cache
@torch.inference_mode()
def compile_matcher() -> None:
    """Search a synthetic recording that is too long for an exact scan, so every stage runs."""
    pitches_hz = np.random.default_rng(0).uniform(200, 2000, 16).repeat(SAMPLE_RATE // 8)
    clip = np.sin(2 * np.pi * pitches_hz.cumsum() / SAMPLE_RATE).astype(np.float32)
    recording = np.pad(np.tile(clip, 2), (0, MAX_EXACT_ROWS * STEP_SAMPLES))
    model_runner = ModelRunner(read_default_model(), torch.device("cpu"))
    try:
        snapshot = create_temporary_snapshot([recording], model_runner)
    except (OSError, StorageError) as error:
        logger.warning("the matcher will be compiled at the first search: %s", error)
        return
    (window,) = split_windows([clip])
    model = model_runner.primary_model
    pipeline.search_windows(snapshot, pipeline.CANDIDATE_LIMIT, 0, model, [window])
    pipeline.scan_window(snapshot, snapshot.views[0].slots, window, 0, model)
