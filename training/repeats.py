"""Trains the network that distinguishes a second occurrence from a self-similar match."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from earmark.index.features.grid import STEP_SAMPLES
from earmark.index.matching import pipeline, repeats
from earmark.index.matching.spans import Span
from earmark.index.model.architecture import REPEATS_LAYERS
from earmark.index.model.weights import Model
from training.labels import align_waveforms, batch_queries
from training.optimise import Weights, create_weights, fold_standardisation, minimise_loss
from training.trials import Entry, Trial, index_entries

_BATCH_SIZE = 512
# Waveforms that correlate less than the first are other audio; more than the second, the same.
_MAX_OTHER_CORRELATION, _MIN_SAME_CORRELATION = 0.7, 0.95
_SELF_SIMILAR, _EXACT_OCCURRENCE, _DEGRADED_OCCURRENCE = range(3)
# The loss weight of each class. Self-similar matches far outnumber second occurrences.
_CLASS_WEIGHTS = 30.0, 5.0, 1.0


def collect_pairs(trial: Trial, model: Model) -> NDArray[np.float32]:
    """Return `(pairs, 1 + measures)`: the class of each pair of spans, then its measures."""
    snapshot, rows = index_entries(trial.entries, model), []
    queries = [
        query
        for query in trial.queries
        if trial.entries[query.entry_index].audio_class in ("music", "show")
    ]
    for indices, batch in batch_queries(
        dataclasses.replace(trial, queries=queries), snapshot, model
    ):
        measured = pipeline.measure_windows(snapshot, batch, 2 * pipeline.CANDIDATE_LIMIT)
        for index, result in zip(
            indices, pipeline.decide_windows(snapshot, batch, measured, 0.3), strict=True
        ):
            entry = trial.entries[track := queries[index].entry_index]
            spans = [
                span for span in result.spans if span.track_index == track and span.confidence > 0.3
            ]
            for best, span in repeats.find_pairs(spans):
                if (label := _classify_pair(entry, best, span)) is not None:
                    rows.append(np.r_[label, repeats.measure_pair(snapshot, best, span)])
    return np.array(rows, np.float32).reshape(-1, 1 + REPEATS_LAYERS["repeats.input"][0])


def train_repeats(rows: Tensor, *, steps: int, seed: int) -> Weights:
    """Train on the `(pairs, 1 + measures)` rows of `collect_pairs`."""
    torch.manual_seed(seed)
    classes, measures = rows[:, 0].long(), rows[:, 1:]
    mean, deviation = measures.mean(0), measures.std(0) + 1e-3
    standardised, class_weights, weights = (
        (measures - mean) / deviation,
        torch.tensor(_CLASS_WEIGHTS),
        create_weights(REPEATS_LAYERS),
    )

    def compute_loss() -> Tensor:
        indices = torch.randint(len(rows), (_BATCH_SIZE,))
        noisy = standardised[indices] + 0.4 * torch.randn(_BATCH_SIZE, len(mean))
        logits = repeats.compute_occurrence_logits(noisy, weights)
        return F.binary_cross_entropy_with_logits(
            logits, (classes[indices] != _SELF_SIMILAR).float(), class_weights[classes[indices]]
        )

    return fold_standardisation(
        minimise_loss(compute_loss, weights, steps=steps, rate=2e-3),
        "repeats.input",
        mean,
        deviation,
    )


def _classify_pair(entry: Entry, best: Span, span: Span) -> int | None:
    """Compare the two spans' clean waveforms. A loop that repeats exactly has no class."""
    first_sample, end_sample = (
        int(step * STEP_SAMPLES) for step in (span.start_step + 2, span.end_step - 2)
    )
    if end_sample - first_sample < STEP_SAMPLES:
        return None
    start_sample = (best.map_query_step(span.query_start_step) + 2) * STEP_SAMPLES
    left, right = align_waveforms(
        entry.samples, entry.samples[first_sample:end_sample], start_sample
    )
    correlation = left @ right / (np.sqrt((left @ left) * (right @ right)) + 1e-12)
    if entry.audio_class == "show" and correlation > _MIN_SAME_CORRELATION:
        return _DEGRADED_OCCURRENCE if entry.is_degraded else _EXACT_OCCURRENCE
    return (
        _SELF_SIMILAR
        if entry.audio_class == "music" and correlation < _MAX_OTHER_CORRELATION
        else None
    )
