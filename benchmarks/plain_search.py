"""The retrieval paper's search as a plain NumPy loop, over the same stored features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.index.kernels.divergence import RIDGE, VARIANCE_FLOOR
from earmark.index.kernels.zcr import BINS


class Sound(NamedTuple):
    """A recording or a clip, without its silent frames."""

    codes: NDArray[np.uint8]  # (frames,)
    mfccs: NDArray[np.float64]  # (frames, m)


def search_library(
    library: Sequence[Sound], clip: Sound, threshold: int, *, variable: bool = True
) -> tuple[list[tuple[float, int]], int]:
    """Return (K-L distance, recording index) pairs, nearest first, and the windows compared.

    `threshold` is a histogram intersection, in frames.
    """
    frame_count, query_histogram = len(clip.codes), np.bincount(clip.codes, minlength=BINS)
    results, comparison_count = [], 0
    clip_matrix = compute_matrix(clip.mfccs)
    for recording_index, (codes, mfccs) in enumerate(library):
        start_frame, current_threshold, best_intersection, best_start_frame = (
            0,
            threshold,
            threshold - 1,
            None,
        )
        while start_frame + frame_count <= len(codes):
            intersection = int(
                np.minimum(
                    np.bincount(codes[start_frame : start_frame + frame_count], minlength=BINS),
                    query_histogram,
                ).sum()
            )
            comparison_count += 1
            if intersection > best_intersection:
                best_intersection, best_start_frame = intersection, start_frame
                current_threshold = intersection if variable else threshold
            start_frame += max(1, current_threshold - intersection)  # Eq. 3, in frames.
        if best_start_frame is not None:
            window_matrix = compute_matrix(mfccs[best_start_frame : best_start_frame + frame_count])
            results.append((compute_distance(clip_matrix, window_matrix), recording_index))
    return sorted(results), comparison_count


def compute_distance(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """Return the K-L distance (eq. 6) between two `(m, m)` matrices."""
    ratios = np.linalg.solve(first, second) + np.linalg.solve(second, first)
    return float(np.trace(ratios) / 2 - len(first))


def compute_matrix(mfccs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the `(m, m)` autocorrelation matrix (eq. 5) of `(frames, m)` MFCCs."""
    standardised = (mfccs - mfccs.mean(0)) / np.sqrt(mfccs.var(0) + VARIANCE_FLOOR)
    return np.asarray(
        standardised.T @ standardised / len(standardised) + RIDGE * np.eye(mfccs.shape[1])
    )
