"""Principal component analysis (clustering paper, eq. 1 to 3)."""

import torch
from torch import Tensor


def compute_pca(points: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `(..., n, m)` points onto all their principal axes, by decreasing variance.

    Also returns the `(..., m)` variances along the axes. Each axis is oriented so that its
    largest weight is positive.
    """
    centred = points - points.mean(-2, keepdim=True)
    variances, axes = torch.linalg.eigh(centred.mT @ centred / points.shape[-2])
    axes = axes * axes.gather(-2, axes.abs().argmax(-2, keepdim=True)).sign()
    return centred @ axes.flip(-1), variances.flip(-1).clamp(min=0)
