"""Gaussian mean-shift (clustering paper, eq. 7 to 9), in units of the bandwidth.

Steps run in rounds with static shapes. The host waits for the device only between rounds, to merge
seeds and drop those that have converged.
"""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.kernels.budget import select_work_device, split_by_budget
from earmark.index.kernels.progress import scale_progress

TOLERANCE = 1e-3
_MAX_ITERATIONS = 300
# Seeds in one cell of this size are merged.
_CELL_SIZE = 0.05
# Converged seeds this close are at the same mode.
_MAX_MODE_DISTANCE = 0.1
# (seed, point) pairs between two progress reports.
_PAIRS_PER_REPORT = {"cpu": 1 << 27, "cuda": 1 << 37}
# From this many points on, the first steps are in half precision, until they are this short.
MIN_HALF_PRECISION_POINTS = {"cpu": math.inf, "cuda": 50_000}
_HALF_TOLERANCE = 0.01
# Each round has this many times the steps of the one before. On a CPU, a wait costs nothing.
ROUND_GROWTH = {"cpu": 1, "cuda": 2}
_MIN_DEVICE_SEEDS = 1024


def get_speed_class(points: Tensor) -> str:
    """In float64 a GPU has no fused attention, and must be given as little at once as a CPU."""
    return "cpu" if points.dtype == torch.float64 else points.device.type


