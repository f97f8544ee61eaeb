"""Effects on one recording, drawn from a NumPy generator, and stationary sounds.

Audio is 1-D at 8 kHz, and every `length` is in samples. `degradation` works on batches.
"""

from collections.abc import Sequence

import numpy as np
import soxr
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.ndimage import uniform_filter1d
from scipy.signal import butter, correlate, sosfilt

from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE
from training import filters
from training.degradation import LEVEL


def compute_rms(samples: Samples) -> float:
    """Return the root mean square, which is never 0."""
    return float(np.sqrt(np.mean(np.square(samples)))) + 1e-9


def _to_float32(samples: ArrayLike) -> Samples:
    return np.asarray(samples, np.float32)


def _to_batch(values: ArrayLike) -> torch.Tensor:
    """Copy 1-D `values` to a `(1, length)` float32 tensor."""
    return torch.from_numpy(np.array(values, np.float32))[None]


def normalise_level(samples: Samples, level: float = LEVEL) -> Samples:
    """Scale `samples` to an RMS of `level`."""
    return _to_float32(samples * (level / compute_rms(samples)))


def draw_excerpt(rng: Generator, samples: Samples, length: int) -> Samples:
    """Return a random excerpt. Audio that is shorter than `length` is repeated."""
    if len(samples) <= length:
        return np.resize(samples, length)
    start = rng.integers(len(samples) - length)
    return samples[start : start + length]


def mix_at_snr(samples: Samples, interference: Samples, snr_db: float) -> Samples:
    """Add `interference`, of the same length, `snr_db` below `samples`."""
    return _to_float32(
        samples
        + interference
        * np.float32(compute_rms(samples) / compute_rms(interference) * 10 ** (-snr_db / 20))
    )


def change_speed(samples: Samples, factor: float) -> Samples:
    """Resample, which multiplies both tempo and pitch by `factor`."""
    return _to_float32(soxr.resample(samples, SAMPLE_RATE * factor, SAMPLE_RATE))


def change_tempo(samples: Samples, factors: Sequence[float]) -> Samples:
    """Change the tempo at the same pitch, by waveform similarity overlap-add (WSOLA).

    The speed is interpolated between `factors`, which are spaced evenly over the audio.
    """
    hop_samples, radius_samples = 192, 64
    window = np.hanning(2 * hop_samples + 1)[:-1]
    padded = np.pad(samples, (hop_samples + radius_samples, 4 * hop_samples + radius_samples))
    output = np.zeros(int(len(samples) / min(factors)) + 4 * hop_samples)
    knots = np.linspace(0, len(samples), len(factors))
    read_position, previous_start, write_position = 0.0, radius_samples - hop_samples, 0
    while read_position < len(samples):
        continuation = padded[previous_start + hop_samples :][: 2 * hop_samples]
        search_region = padded[int(read_position) :][: 2 * (hop_samples + radius_samples)]
        previous_start = int(read_position) + int(
            correlate(search_region, continuation, "valid", "direct").argmax()
        )
        output[write_position : write_position + 2 * hop_samples] += (
            padded[previous_start:][: 2 * hop_samples] * window
        )
        read_position += hop_samples * float(np.interp(read_position, knots, factors))
        write_position += hop_samples
    return _to_float32(output[hop_samples : write_position + hop_samples])


def equalise(rng: Generator, samples: Samples, *, depth_db: float, tilt_db: float = 0) -> Samples:
    """Apply a smooth random response, which falls by `tilt_db` per octave."""
    knots_db = _to_batch(rng.normal(0, depth_db, 9)).flip(1)
    return filters.apply_equaliser(_to_batch(samples), knots_db, tilt_db)[0].numpy()


def generate_noise(rng: Generator, length: int) -> Samples:
    """Return white or coloured Gaussian noise."""
    white = rng.standard_normal(length, np.float32)
    if rng.random() < 0.4:
        return white
    return equalise(rng, white, depth_db=rng.uniform(0, 5), tilt_db=rng.uniform(-1, 7))


def generate_tones(rng: Generator, length: int) -> Samples:
    """Return mains hum, a buzz, or one or two pure tones."""
    if rng.random() < 0.4:
        fundamental_hz = rng.choice([50, 60, 100, 120, rng.uniform(60, 1000)])
        frequencies_hz = (fundamental_hz * np.arange(1, 40, rng.integers(1, 3)))[
            : rng.integers(1, 25)
        ]
    else:
        frequencies_hz = np.exp(rng.uniform(np.log(60), np.log(3900), rng.integers(1, 3)))
    frequencies_hz = frequencies_hz[frequencies_hz < SAMPLE_RATE / 2]
    gains = rng.uniform(0.3, 1, len(frequencies_hz)) / np.arange(
        1, len(frequencies_hz) + 1
    ) ** rng.uniform(0, 2)
    cycles = np.outer(frequencies_hz / SAMPLE_RATE, np.arange(length) + rng.uniform(0, 1e5)) % 1
    return _to_float32(
        np.einsum("p,pt->t", _to_float32(gains), np.sin(_to_float32(2 * np.pi * cycles)))
    )


def generate_stationary_sound(rng: Generator, length: int) -> Samples:
    """Return silence, noise, or tones with noise."""
    choice = rng.random()
    if choice < 0.05:
        return np.zeros(length, np.float32)
    if choice < 0.45:
        sound = generate_noise(rng, length)
    else:
        sound = mix_at_snr(
            generate_tones(rng, length), generate_noise(rng, length), rng.uniform(-5, 90)
        )
    return normalise_level(sound)


def reverberate(rng: Generator, samples: Samples) -> Samples:
    """Apply a room with a decay of 0.15 to 1 s, or a few separate echoes."""
    reflections, decay_seconds = rng.standard_normal(filters.IMPULSE_SAMPLES), rng.uniform(0.15, 1)
    if rng.random() < 0.2:
        reflections *= rng.random(len(reflections)) < 0.003
    return filters.apply_reverberation(
        _to_batch(samples), _to_batch(reflections), decay_seconds, rng.uniform(-10, 4)
    )[0].numpy()


def limit_band(rng: Generator, samples: Samples) -> Samples:
    """Apply a Butterworth band-pass like that of a telephone."""
    band_hz = [rng.uniform(100, 450), rng.uniform(2400, 3900)]
    sections = butter(rng.integers(1, 6), band_hz, "bandpass", fs=SAMPLE_RATE, output="sos")
    return _to_float32(sosfilt(sections, samples))


def distort(rng: Generator, samples: Samples) -> Samples:
    """Apply clipping, packet loss, compression or a noise gate."""
    choice, level = rng.integers(4), compute_rms(samples)
    if choice == 0:
        limit = level * rng.uniform(0.6, 2.5)
        return _to_float32(np.clip(samples, -limit, limit))
    if choice == 1:
        is_received = rng.random(len(samples) // 160 + 1) > rng.uniform(0.02, 0.15)
        return _to_float32(samples * np.repeat(is_received, 160)[: len(samples)])
    power = np.abs(uniform_filter1d(samples**2, rng.integers(200, 2000))) / level**2
    if choice == 2:
        return _to_float32(samples / (power + 0.01) ** rng.uniform(0.15, 0.45))
    return _to_float32(samples * power / (power + rng.uniform(0.02, 0.3)))
