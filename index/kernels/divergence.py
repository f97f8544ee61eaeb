"""MFCC autocorrelation matrices and the K-L distance (retrieval paper, section 3.3)."""

from typing import NamedTuple

import torch
from torch import Tensor

# Added to a diagonal before inverting: tones and silence give singular matrices.
RIDGE = 0.02
# Added to each variance, in the MFCCs' stored units, for the same reason.
VARIANCE_FLOOR = 0.25


class Gaussian(NamedTuple):
    """The distribution of `m` features, in the form that the index stores."""

    mean: Tensor  # (..., m)
    deviation: Tensor  # (..., m)
    autocorrelation: Tensor  # (..., m, m), of the standardised features


def compute_moments(features: Tensor, mask: Tensor) -> Tensor:
    """Sum the outer products of `(..., frames, m)` features, each prefixed with a 1.

    Only frames in the `(..., frames)` mask count. The `(..., m + 1, m + 1)` result also holds the
    count and the sums, and is additive over chunks of frames.
    """
    weights = mask.unsqueeze(-1).to(features.dtype)
    extended = torch.cat([weights, features * weights], -1)
    return extended.mT @ extended


def compute_gaussian(moments: Tensor) -> Gaussian:
    """Return eq. 5, C = XX'/N of standardised features, from `(..., m + 1, m + 1)` moments."""
    averages = moments / moments[..., :1, :1].clamp(min=1)
    mean = averages[..., 0, 1:]
    covariance = averages[..., 1:, 1:] - _compute_outer_product(mean)
    deviation = (covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0) + VARIANCE_FLOOR).sqrt()
    return Gaussian(mean, deviation, covariance / _compute_outer_product(deviation))


class KlTerms(NamedTuple):
    """A Gaussian as two vectors, such that K-L distances are dot products."""

    natural: Tensor  # (..., k) natural parameters
    expectation: Tensor  # (..., k) expectation parameters


def compute_kl_terms(gaussian: Gaussian, *, standardised: bool) -> KlTerms:
    """Prepare `(...)` Gaussians of `m` features for `compute_kl_distance`.

    If `standardised`, the means and deviations are ignored, and each term is `(..., m * m)`.
    Otherwise it is `(..., m * m + m + 1)`.
    """
    mean, deviation, matrix = gaussian
    feature_count = matrix.shape[-1]
    matrix = matrix + RIDGE * torch.eye(feature_count, dtype=matrix.dtype, device=matrix.device)
    if standardised:
        return KlTerms(torch.linalg.inv_ex(matrix)[0].flatten(-2), matrix.flatten(-2))
    matrix = matrix * _compute_outer_product(deviation)
    inverse = torch.linalg.inv_ex(matrix)[0]
    weighted_mean = (inverse @ mean.unsqueeze(-1)).squeeze(-1)
    constant = (weighted_mean * mean).sum(-1, keepdim=True)
    return KlTerms(
        torch.cat([inverse.flatten(-2), -2 * weighted_mean, constant], -1),
        torch.cat(
            [(matrix + _compute_outer_product(mean)).flatten(-2), mean, torch.ones_like(constant)],
            -1,
        ),
    )


def compute_kl_distance(first: KlTerms, second: KlTerms) -> Tensor:
    """Return the `(..., a, b)` distances of eq. 6 between `(..., a, k)` and `(..., b, k)` terms.

    The paper prints a minus between the inverses of the mean term; the symmetric K-L has a plus.
    """
    feature_count = int(first.natural.shape[-1] ** 0.5)
    products = first.natural @ second.expectation.mT + first.expectation @ second.natural.mT
    return (products / 2 - feature_count).clamp(min=0)


def _compute_outer_product(vectors: Tensor) -> Tensor:
    """Return the `(..., m, m)` outer product of each of `(..., m)` vectors with itself."""
    return vectors.unsqueeze(-1) * vectors.unsqueeze(-2)
