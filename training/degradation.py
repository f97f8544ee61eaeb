"""Random acoustic and transmission channels, applied to batches of waveforms on any device.

`waveforms`, `like` and results are `(count, samples)` at 8 kHz, unless a docstring says otherwise.
"""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from training import filters

# The RMS of all training audio.
LEVEL = 0.08
# The 1-D samples of each audio class ("speech", "music", "effects"), concatenated.
type AudioPool = Mapping[str, Tensor]

_CODEC_FRAME_SAMPLES = 256


def sample_uniform(like: Tensor, low: float, high: float) -> Tensor:
    """Return `(count, 1)` random values, one for each row of `like`."""
    return torch.empty(len(like), 1, device=like.device).uniform_(low, high)


def apply_randomly(
    waveforms: Tensor, probability: float, effect: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply `effect` to each row with `probability`.

    The number of rows is drawn on the host, which avoids synchronising with the device.
    """
    count = int((torch.rand(len(waveforms)) < probability).sum())
    if not count:
        return waveforms
    rows = torch.rand(len(waveforms), device=waveforms.device).argsort()[:count]
    return waveforms.index_copy(0, rows, effect(waveforms[rows]))


def normalise_level(waveforms: Tensor) -> Tensor:
    """Scale each row to an RMS of `LEVEL`."""
    return waveforms * (LEVEL / (waveforms.square().mean(1, keepdim=True).sqrt() + 1e-7))


def mix_at_ratio(waveforms: Tensor, interference: Tensor, snr_db: Tensor) -> Tensor:
    """Normalise `waveforms`, and add `interference` at the `(count, 1)` ratios `snr_db`."""
    return normalise_level(waveforms) + normalise_level(interference) * torch.pow(10, -snr_db / 20)


def draw_excerpts(audio: Tensor, count: int, length: int) -> Tensor:
    """Return `(count, length)` random excerpts of 1-D `audio`."""
    starts = torch.randint(len(audio) - length, (count,), device=audio.device)
    return audio.unfold(0, length, 1)[starts].float()


def interpolate_samples(waveforms: Tensor, positions: Tensor) -> Tensor:
    """Return the values at `(count, k)` fractional sample `positions`, in that shape.

    Interpolation is linear, after 4x oversampling.
    """
    fft_size = filters.compute_fft_size(waveforms.shape[1])
    oversampled = torch.fft.irfft(torch.fft.rfft(waveforms, fft_size), 4 * fft_size) * 4
    positions = (4 * positions).clamp(0, 4 * fft_size - 2)
    lower_indices = positions.long()
    return torch.lerp(
        oversampled.gather(1, lower_indices),
        oversampled.gather(1, lower_indices + 1),
        (positions - lower_indices).float(),
    )


def equalise(waveforms: Tensor, *, depth_db: float, tilt_db: tuple[float, float]) -> Tensor:
    """Apply a smooth random response, with a slope in the range `tilt_db` down per octave."""
    knots_db = torch.randn(len(waveforms), 13, device=waveforms.device)
    knots_db *= sample_uniform(waveforms, 0, depth_db)
    return filters.apply_equaliser(waveforms, knots_db, sample_uniform(waveforms, *tilt_db))


def limit_band(waveforms: Tensor) -> Tensor:
    """Apply a high-pass of up to 800 Hz and a low-pass from 2,200 Hz up."""
    low_hz = 800 * 8 ** -sample_uniform(waveforms, 0, 1)
    high_hz, order = sample_uniform(waveforms, 2200, 5000), sample_uniform(waveforms, 2, 10)
    return filters.apply_response(
        waveforms,
        lambda frequencies_hz: (
            (1 + (low_hz / (frequencies_hz + 1)) ** order)
            * (1 + (frequencies_hz / high_hz) ** (2 * order))
        ).rsqrt(),
    )


def reverberate(waveforms: Tensor) -> Tensor:
    """Apply a room with a decay of 0.1 to 1 s, and a tail of -12 to 10 dB."""
    reflections = torch.randn(len(waveforms), filters.IMPULSE_SAMPLES, device=waveforms.device)
    decay_seconds = 10 ** sample_uniform(waveforms, -1, 0)
    reflections *= torch.rand_like(reflections) < 10 ** sample_uniform(waveforms, -2.5, 4)
    tail_db = sample_uniform(waveforms, -12, 10)
    return filters.apply_reverberation(waveforms, reflections, decay_seconds, tail_db)


def modulate_level(waveforms: Tensor, depth_db: float) -> Tensor:
    """Vary the gain about every 0.3 s, with a standard deviation of up to `depth_db`."""
    knots_db = torch.randn(
        len(waveforms), 1, waveforms.shape[1] // 2500 + 2, device=waveforms.device
    )
    gains_db = F.interpolate(knots_db, waveforms.shape[1], mode="linear")[:, 0]
    return waveforms * 10 ** (gains_db * sample_uniform(waveforms, 0, depth_db) / 20)


def generate_noise(like: Tensor) -> Tensor:
    """Return white or coloured Gaussian noise."""
    noise = torch.randn_like(like)
    return apply_randomly(noise, 0.8, lambda rows: equalise(rows, depth_db=7, tilt_db=(-1, 8)))


def generate_interference(like: Tensor, pool: AudioPool) -> Tensor:
    """Return, for each row: noise, babble, one talker, music or effects."""

    def create_sampler(audio_class: str) -> Callable[[Tensor], Tensor]:
        return lambda rows: normalise_level(draw_excerpts(pool[audio_class], *rows.shape))

    def generate_babble(rows: Tensor) -> Tensor:
        talkers = normalise_level(draw_excerpts(pool["speech"], len(rows) + 16, rows.shape[1]))
        gains = torch.rand(len(rows), len(talkers), device=rows.device)
        ranks = gains.argsort(1).argsort(1)
        return (gains * (ranks >= len(talkers) - sample_uniform(rows, 2, 16))) @ talkers

    interference = apply_randomly(create_sampler("speech")(like), 0.42, generate_babble)
    interference = apply_randomly(interference, 0.2, create_sampler("music"))
    interference = apply_randomly(interference, 0.08, create_sampler("effects"))
    interference = apply_randomly(interference, 0.5, reverberate)
    interference = apply_randomly(
        interference, 0.6, lambda rows: equalise(rows, depth_db=5, tilt_db=(-3, 3))
    )
    interference = apply_randomly(
        interference,
        0.6,
        lambda rows: mix_at_ratio(rows, generate_noise(rows), sample_uniform(rows, 0, 30)),
    )
    return apply_randomly(
        interference,
        0.3,
        lambda rows: apply_randomly(generate_noise(rows), 0.4, lambda x: modulate_level(x, 6)),
    )


def clip_peaks(waveforms: Tensor) -> Tensor:
    """Saturate softly, at 0.5 to 4 times the RMS."""
    return (normalise_level(waveforms) / (LEVEL * sample_uniform(waveforms, 0.5, 4))).tanh()


def change_dynamics(waveforms: Tensor) -> Tensor:
    """Compress or expand, by the power over 64 ms."""
    power = F.avg_pool1d((normalise_level(waveforms) / LEVEL).square()[:, None], 512, 128, 256)
    power = F.interpolate(power, waveforms.shape[1], mode="linear")[:, 0]
    return waveforms * (power + 0.01) ** sample_uniform(waveforms, -0.45, 0.4)


def drop_packets(waveforms: Tensor) -> Tensor:
    """Mute 2 to 20% of the packets of 20 ms."""
    draws = torch.rand(len(waveforms), waveforms.shape[1] // 160 + 1, device=waveforms.device)
    is_received = draws > sample_uniform(waveforms, 0.02, 0.2)
    return waveforms * is_received.repeat_interleave(160, 1)[:, : waveforms.shape[1]]


def simulate_codec(waveforms: Tensor) -> Tensor:
    """Add noise in the shape of the spectral envelope, and erase weak bins.

    Speech codecs do the first. Transform codecs and noise suppressors do the second.
    """
    fft_size = _CODEC_FRAME_SAMPLES
    window = torch.hann_window(fft_size, device=waveforms.device).sqrt()
    spectra = torch.stft(waveforms, fft_size, fft_size // 2, window=window, return_complex=True).mT
    magnitudes = spectra.abs()
    envelope = F.avg_pool1d(magnitudes, 13, 1, 6)
    noise_gain = 10 ** (sample_uniform(waveforms, -25, 0)[..., None] / 20)
    floor = (
        magnitudes.mean((1, 2), keepdim=True) * 10 ** sample_uniform(waveforms, -2.5, 0)[..., None]
    )
    spectra = (spectra + torch.randn_like(spectra) * envelope * noise_gain) * (magnitudes > floor)
    frames = torch.fft.irfft(spectra) * window
    halves = frames[:, :-1, fft_size // 2 :] + frames[:, 1:, : fft_size // 2]
    return F.pad(halves.flatten(1), (0, fft_size))[:, : waveforms.shape[1]]


def degrade(waveforms: Tensor, pool: AudioPool, *, snr_db: tuple[float, float]) -> Tensor:
    """Simulate a loudspeaker, a room, interference in the range `snr_db`, and a telephone line."""

    def add_interference(rows: Tensor) -> Tensor:
        return mix_at_ratio(rows, generate_interference(rows, pool), sample_uniform(rows, *snr_db))

    def apply_colouration(rows: Tensor) -> Tensor:
        return equalise(rows, depth_db=6, tilt_db=(-3, 3))

    severity = min(1.0, max(0.3, (12 - snr_db[0]) / 24))
    stages: list[tuple[float, Callable[[Tensor], Tensor]]] = [
        (0.5 * severity, limit_band),
        (0.15 * severity, clip_peaks),
        (0.7 * severity, reverberate),
        (0.6 * severity, apply_colouration),
        (0.45 + 0.5 * severity, add_interference),
        (0.25, apply_colouration),
        (0.25, limit_band),
        (0.12, change_dynamics),
        (0.04, clip_peaks),
        (0.04, drop_packets),
        (0.25, simulate_codec),
    ]
    for probability, effect in stages:
        waveforms = apply_randomly(waveforms, probability, effect)
    return normalise_level(waveforms)
