"""Measures whether a query contains a track's loudest sounds, or only shares its background.

Noise, reverberation and other voices add to a copy, so they hardly change its spectral peaks.
Another voice over the same music aligns as well as such a copy does, but lacks the track's peaks.
"""

import numpy as np
from numpy.typing import NDArray

from earmark.index.features.frames import CEPSTRA
from earmark.index.features.grid import STEP_FRAMES
from earmark.index.matching.refinement import Cepstra
from earmark.index.matching.spans import Span
from earmark.index.runtime.compiler import compile_loop, inline_loop

# On training audio, this accepts 99% of degraded copies, and rejects 98% of other voices.
_MAX_COPY_PEAK_ERROR = 9.0
# A span whose MFCC contours have a higher mean cosine is a copy, so its errors aren't measured.
MAX_MEASURED_CONTOUR_COSINE = 0.75
# A peak is this many standard deviations over the mean of its band. A trough is under that mean.
_PEAK_DEVIATIONS = 1.4
_FRAME_STRIDE = 2
_BAND_COUNT = 16
# `(CEPSTRA, _BAND_COUNT)`: the orthonormal inverse DCT, from MFCCs to a smooth spectrum.
_BASIS = np.float32(np.sqrt(2 / _BAND_COUNT)) * np.cos(
    np.outer(np.arange(CEPSTRA), np.arange(_BAND_COUNT) + 0.5) * np.pi / _BAND_COUNT,
    dtype=np.float32,
)
_BASIS[0] /= np.sqrt(2)


def matches_only_background(span: Span) -> bool:
    """Tell whether the query lacks the track's peaks. Loud interference fills its troughs too."""
    return span.peak_error > max(_MAX_COPY_PEAK_ERROR, span.trough_error)


@compile_loop
def measure_spectral_errors(
    cepstra: Cepstra, query_cepstra: Cepstra, first_row: int, offsets: NDArray[np.float64]
) -> tuple[float, float]:
    """Return the spectral error's standard deviation at the track's peaks and troughs.

    `cepstra` and `query_cepstra` are the `(frames, CEPSTRA)` MFCCs of a track and a window, and the
    results have their units. `offsets` is `(rows,)`: for each row from `first_row`, the track's
    frame less the window's. Each band's mean is removed first, which cancels equalisation.
    """
    frame_count = len(offsets) * STEP_FRAMES // _FRAME_STRIDE
    spectra = np.zeros((2, frame_count, _BAND_COUNT), np.float32)
    sums, squares = np.zeros((2, _BAND_COUNT), np.float32), np.zeros(_BAND_COUNT, np.float32)
    for index in range(frame_count):
        frame = first_row * STEP_FRAMES + index * _FRAME_STRIDE
        query_frame = round(frame - offsets[index * _FRAME_STRIDE // STEP_FRAMES])
        query_frame = min(max(query_frame, 0), len(query_cepstra) - 1)
        for column in range(CEPSTRA):
            value = np.float32(cepstra[min(frame, len(cepstra) - 1), column])
            query_value = np.float32(query_cepstra[query_frame, column])
            for band in range(_BAND_COUNT):
                spectra[0, index, band] += value * _BASIS[column, band]
                spectra[1, index, band] += query_value * _BASIS[column, band]
        for band in range(_BAND_COUNT):
            sums[0, band] += spectra[0, index, band]
            sums[1, band] += spectra[1, index, band]
            squares[band] += spectra[0, index, band] ** 2
    moments = np.zeros((2, 3))  # For peaks and troughs: the count, sum and sum of squares.
    for band in range(_BAND_COUNT):
        mean, query_mean = sums[0, band] / frame_count, sums[1, band] / frame_count
        deviation = np.sqrt(max(0.0, squares[band] / frame_count - mean**2))
        for index in range(frame_count):
            level = spectra[0, index, band] - mean
            if level < 0 or level > _PEAK_DEVIATIONS * deviation:
                error, is_trough = level - spectra[1, index, band] + query_mean, int(level < 0)
                moments[is_trough, 0] += 1
                moments[is_trough, 1] += error
                moments[is_trough, 2] += error**2
    return _compute_deviation(moments[0]), _compute_deviation(moments[1])


@inline_loop
def _compute_deviation(moments: NDArray[np.float64]) -> float:
    count = max(moments[0], 1.0)
    return float(np.sqrt(max(0.0, moments[2] / count - (moments[1] / count) ** 2)))
