"""Mean-shift of the caller's own vectors."""

import threading

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from earmark.api import InvalidInputError
from earmark.api.requests import ignore_progress
from earmark.index import MeanShift
from earmark.index.cluster import corrections, grouping
from earmark.index.kernels import landmarks, mean_shift
from earmark.v1 import parts
from tests.conftest import add_all, build_library, cut_excerpt, search_samples


def generate_blobs(sizes, dimensions=14, separation=14, seed=0):
    rng = np.random.default_rng(seed)
    expected_labels = rng.permutation(np.repeat(range(len(sizes)), sizes))
    centres = rng.normal(0, separation / (2 * dimensions) ** 0.5, (len(sizes), dimensions))
    return centres[expected_labels] + rng.normal(
        size=(len(expected_labels), dimensions)
    ), expected_labels


@pytest.mark.parametrize(
    "shape",
    [
        {"sizes": [500]},
        {"sizes": [3000], "dimensions": 2},
        {"sizes": [40, 30]},
        {"sizes": [100] * 40},
        {"sizes": [4000, 800, 100, 30]},
        {"sizes": [300] * 5, "dimensions": 2, "separation": 40, "seed": 1},
        {"sizes": [200] * 4, "dimensions": 128, "separation": 25},
    ],
    ids=range(7),
)
def test_mean_shift_estimates_cluster_count(device, shape):
    points, expected_labels = generate_blobs(**shape)
    fitted = MeanShift(device=str(device)).fit(points)
    assert len(fitted.cluster_centers_) == len(shape["sizes"])
    assert adjusted_rand_score(expected_labels, fitted.labels_) > 0.99
    assert np.bincount(fitted.labels_).tolist() == sorted(shape["sizes"], reverse=True)
    assert (fitted.predict(points) == fitted.labels_).all()


def test_mean_shift_is_invariant_to_order_scale_and_offset():
    points, _ = generate_blobs([1500, 1000, 600], separation=6)
    expected, order = MeanShift().fit(points), np.random.default_rng(1).permutation(len(points))
    shuffled = MeanShift().fit(points[order])
    assert (
        shuffled.labels_ == expected.labels_[order]
    ).all() and shuffled.bandwidth_ == expected.bandwidth_
    assert (
        adjusted_rand_score(expected.labels_, MeanShift().fit_predict(points * 1e-6 + 1e3)) > 0.99
    )


@pytest.mark.parametrize("dimensions", [2, 14])
def test_landmarks_match_exact_run_and_keep_tiny_cluster(device, monkeypatch, dimensions):
    points, _ = generate_blobs([3000, 2000, 900], dimensions, separation=7, seed=3)
    points[:2] = 60 + points[:2] / 10
    estimator = MeanShift(bandwidth=1.3 if dimensions > 2 else 0.7, device=str(device))
    monkeypatch.setitem(grouping.MAX_EXACT_POINTS, device.type, len(points))
    exact = estimator.fit_predict(points)
    monkeypatch.setitem(grouping.MAX_EXACT_POINTS, device.type, 0)
    for sampled in len(points), len(points) // 2:
        monkeypatch.setattr(landmarks, "DENSITY_POINTS", sampled)
        labels = estimator.fit_predict(points)
        assert adjusted_rand_score(exact, labels) > 0.99
        assert np.flatnonzero(labels == labels[0]).tolist() == [0, 1]


def test_half_precision_matches_single_precision(device, monkeypatch):
    points = (
        torch.tensor(generate_blobs([900, 600, 300], separation=7)[0], device=device).float() / 1.3
        + 9
    )
    single = mean_shift.find_modes(points, ignore_progress)[1]
    monkeypatch.setitem(mean_shift.MIN_HALF_PRECISION_POINTS, device.type, 0)
    assert (
        adjusted_rand_score(single.cpu(), mean_shift.find_modes(points, ignore_progress)[1].cpu())
        > 0.995
    )


@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize("count", [150, 2500])
def test_mean_shift_keeps_single_gaussian_whole(dimensions, count):
    points = np.random.default_rng(count).normal(size=(count, dimensions))
    assert np.mean(MeanShift().fit_predict(points) == 0) > 0.98


def test_mean_shift_separates_overlapping_clusters_with_sampled_density(monkeypatch):
    sizes, shift = [], mean_shift.shift_seeds
    monkeypatch.setattr(mean_shift, "shift_seeds", lambda *a: sizes.append(len(a[1])) or shift(*a))
    monkeypatch.setattr(landmarks, "DENSITY_POINTS", 10_000)
    expected_labels = np.arange(40_000) % 8
    points = 3.6 * np.eye(14)[expected_labels] + np.random.default_rng(0).normal(
        size=(len(expected_labels), 14)
    )
    assert adjusted_rand_score(expected_labels, MeanShift(device="cpu").fit_predict(points)) > 0.85
    assert max(sizes) < 20_000


def test_mean_shift_works_in_scikit_learn_pipeline():
    points, expected_labels = generate_blobs([60, 40])
    pipeline = make_pipeline(StandardScaler(), clone(MeanShift(detail=3)).set_params(detail=1))
    assert adjusted_rand_score(expected_labels, pipeline.fit(points).predict(points)) == 1


def test_cluster_vectors_matches_estimator(archive, monkeypatch):
    monkeypatch.setattr(parts, "PART_VALUES", 25)
    points, _ = generate_blobs([60, 40, 20])
    result, expected = archive.cluster_vectors(points), MeanShift().fit(points)
    assert result.labels == expected.labels_.tolist() and result.bandwidth == expected.bandwidth_
    np.testing.assert_allclose(result.centres, expected.cluster_centers_)


