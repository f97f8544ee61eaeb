"""Corrections of mean-shift's result: the clustering paper's two, and two for vectors."""

import torch
from torch import Tensor

from earmark.api.requests import Progress
from earmark.index.kernels.budget import split_by_budget
from earmark.index.kernels.landmarks import sample_evenly
from earmark.index.kernels.mean_shift import (
    compute_group_means,
    find_nearest_neighbours,
    label_components,
    label_modes,
)

BETA = 1.5
# The paper's DT is in units that it doesn't state. Ours is this many bandwidths, squared.
MAX_MERGE_DISTANCE = 2.0
_MAX_TAIL_MODE_SIZE, _MIN_RADIUS_CLUSTER_SIZE = 3, 20
# A cluster's tail ends this many standard deviations of one coordinate beyond its median radius.
_TAIL_DEVIATIONS = 3.5
_RADIUS_SAMPLE_SIZE = 10_000
# Of an isotropic Gaussian's radii, this quantile is under 1 + this / sqrt(dimensions) medians.
_ISOTROPY_QUANTILE, _MAX_ISOTROPIC_EXCESS = 0.9, 1.25
_MAX_REASSIGNED_CLUSTERS = 256


def merge_neighbours(modes: Tensor) -> Tensor:
    """Eq. 10 to 12: return the `(k,)` merged labels of `(k, m)` modes, in units of the bandwidth.

    A cluster joins its nearest neighbour if they are within DT, and within β of the closest
    pair that has the same first or second member. Dividing by the dimension cancels on both sides.
    """
    indices = torch.arange(len(modes), device=modes.device)
    if len(modes) < 2:
        return indices
    distance, nearest = find_nearest_neighbours(modes.double(), modes.double(), 1)
    squared = distance.square()
    closest = torch.full_like(squared, torch.inf).scatter_reduce_(0, nearest, squared, "amin")
    merged = (squared < BETA * closest[nearest]) & (distance < MAX_MERGE_DISTANCE)
    return label_components(len(modes), indices[merged], nearest[merged])


def pool_singletons(labels: Tensor) -> Tensor:
    """Section 2.3: label -1 each of the `(n,)` points that is alone in its cluster."""
    return labels.masked_fill(labels.bincount()[labels] == 1, -1)


def absorb_tail_modes(
    points: Tensor, modes: Tensor, labels: Tensor, progress: Progress
) -> tuple[Tensor, Tensor]:
    """Merge tiny clusters into the nearest cluster, if they are within a cluster's usual radius.

    In many dimensions, a point in the tail of a cluster is a mode of its own kernel. Takes and
    returns `(k, m)` modes and the `(n,)` labels of `(n, m)` points. Outliers keep their clusters.
    """
    sizes = labels.bincount()
    is_tiny = sizes <= _MAX_TAIL_MODE_SIZE
    indices = (sizes[labels] >= _MIN_RADIUS_CLUSTER_SIZE).nonzero()[:, 0]
    if not (len(indices) and is_tiny.any()):
        return modes, labels
    indices = sample_evenly(indices, _RADIUS_SAMPLE_SIZE)
    median_radius = float((points[indices] - modes[labels[indices]]).norm(dim=1).median())
    max_distance = median_radius * (1 + _TAIL_DEVIATIONS / points.shape[1] ** 0.5)
    new_modes, tiny_modes = modes[~is_tiny], modes[is_tiny]
    distances, tiny_labels = find_nearest_neighbours(tiny_modes.double(), new_modes.double(), 0)
    if (is_distant := distances > max_distance).any():  # They may be one sparse cluster.
        distant_labels = label_modes(tiny_modes[is_distant], progress, max_distance=max_distance)
        tiny_labels[is_distant] = len(new_modes) + distant_labels
        distant_modes = compute_group_means(tiny_modes[is_distant], distant_labels)
        new_modes = torch.cat([new_modes, distant_modes])
    mode_labels = (~is_tiny).cumsum(0) - 1
    mode_labels[is_tiny] = tiny_labels
    return new_modes, mode_labels[labels]


def reassign_boundary_points(points: Tensor, modes: Tensor, labels: Tensor) -> Tensor:
    """Return the most probable `(n,)` labels of `(n, m)` points, if the clusters are isotropic.

    Smoothing moves the valley between two clusters towards the smaller. For Gaussians of one
    variance, the posterior gives the unbiased boundary. Other shapes keep their labels.
    """
    sizes, dimension_count = labels.bincount(), points.shape[1]
    cluster_indices = (sizes >= _MIN_RADIUS_CLUSTER_SIZE).nonzero()[:, 0]
    if not 1 < len(cluster_indices) <= _MAX_REASSIGNED_CLUSTERS:
        return labels
    is_eligible = sizes[labels] >= _MIN_RADIUS_CLUSTER_SIZE
    sample = sample_evenly(is_eligible.nonzero()[:, 0], _RADIUS_SAMPLE_SIZE)
    radii = (points[sample] - modes[labels[sample]]).norm(dim=1)
    max_radius = radii.median() * (1 + _MAX_ISOTROPIC_EXCESS / dimension_count**0.5)
    if radii.quantile(_ISOTROPY_QUANTILE) >= max_radius:
        return labels
    variance = radii.square().mean() / dimension_count
    biases = 2 * variance * sizes[cluster_indices].log()
    centres, new_labels = modes[cluster_indices], torch.empty_like(labels)
    for part in split_by_budget(len(points), item_bytes=16 * len(centres), device=points.device):
        costs = torch.cdist(points[part], centres).square_().sub_(biases)
        new_labels[part] = cluster_indices[costs.argmin(1)]
    new_labels = new_labels.where(is_eligible, labels)
    # A cluster that loses half of its points is narrower than the others.
    return new_labels if (2 * new_labels.bincount(minlength=len(sizes)) > sizes).all() else labels
