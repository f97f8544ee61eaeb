"""Frame alignment: the cross-correlation of a query's features with references, by lag."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_TREND_RADIUS_FRAMES = 12
# Added to a squared norm, so that silence has a cosine of 0.
_MIN_ENERGY = 1e-3


def compute_contours(features: Tensor, mask: Tensor) -> Tensor:
    """Subtract from `(..., frames, m)` features their mean over the surrounding 0.4 s.

    A channel adds a constant to cepstra, which this removes. Frames outside the `(..., frames)`
    mask are excluded from the means, and are zero in the result.
    """
    weights = mask.unsqueeze(-1).float()
    masked = features * weights
    scales = weights / _compute_moving_sum(weights).clamp(min=1)
    return masked - _compute_moving_sum(masked) * scales


def _compute_moving_sum(values: Tensor) -> Tensor:
    """Sum `(..., frames, m)` values over `_TREND_RADIUS_FRAMES` on each side of each frame."""
    width = 2 * _TREND_RADIUS_FRAMES + 1
    totals = F.pad(values, (0, 0, _TREND_RADIUS_FRAMES + 1, _TREND_RADIUS_FRAMES)).cumsum(-2)
    return totals[..., width:, :] - totals[..., :-width, :]


def compute_moving_average(features: Tensor, *, radius_frames: int) -> Tensor:
    """Average `(frames, m)` features over `radius_frames` on each side, or up to either end."""
    width = 2 * radius_frames + 1
    return F.avg_pool1d(features.T, width, 1, radius_frames, count_include_pad=False).T


class LagBank(NamedTuple):
    """A query at several lags, such that one matrix product correlates references with them all."""

    features: Tensor  # (lags, rows * m) weighted, and divided by the query's norm at that lag
    mask: Tensor  # (lags, rows) 1 where the query has a frame, else 0
    weights: Tensor  # (m,) of each feature in the inner product


def build_lag_bank(
    query: Tensor,
    mask: Tensor,
    *,
    max_lag: int,
    lag_stride: int = 1,
    row_stride: int = 1,
    weights: Tensor | None = None,
) -> LagBank:
    """Delay a `(frames, m)` query by every `lag_stride`-th lag from 0 to `max_lag` frames.

    Only frames in the `(frames,)` mask count. Rows are every `row_stride`-th of `frames + max_lag`.
    The `(m,)` `weights` of the features default to 1.
    """
    lags = torch.arange(0, max_lag + 1, lag_stride, device=query.device)
    rows = torch.arange(0, len(query) + max_lag, row_stride, device=query.device)
    indices = (rows + max_lag - lags[:, None]).flatten()
    weights = torch.ones_like(query[0]) if weights is None else weights
    padded = F.pad(query * mask[:, None], (0, 0, max_lag, max_lag))
    features = (padded * weights).index_select(0, indices).view(len(lags), -1)
    energies = (padded.square() @ weights).index_select(0, indices).view(len(lags), -1).sum(1)
    row_mask = F.pad(mask.float(), (max_lag, max_lag)).index_select(0, indices).view(len(lags), -1)
    return LagBank(features.mul_((energies[:, None] + _MIN_ENERGY).rsqrt()), row_mask, weights)


def correlate_lags(bank: LagBank, references: Tensor) -> Tensor:
    """Return the `(n, lags)` cosines of `(n, rows, m)` references with the query at each lag."""
    energies = references.square() @ bank.weights @ bank.mask.T
    return (references.flatten(1) @ bank.features.T).mul_(energies.add_(_MIN_ENERGY).rsqrt_())


def correlate_sections(query: Tensor, mask: Tensor, references: Tensor, count: int) -> Tensor:
    """Return `(n, count)` cosines of a `(frames, m)` query and aligned `(n, frames, m)` references.

    Only frames in the `(frames,)` mask count. Sections hold equal fractions of the query's energy.
    """
    energies = query.square().sum(-1) * mask
    fractions = (energies.cumsum(0) - energies / 2) / (energies.sum() + _MIN_ENERGY)
    indices = (count * fractions).long().clamp_(max=count - 1)
    sections = (
        (indices[:, None] == torch.arange(count, device=query.device)) & mask[:, None]
    ).float()
    squared_norms = (references.square().sum(-1) @ sections) * (energies @ sections)
    return (references * query).sum(-1) @ sections * (squared_norms + _MIN_ENERGY).rsqrt()


def find_peaks(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(n,)` maxima of `(n, k)` scores, and their parabolically interpolated indices."""
    maxima, indices = scores.max(-1)
    neighbours = indices[:, None] + torch.arange(-1, 2, 2, device=scores.device)
    before, after = scores.gather(1, neighbours.clamp(0, scores.shape[1] - 1)).unbind(-1)
    return maxima, indices + (after - before) / (2 * (2 * maxima - before - after) + 1e-9)
