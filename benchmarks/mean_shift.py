"""Mean-shift beside scikit-learn's, and its shortcuts beside the run of every point."""

import functools
import multiprocessing
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import sklearn.cluster
import torch
from numpy.typing import NDArray
from sklearn.metrics import adjusted_rand_score

from benchmarks.report import print_table
from earmark.index import MeanShift
from earmark.index.cluster import grouping, items, spaces
from earmark.index.cluster.bandwidth import estimate_by_neighbours
from earmark.index.features.columns import (
    WAVELET_COLUMN,
)
from earmark.index.kernels import landmarks
from earmark.index.store.directory import Store

type Points = NDArray[np.float64]
DIMENSIONS = 14
# Of the standardised wavelet features: the two ratios, then the MFCCs.
_REAL_FEATURE_WEIGHTS = [1, 1] + [0.11 + 0.017 * n for n in range(12)]
# The relative sizes of the clusters, and the separation of their centres, in standard deviations.
SHAPES: dict[str, tuple[list[float], float]] = {
    "Clean": ([1] * 8, 16),
    "Overlapping": ([1] * 8, 5.5),
    "Uneven": ([60, 25, 8, 4, 2, 0.7, 0.3], 9),
    "Real features": ([], 0),
}


def run_benchmark(_: Path, index: Path) -> None:
    """Print the time and the adjusted Rand index for each shape."""
    rows: list[list[object]] = []
    for shape in SHAPES:
        points, expected_labels = _generate_points(shape, 10_000, index)
        bandwidth = _fit_points(shape, points).bandwidth_
        radius = sklearn.cluster.estimate_bandwidth(points, quantile=0.05, n_samples=1000)
        fits = (
            functools.partial(_fit_points, shape, points),
            functools.partial(_fit_points, shape, points, bandwidth),
        )
        cells = [_time_fit(fit, expected_labels, repeats=5) for fit in fits]
        for binned in False, True:
            peer = sklearn.cluster.MeanShift(bandwidth=radius, bin_seeding=binned, n_jobs=-1)
            cells.append(_time_fit(functools.partial(peer.fit, points), expected_labels))
        rows.append(
            [shape, *(f"{s:.3g} s" + (f" ({r:.3f})" if r is not None else "") for s, r in cells)]
        )
    headers: Sequence[str] = "", "Earmark", "Given its bandwidth", "scikit-learn", "`bin_seeding`"
    print_table("Mean-shift of 10,000", headers, rows)
    rows = []
    for shape in SHAPES:
        # A separate process, so that its peak memory is this run's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            rows.append(
                [
                    shape,
                    *process.submit(_measure_million, shape, index).result(),
                    *_measure_agreement(shape, index),
                ]
            )
    headers = (
        "",
        "Seconds",
        "Rand index",
        "Peak MB",
        "Shortcut at 20,000",
        "With a quarter as the density",
    )
    print_table("Mean-shift of a million", headers, rows)


def _generate_points(
    shape: str, count: int, index: Path
) -> tuple[Points, NDArray[np.int64] | None]:
    rng, (sizes, separation) = np.random.default_rng(0), SHAPES[shape]
    if not sizes:
        real = _load_real_features(index)
        return real[rng.permutation(count) % len(real)] + rng.normal(
            0, 0.02, (count, DIMENSIONS)
        ), None
    centres = rng.normal(0, separation / (2 * DIMENSIONS) ** 0.5, (len(sizes), DIMENSIONS))
    expected_labels = rng.choice(len(sizes), count, p=np.divide(sizes, sum(sizes)))
    return centres[expected_labels] + rng.normal(size=(count, DIMENSIONS)), expected_labels


def _load_real_features(index: Path) -> Points:
    """The wavelet features of every stretch of 10 s in the library, a second apart."""
    store = Store(index, torch.device("cpu"), create=False)
    parts = []
    for view in store.get_snapshot().views:
        first = torch.arange(len(view.segment.columns[WAVELET_COLUMN]) - 10)
        parts.append(
            spaces.extract_wavelet_features(items.Items(view.segment, first, first, first + 10))[0]
        )
    store.close()
    features = torch.cat(parts)
    features = features * (torch.tensor(_REAL_FEATURE_WEIGHTS) / features.std(0))
    return features[
        torch.randperm(len(features), generator=torch.Generator().manual_seed(0))
    ].numpy()


def _fit_points(shape: str, points: Points, bandwidth: float | None = None) -> MeanShift:
    """Wavelet features overlap, so they get the bandwidth that `--features wavelet` would."""
    if not (bandwidth or SHAPES[shape][0]):
        bandwidth = estimate_by_neighbours(torch.from_numpy(points))
    return MeanShift(bandwidth=bandwidth, device="cpu").fit(points)


def _time_fit(
    fit: Callable[[], Any], expected_labels: NDArray[np.int64] | None, repeats: int = 1
) -> list[Any]:
    started = time.perf_counter()
    for _ in range(repeats):
        labels = fit().labels_
    seconds = (time.perf_counter() - started) / repeats
    return [
        seconds,
        None if expected_labels is None else adjusted_rand_score(expected_labels, labels),
    ]


def _measure_million(shape: str, index: Path) -> list[object]:
    points, expected_labels = _generate_points(shape, 1_000_000, index)
    return [
        *_time_fit(lambda: _fit_points(shape, points), expected_labels),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    ]


def _measure_agreement(shape: str, index: Path) -> list[float]:
    points, _ = _generate_points(shape, 20_000, index)
    with mock.patch.dict(grouping.MAX_EXACT_POINTS, cpu=len(points)):
        exact = _fit_points(shape, points).labels_
    followed = _fit_points(shape, points)
    with mock.patch.object(landmarks, "DENSITY_POINTS", len(points) // 4):
        return [
            adjusted_rand_score(exact, result.labels_)
            for result in (followed, _fit_points(shape, points))
        ]
