"""Deterministic linear filters of `(count, samples)` waveforms at 8 kHz, on any device.

`degradation` and `effects` draw their parameters.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from earmark.index.features.grid import SAMPLE_RATE

# The length of a room's impulse response: 0.7 s.
IMPULSE_SAMPLES = 5600
# An equaliser's knots span this many octaves down from 4 kHz.
_EQUALISER_OCTAVES = 6.36


def apply_equaliser(waveforms: Tensor, knots_db: Tensor, tilt_db: Tensor | float) -> Tensor:
    """Apply gains that are interpolated over octaves, and return `(count, samples)`.

    `knots_db` is `(count, knots)`, from the highest frequency to the lowest. The gain also falls by
    `tilt_db`, a scalar or `(count, 1)`, with each octave.
    """
    knot_indices = torch.arange(knots_db.shape[1], device=knots_db.device)[:, None]
    knot_spacing_octaves = _EQUALISER_OCTAVES / (len(knot_indices) - 1)

    def compute_response(frequencies_hz: Tensor) -> Tensor:
        octaves = torch.log2(frequencies_hz / 4000 + 1 / 80)
        weights = (1 - (octaves / knot_spacing_octaves + knot_indices).abs()).relu()
        gains: Tensor = 10 ** ((knots_db @ weights - tilt_db * octaves) / 20)
        return gains

    return apply_response(waveforms, compute_response)


def apply_reverberation(
    waveforms: Tensor, reflections: Tensor, decay_seconds: Tensor | float, tail_db: Tensor | float
) -> Tensor:
    """Add a reverberant tail to the direct sound, and return `(count, samples)`.

    `reflections` is `(count, IMPULSE_SAMPLES)` noise, which decays by 60 dB in `decay_seconds`. The
    tail's energy is `tail_db` relative to the direct sound. Each is a scalar or `(count, 1)`.
    """
    times = torch.arange(IMPULSE_SAMPLES, device=waveforms.device) / SAMPLE_RATE
    tail = reflections * 10 ** (-3 * times / decay_seconds)
    impulse = F.normalize(tail, dim=1) * 10 ** (tail_db / 20)
    impulse[:, 0] = 1
    return apply_response(
        waveforms, lambda frequencies_hz: torch.fft.rfft(impulse, 2 * len(frequencies_hz) - 2)
    )


def apply_response(waveforms: Tensor, compute_response: Callable[[Tensor], Tensor]) -> Tensor:
    """Multiply each spectrum by a response, and return `(count, samples)`.

    `compute_response` maps `(bins,)` frequencies in Hz to `(count, bins)` gains.
    """
    fft_size = compute_fft_size(waveforms.shape[1] + IMPULSE_SAMPLES)
    frequencies_hz = torch.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE, device=waveforms.device)
    spectra = torch.fft.rfft(waveforms, fft_size) * compute_response(frequencies_hz)
    filtered: Tensor = torch.fft.irfft(spectra)
    return filtered[:, : waveforms.shape[1]]


def compute_fft_size(sample_count: int) -> int:
    """Return an even FFT size of at least `sample_count` that has only small prime factors."""
    return 2 * int(next_fast_len(-(-sample_count // 2), real=True))
