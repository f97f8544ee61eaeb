"""Trains the network that classifies studio speech, field speech, music and other sounds.

It also classifies speech as male or female. The packages don't say who speaks, so voices are
model-labelled by pitch, and ambiguous ones are excluded. Each excerpt then gets a new pitch and
vocal tract length, of either sex, so that the network learns those and not the few speakers.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from scipy.signal import fftconvolve
from torch import Tensor

from earmark.index.audio.decode import Samples
from earmark.index.features import audio_class
from earmark.index.features.audio_class import FEMALE, FIELD, MUSIC, OTHER, OTHER_LOGIT, STUDIO
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.kernels import mel_embedding
from earmark.index.kernels.spectra import compute_power_spectra
from earmark.index.model.architecture import AUDIO_CLASS_LAYERS
from training import effects, filter_banks
from training.optimise import Weights, create_weights, minimise_loss
from training.recordings import Recording, load_recordings
from training.sound_effects import generate_sound_effect
from training.workers import parallel_map

_FRAME_COUNT = 24 * mel_embedding.STEP_FRAMES + 2 * mel_embedding.CONTEXT_FRAMES
_PADDING_SAMPLES = 3000
_EXCERPT_SAMPLES = _FRAME_COUNT * mel_embedding.HOP_SAMPLES + 2 * _PADDING_SAMPLES
_EXAMPLES_PER_TASK = 1000
_BATCH_SIZE = 128
_SOURCE_PROBABILITIES = {STUDIO: 0.38, FIELD: 0.2, MUSIC: 0.28, OTHER: 0.14}
# The sources of recorded effects that contain no voices and no music.
_EFFECT_SOURCE_PATTERN = re.compile(
    r"0ad-data/(?!death)|.*/(sfx|environment|powers|birds|bovines|deer|insects|mammals|rodents)$"
)
_MALE_PITCH_RANGE_HERTZ, _FEMALE_PITCH_RANGE_HERTZ = (85, 150), (190, 270)
# The median pitch of men and of women: its centre in hertz, and its deviation in log units.
_PITCH_DISTRIBUTIONS = (135, 0.23), (210, 0.12)
# A woman's formants are higher than a man's by this ratio.
_FORMANT_RATIO = 1.17


class Voice(NamedTuple):
    """A recording of speech, with its median pitch."""

    source: str
    samples: Samples
    pitch_hertz: float
    sampling_weight: float

    @property
    def is_female(self) -> bool:
        """The model label, by pitch."""
        return self.pitch_hertz > _FEMALE_PITCH_RANGE_HERTZ[0]


def train_audio_classifier(directory: Path, *, examples: int, steps: int, seed: int) -> Weights:
    """Train on `examples` excerpts of the recordings in `directory`, and of synthesised effects."""
    batches = itertools.batched(range(examples), _EXAMPLES_PER_TASK)
    tasks = [(seed, task_index, len(batch)) for task_index, batch in enumerate(batches)]
    parts = parallel_map(functools.partial(_generate_examples, directory), tasks)
    levels, labels = (torch.from_numpy(np.concatenate(field)) for field in zip(*parts, strict=True))
    torch.manual_seed(seed)
    weights = create_weights(AUDIO_CLASS_LAYERS)
    weights["character.output.bias"][:FEMALE] = OTHER_LOGIT

    def compute_loss() -> Tensor:
        indices = torch.randint(len(labels), (_BATCH_SIZE,))
        sources, is_female = labels[indices].unbind(1)
        logits = audio_class.compute_step_scores(levels[indices].float(), weights).mean(1)
        is_studio = sources == STUDIO
        sex_loss = F.binary_cross_entropy_with_logits(
            logits[is_studio, FEMALE], is_female[is_studio].float()
        )
        source_logits = audio_class.get_source_logits(logits)
        return F.cross_entropy(source_logits, sources, label_smoothing=0.01) + sex_loss

    return minimise_loss(compute_loss, weights, steps=steps, rate=3e-3)


def estimate_median_pitch(samples: Samples) -> float:
    """Return the pitch in hertz, from the first strong autocorrelation peak of each loud frame."""
    frames = samples[: len(samples) // 400 * 400].reshape(-1, 400)
    frames = frames[frames.std(1) > frames.std()]
    curves = fft.irfft(np.abs(fft.rfft(frames - frames.mean(1, keepdims=True), 1024)) ** 2)
    curves = curves[:, 20:115] / curves[:, :1]
    best = curves.max(1, keepdims=True)
    peaks = (curves > 0.9 * best) & (curves == maximum_filter1d(curves, 9))
    return float(SAMPLE_RATE / np.median(20 + peaks.argmax(1)[best[:, 0] >= np.median(best)]))


def select_recordings(directory: Path, audio_class_name: str) -> list[Recording]:
    """Return the recordings of "speech", "music" or "effects"."""
    return [item for item in load_recordings(directory) if item.audio_class == audio_class_name]


@functools.cache
def load_voices(directory: Path) -> list[Voice]:
    """Return the recordings of speech whose pitch is in the male or the female range."""
    # One package has only cartoon voices.
    speech = [
        recording
        for recording in select_recordings(directory, "speech")
        if not recording.source.startswith("hedgewars")
    ]
    sources = [recording.source for recording in speech]
    voices = (
        Voice(
            item.source,
            item.samples,
            estimate_median_pitch(item.samples),
            sources.count(item.source) ** -0.6,
        )
        for item in speech
    )
    ranges = _MALE_PITCH_RANGE_HERTZ, _FEMALE_PITCH_RANGE_HERTZ
    return [
        voice for voice in voices if any(low < voice.pitch_hertz < high for low, high in ranges)
    ]


def _generate_examples(
    directory: Path, task: tuple[int, int, int]
) -> tuple[NDArray[np.float16], NDArray[np.int64]]:
    """Return `(examples, frames, bands)` mel levels, and `(examples, 2)`: source and is_female."""
    seed, task_index, example_count = task
    rng, voices = np.random.default_rng([seed, task_index, 2]), load_voices(directory)
    bank = filter_banks.create_mel_embedding_bank()
    music, speech = (select_recordings(directory, name) for name in ("music", "speech"))
    recorded_effects = [
        recording
        for recording in select_recordings(directory, "effects")
        if _EFFECT_SOURCE_PATTERN.match(recording.source)
    ]
    voice_weights = np.array([voice.sampling_weight for voice in voices])
    powers, labels = [], []
    for source in rng.choice(
        [*_SOURCE_PROBABILITIES], example_count, p=[*_SOURCE_PROBABILITIES.values()]
    ):
        voice = voices[rng.choice(len(voices), p=voice_weights / voice_weights.sum())]
        is_female = voice.is_female ^ (rng.random() < 0.4)
        if source in (STUDIO, FIELD):
            centre_hertz, deviation = _PITCH_DISTRIBUTIONS[is_female]
            pitch_hertz = centre_hertz * np.exp(rng.normal(0, deviation))
            pitch_ratio = np.clip(pitch_hertz / voice.pitch_hertz, 0.5, 1.9)
            formant_ratio = _FORMANT_RATIO ** (int(is_female) - int(voice.is_female))
            formant_ratio *= np.exp(rng.normal(0, 0.025))
            samples = _simulate_continuous_speech(rng, voice.samples)
        else:
            formant_ratio, pitch_ratio = np.exp(rng.normal(0, 0.06, 2))
            if source == MUSIC:
                samples = _draw_resampled_excerpt(rng, music)
            elif recorded_effects and rng.random() < 0.25:
                samples = _draw_resampled_excerpt(rng, recorded_effects)
            else:
                samples = generate_sound_effect(rng, _EXCERPT_SAMPLES)
        if source == FIELD:
            samples = add_field_background(rng, samples, speech)
        elif source == STUDIO and rng.random() < 0.5:  # A studio is quiet, but may be reverberant.
            samples = _add_reverberant_tail(rng, samples)
        spectra = _compute_spectra(simulate_channel(rng, samples))
        powers.append(_shift_voice(spectra, pitch_ratio, formant_ratio) @ bank)
        labels.append((source, is_female))
    levels = mel_embedding.compute_relative_levels(torch.stack(powers))
    return levels.half().numpy(), np.array(labels, np.int64)


def _draw_resampled_excerpt(rng: Generator, recordings: Sequence[Recording]) -> Samples:
    samples, speed = (
        recordings[int(rng.integers(len(recordings)))].samples,
        np.exp(rng.normal(0, 0.12)),
    )
    excerpt = effects.draw_excerpt(rng, samples, int(_EXCERPT_SAMPLES * speed) + 10)
    return effects.change_speed(excerpt, speed)[:_EXCERPT_SAMPLES]


def _simulate_continuous_speech(rng: Generator, samples: Samples) -> Samples:
    """Remove most pauses, with a random threshold: the training voices say single words."""
    excerpt = effects.draw_excerpt(rng, samples, 4 * _EXCERPT_SAMPLES)
    if rng.random() < 0.7:
        power = uniform_filter1d(excerpt**2, 160)
        is_loud = power > power.mean() * 10 ** rng.uniform(-2.5, -0.8)
        excerpt = excerpt[maximum_filter1d(is_loud, rng.integers(100, 900))]
    if rng.random() < 0.4:  # Isolated words are spoken slowly.
        excerpt = effects.change_tempo(excerpt[: 2 * _EXCERPT_SAMPLES], [rng.uniform(1, 1.7)])
    speech = np.resize(excerpt, _EXCERPT_SAMPLES)
    if rng.random() < 0.4:  # The pause between two sentences.
        speech[rng.integers(len(speech)) :][: rng.integers(SAMPLE_RATE * 3 // 2)] = 0
    return speech


def _add_reverberant_tail(rng: Generator, samples: Samples) -> Samples:
    seconds = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    response = rng.standard_normal(len(seconds)) * 10 ** (-3 * seconds / rng.uniform(0.2, 2.5))
    reverberation = fftconvolve(samples, response.astype(np.float32))[: len(samples)]
    return effects.mix_at_snr(samples, reverberation, rng.uniform(0, 22))


def add_field_background(rng: Generator, samples: Samples, speech: Sequence[Recording]) -> Samples:
    """Add the noise of a street, babble from `speech`, or the reverberation of a hall."""
    sample_count = len(samples)
    if rng.random() < 0.65:
        samples = effects.reverberate(rng, samples)
    background = effects.generate_noise(rng, sample_count)
    if rng.random() < 0.65:
        indices = rng.integers(len(speech), size=rng.integers(2, 9))
        voices = [effects.draw_excerpt(rng, speech[n].samples, sample_count) for n in indices]
        background = effects.mix_at_snr(np.sum(voices, axis=0), background, rng.uniform(-8, 20))
    return effects.mix_at_snr(samples, background, rng.uniform(2, 17))


def simulate_channel(rng: Generator, samples: Samples) -> Samples:
    """Apply the degradations that every class gets, so that none of them predicts a class."""
    if rng.random() < 0.6:
        noise = effects.generate_noise(rng, len(samples))
        samples = effects.mix_at_snr(samples, noise, rng.uniform(24, 50))
    if rng.random() < 0.8:
        samples = effects.equalise(rng, samples, depth_db=3, tilt_db=rng.uniform(-3, 3))
    if rng.random() < 0.25:
        samples = effects.limit_band(rng, samples)
    if rng.random() < 0.1:
        samples = effects.distort(rng, samples)
    return samples * np.float32(0.08 / effects.compute_rms(samples))


def _compute_spectra(samples: Samples) -> Tensor:
    """Return an excerpt's `(_FRAME_COUNT, bins)` powers."""
    size, hop = mel_embedding.WINDOW_SAMPLES, mel_embedding.HOP_SAMPLES
    frames = torch.from_numpy(samples[_PADDING_SAMPLES:]).float().unfold(0, size, hop)
    return compute_power_spectra(frames[:_FRAME_COUNT] * filter_banks.create_hann_window(size))


def _shift_voice(spectra: Tensor, pitch_ratio: float, formant_ratio: float) -> Tensor:
    """Scale the frequencies of the harmonics and of the envelope of `(frames, bins)` powers."""
    envelope = log_powers = (spectra + 1e-14).log()
    for _ in range(3):  # Iterated cepstral smoothing converges to the harmonics' peaks.
        cepstra = torch.fft.irfft(torch.maximum(log_powers, envelope))
        cepstra[:, 17:-16] = 0
        envelope = torch.fft.rfft(cepstra).real
    harmonics = _scale_frequencies(log_powers - envelope, pitch_ratio)
    return (_scale_frequencies(envelope, formant_ratio) + harmonics).exp()


def _scale_frequencies(spectra: Tensor, ratio: float) -> Tensor:
    """Resample `(frames, bins)` along its bins, mirrored at Nyquist."""
    last_bin = spectra.shape[1] - 1
    source_bins = last_bin - (torch.arange(last_bin + 1) / ratio - last_bin).abs()
    lower_bins = source_bins.long().clamp(0, last_bin - 1)
    return spectra[:, lower_bins].lerp(spectra[:, lower_bins + 1], source_bins - lower_bins)
