"""Fits the linear discriminants of the clustering paper's 14 features, and prints them.

Usage: python -m training.discriminants DIRECTORY, with the directory of the training audio. The
results are constants in index/cluster/spaces.py. They apply to every index, since the stored
features depend on no trained weights.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from torch import Tensor

from earmark.index.audio.decode import Samples
from earmark.index.features import wavelet
from earmark.index.features.columns import WAVELET_COLUMN
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.features.recording import extract_columns_batch
from earmark.index.model.weights import Model, read_default_model
from training import audio_class, effects

_MALE, _FEMALE, _FIELD, _MUSIC = _CLASSES = range(4)
_EXCERPT_SAMPLES = 15 * SAMPLE_RATE
_EXCERPTS_PER_CLASS = 250
# The weight of the diagonal in the within-class covariance.
_SHRINKAGE = 0.1


def extract_examples(directory: Path, seed: int = 0) -> tuple[Tensor, Tensor, list[str]]:
    """Return the `(examples, 14)` features, the `(examples,)` classes and each example's source."""
    rng, model = np.random.default_rng(seed), Model.from_bytes(read_default_model())
    sums, classes, sources = [], [], []
    for class_index, source, excerpt in _iter_excerpts(directory, rng):
        (columns,) = extract_columns_batch(model, [audio_class.simulate_channel(rng, excerpt)])
        sums.append(columns[WAVELET_COLUMN].double().sum(0))
        classes.append(class_index)
        sources.append(source)
    return wavelet.compute_features(torch.stack(sums)), torch.tensor(classes), sources


def fit_discriminants(features: Tensor, classes: Tensor) -> Tensor:
    """Return the `(3, 14)` discriminants, scaled to unit variance within a class."""
    by_class = [features[classes == class_index] for class_index in _CLASSES]
    means = torch.stack([rows.mean(0) for rows in by_class])
    covariance = torch.stack([rows.T.cov() for rows in by_class]).mean(0)
    covariance = covariance.lerp(covariance.diag().diag(), _SHRINKAGE)
    whitening: Tensor = torch.linalg.inv(torch.linalg.cholesky(covariance))
    axes: Tensor = torch.linalg.svd((means - means.mean(0)) @ whitening.T).Vh
    return axes[: len(_CLASSES) - 1] @ whitening


def _iter_excerpts(directory: Path, rng: Generator) -> Iterator[tuple[int, str, Samples]]:
    """Yield the class, the source and the samples of each excerpt. Sex is model-labelled."""
    speech = audio_class.select_recordings(directory, "speech")
    music = audio_class.select_recordings(directory, "music")
    voices = [defaultdict[str, list[Samples]](list) for _ in (_MALE, _FEMALE)]
    for voice in audio_class.load_voices(directory):
        voices[voice.is_female][voice.source].append(voice.samples)
    for _ in range(_EXCERPTS_PER_CLASS):
        recording = music[rng.integers(len(music))]
        yield (
            _MUSIC,
            recording.source,
            effects.draw_excerpt(rng, recording.samples, _EXCERPT_SAMPLES),
        )
        for class_index in _MALE, _FEMALE, _FIELD:
            by_source = voices[rng.integers(2) if class_index == _FIELD else class_index]
            source = str(rng.choice([*by_source]))
            samples = by_source[source][rng.integers(len(by_source[source]))]
            excerpt = _shorten_pauses(rng, effects.draw_excerpt(rng, samples, 2 * _EXCERPT_SAMPLES))
            excerpt = effects.change_speed(excerpt[:_EXCERPT_SAMPLES], np.exp(rng.normal(0, 0.05)))
            if class_index == _FIELD:
                excerpt = audio_class.add_field_background(rng, excerpt, speech)
            yield class_index, source, excerpt


def _shorten_pauses(rng: Generator, samples: Samples) -> Samples:
    power = uniform_filter1d(samples**2, 160)
    return samples.compress(maximum_filter1d(power > 0.01 * power.mean(), rng.integers(400, 1600)))


def main(directory: Path) -> None:
    """Print the three discriminants, and then the four projected class means."""
    features, classes, _ = extract_examples(directory)
    discriminants = fit_discriminants(features, classes)
    means = torch.stack([features[classes == class_index].mean(0) for class_index in _CLASSES])
    for row in (*discriminants.tolist(), *(means @ discriminants.T).tolist()):
        print(tuple(round(value, 2) for value in row))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
