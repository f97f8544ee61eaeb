"""Mean-shift of any points, in any order, with or without the paper's corrections."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from earmark.api.errors import InvalidInputError
from earmark.api.requests import Progress, Scale, ignore_progress
from earmark.index.cluster import corrections
from earmark.index.kernels import landmarks, mean_shift
from earmark.index.kernels.budget import HOST, select_work_device
from earmark.index.kernels.progress import scale_progress

# Up to this many points, every one is shifted until it converges.
MAX_EXACT_POINTS = {"cpu": 2000, "cuda": 100_000}
# If most points have few neighbours, the time is quadratic in their number, so that is limited.
MAX_SPARSE_POINTS = {"cpu": 30_000, "cuda": 300_000}
_MIN_NEIGHBOUR_COUNT, _MAX_NEIGHBOUR_DISTANCE, _SPARSE_SAMPLE_SIZE = 10, 4, 32
_MIN_DEVICE_POINTS = 4096
# In bandwidths from the centre. Beyond these, float32 and float64 lose the kernel's weights.
_MAX_FLOAT32_RADIUS, _MAX_FLOAT64_RADIUS = 60, 1e5
_MAX_REGION_COUNT = 1000
_CENTRE_SAMPLE_SIZE = 1024


class PointClusters(NamedTuple):
    """A partition of points, on the host."""

    labels: Tensor  # (n,): 0 is the largest cluster. With the corrections, -1 is a singleton.
    centres: Tensor  # (clusters, m)
    bandwidth: float


def cluster_points(
    points: Tensor,
    scale: Scale,
    estimate_bandwidth: Callable[[Tensor], float],
    *,
    device: torch.device = HOST,
    corrected: bool,
    progress: Progress = ignore_progress,
) -> PointClusters:
    """Cluster `(n, m)` points. `estimate_bandwidth` is used unless `scale` has a bandwidth.

    `corrected` selects the paper's corrections. Without them, an estimated bandwidth comes with
    those for vectors, and a given one with none. Only a large problem runs on `device`.
    """
    points = points.to(select_work_device(device, len(points), min_size=_MIN_DEVICE_POINTS))
    # An order that depends only on the values, and in which an even sample is unbiased.
    order = mean_shift.hash_rows((points + 0.0).contiguous().view(torch.int32)).argsort()
    points = points[order]
    bandwidth = (scale.bandwidth or estimate_bandwidth(points) or 1) / scale.detail
    labels, centre_parts, cluster_count, point_count = torch.empty_like(order), [], 0, 0
    for indices, origin, region in _split_regions(points, order, bandwidth):
        start, end = (0.05 + 0.95 * (point_count + n) / len(order) for n in (0, len(indices)))
        modes, region_labels = _find_modes(region, scale_progress(progress, start, end))
        if corrected:
            merged = corrections.merge_neighbours(modes)
            modes, region_labels = (
                mean_shift.compute_group_means(modes, merged),
                merged[region_labels],
            )
        elif not scale.bandwidth:
            modes, region_labels = corrections.absorb_tail_modes(
                region, modes, region_labels, scale_progress(progress, end, end)
            )
            region_labels = corrections.reassign_boundary_points(region, modes, region_labels)
        labels[indices] = cluster_count + region_labels
        centre_parts.append(modes.to(origin.dtype) * bandwidth + origin)
        cluster_count, point_count = cluster_count + len(modes), point_count + len(indices)
    by_size = labels.bincount().argsort(descending=True, stable=True)
    labels = by_size.argsort()[labels]
    labels = corrections.pool_singletons(labels) if corrected else labels
    return PointClusters(labels.cpu(), torch.cat(centre_parts)[by_size].cpu(), bandwidth)


def _split_regions(
    points: Tensor, indices: Tensor, bandwidth: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the indices, the origin and the points, in bandwidths from it, of each region.

    Points that are too distant for one floating-point origin don't interact, so outliers of any
    magnitude are clustered in regions of their own. `points` is overwritten.
    """
    for _ in range(_MAX_REGION_COUNT):
        sample = landmarks.sample_evenly(points, _CENTRE_SAMPLE_SIZE)
        origin = sample[(sample - sample.median(0).values).norm(dim=1).argmin()].clone()
        radii = torch.cdist(origin[None], points, compute_mode="donot_use_mm_for_euclid_dist")[0]
        is_near = radii < _MAX_FLOAT64_RADIUS * bandwidth
        is_last = bool(is_near.all())
        region = (points if is_last else points[is_near]).sub_(origin).div_(bandwidth)
        fits_float32 = radii[is_near].max() < _MAX_FLOAT32_RADIUS * bandwidth
        yield indices[is_near], origin, region.float() if fits_float32 else region.double()
        if is_last:
            return
        points, indices = points[~is_near], indices[~is_near]
    raise InvalidInputError(
        f"bandwidth {bandwidth:.3g} is too small: the points form over {_MAX_REGION_COUNT} regions"
        f" that are {_MAX_FLOAT64_RADIUS:.0f} bandwidths apart"
    )


def _find_modes(points: Tensor, progress: Progress) -> tuple[Tensor, Tensor]:
    """Return the `(clusters, m)` modes and `(n,)` labels of `(n, m)` points in bandwidths."""
    speed_class = mean_shift.get_speed_class(points)
    if len(points) <= MAX_EXACT_POINTS[speed_class]:
        return mean_shift.find_modes(points, progress)
    if len(points) > (max_count := MAX_SPARSE_POINTS[speed_class]):
        sample = landmarks.sample_evenly(points, _SPARSE_SAMPLE_SIZE)
        distances, _ = mean_shift.find_nearest_neighbours(sample, points, _MIN_NEIGHBOUR_COUNT)
        if distances.median() > _MAX_NEIGHBOUR_DISTANCE:
            raise InvalidInputError(
                f"the bandwidth is too small for {len(points):,} items: most have fewer than"
                f" {_MIN_NEIGHBOUR_COUNT} others within {_MAX_NEIGHBOUR_DISTANCE} bandwidths, which"
                f" is limited to {max_count:,} items. Use a lower detail or a larger bandwidth"
            )
    return landmarks.follow_landmarks(points, progress)
