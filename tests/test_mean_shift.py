"""Mean-shift and its corrections: the clustering paper's equations, and their CUDA stages."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch._subclasses.fake_tensor import FakeTensorMode

from earmark.api.requests import Scale, ignore_progress
from earmark.index.cluster import bandwidth, corrections, grouping
from earmark.index.kernels import budget, landmarks, mean_shift
from tests import literal
from tests.fake_cuda import CUDA, create_cuda_tensor, trace_fake_cuda
from tests.literal import create_tensor


@pytest.fixture
def trace():
    with trace_fake_cuda() as cuda_trace:
        yield cuda_trace


def is_same_partition(first, second):
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def test_shift_seeds_follows_equation_8(device):
    rng = np.random.default_rng(5)
    points, seeds = rng.normal(size=(200, 14)), rng.normal(size=(9, 14))
    actual = mean_shift.shift_seeds(
        create_tensor(device, seeds),
        mean_shift.prepare_density(create_tensor(device, points)),
        ignore_progress,
    ).cpu()
    np.testing.assert_allclose(actual, [literal.shift_seed(y, points) for y in seeds], atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_find_modes_equals_unbatched_convergence(device, seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(0, 3, (5, 3))[rng.integers(5, size=70)] + rng.normal(0, 0.7, (70, 3))
    modes, labels = mean_shift.find_modes(create_tensor(device, points), ignore_progress)
    expected = np.array([literal.converge_seed(y, points) for y in points])
    np.testing.assert_allclose(modes[labels].cpu(), expected, atol=0.03)
    assert len(modes) == len(np.unique(expected.round(2), axis=0))


@given(st.integers(0, 10_000), st.integers(2, 25))
def test_merge_neighbours_follows_equations_10_to_12(device, seed, count):
    centres = np.random.default_rng(seed).normal(0, 2, (count, 3))
    pairs = literal.find_merged_pairs(
        centres, corrections.BETA, corrections.MAX_MERGE_DISTANCE**2 / 3
    )
    edges = np.array([(0, 0), *pairs]).T
    _, expected = connected_components(coo_array((np.ones(edges.shape[1]), edges), (count, count)))
    actual = corrections.merge_neighbours(create_tensor(device, centres, torch.float64))
    assert is_same_partition(actual.tolist(), expected)


def test_pool_singletons_relabels_only_singletons(device):
    labels = torch.tensor([0, 1, 0, 2, 3, 3], device=device)
    assert corrections.pool_singletons(labels).tolist() == [0, -1, 0, -1, 3, 3]


def test_find_modes_is_independent_of_memory_budget(device, monkeypatch):
    points = create_tensor(device, np.random.default_rng(6).normal(0, 3, (120, 4)))
    expected = mean_shift.find_modes(points, ignore_progress)[1]
    monkeypatch.setitem(budget.BUDGET_BYTES, device.type, 5000)
    assert torch.equal(mean_shift.find_modes(points, ignore_progress)[1], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_mean_shift_round_has_static_shapes(trace, dtype):
    seeds = create_cuda_tensor(1_000_000, 14)
    keys = mean_shift.prepare_density(create_cuda_tensor(landmarks.DENSITY_POINTS, 14, dtype=dtype))
    trace.operations.clear()
    moved, is_moving = mean_shift.run_round(
        seeds, keys, range(8), mean_shift.TOLERANCE, ignore_progress
    )
    assert moved.shape == seeds.shape and is_moving.shape == (len(seeds),)
    assert len(trace.operations) <= 190


def test_mean_shift_on_cuda_takes_few_rounds(trace):
    rounds = list(mean_shift.split_rounds(300, create_cuda_tensor(10, 16)))
    assert [step for steps in rounds for step in steps] == list(range(300)) and len(rounds) == 9


def test_find_nearest_paths_has_static_shapes(trace):
    paths = create_cuda_tensor(landmarks.LANDMARKS, 14)
    ends = create_cuda_tensor(landmarks.LANDMARKS, dtype=torch.long)
    labels, _ = landmarks.find_nearest_paths(
        create_cuda_tensor(1_000_000, 14), paths, ends, ignore_progress
    )
    assert labels.shape == (1_000_000,)


@pytest.mark.parametrize(("point_count", "device_type"), [(4095, "cpu"), (4096, "cuda")])
def test_cluster_points_uses_device_only_for_large_input(monkeypatch, point_count, device_type):
    def report_device(rows):
        raise LookupError(rows.device.type)

    monkeypatch.setattr(mean_shift, "hash_rows", report_device)
    with FakeTensorMode(), pytest.raises(LookupError, match=device_type):
        points = torch.empty(point_count, 14, dtype=torch.float64)
        grouping.cluster_points(
            points, Scale(), bandwidth.estimate_by_persistence, device=CUDA, corrected=False
        )
