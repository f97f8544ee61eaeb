"""The embedding network's examples: frames of random excerpts, clean and degraded."""

from typing import NamedTuple

import torch
from torch import Tensor

from earmark.index.features.grid import STEP_SAMPLES
from earmark.index.kernels.embedding import CONTEXT_FRAMES, HOP_SAMPLES, WINDOW_SAMPLES
from training import degradation
from training.degradation import AudioPool, apply_randomly, sample_uniform

STEP_COUNT = 24
# Consecutive excerpts of one recording, which are each other's hardest negatives.
GROUP_SIZE = 4
_FRAME_COUNT = STEP_COUNT * STEP_SAMPLES // HOP_SAMPLES + 2 * CONTEXT_FRAMES
_PADDING_SAMPLES = 2048
_EXCERPT_SAMPLES = _FRAME_COUNT * HOP_SAMPLES + 2 * _PADDING_SAMPLES
_FIRST_STEP_SAMPLE = _PADDING_SAMPLES + CONTEXT_FRAMES * HOP_SAMPLES
_MAX_SEMITONES = 5
_CLASS_FRACTIONS = {"speech": 0.33, "music": 0.62, "effects": 0.05}
# The fraction of the queries, their range of SNR in dB, and their largest pitch shift.
_CONDITIONS = (
    (0.5, (-17, 0), 0.0),
    (0.28, (-3, 25), 0.001),
    (0.11, (8, 35), 0.04),
    (0.11, (8, 35), 0.11),
)


class Pairs(NamedTuple):
    """Frames are `(count, frames, WINDOW_SAMPLES)`, and masks `(count, STEP_COUNT)`."""

    stored_frames: Tensor
    query_frames: Tensor
    is_audible: Tensor  # In the clean excerpt.
    is_in_query: Tensor  # A query may be cropped.
    pitch_ratios: Tensor  # (count, 1)


def generate_pairs(pool: AudioPool, group_count: int) -> Pairs:
    """Return `group_count * GROUP_SIZE` excerpts, each as it is stored and as a query."""
    clean = _draw_sources(pool, group_count)
    order = torch.rand(len(clean), device=clean.device).argsort()
    bounds = torch.tensor([fraction for fraction, *_ in _CONDITIONS]).cumsum(0) * len(clean)
    queries, pitch_ratios = torch.empty_like(clean), sample_uniform(clean, 1, 1)
    for rows, (_, snr_db, max_shift) in zip(
        order.tensor_split(bounds[:-1].long().tolist()), _CONDITIONS, strict=True
    ):
        queries[rows] = degradation.degrade(clean[rows], pool, snr_db=snr_db)
        pitch_ratios[rows] = sample_uniform(rows, 1 - max_shift, 1 + max_shift)
    queries, is_in_query = _crop_excerpts(queries)
    stored = apply_randomly(
        clean, 0.1, lambda rows: degradation.degrade(rows, pool, snr_db=(8, 40))
    )
    steps = clean[:, _FIRST_STEP_SAMPLE - STEP_SAMPLES :].unfold(1, 3 * STEP_SAMPLES, STEP_SAMPLES)
    is_audible = steps[:, :STEP_COUNT].square().mean(2) > 1e-3 * degradation.LEVEL**2
    query_frames = _extract_warped_frames(queries, pitch_ratios)
    return Pairs(extract_frames(stored), query_frames, is_audible, is_in_query, pitch_ratios)


def generate_stationary_frames(stationary_sounds: Tensor, count: int) -> Tensor:
    """Return `(count, frames, WINDOW_SAMPLES)` of the `(sounds, samples)` stationary sounds."""
    rows = torch.randint(len(stationary_sounds), (count,), device=stationary_sounds.device)
    sounds = stationary_sounds[rows, :_EXCERPT_SAMPLES].float()
    sounds = apply_randomly(sounds, 0.2, degradation.limit_band)
    sounds = apply_randomly(sounds, 0.2, degradation.generate_noise)
    return extract_frames(_crop_excerpts(sounds)[0])


def extract_frames(excerpts: Tensor) -> Tensor:
    """Cut `(count, samples)` excerpts into `(count, frames, WINDOW_SAMPLES)`."""
    first_sample = _PADDING_SAMPLES - (WINDOW_SAMPLES - HOP_SAMPLES) // 2
    return excerpts[:, first_sample:].unfold(1, WINDOW_SAMPLES, HOP_SAMPLES)[:, :_FRAME_COUNT]