@pytest.mark.parametrize(
    ("vectors", "labels"),
    [
        ([], []),
        ([[1, 2]], [0]),
        ([[7.5, 7.5]] * 5000, [0] * 5000),
        ([[0, 3]] * 3000 + [[1, 3]] * 2000, [0] * 3000 + [1] * 2000),
        ([[0]] * 50_000 + [[1]], [0] * 50_000 + [1]),
    ],
    ids=range(5),
)
def test_cluster_vectors_handles_degenerate_input(archive, vectors, labels):
    assert archive.cluster_vectors(vectors).labels == labels


@pytest.mark.parametrize(
    ("vectors", "cause"),
    [
        ([[0, 0], [0, np.nan]], "vector 1 holds NaN"),
        ([1, 2], "two axes"),
        ([[1], [1, 2]], "one length"),
        (np.zeros((2, 2000)), "dimensions"),
    ],
    ids=range(4),
)
def test_cluster_vectors_rejects_invalid_vectors(archive, vectors, cause):
    with pytest.raises(InvalidInputError, match=cause):
        archive.cluster_vectors(vectors)


def test_cluster_vectors_reports_progress_and_is_cancellable_beside_search(
    client, index, monkeypatch
):
    add_all(index, {"a": build_library()["low/0"]})
    stopped, matches = threading.Event(), []

    def run_until_cancelled(_, progress):
        try:
            for _ in range(3000):
                progress(0.5)
                stopped.wait(0.01)
        finally:
            stopped.set()

    def search_and_cancel(fraction):
        if not fraction:  # The server may report before the work has started.
            return
        matches.extend(search_samples(client, cut_excerpt(build_library()["low/0"], 1, 3)))
        raise KeyboardInterrupt(fraction)

    monkeypatch.setattr(grouping.mean_shift, "find_modes", run_until_cancelled)
    with pytest.raises(KeyboardInterrupt, match=r"0\.5"):
        client.cluster_vectors([[0], [1]], progress=search_and_cancel)
    assert [match.id for match in matches] == ["a"] and stopped.wait(10)


@pytest.mark.parametrize("exact_points", [0, 10_000])
def test_growing_rounds_give_same_clusters(monkeypatch, exact_points):
    points, _ = generate_blobs([1200, 800, 400], 14, separation=7, seed=3)
    estimator = MeanShift(bandwidth=1.3, device="cpu")
    monkeypatch.setitem(grouping.MAX_EXACT_POINTS, "cpu", exact_points)
    expected = estimator.fit_predict(points)
    monkeypatch.setitem(mean_shift.ROUND_GROWTH, "cpu", mean_shift.ROUND_GROWTH["cuda"])
    assert adjusted_rand_score(expected, estimator.fit_predict(points)) > 0.995


@pytest.mark.parametrize(("dimensions", "cluster_count"), [(1, 3), (2, 3), (2, 1)])
def test_mean_shift_ignores_rounding_to_integers(dimensions, cluster_count):
    expected_labels = np.arange(300) % cluster_count
    noise = np.random.default_rng(0).normal(0, 2, (len(expected_labels), dimensions))
    labels = MeanShift().fit_predict((40 * expected_labels[:, None] + noise).round())
    assert adjusted_rand_score(expected_labels, labels) == 1


@pytest.mark.parametrize("magnitude", [1e4, 1e20])
def test_mean_shift_isolates_outliers(magnitude):
    points, expected_labels = generate_blobs([100, 90, 80], dimensions=3, separation=30)
    labels = MeanShift().fit_predict(np.r_[points, magnitude * np.eye(3)[:2]])
    assert adjusted_rand_score(np.r_[expected_labels, 3, 4], labels) == 1


def test_mean_shift_separates_close_clusters_of_uneven_size():
    expected_labels = np.repeat(range(4), [3000, 1250, 400, 200])
    noise = np.random.default_rng(0).normal(size=(len(expected_labels), 14))
    labels = MeanShift().fit_predict(4.3 * np.eye(14)[expected_labels] + noise)
    assert adjusted_rand_score(expected_labels, labels) > 0.98


def test_reassign_boundary_points_keeps_labels_of_elongated_cluster():
    rng, modes = np.random.default_rng(0), torch.tensor([[0.0, 0], [8, 4]], dtype=torch.float64)
    labels = torch.arange(1000) // 500
    points = modes[labels] + torch.tensor(rng.normal(0, (4, 0.3), (1000, 2)))
    assert torch.equal(corrections.reassign_boundary_points(points, modes, labels), labels)


def test_mean_shift_shifts_isolated_points_twice_and_rejects_too_many(monkeypatch):
    seed_counts, shift = [], mean_shift.shift_seeds
    monkeypatch.setattr(
        mean_shift, "shift_seeds", lambda *a: seed_counts.append(len(a[0])) or shift(*a)
    )
    points, _ = generate_blobs([40_000])
    estimator = MeanShift(bandwidth=1, detail=100, device="cpu")
    with pytest.raises(InvalidInputError, match="too small for 40,000 items"):
        estimator.fit(points)
    assert not seed_counts
    assert len(estimator.fit(points[:2500]).cluster_centers_) == 2500
    assert sum(seed_counts) <= 2 * (2500 + landmarks.LANDMARKS)
