"""Trains the verifier, and fits the confidence on audio that no network was trained on."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.matching import runs, verifier
from earmark.index.matching.alignment import (
    BAND_MEAN,
    OFF_PATH_SIMILARITIES,
    PATH_MEASURE_COUNT,
    SIMILARITY,
)
from earmark.index.matching.refinement import CONTOUR_COSINE, JITTER_COSINE
from earmark.index.model.architecture import VERIFIER_LAYERS
from training.labels import Examples
from training.optimise import (
    Weights,
    create_weights,
    fit_logistic,
    fold_standardisation,
    minimise_loss,
)

_BATCH_SIZE = 256
_AGREEMENT_COLUMNS = [
    SIMILARITY,
    *range(OFF_PATH_SIMILARITIES, BAND_MEAN + 1),
    *(PATH_MEASURE_COUNT + column for column in (CONTOUR_COSINE, JITTER_COSINE)),
]
# An index may be thousands of times larger than a trial's, and so has more hard negatives.
FALSE_ALARM_COST = 12


def train_verifier(examples: Examples, *, steps: int, seed: int) -> Weights:
    """Return the verifier's weights, trained on the labels of rows."""
    torch.manual_seed(seed)
    measures, labels, row_weights = map(torch.from_numpy, examples[:3])
    is_present = measures[..., verifier.PRESENT_COLUMN] > verifier.MIN_PRESENT_FRACTION
    sampled_rows = measures[::10][is_present[::10]].float()
    mean, deviation = sampled_rows.mean(0), sampled_rows.std(0)
    deviation[deviation == 0] = 1  # In a small sample, a flag may be constant.
    weights = create_weights(VERIFIER_LAYERS)
    # Batches of paths of similar length need little padding.
    row_counts = (is_present * torch.arange(1, is_present.shape[1] + 1)).amax(1)
    order = row_counts.argsort(stable=True)
    # Without noise on the other measures, the network memorises recordings by their levels.
    noise_scale = deviation * torch.full_like(deviation, 0.2).index_fill(
        0, torch.tensor(_AGREEMENT_COLUMNS), 0.03
    )
    noise_scale[verifier.PRESENT_COLUMN] = 0

    def compute_loss() -> Tensor:
        first_index = int(torch.randint(-len(order) // 8, len(order), ()))
        paths = order[
            (first_index + torch.randint(len(order) // 8, (_BATCH_SIZE,))).remainder(len(order))
        ]
        row_count = int(row_counts[paths].max())
        noise = noise_scale * torch.randn(_BATCH_SIZE, 1, len(mean))
        folded = fold_standardisation(weights, "verifier.input", mean, deviation)
        logits = verifier.compute_row_logits(measures[paths, :row_count] + noise, folded)
        # Long paths count for more than short ones, but not in proportion.
        mask = is_present[paths, :row_count]
        loss_weights = (
            row_weights[paths, :row_count] * mask / mask.sum(1, keepdim=True).clamp(min=1).sqrt()
        )
        losses = F.binary_cross_entropy_with_logits(
            logits, labels[paths, :row_count].float(), reduction="none"
        )
        return (losses * loss_weights).sum() / loss_weights.sum().clamp(min=1e-6)

    trained = minimise_loss(compute_loss, weights, steps=steps, rate=4e-3)
    return fold_standardisation(trained, "verifier.input", mean, deviation)


@torch.no_grad()
def label_runs(examples: Examples, weights: Weights) -> tuple[Tensor, ...]:
    """Return the `(runs, EVIDENCE_COUNT)` evidence, and `(runs,)` labels, weights and paths."""
    parts = []
    for first_index in range(0, len(examples.labels), 1024):
        measures = examples.measures[first_index : first_index + 1024].astype(np.float32)
        logits = verifier.compute_row_logits(torch.from_numpy(measures), weights)
        bounds, evidence, _ = runs.find_runs(measures, logits.numpy())
        paths, rows = first_index + bounds[:, 0], np.arange(measures.shape[1])
        is_inside = (bounds[:, 1:2] <= rows) & (rows < bounds[:, 2:])
        copy_fractions, weight = (
            column[paths].mean(1, np.float32, where=is_inside) for column in examples[1:3]
        )
        parts.append((evidence, copy_fractions > 0.3, weight**2, paths))
    return tuple(torch.from_numpy(np.concatenate(field)) for field in zip(*parts, strict=True))


def fit_confidence(examples: Examples, weights: Weights) -> Tensor:
    """Return the `(EVIDENCE_COUNT,)` coefficients that map a run's evidence to a logit."""
    evidence, is_copy, weight, _ = label_runs(examples, weights)
    return fit_logistic(evidence, is_copy, weight * torch.where(is_copy, 1, FALSE_ALARM_COST))
