"""Synthesised voices and music at 8 kHz, for the demo and the tests."""

import io
import wave

import numpy as np
from numpy.typing import NDArray

RATE = 8000
type Samples = NDArray[np.float32]


def synthesise_voice(seed: int, seconds: float, *, pitch: float = 120) -> Samples:
    """Return syllables with gliding pitch and formants, about a median `pitch` in Hz."""
    rng, parts = np.random.default_rng(seed), list[NDArray[np.float64]]()
    formant_scale = (pitch / 120) ** 0.3
    while sum(map(len, parts)) < seconds * RATE:
        times = np.linspace(0, 1, int(rng.uniform(0.1, 0.32) * RATE))
        pitches = pitch * np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.16) * times)
        formants = formant_scale * rng.uniform([280, 850, 2200], [800, 2100, 3000], (2, 3))
        formant_tracks = formants[0] + np.outer(times, formants[1] - formants[0])
        harmonics = np.arange(1, int(3800 / pitches.max()))[:, None]
        gains = sum(
            1 / (1 + ((harmonics * pitches - track) / 90) ** 2) for track in formant_tracks.T
        )
        vowel = (
            gains / harmonics**0.7 * np.sin(2 * np.pi * harmonics * pitches.cumsum() / RATE)
        ).sum(0)
        consonant = np.diff(rng.normal(0, 0.02, int(rng.uniform(0.02, 0.08) * RATE)))
        pause = np.zeros(int(rng.exponential(0.08) * RATE))
        parts += [consonant, vowel * np.sin(np.pi * times) ** 0.6 * rng.uniform(0.5, 1), pause]
    return _normalise_and_dither(rng, np.concatenate(parts)[: int(seconds * RATE)])


def synthesise_music(seed: int, seconds: float) -> Samples:
    """Return three lines of plucked notes that never repeat."""
    rng, length = np.random.default_rng(seed), int(seconds * RATE)
    output, times = np.zeros(length + RATE), np.arange(RATE) / RATE
    beat_seconds, key = rng.uniform(0.16, 0.24), 2 ** rng.uniform(0, 0.5)
    for lowest_hz in 80, 200, 400:
        start_seconds = 0.0
        while start_seconds < seconds:
            pitch = lowest_hz * key * 2 ** (rng.choice([0, 2, 4, 5, 7, 9, 11, 12, 14]) / 12)
            partials = (
                np.sin(2 * np.pi * n * pitch * times) * rng.uniform(0.3, 1) / n for n in (1, 2, 3)
            )
            envelope = np.exp(-3 * times) * np.minimum(1, 200 * times) * (1 - times)
            output[int(start_seconds * RATE) :][:RATE] += sum(partials) * envelope
            start_seconds += beat_seconds * rng.integers(1, 4)
    return _normalise_and_dither(rng, output[:length])


def add_noise(samples: Samples, snr_db: float, seed: int = 0) -> Samples:
    """Add white noise `snr_db` below `samples`."""
    noise = np.random.default_rng(seed).normal(
        0, samples.std() * 10 ** (-snr_db / 20), len(samples)
    )
    return (samples + noise).astype(np.float32)


def to_pcm(samples: Samples) -> bytes:
    """Return `samples` as 16-bit little-endian PCM."""
    return np.asarray(samples.clip(-1, 1) * 32767, "<i2").tobytes()


def encode_wav(samples: Samples, rate: int = RATE) -> bytes:
    """Return a 16-bit mono WAV file of `samples`, whose full scale is 1."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(to_pcm(samples))
    return content.getvalue()


def _normalise_and_dither(rng: np.random.Generator, samples: NDArray[np.float64]) -> Samples:
    return np.asarray(0.1 * samples / samples.std() + rng.normal(0, 2e-4, len(samples)), np.float32)
