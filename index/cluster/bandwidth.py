"""Two estimators of a bandwidth. Both work on a small sample, on the host."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from earmark.api.requests import ignore_progress
from earmark.index.kernels import mean_shift
from earmark.index.kernels.landmarks import sample_evenly

_NEIGHBOUR_SAMPLE_SIZE = 1024
_NEIGHBOUR_FRACTION = 0.15
_NEIGHBOUR_FACTOR = 0.42
# Keeps compact clusters whole: their neighbours are close however far apart the clusters are.
_SPREAD_FACTOR = 0.27

# A point is an outlier beyond this many times the radius that contains this fraction of them.
_OUTLIER_RADIUS_FACTOR, _INLIER_FRACTION = 10, 0.95
# A kernel under this fraction of the quantisation step has a mode at each quantised value.
_MIN_QUANTISED_BANDWIDTH = 0.6
_MIN_QUANTISED_VALUES = 5

_LEVEL_RATIO = 1.09
_MAX_LEVELS = 120
_MIN_CLUSTER_FRACTION = 0.004
_MIN_COVERED_FRACTION = 0.9
# In log bandwidth. Of the partitions with this lifetime, the finest is selected.
_MAX_LIFETIME = 0.4
# In log bandwidth times nats. The spurious modes of a single cluster rarely reach it.
_MIN_PERSISTENCE = 0.085
# In nats. Partitions this close differ only by tiny clusters, and count as one.
_ENTROPY_TOLERANCE = 0.1
# As a fraction of the entropy of as many clusters of one size.
_MAX_UNEVEN_ENTROPY = 0.8
_STABLE_LEVEL_COUNT = 7
# From this many points on, a partition counts only if each half of them gives it.
_MIN_SPLIT_HALF_POINTS = 100
_MAX_HALF_POINTS, _SEED_COUNT = 2500, 512


def estimate_by_neighbours(points: Tensor) -> float:
    """For a few overlapping clusters of `(n, m)` points: scale the 15% neighbour distance."""
    rank = int(_NEIGHBOUR_FRACTION * min(len(points), _NEIGHBOUR_SAMPLE_SIZE))
    return max(
        _NEIGHBOUR_FACTOR * measure_spacing(points, rank), _SPREAD_FACTOR * compute_spread(points)
    )


def measure_spacing(points: Tensor, rank: int) -> float:
    """Return the median distance to the `rank`th nearest other point, in a sample of `(n, m)`."""
    sample = sample_evenly(points, _NEIGHBOUR_SAMPLE_SIZE).cpu().double()
    distances, _ = mean_shift.find_nearest_neighbours(sample, sample, min(rank, len(sample) - 1))
    return float(distances.median())


def estimate_by_persistence(points: Tensor) -> float:
    """For any number of clusters of `(n, m)` points: select the longest-lived partition.

    A lifetime is a range of bandwidths. It is weighted by the partition's entropy, so that many
    even clusters outrank one cluster and an outlier. If no partition persists, the result is a
    bandwidth that gives a single cluster.
    """
    sample = _remove_outliers(sample_evenly(points, 2 * _MAX_HALF_POINTS).cpu().double())
    if not compute_spread(sample):
        return compute_spread(points) / 2
    steps = _find_quantisation_steps(sample)
    if steps.any():  # Dithering restores a continuous density, and shuffling independent halves.
        generator = torch.Generator().manual_seed(0)
        dither = torch.rand(sample.shape, generator=generator, device=sample.device) - 0.5
        order = torch.randperm(len(sample), generator=generator, device=sample.device)
        sample = (sample + steps * dither)[order]
    levels, last_bandwidth = _sweep_bandwidths(sample)
    bandwidth = _select_bandwidth(levels, len(sample)) or 1.5 * last_bandwidth
    return max(bandwidth, _MIN_QUANTISED_BANDWIDTH * float(steps.max()))


def compute_spread(points: Tensor) -> float:
    """Return the root mean square distance of `(n, m)` points from their mean."""
    return float(points.var(0, correction=0).sum().sqrt())


class _Level(NamedTuple):
    """The partition at one bandwidth."""

    cluster_count: int
    bandwidth: float
    entropy: float
    # Whether every smaller bandwidth leaves too many points in tiny clusters.
    is_first_covering: bool


class _ModeTracker:
    """Seeds that converge again at each larger bandwidth, from their previous modes."""

    def __init__(self, seeds: Tensor, points: Tensor) -> None:
        self.modes, self._points = seeds, points
        self._labels = torch.arange(len(seeds), device=seeds.device)

    def update_labels(self, bandwidth: float) -> Tensor:
        keys = mean_shift.prepare_density((self._points / bandwidth).float())
        modes, labels = mean_shift.converge_seeds(
            (self.modes / bandwidth).float(), keys, ignore_progress, tolerance=0.02
        )
        self.modes, self._labels = modes.double() * bandwidth, labels[self._labels]
        return self._labels


def _remove_outliers(points: Tensor) -> Tensor:
    """Return the inliers of `(n, m)` points, centred on their median."""
    points = points - points.median(0).values
    radii = points.norm(dim=1)
    max_radius = _OUTLIER_RADIUS_FACTOR * radii.quantile(_INLIER_FRACTION, interpolation="lower")
    return points[radii <= max_radius] if max_radius else points


def _find_quantisation_steps(points: Tensor) -> Tensor:
    """Return the `(m,)` steps to which `(n, m)` points were rounded, or 0 for each coordinate.

    A few distinct values, or equally frequent ones, are categories and not rounded measurements.
    """
    steps = points.new_zeros(points.shape[1])
    for dimension, column in enumerate(points.T):
        values, counts = torch.unique(column, return_counts=True)
        if len(values) > max(1, 0.7 * len(points)):
            return torch.zeros_like(steps)
        if len(values) >= _MIN_QUANTISED_VALUES and counts.min() <= counts.max() / 4:
            steps[dimension] = values.diff().min()
    return steps


def _sweep_bandwidths(sample: Tensor) -> tuple[list[_Level], float]:
    """Return the levels with a reproducible partition, and the bandwidth that ended the sweep."""
    is_split = len(sample) >= _MIN_SPLIT_HALF_POINTS
    half = sample[::2] if is_split else sample
    seeds = sample_evenly(half, _SEED_COUNT)
    spacing = mean_shift.find_nearest_neighbours(seeds, half, min(2, len(half) - 1))[0].median()
    bandwidth = max(0.3 * float(spacing), compute_spread(sample) / 300)
    first, second = _ModeTracker(seeds, half), _ModeTracker(seeds, sample[1::2])
    min_agreement, levels, was_covering = _compute_min_agreement(sample), list[_Level](), False
    for _ in range(_MAX_LEVELS):
        labels = first.update_labels(bandwidth)
        cluster_count, covered_fraction, entropy = _summarise_sizes(labels.bincount())
        is_covering = covered_fraction >= _MIN_COVERED_FRACTION
        if (
            is_covering
            and cluster_count > 1
            and (
                not is_split
                or _compute_rand_index(labels, second.update_labels(bandwidth)) >= min_agreement
            )
        ):
            levels.append(_Level(cluster_count, bandwidth, entropy, not was_covering))
            latest_counts = [level.cluster_count for level in levels[-_STABLE_LEVEL_COUNT:]]
            if latest_counts == [cluster_count] * _STABLE_LEVEL_COUNT:
                break  # No coarser partition can outrank it.
        bandwidth, was_covering = bandwidth * _LEVEL_RATIO, was_covering or is_covering
        if len(first.modes) == 1 or (cluster_count == 1 and covered_fraction > 0.99):
            break
    return levels, bandwidth


def _select_bandwidth(levels: Sequence[_Level], point_count: int) -> float | None:
    """Return the bandwidth of the most persistent partition, if one is persistent enough."""
    is_split = point_count >= _MIN_SPLIT_HALF_POINTS
    candidates = []
    for level in levels:
        similar = [
            item for item in levels if abs(item.entropy - level.entropy) <= _ENTROPY_TOLERANCE
        ]
        lifetime = min((len(similar) - (not is_split)) * math.log(_LEVEL_RATIO), _MAX_LIFETIME)
        modal_count = statistics.mode(item.cluster_count for item in similar)
        bandwidth = statistics.geometric_mean(
            item.bandwidth for item in similar if item.cluster_count == modal_count
        )
        # A short lifetime means close clusters, of which the large absorb the small as the kernel
        # grows. If no finer partition exists, the smallest usable bandwidth separates them best.
        is_finest = max(item.entropy for item in levels) <= level.entropy + _ENTROPY_TOLERANCE
        is_uneven = level.entropy < _MAX_UNEVEN_ENTROPY * math.log(level.cluster_count)
        is_short_lived = is_split and lifetime < _MAX_LIFETIME
        if is_short_lived and is_uneven and is_finest and levels[0].is_first_covering:
            bandwidth = levels[0].bandwidth
        if (persistence := lifetime * level.entropy) >= _MIN_PERSISTENCE:
            candidates.append((persistence, bandwidth))
    return max(candidates)[1] if candidates else None


def _summarise_sizes(sizes: Tensor) -> tuple[int, float, float]:
    """Return the count, the fraction of the points and the entropy of clusters that aren't tiny."""
    min_size = (_MIN_CLUSTER_FRACTION * sizes.sum()).clamp(min=2)
    fractions = sizes[sizes >= min_size] / sizes.sum()
    covered_fraction = float(fractions.sum())
    entropy = -float((fractions * (fractions / covered_fraction).log()).sum())
    return len(fractions), covered_fraction, entropy


def _compute_min_agreement(points: Tensor) -> float:
    """Two spurious partitions of a cluster agree more in fewer effective dimensions."""
    covariance = points.T.cov().view(points.shape[1], -1)
    effective_dimensions = float(covariance.trace() ** 2 / covariance.square().sum())
    return 0.45 + 0.45 / math.sqrt(effective_dimensions)


def _compute_rand_index(first: Tensor, second: Tensor) -> float:
    """Return the adjusted Rand index of two `(n,)` labellings."""
    joint, left, right = (
        float(torch.unique(labels, return_counts=True)[1].square().sum()) / len(labels) ** 2
        for labels in (first * len(first) + second, first, second)
    )
    return (joint - left * right) / ((left + right) / 2 - left * right)
