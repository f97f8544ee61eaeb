"""Synthetic libraries and queries with ground truth, on which the decision stages are trained.

They depend on no model, so each is generated once and cached in the work directory.
"""

import functools
import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d

from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.ingest.temporary import create_temporary_snapshot
from earmark.index.model.runner import ModelRunner
from earmark.index.model.weights import Model
from earmark.index.store.snapshot import Snapshot
from training import codecs, degradation, effects, synthesis
from training.config import FULL_TRIAL_CONFIG, STATIONARY, TrialConfig
from training.degradation import LEVEL
from training.recordings import Recording, load_split
from training.workers import parallel_map

# A query's `source_times` has one value for this many samples.
MAP_SAMPLES = 64
_SOURCE_COUNTS = {"speech": 10, "music": 44, "effects": 3}
_MAX_SECONDS = 180
# The shortest and longest clip in seconds, and their fraction of the queries.
_LENGTHS = (0.15, 0.45, 0.02), (0.45, 1.2, 0.13), (1.2, 3, 0.45), (3, 7.2, 0.4)
# A range of SNR in dB, or None for no degradation, and its fraction of the queries.
_CHANNELS = (None, 0.31), ((8, 35), 0.24), ((-3, 20), 0.21), ((-17, 0), 0.24)
# Of the queries that are not otherwise degraded.
_TALKER_FRACTION = 0.64


@dataclass(frozen=True)
class Entry:
    """A recording of a library. Its audio is 1-D at 8 kHz."""

    audio_class: str
    samples: Samples
    indexed: Samples  # The same, or degraded, or partly muted.
    bed: Samples | None = None  # An advert's music, without its voice.
    jingle: tuple[int, int] = (
        0,
        0,
    )  # The first occurrence in a show: its start and end, in samples.

    @property
    def is_degraded(self) -> bool:
        """Whether the indexed audio differs from the clean audio."""
        return self.indexed is not self.samples


@dataclass(frozen=True)
class Query:
    """A clip, and its true alignment with the entry that it was cut from."""

    samples: Samples
    entry_index: int
    source_times: NDArray[np.float64]  # The entry's sample index, every `MAP_SAMPLES`.
    is_copied: NDArray[np.bool_]  # At the same times: whether the query has the entry's audio.


@dataclass(frozen=True)
class Trial:
    """A library and its queries."""

    entries: list[Entry]
    queries: list[Query]  # Shortest first.


def map_trials[Result](
    function: Callable[[Trial, Model], Result],
    work_directory: Path,
    model: Model,
    *,
    count: int,
    held_out: bool,
    seed: int,
    config: TrialConfig = FULL_TRIAL_CONFIG,
) -> Iterator[Result]:
    """Apply `function` to `count` trials, on every core."""
    load = functools.partial(load_trial, work_directory, held_out, seed, config=config)
    task = functools.partial(_run_trial, function, load, model.to_bytes())
    return parallel_map(task, range(count))


@torch.inference_mode()
def _run_trial[Result](
    function: Callable[[Trial, Model], Result],
    load: Callable[[int], Trial],
    model_bytes: bytes,
    index: int,
) -> Result:
    return function(load(index), Model.from_bytes(model_bytes))


def load_trial(
    work_directory: Path,
    held_out: bool,
    seed: int,
    index: int,
    config: TrialConfig = FULL_TRIAL_CONFIG,
) -> Trial:
    """Return a trial from the cache in `work_directory`, generating it if it is missing."""
    path = work_directory / f"trial_{seed}_{'held_out' if held_out else 'training'}_{index}.pickle"
    if not path.exists():
        rng = np.random.default_rng([seed, index, held_out])
        library = Library(rng, load_split(work_directory, held_out=held_out), config)
        range_indices = rng.choice(
            len(_LENGTHS), config.query_count, p=[fraction for *_, fraction in _LENGTHS]
        )
        lengths = sorted(rng.uniform(*_LENGTHS[choice][:2]) for choice in range_indices)
        trial = Trial(library.entries, [library.generate_query(seconds) for seconds in lengths])
        (partial_path := path.with_suffix(".partial")).write_bytes(pickle.dumps(trial))
        partial_path.replace(path)
    loaded: Trial = pickle.loads(path.read_bytes())
    return loaded


def index_entries(entries: Sequence[Entry], model: Model) -> Snapshot:
    """Return a snapshot in which each entry's track has its index."""
    models = ModelRunner(model.to_bytes(), model.device)
    return create_temporary_snapshot([entry.indexed for entry in entries], models)