def _draw_sources(pool: AudioPool, group_count: int) -> Tensor:
    """Return `(count, samples)` excerpts, each group augmented to resemble a new source."""
    length = GROUP_SIZE * _EXCERPT_SAMPLES
    source_length = int(length * 2 ** (_MAX_SEMITONES / 12)) + 1
    class_indices = torch.multinomial(torch.tensor([*_CLASS_FRACTIONS.values()]), group_count, True)
    counts = class_indices.bincount(minlength=len(_CLASS_FRACTIONS)).tolist()
    sources = torch.cat([
        degradation.draw_excerpts(pool[audio_class], count, source_length)
        for audio_class, count in zip(_CLASS_FRACTIONS, counts, strict=True)
    ])  # fmt: skip
    semitones = sample_uniform(sources, -_MAX_SEMITONES, _MAX_SEMITONES)
    # Real music shares a tuning, so its partials coincide more often than random ones would.
    speeds = 2 ** (apply_randomly(semitones, 0.6, torch.round) / 12)
    # float32 positions far from 0 are too coarse.
    offsets = torch.arange(length, device=sources.device, dtype=torch.float64)
    sources = degradation.interpolate_samples(sources, speeds * offsets)

    def add_background_music(rows: Tensor) -> Tensor:
        music = degradation.draw_excerpts(pool["music"], *rows.shape)
        return degradation.mix_at_ratio(rows, music, sample_uniform(rows, 0, 20))

    sources = apply_randomly(sources, 0.08, lambda rows: rows.flip(1))
    sources = apply_randomly(sources, 0.15, add_background_music)
    sources = apply_randomly(
        sources, 0.5, lambda rows: degradation.equalise(rows, depth_db=5, tilt_db=(-3, 3))
    )
    sources = apply_randomly(sources, 0.12, degradation.limit_band)
    return degradation.normalise_level(sources).reshape(-1, _EXCERPT_SAMPLES)


def _crop_excerpts(excerpts: Tensor) -> tuple[Tensor, Tensor]:
    """Mute the ends of some `(count, samples)` excerpts, as if they were clips.

    Also returns the `(count, STEP_COUNT)` mask of the steps that remain.
    """
    last_step_end = _FIRST_STEP_SAMPLE + STEP_COUNT * STEP_SAMPLES
    is_cropped = sample_uniform(excerpts, 0, 1) < 0.6
    start_samples = (_FIRST_STEP_SAMPLE + sample_uniform(excerpts, -300, 600)) * is_cropped
    end_samples = (
        last_step_end + sample_uniform(excerpts, -600, 300) + _EXCERPT_SAMPLES * ~is_cropped
    )
    is_short = sample_uniform(excerpts, 0, 1) < 0.06
    end_samples = torch.where(
        is_short, _FIRST_STEP_SAMPLE + sample_uniform(excerpts, 2000, 9000), end_samples
    )
    positions = torch.arange(excerpts.shape[1], device=excerpts.device)
    is_inside = (positions >= start_samples) & (positions < end_samples)
    is_step_inside = is_inside[
        :, _FIRST_STEP_SAMPLE + STEP_SAMPLES // 2 : last_step_end : STEP_SAMPLES
    ]
    return excerpts * is_inside, is_step_inside


def _extract_warped_frames(excerpts: Tensor, pitch_ratios: Tensor) -> Tensor:
    """As `extract_frames`, but off the stored grid and at `(count, 1)` `pitch_ratios`.

    Some excerpts also change tempo. The offset from the grid oscillates, so that each step stays
    aligned with its stored step.
    """
    radius_samples = 0.55 * HOP_SAMPLES
    has_tempo_change = (sample_uniform(excerpts, 0, 1) < 0.1) | ((pitch_ratios - 1).abs() > 0.01)
    slopes = sample_uniform(excerpts, 0, 0.11) * has_tempo_change
    hops = HOP_SAMPLES * torch.arange(_FRAME_COUNT, device=excerpts.device)
    distances = sample_uniform(excerpts, 0, 4 * radius_samples) + slopes * hops
    offsets = (distances % (4 * radius_samples) - 2 * radius_samples).abs() - radius_samples
    centres = _PADDING_SAMPLES + HOP_SAMPLES // 2 + hops + offsets
    window_offsets = torch.arange(WINDOW_SAMPLES, device=excerpts.device) - WINDOW_SAMPLES // 2
    positions = centres[..., None].double() + pitch_ratios[..., None] * window_offsets
    return degradation.interpolate_samples(excerpts, positions.flatten(1)).view(positions.shape)