def prepare_density(points: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the `(n, width)` keys of `(n, m)` points with `(n,)` weights, for `shift_seeds`.

    The bias takes two columns: in half precision, the second holds what the first rounds off.
    """
    exact = points.to(torch.promote_types(points.dtype, torch.float32))
    bias = exact.square().sum(-1) / -2 + (0 if weights is None else weights.log())
    rounded = bias.to(points.dtype)
    biases = torch.stack([rounded, (bias - rounded).to(points.dtype)], -1)
    return F.pad(torch.cat([points, biases], -1), (0, -(points.shape[1] + 2) % 8))


def shift_seeds(seeds: Tensor, keys: Tensor, progress: Callable[[float], None]) -> Tensor:
    """Eq. 8: move `(k, m)` seeds to the mean of `keys`, weighted by exp(-|y - x|² / 2).

    That is attention with a key bias of -|x|² / 2, so the fused kernel needs no k x n matrix.
    """
    size, moved = seeds.shape[1], []
    queries = F.pad(seeds.to(keys.dtype), (0, keys.shape[1] - size), value=1)
    keys, rows = keys[None, None], max(64, _PAIRS_PER_REPORT[get_speed_class(keys)] // len(keys))
    for start in range(0, len(seeds), rows):
        progress(start / len(seeds))
        part = queries[None, None, start : start + rows]
        moved.append(F.scaled_dot_product_attention(part, keys, keys, scale=1)[0, 0, :, :size])
    return torch.cat(moved).to(seeds.dtype)


def split_rounds(step_count: int, keys: Tensor) -> Iterator[range]:
    """Cover `range(step_count)` with the rounds that suit the device and dtype of `keys`."""
    start, length = 0, 1
    while start < step_count:
        yield range(start, min(start + length, step_count))
        start, length = start + length, length * ROUND_GROWTH[get_speed_class(keys)]


def run_round(
    seeds: Tensor,
    keys: Tensor,
    steps: range,
    tolerance: float,
    progress: Callable[[float], None],
) -> tuple[Tensor, Tensor]:
    """Shift `(k, m)` seeds until a step is under `tolerance`. Also return the moving ones' mask."""
    is_moving = torch.ones_like(seeds[:, 0], dtype=torch.bool)
    for step in steps:
        moved = shift_seeds(
            seeds, keys, scale_progress(progress, 1 - 0.7**step, 1 - 0.7 ** (step + 1))
        )
        moved = moved.where(is_moving[:, None], seeds)
        seeds, is_moving = moved, is_moving & ((moved - seeds).norm(dim=-1) >= tolerance)
    return seeds, is_moving


def converge_seeds(
    seeds: Tensor,
    keys: Tensor,
    progress: Callable[[float], None],
    *,
    tolerance: float = TOLERANCE,
) -> tuple[Tensor, Tensor]:
    """Shift `(k, m)` seeds to convergence. Return the `(modes, m)` modes and `(k,)` labels."""
    seeds, seed_indices = _shift_until_converged(seeds, keys, progress, tolerance)
    mode_labels = label_modes(seeds, progress=scale_progress(progress, 1, 1))
    return compute_group_means(seeds, mode_labels), mode_labels[seed_indices]


def find_modes(points: Tensor, progress: Callable[[float], None]) -> tuple[Tensor, Tensor]:
    """The paper's run: `converge_seeds` from each of `(n, m)` points."""
    if len(points) < MIN_HALF_PRECISION_POINTS[get_speed_class(points)]:
        return converge_seeds(points, prepare_density(points), progress)
    half_keys = prepare_density(points.half())
    # Its rounding, a thousandth of a coordinate, must not count as a step.
    tolerance = max(_HALF_TOLERANCE, float(points.norm(dim=-1).max()) / 1000)
    seeds, seed_indices = _shift_until_converged(
        points, half_keys, scale_progress(progress, 0, 0.8), tolerance
    )
    modes, labels = converge_seeds(seeds, prepare_density(points), scale_progress(progress, 0.8, 1))
    return modes, labels[seed_indices]


def _shift_until_converged(
    seeds: Tensor, keys: Tensor, progress: Callable[[float], None], tolerance: float
) -> tuple[Tensor, Tensor]:
    seed_indices = torch.arange(len(seeds), device=seeds.device)
    is_moving = torch.ones_like(seed_indices, dtype=torch.bool)
    for steps in split_rounds(_MAX_ITERATIONS, keys):
        first_indices, cell = _deduplicate_by_cell(seeds)
        seeds, is_moving, seed_indices = (
            seeds[first_indices],
            is_moving[first_indices],
            cell[seed_indices],
        )
        moving_indices = is_moving.nonzero()[:, 0]
        if not len(moving_indices):
            break
        seeds[moving_indices], is_moving[moving_indices] = run_round(
            seeds[moving_indices], keys, steps, tolerance, progress
        )
    return seeds, seed_indices


def find_nearest_neighbours(points: Tensor, references: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """For `(n, m)` points, return the `(n,)` distances and indices of a neighbour in `references`.

    `rank` 0 is the nearest.
    """
    parts = split_by_budget(len(points), item_bytes=8 * len(references), device=points.device)
    distances = (torch.cdist(points[part], references) for part in parts)
    neighbours = [part.topk(rank + 1, largest=False) for part in distances]
    values, indices = (
        torch.cat([part[:, -1] for part in field]) for field in zip(*neighbours, strict=True)
    )
    return values, indices


def compute_group_means(points: Tensor, groups: Tensor) -> Tensor:
    """Return the `(groups, m)` means of `(n, m)` points with `(n,)` labels."""
    counts = groups.bincount()
    sums = points.new_zeros((len(counts), points.shape[1]), dtype=torch.float64)
    return (sums.index_add_(0, groups, points.double()) / counts[:, None]).to(points.dtype)


def label_components(count: int, first: Tensor, second: Tensor) -> Tensor:
    """Return the `(count,)` component labels of a graph with `(edges,)` ends `first`-`second`.

    The iteration count depends on the data, so this runs on the host.
    """
    device, first, second = first.device, first.cpu(), second.cpu()
    labels = torch.arange(count, device=first.device)
    while not torch.equal(labels[first], labels[second]):
        lower = torch.minimum(labels[first], labels[second])
        labels.scatter_reduce_(0, first, lower, "amin").scatter_reduce_(0, second, lower, "amin")
        labels = labels[labels]
    compact_labels: Tensor = torch.unique(labels, return_inverse=True)[1]
    return compact_labels.to(device)


def label_modes(
    seeds: Tensor, progress: Callable[[float], None], *, max_distance: float = _MAX_MODE_DISTANCE
) -> Tensor:
    """Label `(k, m)` converged seeds: a chain of them within `max_distance` has one label."""
    device, edges = seeds.device, []
    seeds = seeds.to(select_work_device(device, len(seeds), min_size=_MIN_DEVICE_SEEDS)).double()
    # Sorted by one coordinate, a seed's neighbours are in a contiguous range.
    coordinates, order = seeds[:, 0].sort()
    seeds, range_ends = (
        seeds[order],
        torch.searchsorted(coordinates, coordinates + max_distance, right=True).tolist(),
    )
    for part in split_by_budget(len(seeds), item_bytes=16 * len(seeds), device=seeds.device):
        progress(part.start / len(seeds))
        candidates = seeds[part.start : range_ends[min(part.stop, len(seeds)) - 1]]
        pairs = (torch.cdist(seeds[part], candidates) < max_distance).nonzero()
        edges.append(order[pairs.T + part.start])
    return label_components(len(seeds), *torch.cat(edges, 1)).to(device)


def hash_rows(rows: Tensor) -> Tensor:
    """Hash `(n, m)` integers. Sorting one number is far faster than sorting rows."""
    generator = torch.Generator().manual_seed(0)
    multipliers = torch.randint(1 << 61, rows.shape[1:], generator=generator, device="cpu") * 2 + 1
    return (rows * multipliers.to(rows.device)).sum(-1)


def _deduplicate_by_cell(seeds: Tensor) -> tuple[Tensor, Tensor]:
    cells, cell = torch.unique(hash_rows((seeds / _CELL_SIZE).round().long()), return_inverse=True)
    order = torch.arange(len(seeds), device=seeds.device)
    return torch.full_like(cells, len(seeds)).scatter_reduce_(0, cell, order, "amin"), cell