class Library:
    """Entries augmented from some of `recordings`. The others supply the interference."""

    def __init__(
        self,
        rng: Generator,
        recordings: Sequence[Recording],
        config: TrialConfig = FULL_TRIAL_CONFIG,
    ) -> None:
        self._rng, self._class_fractions = rng, config.class_fractions
        torch.manual_seed(int(rng.integers(1 << 30)))
        sources = {
            source
            for audio_class in _SOURCE_COUNTS
            for source in self._choose_sources(recordings, audio_class)
        }
        self._pool = {
            audio_class: torch.from_numpy(
                np.concatenate(
                    [
                        recording.samples
                        for recording in recordings
                        if recording.audio_class == audio_class and recording.source not in sources
                    ]
                )
            )
            for audio_class in _SOURCE_COUNTS
        }
        selected_recordings = [
            recording for recording in recordings if recording.source in sources
        ] + [
            Recording(
                audio_class,
                f"{audio_class} {index}",
                synthesis.synthesise_audio(
                    audio_class, int(rng.integers(1 << 22, 1 << 30)), config.synthetic_seconds
                ),
            )
            for audio_class in _SOURCE_COUNTS
            for index in range(config.synthetic_count)
        ]
        self.entries = [*self._augment_recordings(selected_recordings)]
        self.entries += [
            *self._generate_adverts(config.advert_count),
            *(self._generate_show() for _ in range(config.show_count)),
        ]
        self.entries += [
            self._create_entry(STATIONARY, effects.generate_stationary_sound(rng, 10 * SAMPLE_RATE))
            for _ in range(config.stationary_count)
        ]
        self._indices_by_class = defaultdict[str, list[int]](list)
        for index, entry in enumerate(self.entries):
            self._indices_by_class[entry.audio_class] += [index] * (
                1 + len(entry.samples) // (30 * SAMPLE_RATE)
            )

    def cut_excerpt(self, seconds: float) -> Query:
        """Return an audible excerpt with no degradation."""
        rng = self._rng
        while True:
            audio_class = str(
                rng.choice([*self._class_fractions], p=[*self._class_fractions.values()])
            )
            index = int(rng.choice(self._indices_by_class[audio_class]))
            samples, (first, end) = self.entries[index].samples, self.entries[index].jingle
            length = min(int(seconds * SAMPLE_RATE), end - first or len(samples) + 4 * SAMPLE_RATE)
            start = first + int(rng.integers(max(1, (end or len(samples)) - first - length)))
            clip = np.pad(samples[start : start + length], (0, max(0, length - len(samples))))
            if audio_class == STATIONARY or effects.compute_rms(clip) > 0.05 * effects.compute_rms(
                samples
            ):
                times = np.arange(start, start + length, MAP_SAMPLES, dtype=float)
                return Query(
                    clip, index, times, (times < len(samples)) & (audio_class != STATIONARY)
                )

    def generate_query(self, seconds: float) -> Query:
        """Return a degraded excerpt: a whole copy, an edited one, or a hard negative."""
        rng, excerpt = self._rng, self.cut_excerpt(seconds)
        entry, samples = self.entries[excerpt.entry_index], excerpt.samples
        times, is_copied, seconds = (
            excerpt.source_times,
            excerpt.is_copied,
            len(samples) / SAMPLE_RATE,
        )
        snr_db = _CHANNELS[rng.choice(len(_CHANNELS), p=[fraction for _, fraction in _CHANNELS])][0]
        is_severe = snr_db == _CHANNELS[-1][0]
        if entry.bed is not None and rng.random() < 0.6:
            bed = np.resize(entry.bed[int(times[0]) :], len(samples))
            samples, is_copied = (
                bed + self._draw_unrelated("speech", len(bed), LEVEL),
                is_copied & False,
            )
        elif (
            entry.audio_class == "speech"
            and seconds > 0.8
            and not is_severe
            and rng.random() < 0.22
        ):
            samples, is_copied = _imitate_second_take(rng, samples), is_copied & False
        elif seconds > 2.5 and rng.random() < (0.1 if is_severe else 0.3):
            is_inside = _draw_overlap_mask(rng, len(samples))
            level = effects.compute_rms(samples) * rng.uniform(0.4, 1.5) * (rng.random() < 0.75)
            unrelated_audio = self._draw_unrelated(
                str(rng.choice(["speech", "music"])), len(samples), level
            )
            samples, is_copied = (
                np.where(is_inside, samples, unrelated_audio),
                is_copied & is_inside[::MAP_SAMPLES],
            )
        if is_copied.any() and seconds > 1.5:
            samples, positions = self._change_timing(samples, allows_speed=not is_severe)
            times, is_copied = (
                times[0] + positions,
                is_copied.take(positions.astype(int) // MAP_SAMPLES, mode="clip"),
            )
        if snr_db is None and rng.random() < _TALKER_FRACTION:
            samples = self._add_talker(samples)
        return Query(self._degrade(samples, snr_db), excerpt.entry_index, times, is_copied)

    def _add_talker(self, samples: Samples) -> Samples:
        """Add one dry voice, so that the query is degraded but sounds clean."""
        voice = self._draw_unrelated("speech", 3 * len(samples), LEVEL)
        # The training voices say single words: cut most pauses.
        voice = voice[maximum_filter1d(np.abs(voice), 600) > LEVEL * self._rng.uniform(0, 1)]
        return effects.mix_at_snr(
            samples, np.resize(voice, len(samples)), self._rng.triangular(-9, 4, 15)
        )

    def _change_timing(
        self, samples: Samples, *, allows_speed: bool
    ) -> tuple[Samples, NDArray[np.float64]]:
        """Randomly change speed, tempo or pitch, or add time slips.

        Also returns the position in `samples` of every `MAP_SAMPLES` samples of the result.
        """
        rng, positions = self._rng, np.arange(len(samples))
        if allows_speed and rng.random() < 0.24:
            factor = 1 + rng.choice([-1, 1]) * rng.uniform(0.002, rng.choice([0.045, 0.105]))
            pitch, speed = [(factor, factor), (1, factor), (factor, 1)][
                rng.choice(3, p=[0.55, 0.25, 0.2])
            ]
            samples = effects.change_speed(samples, pitch)
            if speed != pitch:
                samples = effects.change_tempo(samples, [speed / pitch])
            return samples, np.arange(0, len(samples), MAP_SAMPLES, dtype=np.float64) * float(speed)
        if rng.random() < (0.4 if allows_speed else 0.1) * min(1, len(samples) / (8 * SAMPLE_RATE)):
            for _ in range(rng.integers(1, 4)):
                slip_samples = int(0.015 * SAMPLE_RATE * 25 ** rng.random()) * rng.choice([-1, 1])
                slip_start = int(
                    rng.integers(
                        abs(slip_samples),
                        max(abs(slip_samples) + 1, len(positions) - abs(slip_samples)),
                    )
                )
                positions = np.concatenate(
                    [positions[:slip_start], positions[slip_start + slip_samples :]]
                )
            positions = positions[: int(7.9 * SAMPLE_RATE)]
        return samples[positions], positions[::MAP_SAMPLES].astype(float)

    def _degrade(self, samples: Samples, snr_db: tuple[float, float] | None) -> Samples:
        if snr_db is None:
            return samples
        samples = degradation.degrade(torch.from_numpy(samples)[None], self._pool, snr_db=snr_db)[
            0
        ].numpy()
        if self._rng.random() < 0.2:
            samples = codecs.round_trip_codec(
                samples, codecs.CODECS[self._rng.integers(len(codecs.CODECS))]
            )
        return samples

    def _choose_sources(self, recordings: Sequence[Recording], audio_class: str) -> list[str]:
        """Draw sources, the longer ones more often, and leave some for interference."""
        names, sizes = np.unique(
            [recording.source for recording in recordings if recording.audio_class == audio_class],
            return_counts=True,
        )
        count = min(_SOURCE_COUNTS[audio_class], len(names) * 3 // 4)
        return list(self._rng.choice(names, count, replace=False, p=sizes / sizes.sum()))

    def _augment_recordings(self, recordings: Sequence[Recording]) -> Iterator[Entry]:
        rng = self._rng
        for _, group in itertools.groupby(recordings, lambda recording: recording.source):
            # Whole semitones keep the tuning that real compositions share.
            speed, equaliser_seed = 2 ** (rng.integers(-4, 4) / 12), int(rng.integers(1 << 30))
            for recording in group:
                length = min(len(recording.samples) - 1, _MAX_SECONDS * SAMPLE_RATE)
                if rng.random() < 0.1:
                    length = int(rng.uniform(1.5, 8) * SAMPLE_RATE)
                samples = effects.change_speed(
                    effects.draw_excerpt(rng, recording.samples, length), speed
                )
                samples = effects.equalise(
                    np.random.default_rng(equaliser_seed),
                    samples,
                    depth_db=3,
                    tilt_db=equaliser_seed % 4 - 1,
                )
                yield self._create_entry(recording.audio_class, effects.normalise_level(samples))

    def _create_entry(
        self, audio_class: str, samples: Samples, bed: Samples | None = None
    ) -> Entry:
        rng, indexed = self._rng, samples
        if rng.random() < 0.08:
            is_audible = rng.random(len(samples) // 12_000 + 1) < 0.75
            indexed = samples * is_audible.repeat(12_000)[: len(samples)]
        elif rng.random() < 0.2:
            indexed = self._degrade(samples, (8, 35) if rng.random() < 0.5 else (-1, 20))
        return Entry(audio_class, samples, indexed, bed)

    def _generate_adverts(self, count: int) -> Iterator[Entry]:
        rng, length = self._rng, 20 * SAMPLE_RATE
        speech = [entry.samples for entry in self.entries if entry.audio_class == "speech"]
        for _ in range(count):
            bed = self._draw_unrelated("music", length, LEVEL * 10 ** (rng.uniform(-20, -6) / 20))
            # Backwards, so that the voice is in no other entry.
            voice = effects.draw_excerpt(rng, speech[rng.integers(len(speech))][::-1], length)
            yield self._create_entry("advert", bed + voice, bed)

    def _generate_show(self) -> Entry:
        """Play a jingle a few times, back to back or between other audio, sometimes degraded."""
        rng, parts = self._rng, []
        length = int(rng.triangular(1.5, 3, 12) * SAMPLE_RATE)
        jingle = self._draw_unrelated(str(rng.choice(["music", "music", "speech"])), length, LEVEL)
        is_degraded, is_back_to_back = rng.random() < 0.4, rng.random() < 0.35
        for index in range(rng.integers(2, 6)):
            gap = 1 if is_back_to_back and index else int(rng.uniform(0.3, 6) * SAMPLE_RATE)
            unrelated_audio = self._draw_unrelated(
                str(rng.choice(["speech", "music"])), gap, LEVEL * (rng.random() < 0.85)
            )
            clean = jingle * np.float32(rng.choice([1, rng.uniform(0.4, 1.5)]))
            snr_db = (-1, 30) if is_degraded and rng.random() < 0.6 else None
            parts += [(unrelated_audio, unrelated_audio), (clean, self._degrade(clean, snr_db))]
        samples, degraded = map(np.concatenate, zip(*parts, strict=True))
        first = len(parts[0][0])
        return Entry(
            "show", samples, degraded if is_degraded else samples, jingle=(first, first + length)
        )

    def _draw_unrelated(self, audio_class: str, length: int, level: float) -> Samples:
        # At another speed, so that it isn't also the interference of some query.
        samples = effects.draw_excerpt(self._rng, self._pool[audio_class].numpy(), length)
        samples = effects.change_speed(np.pad(samples, (0, length // 2 + 8), "wrap"), 1.26)[:length]
        return effects.normalise_level(samples, level)


def _draw_overlap_mask(rng: Generator, length: int) -> NDArray[np.bool_]:
    """Return a `(length,)` mask of an interval of 1.3 s or more, or of all but 2 s or more."""
    is_inverted = length > 5 * SAMPLE_RATE and rng.random() < 0.3
    interval_samples = int(
        rng.uniform(1.3 + 0.7 * is_inverted, length / SAMPLE_RATE - 0.5 - 1.5 * is_inverted)
        * SAMPLE_RATE
    )
    start = rng.choice([0, length - interval_samples, int(rng.integers(length - interval_samples))])
    is_inside = np.zeros(length, bool)
    is_inside[start : start + interval_samples] = True
    return is_inside ^ is_inverted


def _imitate_second_take(rng: Generator, samples: Samples) -> Samples:
    """Vary the tempo, pitch, spectrum and level at random over time."""
    knot_count = 2 + len(samples) // 2000

    def draw_factors(log_deviation: float, length: int) -> Samples:
        values = np.exp(rng.normal(0, log_deviation, knot_count))
        return np.interp(
            np.linspace(0, knot_count - 1, length), np.arange(knot_count), values
        ).astype("f4")

    samples = effects.change_tempo(
        samples, draw_factors(rng.uniform(0.08, 0.2), knot_count).tolist()
    )
    oversampled = effects.change_speed(samples, 1 / 4)
    positions = 4 * np.cumsum(draw_factors(rng.uniform(0.025, 0.07), len(samples)), dtype=float)
    warped = np.interp(
        positions[positions < len(oversampled)], np.arange(len(oversampled)), oversampled
    ).astype("f4")
    fade = np.clip(draw_factors(1, len(warped)) / 2, 0, 1)
    first, second = (effects.equalise(rng, warped, depth_db=2.5) for _ in range(2))
    return np.asarray(
        (first * fade + second * (1 - fade)) * draw_factors(0.25, len(warped)), np.float32
    )
