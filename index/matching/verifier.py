"""A small network that reads how well a path agrees, row by row.

It sees measures of agreement and of degradation, never the sound itself or the rest of the index.
So a clean query must agree better than a degraded one, and no other recording changes a logit.
"""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.kernels.layers import convolve
from earmark.index.matching.alignment import PATH_MEASURE_COUNT, Paths
from earmark.index.matching.refinement import PRESENT_FRACTION, Refinement
from earmark.index.matching.similarity import Floats
from earmark.index.model.architecture import ROW_MEASURE_COUNT
from earmark.index.model.weights import Model
from earmark.index.runtime.stages import pad_length

PRESENT_COLUMN = PATH_MEASURE_COUNT + PRESENT_FRACTION
STORED_QUERY_COLUMN = ROW_MEASURE_COUNT - 1
# A row with less of its audio inside the window has no valid logit.
MIN_PRESENT_FRACTION = 0.45


def join_measures(
    paths: Paths, refinement: Refinement, model: Model, *, is_stored_query: bool
) -> Floats:
    """Return `(paths, rows, measures)`. A stored query has a different scale of similarity."""
    row_count = min(pad_length(int(paths.row_counts.max()), model.device), paths.positions.shape[1])
    parts = paths.measures[:, :row_count], refinement.measures[:, :row_count]
    flags = np.full((len(paths.measures), row_count, 1), is_stored_query, np.float32)
    return np.concatenate([*parts, flags], 2)


def verify_rows(measures: Tensor, model: Model) -> Tensor:
    """The stage that runs `compute_row_logits`."""
    return compute_row_logits(measures, model.tensors)


def compute_row_logits(measures: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """Return the `(paths, rows)` log-odds that each row is a copy. Absent rows affect no other."""
    mask = (measures[..., PRESENT_COLUMN, None] > MIN_PRESENT_FRACTION).float()
    hidden = convolve(measures, weights, "verifier.input").relu() * mask
    for name, dilation in ("verifier.near", 1), ("verifier.far", 3):
        radius = dilation * (weights[f"{name}.weight"].shape[1] // hidden.shape[2] // 2)
        context = convolve(F.pad(hidden, (0, 0, radius, radius)), weights, name, dilation=dilation)
        hidden = hidden.addcmul(context.relu(), mask)
    row_count = mask.sum(1, keepdim=True).clamp(min=1)
    pooled = [
        hidden.sum(1, keepdim=True) / row_count,
        hidden.amax(1, keepdim=True),
        row_count.log(),
    ]
    summary = convolve(torch.cat(pooled, 2), weights, "verifier.path")
    hidden = (convolve(hidden, weights, "verifier.row") + summary).relu()
    return convolve(hidden, weights, "verifier.output")[..., 0]
