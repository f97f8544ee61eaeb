"""Mean-shift for many points: a few landmarks converge, and their paths label the rest.

A point is shifted until it is clearly nearer to the paths that end at one mode than to
any other's. Points far from every path converge individually, so no small cluster is lost.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from earmark.index.kernels import mean_shift
from earmark.index.kernels.budget import split_by_budget
from earmark.index.kernels.progress import scale_progress

LANDMARKS = 768
# Past this many, the points in dense regions are sampled, and weighted, to form the density.
DENSITY_POINTS = 40_000
# Two points this close, in bandwidths, can't be separate modes.
_NEAR_DISTANCE = 2.0
_MIN_DISTANCE_RATIO = 1.8
_FOLLOWED_STEPS = 12
_COARSE_POINTS, _COARSE_STEPS = 4000, 3
_SPACING_QUANTILE = 0.99
_MIN_PENDING_POINTS = 256


def follow_landmarks(points: Tensor, progress: Callable[[float], None]) -> tuple[Tensor, Tensor]:
    """As `find_modes`, for `(n, m)` points in an order that is unrelated to their values."""
    landmarks = sample_evenly(points, LANDMARKS)
    keys, is_near = _sample_density(points, landmarks, scale_progress(progress, 0, 0.1))
    trajectories = [
        landmarks,
        mean_shift.shift_seeds(landmarks, keys, scale_progress(progress, 0.1, 0.1)),
    ]
    modes, landmark_labels = mean_shift.converge_seeds(
        trajectories[1], keys, scale_progress(progress, 0.1, 0.15)
    )
    labels, is_certain = find_nearest_paths(
        points, landmarks, landmark_labels, scale_progress(progress, 0.15, 0.25)
    )
    ends = torch.cat([landmark_labels, torch.arange(len(modes), device=points.device)])

    def shift_pending(
        pending: Tensor, density_keys: Tensor, steps: int, report: Callable[[float], None]
    ) -> tuple[Tensor, Tensor]:
        """Shift points from their start, and label those that become certain. Return the rest."""
        seeds, converged = points[pending], []
        for round_steps in mean_shift.split_rounds(steps, density_keys):
            if len(pending) <= _MIN_PENDING_POINTS:
                break
            part = scale_progress(report, 1 - 0.5**round_steps.start, 1 - 0.5**round_steps.stop)
            while len(trajectories) <= round_steps.stop:
                trajectories.append(
                    mean_shift.shift_seeds(trajectories[-1], keys, scale_progress(part, 0, 0))
                )
            seeds, is_moving = mean_shift.run_round(
                seeds,
                density_keys,
                range(len(round_steps)),
                mean_shift.TOLERANCE,
                scale_progress(part, 0, 0.8),
            )
            paths = torch.cat([trajectories[round_steps.stop], modes])
            labels[pending], is_certain = find_nearest_paths(
                seeds, paths, ends, scale_progress(part, 0.8, 1)
            )
            is_converged, is_pending = ~is_certain & ~is_moving, ~is_certain & is_moving
            converged.append((pending[is_converged], seeds[is_converged]))
            pending, seeds = pending[is_pending], seeds[is_pending]
        indices, positions = zip(*converged, (pending, seeds), strict=True)
        return torch.cat(indices), torch.cat(positions)

    pending = (~is_certain).nonzero()[:, 0]
    if len(keys) > 2 * _COARSE_POINTS:  # A coarse density labels all but those near a boundary.
        coarse_keys, is_pending_near = (
            mean_shift.prepare_density(sample_evenly(points, _COARSE_POINTS)),
            is_near[pending],
        )
        uncertain, _ = shift_pending(
            pending[is_pending_near],
            coarse_keys,
            _COARSE_STEPS,
            scale_progress(progress, 0.25, 0.6),
        )
        pending = torch.cat([uncertain, pending[~is_pending_near]])
    pending, seeds = shift_pending(
        pending, keys, _FOLLOWED_STEPS, scale_progress(progress, 0.6, 0.95)
    )
    if len(pending):
        extra_modes, extra_labels = mean_shift.converge_seeds(
            seeds, keys, scale_progress(progress, 0.95, 1)
        )
        labels[pending] = len(modes) + extra_labels
        modes = torch.cat([modes, extra_modes])
    group = mean_shift.label_modes(modes, scale_progress(progress, 1, 1))
    used, labels = torch.unique(group[labels], return_inverse=True)
    return mean_shift.compute_group_means(modes, group)[used], labels


def sample_evenly(points: Tensor, count: int) -> Tensor:
    """Return up to `count` evenly spaced rows of `(n, ...)` points."""
    count = min(count, len(points))
    return points[torch.arange(count, device=points.device) * len(points) // max(1, count)]


def _sample_density(
    points: Tensor, landmarks: Tensor, progress: Callable[[float], None]
) -> tuple[Tensor, Tensor]:
    """Return keys, and the mask of the points near landmarks. Only those are subsampled."""
    spacings = mean_shift.find_nearest_neighbours(landmarks, landmarks, 2)[0]
    # Beyond this, a point outweighs all those that its nearest landmark stands for.
    max_radius = math.sqrt(2 * math.log(len(points) / len(landmarks)))
    radius = max(_NEAR_DISTANCE, min(float(spacings.quantile(_SPACING_QUANTILE)), max_radius))
    dense_landmarks = landmarks[spacings < radius]  # An isolated one may be of a small cluster.
    distances = points.new_full((len(points),), torch.inf)
    for part in split_by_budget(len(points), item_bytes=16 * len(landmarks), device=points.device):
        progress(part.start / len(points))
        if len(dense_landmarks):
            distances[part] = torch.cdist(points[part], dense_landmarks).amin(-1)
    is_near = distances < radius
    # Half of the sample is even. Half favours sparse regions, where a heavy point would be a mode.
    sparsity = (distances.double().square() / 2).exp().where(is_near, 0)
    expected_counts = (1 / is_near.sum() + sparsity / sparsity.sum()) * DENSITY_POINTS / 2
    probabilities = expected_counts.clamp(max=1).where(is_near & (len(points) > DENSITY_POINTS), 1)
    is_sampled = probabilities.cumsum(0).floor().diff(prepend=probabilities.new_zeros(1)) > 0
    return mean_shift.prepare_density(
        points[is_sampled], 1 / probabilities[is_sampled].to(points.dtype)
    ), is_near


def find_nearest_paths(
    seeds: Tensor, paths: Tensor, ends: Tensor, progress: Callable[[float], None]
) -> tuple[Tensor, Tensor]:
    """Label `(k, m)` seeds by the `(p,)` `ends` of the nearest of `(p, m)` `paths`.

    Also returns the `(k,)` mask of the seeds whose label is certain.
    """
    labels = torch.empty(len(seeds), dtype=torch.long, device=seeds.device)
    is_certain, norms = torch.empty_like(labels, dtype=torch.bool), paths.square().sum(-1)
    ends = ends.int()
    for part in split_by_budget(len(seeds), item_bytes=16 * len(paths), device=seeds.device):
        progress(part.start / len(seeds))
        seed_norms = seeds[part].square().sum(-1)
        squares = torch.addmm(norms, seeds[part], paths.T, alpha=-2)
        first, nearest = squares.min(-1)
        labels[part] = label = ends[nearest]
        second = squares.masked_fill_(ends == label[:, None], torch.inf).amin(-1)
        first, second = (first + seed_norms).clamp_(min=0), second + seed_norms
        is_certain[part] = (first < _NEAR_DISTANCE**2) & (second > _MIN_DISTANCE_RATIO**2 * first)
    return labels, is_certain
