"""Slow reference implementations of the papers' equations, transcribed literally in float64."""

import numpy as np
import torch


def create_tensor(device, array, dtype=torch.float32):
    """Convert a reference's input to a kernel's."""
    return torch.tensor(np.asarray(array), dtype=dtype, device=device)


def count_zero_crossings(frame, order):
    """Eq. 2. `frame` starts with three samples of history."""
    signal = np.asarray(frame, float)
    for _ in range(order):
        signal = np.array([signal[n] - signal[n - 1] for n in range(1, len(signal))])
    signs = [1 if value >= 0 else -1 for value in signal[2 - order :]]
    return sum(abs(signs[n] - signs[n - 1]) for n in range(1, len(signs))) / 2


def compute_histogram(codes, bin_count=128):
    return np.array([sum(code == index for code in codes) for index in range(bin_count)])


def intersect_histograms(first, second):
    """Eq. 1."""
    return sum(min(a, b) for a, b in zip(first, second, strict=True))


def score_every_window(codes, query):
    """Eq. 1, in frames, at every start, with no skipping."""
    query_histogram = np.bincount(query, minlength=128)
    starts = range(len(codes) - len(query) + 1)
    return [
        np.minimum(
            np.bincount(codes[start : start + len(query)], minlength=128), query_histogram
        ).sum()
        for start in starts
    ]


def compute_autocorrelation(features, variance_floor=0):
    """Eq. 5, of `(frames, m)` features."""
    x = ((features - features.mean(0)) / np.sqrt(features.var(0) + variance_floor)).T
    return x @ x.T / x.shape[1]


def compute_kl_distance(mean1, c1, mean2, c2):
    """Eq. 6, with a plus between the inverses."""
    inverse1, inverse2, mean_difference = np.linalg.inv(c1), np.linalg.inv(c2), mean2 - mean1
    trace = np.trace(inverse1 @ c2 + inverse2 @ c1 - 2 * np.eye(len(c1)))
    return mean_difference @ (inverse2 + inverse1) @ mean_difference / 2 + trace / 2


def compute_pca(points):
    """Eq. 1 to 3 of the clustering paper."""
    centred = points - points.mean(0)
    covariance = sum(np.outer(x, x) for x in centred) / len(centred)
    values, vectors = np.linalg.eig(covariance)
    order = np.argsort(-values)
    return np.array([vectors[:, order].T @ x for x in centred]), values[order]


def shift_seed(y, points):
    """Eq. 8 with the Gaussian of eq. 9, at a bandwidth of 1."""
    weights = np.array([np.exp(-np.sum((y - x) ** 2) / 2) for x in points])
    return weights @ points / weights.sum()


def converge_seed(y, points):
    while np.linalg.norm((moved := shift_seed(y, points)) - y) >= 1e-6:
        y = moved
    return moved


def find_merged_pairs(centres, beta, max_distance):
    """Eq. 10 to 12: the nearest-neighbour pairs that become one cluster."""

    def compute_distance(a, b):
        return np.mean((centres[a] - centres[b]) ** 2)

    indices = range(len(centres))
    pairs = [
        (i, min((j for j in indices if j != i), key=lambda j: compute_distance(i, j)))
        for i in indices
    ]
    merged = set()
    for i, j in pairs:
        phi = [(n, m) for n, m in pairs if n == i or m == j]
        min_distance = min(compute_distance(*pair) for pair in phi)
        merged |= {
            pair
            for pair in phi
            if compute_distance(*pair) < beta * min_distance
            and compute_distance(*pair) < max_distance
        }
    return merged
