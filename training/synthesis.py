"""Synthetic training audio: music with varied instruments, and sound effects."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE
from examples import sounds
from training import effects
from training.config import STATIONARY

_MAX_PARTIAL_HZ = 3950
_SCALES = ([0, 2, 4, 5, 7, 9, 11], [0, 2, 3, 5, 7, 8, 10], [0, 3, 5, 7, 10], list(range(12)))


def synthesise_audio(audio_class: str, seed: int, seconds: float) -> Samples:
    """Return 1-D audio of "speech", "music", "effects" or `STATIONARY`, at an RMS of `LEVEL`."""
    rng, length = np.random.default_rng(seed), int(seconds * SAMPLE_RATE)
    if audio_class == "speech":
        samples = sounds.synthesise_voice(
            seed, seconds, pitch=np.exp(rng.uniform(np.log(85), np.log(290)))
        )
    elif audio_class == STATIONARY:
        return effects.generate_stationary_sound(rng, length)
    else:
        samples = (_compose_music if audio_class == "music" else _generate_effects)(rng, length)
    return effects.normalise_level(samples)


class _Instrument:
    """A random spectrum of partials, with its envelope and vibrato."""

    def __init__(self, rng: Generator) -> None:
        orders = np.arange(1, rng.integers(2, 20))
        stiffness = rng.choice(
            [0, 10 ** rng.uniform(-4, -3), rng.uniform(0, 0.3)], p=[0.5, 0.4, 0.1]
        )
        self._ratios = orders * np.sqrt(1 + stiffness * orders**2)
        self._gains = np.exp(rng.normal(0, 0.7, len(orders))) / orders ** rng.uniform(0.3, 2)
        self._decay_rates = 10 ** rng.uniform(-0.7, 1) * orders ** rng.uniform(0, 1)
        self._attack_seconds = 10 ** rng.uniform(-2.7, -0.9)
        self._vibrato_depth = rng.choice([0, rng.uniform(0, 0.015)])

    def synthesise_note(self, rng: Generator, pitches_hz: NDArray[np.float64]) -> Samples:
        """Return one sample for each of the instantaneous `pitches_hz`."""
        times = np.arange(len(pitches_hz), dtype=np.float32) / SAMPLE_RATE
        vibrato = self._vibrato_depth * np.sin(rng.uniform(25, 45) * times + rng.uniform(0, 7))
        phases = (2 * np.pi / SAMPLE_RATE * np.cumsum(pitches_hz * (1 + vibrato))).astype("f4")
        count = max(1, int(np.searchsorted(self._ratios, _MAX_PARTIAL_HZ / pitches_hz.max())))
        ratios, rates = (
            column[:count, None].astype("f4") for column in (self._ratios, self._decay_rates)
        )
        gains = self._gains[:count] * np.exp(rng.normal(0, 0.3, count))
        note = np.einsum(
            "p,pt->t", gains.astype("f4"), np.sin(ratios * phases) * np.exp(-rates * times)
        )
        envelope = np.minimum(times / self._attack_seconds, times[::-1] / 0.03).clip(max=1)
        return np.asarray(note * envelope, np.float32)


def _compose_music(rng: Generator, length: int) -> Samples:
    output = np.zeros(length + 4 * SAMPLE_RATE, np.float32)
    beat_seconds, scale = rng.uniform(0.11, 0.4), _SCALES[rng.integers(len(_SCALES))]
    # Real music shares a tuning, so its partials coincide more often than random ones would.
    tonic_hz = 55 * 2 ** ((rng.integers(12) + rng.normal(0, 0.1)) / 12)
    for _ in range(rng.integers(1, 5)):
        instrument, octave, chord_size = _Instrument(rng), rng.integers(5), rng.choice([1, 1, 2, 3])
        max_beats, level, start = rng.integers(2, 6), np.exp(rng.normal(0, 0.5)), 0
        while start < length:
            duration_samples = int(beat_seconds * rng.integers(1, max_beats) * SAMPLE_RATE)
            for degree in rng.integers(2 * len(scale), size=chord_size * (rng.random() < 0.9)):
                semitones = scale[degree % len(scale)] + 12 * (degree // len(scale))
                pitch_hz = min(tonic_hz * 2 ** (octave + semitones / 12), 2500)
                pitches_hz = np.full(int(duration_samples * rng.uniform(0.7, 2)), pitch_hz)
                note = (
                    instrument.synthesise_note(rng, pitches_hz) * level * np.exp(rng.normal(0, 0.3))
                )
                output[start : start + len(note)] += note
            start += duration_samples + int(rng.integers(-60, 60))
    if rng.random() < 0.4:
        drums, level = [_generate_burst(rng) for _ in range(3)], output.std() * rng.uniform(0.5, 3)
        for start in range(0, length, int(beat_seconds * SAMPLE_RATE)):
            drum = drums[rng.integers(3)] * level * (rng.random() < 0.7)
            output[start : start + len(drum)] += drum
    return effects.reverberate(rng, output[:length]) if rng.random() < 0.6 else output[:length]


def _generate_burst(rng: Generator) -> Samples:
    """Return a decaying burst of coloured noise."""
    length = int(rng.uniform(0.05, 0.5) * SAMPLE_RATE)
    noise = effects.equalise(rng, effects.generate_noise(rng, length), depth_db=10)
    return np.asarray(noise / noise.std() * np.exp(-np.linspace(0, 6, length)), np.float32)


def _generate_effects(rng: Generator, length: int) -> Samples:
    """Join series of sweeps, alternating tones, struck notes and bursts."""
    parts, sample_count = list[Samples](), 0
    while sample_count < length:
        instrument, burst, style = _Instrument(rng), _generate_burst(rng), rng.integers(4)
        centre_hz, end = 10 ** rng.uniform(1.7, 3.4), sample_count + rng.uniform(1, 5) * SAMPLE_RATE
        event_seconds, gap_seconds = (
            10 ** rng.uniform(-1.2, 0.2),
            rng.choice([0, rng.uniform(0, 0.4)]),
        )
        while sample_count < end:
            event_samples = int(event_seconds * rng.uniform(0.5, 1.5) * SAMPLE_RATE)
            knots = centre_hz * np.exp(rng.normal(0, 0.25, rng.integers(2, 5) if style < 2 else 1))
            pitches_hz = np.interp(
                np.linspace(0, len(knots) - 1, event_samples), range(len(knots)), knots
            )
            event = (
                burst if style == 3 else instrument.synthesise_note(rng, pitches_hz.clip(max=3800))
            )
            parts.append(
                np.pad(event / event.std(), (0, int(rng.uniform(0, gap_seconds) * SAMPLE_RATE)))
            )
            sample_count += len(parts[-1])
    return effects.mix_at_snr(
        np.concatenate(parts)[:length], effects.generate_noise(rng, length), rng.uniform(15, 80)
    )
