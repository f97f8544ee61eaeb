"""Synthesises sounds that are neither speech nor music: animal calls, alarms, motors, impacts."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.signal import butter, fftconvolve, sawtooth, sosfilt

from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE
from training import effects

type _Signal = NDArray[np.float64]

_MAX_HERTZ = 0.49 * SAMPLE_RATE


def generate_sound_effect(rng: Generator, sample_count: int) -> Samples:
    """Return a sound of a random family, with random parameters."""
    families = _generate_calls, _generate_alarm, _generate_motor, _generate_impacts, _generate_gusts
    generate = families[rng.choice(len(families), p=[0.22, 0.22, 0.16, 0.3, 0.1])]
    samples = generate(rng, sample_count).astype(np.float32)
    if rng.random() < 0.3:
        samples = effects.reverberate(rng, samples)
    if rng.random() < 0.4:
        noise = effects.generate_noise(rng, sample_count)
        samples = effects.mix_at_snr(samples, noise, rng.uniform(8, 35))
    return samples


def _draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_contour(rng: Generator, sample_count: int, knot_count: int) -> _Signal:
    """Return a piecewise linear curve through `knot_count` standard normal values."""
    positions = np.linspace(0, knot_count - 1, sample_count)
    return np.interp(positions, np.arange(knot_count), rng.standard_normal(knot_count))


def _draw_harmonic_gains(rng: Generator, max_count: int) -> _Signal:
    harmonics = np.arange(1, rng.integers(1, max_count + 1) + 1)
    gains = rng.uniform(0.2, 1, len(harmonics)) / harmonics ** rng.uniform(0.5, 2.5)
    return gains * (harmonics % 2 if rng.random() < 0.3 else 1)


def _oscillate(hertz: _Signal, harmonic_gains: _Signal) -> _Signal:
    """Return a tone whose fundamental follows `hertz`, without its harmonics past Nyquist."""
    harmonics, hertz = np.arange(1, len(harmonic_gains) + 1)[:, None], hertz.clip(1, _MAX_HERTZ - 1)
    phases = (2 * np.pi * (harmonics * hertz.cumsum() / SAMPLE_RATE % 1)).astype(np.float32)
    tone: _Signal = harmonic_gains @ (np.sin(phases) * (harmonics * hertz < _MAX_HERTZ))
    return tone


def _generate_calls(rng: Generator, sample_count: int) -> _Signal:
    """Return short frequency sweeps between pauses, as of birds, insects and whistles."""
    centre_hertz, depth = _draw_log_uniform(rng, 700, 3500), rng.uniform(0.03, 0.35)
    call_seconds, pause_seconds = (_draw_log_uniform(rng, 0.03, 0.5) for _ in range(2))
    gains, parts = _draw_harmonic_gains(rng, 3), list[_Signal]()
    while sum(map(len, parts)) < sample_count:
        length = int(call_seconds * rng.uniform(0.5, 1.6) * SAMPLE_RATE)
        hertz = centre_hertz * np.exp(depth * _draw_contour(rng, length, int(rng.integers(2, 5))))
        call = _oscillate(hertz, gains) * np.hanning(length) ** rng.uniform(0.3, 1.2)
        parts += [call, np.zeros(int(rng.gamma(2, pause_seconds / 2) * SAMPLE_RATE))]
    return np.concatenate(parts)[:sample_count]


def _generate_alarm(rng: Generator, sample_count: int) -> _Signal:
    """Return a tone with periodic frequency or amplitude modulation: a siren, beeps or ringing."""
    seconds = np.arange(sample_count) / SAMPLE_RATE
    phases = 2 * np.pi * (_draw_log_uniform(rng, 0.15, 7) * seconds + rng.random())
    sine = np.sin(phases)
    modulation = (sine, np.sign(sine), sawtooth(phases, rng.random()))[rng.integers(3)]
    is_pulsed = rng.random() < 0.3
    depth = rng.uniform(0, 0.1) if is_pulsed else rng.uniform(0.05, 0.55)
    hertz = _draw_log_uniform(rng, 300, 2400) * np.exp(depth * modulation)
    tone = _oscillate(hertz, _draw_harmonic_gains(rng, 1 if rng.random() < 0.4 else 7))
    if rng.random() < 0.2:
        tone += _oscillate(hertz * rng.uniform(1.03, 1.9), np.ones(1))
    return tone * (sine > rng.uniform(-0.8, 0.5)) if is_pulsed else tone


def _generate_motor(rng: Generator, sample_count: int) -> _Signal:
    """Return a low, rough tone whose speed drifts."""
    drift = rng.uniform(0.02, 0.5) * _draw_contour(rng, sample_count, int(rng.integers(2, 5)))
    tone = _oscillate(
        _draw_log_uniform(rng, 20, 220) * np.exp(drift), _draw_harmonic_gains(rng, 24)
    )
    tone = np.tanh(_draw_log_uniform(rng, 0.3, 6) * tone / tone.std())
    tone *= 1 + rng.uniform(0, 0.8) * effects.generate_noise(rng, sample_count).clip(-3, 3)
    return tone


def _generate_impacts(rng: Generator, sample_count: int) -> _Signal:
    """Return strikes of a few objects with inharmonic modes: knocks, steps, clicks and bells."""
    decay_seconds = _draw_log_uniform(rng, 0.008, 0.7)
    seconds = np.arange(int(min(6 * decay_seconds, 3) * SAMPLE_RATE)) / SAMPLE_RATE
    ratios = np.r_[1, 1 + rng.uniform(0.4, 2, rng.integers(0, 5)).cumsum()][:, None]
    gains = rng.uniform(0.4, 1, ratios.shape) / ratios ** rng.uniform(0.3, 1.5)
    envelopes = gains * np.exp(-seconds * ratios ** rng.uniform(0.3, 1.2) / decay_seconds)
    base_hertz, object_count = _draw_log_uniform(rng, 120, 1800), rng.integers(1, 4)
    max_rate_hertz = min(12, 1.2 / decay_seconds)
    strike_count = max(1, round(rng.uniform(0.6, max_rate_hertz) * sample_count / SAMPLE_RATE))
    onsets = rng.uniform(0, 1, strike_count)
    if rng.random() < 0.4:
        onsets = (np.arange(strike_count) + rng.random()) / strike_count
    onset_samples, output = (onsets * sample_count).astype(int), np.zeros(sample_count)
    noise_gain = rng.uniform(0, 1) * (decay_seconds < 0.1 and rng.random() < 0.5)
    for object_index in range(object_count):
        hertz = base_hertz * 2 ** rng.uniform(-0.5, 0.5) * ratios
        modes = envelopes * np.sin(2 * np.pi * hertz * seconds) * (hertz < _MAX_HERTZ)
        response = modes.sum(0) + noise_gain * envelopes[0] * rng.standard_normal(len(seconds))
        if rng.random() < 0.3:  # The object is damped.
            response = response[: int(len(response) * rng.uniform(0.1, 0.5))]
        impulses, strikes = np.zeros(sample_count), onset_samples[object_index::object_count]
        impulses[strikes] = rng.uniform(0.4, 1, len(strikes))
        output += fftconvolve(impulses, response)[:sample_count]
    return output


def _generate_gusts(rng: Generator, sample_count: int) -> _Signal:
    """Return band-limited noise whose level varies: wind, surf, traffic or scraping."""
    low_hertz = _draw_log_uniform(rng, 40, 2000)
    band = [low_hertz, min(_MAX_HERTZ, low_hertz * rng.uniform(1.3, 12))]
    sections = butter(2, band, "bandpass", fs=SAMPLE_RATE, output="sos")
    levels = _draw_contour(rng, sample_count, int(_draw_log_uniform(rng, 3, 60)))
    noise: _Signal = sosfilt(sections, rng.standard_normal(sample_count))
    return noise * np.exp(rng.uniform(0.3, 1.5) * levels)
