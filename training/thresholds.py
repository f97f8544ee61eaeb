"""Fits the ZCR bin edges and the two-stage method's thresholds."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from earmark.api.audio import as_audio
from earmark.index.features import frames
from earmark.index.features.chunking import split_padded_chunks
from earmark.index.features.grid import FRAME_SAMPLES, SAMPLE_RATE
from earmark.index.kernels import zcr
from earmark.index.model.weights import Model
from earmark.index.sources.readers import AudioSource
from earmark.index.two_stage.candidates import find_candidates
from earmark.index.two_stage.clip import read_clip
from earmark.index.two_stage.search import verify_candidates
from training import effects
from training.config import Config
from training.optimise import Weights, fit_logistic
from training.recordings import Recording
from training.trials import Library, index_entries

# The fraction of true windows, at an SNR of 18 to 35 dB, that the histogram threshold may reject.
_MAX_MISS_FRACTION = 0.01
# Of one query, for the two-stage decision.
_MAX_NEGATIVES = 8


def fit_edges(recordings: Sequence[Recording], model: Model) -> Tensor:
    """Return `(ORDERS, levels - 1)` quantiles of the rates, so that the bins fill evenly."""
    rates = []
    for audio_class in "speech", "music":
        class_rates = torch.cat(
            [
                _compute_non_silent_rates(padded, model)
                for recording in recordings
                if recording.audio_class == audio_class
                for padded, _ in split_padded_chunks([recording.samples], model.device)
            ]
        )
        rates.append(class_rates[torch.linspace(0, len(class_rates) - 1, 100_000).long()].float())
    edges = torch.full((zcr.ORDERS, max(zcr.LEVELS) - 1), torch.inf)
    for order, levels in enumerate(zcr.LEVELS):
        edges[order, : levels - 1] = torch.cat(rates)[:, order].quantile(
            torch.arange(1, levels) / levels
        )
    return edges


def fit_two_stage(
    recordings: Sequence[Recording], model: Model, config: Config, seed: int
) -> Weights:
    """Fit the histogram threshold and the decision weights on noisy excerpts of `recordings`."""
    rng = np.random.default_rng(seed)
    low_threshold_model = Model(
        model.settings, {**model.tensors, "two_stage.threshold": torch.tensor([0.5, 0])}
    )
    copy_similarities, examples = [], []
    for _ in range(config.two_stage_library_count):
        library = Library(rng, recordings, config.trial)
        snapshot = index_entries(library.entries, low_threshold_model)
        for _ in range(config.two_stage_query_count):
            query = library.cut_excerpt(np.exp(rng.uniform(np.log(1), np.log(12))))
            white_noise = rng.standard_normal(len(query.samples), np.float32)
            noisy = effects.mix_at_snr(query.samples, white_noise, rng.uniform(18, 35))
            clip = read_clip(AudioSource(as_audio(noisy, SAMPLE_RATE)), low_threshold_model)
            if not (clip.probes and query.is_copied.any()):
                continue
            (candidates,) = find_candidates(snapshot, low_threshold_model, [clip])
            if not len(candidates.track_index):
                continue
            first_frames, evidence = verify_candidates(snapshot, clip, candidates)
            in_source = candidates.track_index == query.entry_index
            is_copy = in_source & ((first_frames - query.source_times[0] / FRAME_SAMPLES).abs() < 3)
            # Other offsets in the source may be repeats, so they are not negative examples.
            negatives = (~in_source).nonzero()[:, 0]
            hardest = negatives[evidence[negatives, 0].argsort(descending=True)[:_MAX_NEGATIVES]]
            positives = is_copy.nonzero()[:, 0]
            positive = positives[candidates.similarity[positives].argsort(descending=True)[:1]]
            selected = torch.cat([positive, hardest])
            examples.append((evidence[selected], is_copy[selected]))
            if len(positive) and not library.entries[query.entry_index].is_degraded:
                frame_count = float(clip.is_sound.sum())
                copy_similarities.append((frame_count, float(candidates.similarity[positive])))
    evidence, is_copy = map(torch.cat, zip(*examples, strict=True))
    return {
        "two_stage.threshold": _fit_lower_envelope(*torch.tensor(copy_similarities).T),
        "two_stage.decision": fit_logistic(evidence, is_copy, torch.where(is_copy, 1, 3)),
    }


def _fit_lower_envelope(frame_counts: Tensor, similarities: Tensor) -> Tensor:
    """Fit `level - slack / sqrt(frame_count)` to a low quantile of the similarities.

    Both arguments are `(examples,)`. Returns the `(2,)` level and slack.
    """
    slacks = torch.linspace(0, 4, 41)[:, None]
    levels = (similarities + slacks / frame_counts.sqrt()).quantile(
        _MAX_MISS_FRACTION, 1, keepdim=True
    )
    residuals = similarities - (levels - slacks / frame_counts.sqrt())
    best_index = (residuals * (_MAX_MISS_FRACTION - (residuals < 0).float())).sum(1).argmin()
    return torch.cat([levels[best_index], slacks[best_index]])


def _compute_non_silent_rates(padded: Tensor, model: Model) -> Tensor:
    """Return the `(frames, ORDERS)` crossing rates of 1-D `padded` samples, less silent frames."""
    codes = frames.extract_frame_features(padded, model)[0]
    return frames.compute_crossing_rates(padded, model)[frames.is_non_silent_code(codes)]
