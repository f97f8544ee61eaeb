"""Any amount of speech and music with no long repeat, generated from the corpus."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import soxr
from numpy.random import Generator

from benchmarks import harness
from benchmarks.make_corpus import compute_rms
from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE
from examples.sounds import to_pcm as to_pcm

LEVEL = 0.06


class Synthesiser:
    """Generates 1-D audio at 8 kHz from the `speech_*` and `music_*` files in `directory`."""

    def __init__(self, directory: Path, rng: Generator) -> None:
        self._rng, by_voice = rng, defaultdict[str, list[Samples]](list)
        for path in sorted(directory.glob("speech_*")):
            by_voice[path.stem.rpartition("_")[0]].append(harness.read_samples(path))
        self._voices = [normalise_level(np.concatenate(parts)) for parts in by_voice.values()]
        self._music = [harness.read_samples(path) for path in sorted(directory.glob("music_*"))]

    def generate_speech(self, seconds: float) -> Samples:
        """Concatenate random excerpts of one voice, of 0.15 to 0.3 s each."""
        rng, length = self._rng, int(seconds * SAMPLE_RATE)
        voice = self._voices[rng.integers(len(self._voices))]
        sizes = rng.integers(1200, 2400, length // 1200 + 1)
        starts = rng.integers(len(voice) - 2400, size=len(sizes))
        return np.concatenate(
            [voice[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        )[:length]

    def generate_music(self, seconds: float) -> Samples:
        """Return an excerpt of music at a random speed, forwards or backwards."""
        rng, length = self._rng, int(seconds * SAMPLE_RATE)
        recording, speed = (
            self._music[rng.integers(len(self._music))],
            np.exp(rng.uniform(-0.35, 0.35)),
        )
        excerpt = np.resize(
            recording[rng.integers(len(recording) // 2) :], int(length * speed) + 99
        )
        resampled = soxr.resample(
            excerpt[:: rng.choice([-1, 1])], SAMPLE_RATE * speed, SAMPLE_RATE, "LQ"
        )
        return normalise_level(resampled[:length])

    def mix_voice_over(self, bed: Samples) -> Samples:
        """Mix speech with the music `bed`, which is 8 to 18 dB below it."""
        voice = self.generate_speech(len(bed) / SAMPLE_RATE + 1)[: len(bed)]
        return normalise_level(voice + bed * 10 ** (self._rng.uniform(-18, -8) / 20))


def normalise_level(samples: Samples) -> Samples:
    """Scale `samples` to an RMS of `LEVEL`."""
    return np.asarray(samples * (LEVEL / max(compute_rms(samples), 1e-4)), np.float32)


def from_pcm(pcm: bytes) -> Samples:
    """Convert 16-bit little-endian PCM to samples whose full scale is 1."""
    return np.asarray(np.frombuffer(pcm, "<i2") / np.float32(32768), np.float32)
