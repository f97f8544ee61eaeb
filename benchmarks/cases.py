"""Seeded clips for conditions that the corpus's queries don't cover."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import av.filter
import numpy as np
import soxr

from benchmarks import harness, make_corpus
from benchmarks.score import Row
from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE

CASES = 200


class Case(NamedTuple):
    """A clip at 8 kHz and its ground truth."""

    samples: Samples
    truth: Row  # As in queries.jsonl, for the part of the clip that is shared.
    lead_seconds: float = 0  # Where that part starts in the clip.


class Cases:
    """Generates `CASES` clips of each type, alternately speech and music."""

    def __init__(self, corpus: Path, seed: int) -> None:
        self._corpus, self.rng = corpus, np.random.default_rng(seed)
        self._voices = sorted((corpus / "absent").glob("speech_*"))

    def cut_excerpt(self, split: str, case_index: int, seconds: float) -> Case:
        """Cut a random excerpt of "library" or "absent": speech if `case_index` is even."""
        audio_class = ("speech", "music")[case_index % 2]
        paths = sorted((self._corpus / split).glob(f"{audio_class}_*"))
        path, start, samples, rate = make_corpus.draw_excerpt(self.rng, paths, seconds)
        truth = {
            "folder": split,
            "file": path.name,
            "start": start,
            "seconds": seconds,
            "kind": audio_class,
        }
        return Case(soxr.resample(samples, rate, SAMPLE_RATE), truth)

    def degrade(self, condition: str, samples: Samples) -> Samples:
        """Apply one of `make_corpus.CONDITIONS`."""
        degraded, _ = make_corpus.degrade(self.rng, condition, samples, SAMPLE_RATE, self._voices)
        return np.asarray(degraded, np.float32)

    def generate_plain(self, split: str, seconds: float, condition: str) -> Iterator[Case]:
        """Yield excerpts of `split` under `condition`."""
        for case_index in range(CASES):
            case = self.cut_excerpt(split, case_index, seconds)
            yield case._replace(samples=self.degrade(condition, case.samples))

    def generate_speed_changes(self, *, keep_pitch: bool) -> Iterator[Case]:
        """Yield 5 s clips, from 10% slower to 10% faster."""
        for case_index in range(CASES):
            case, speed = self.cut_excerpt("library", case_index, 5), self.rng.uniform(0.9, 1.1)
            if keep_pitch:
                yield case._replace(samples=stretch_tempo(case.samples, speed))
            else:
                yield case._replace(
                    samples=soxr.resample(case.samples, SAMPLE_RATE * speed, SAMPLE_RATE)
                )

    def generate_partial_overlaps(self, condition: str) -> Iterator[Case]:
        """Yield 2 to 8 s of the library, between 1 to 5 s of other audio at the same level."""
        for case_index in range(CASES):
            case = self.cut_excerpt("library", case_index, self.rng.uniform(2, 8))
            before, after = (self._draw_context(case.samples) for _ in range(2))
            samples = self.degrade(condition, np.concatenate([before, case.samples, after]))
            yield Case(samples, case.truth, len(before) / SAMPLE_RATE)

    def generate_shows(self, arrangement: str) -> Iterator[tuple[Samples, Samples, list[float]]]:
        """Yield a jingle of 2 to 6 s, a show with three occurrences, and their starts in seconds.

        Jingles are reversed, so that they occur nowhere else in the show.
        """
        for case_index in range(CASES):
            jingle = self.cut_excerpt("library", case_index, self.rng.uniform(2, 6)).samples[::-1]
            parts, starts = list[Samples](), []
            for occurrence_index in range(3):
                if arrangement != "back to back" or not occurrence_index:
                    parts.append(self._draw_context(jingle))
                starts.append(sum(map(len, parts)) / SAMPLE_RATE)
                condition = self.rng.choice(["clean", "white20", "white10", "gsm", "mp3", "talk5"])
                parts.append(
                    self.degrade(str(condition), jingle)
                    if arrangement == "each degraded"
                    else jingle
                )
            yield jingle, np.concatenate([*parts, self._draw_context(jingle)]), starts

    def _draw_context(self, reference: Samples) -> Samples:
        """Return 1 to 5 s of audio that is not in the library, at the level of `reference`."""
        samples = self.cut_excerpt(
            "absent", int(self.rng.integers(2)), self.rng.uniform(1, 5)
        ).samples
        return np.asarray(
            samples * make_corpus.compute_rms(reference) / make_corpus.compute_rms(samples),
            np.float32,
        )


def generate_filler(corpus: Path, hours: float) -> Iterator[tuple[str, Samples]]:
    """Lazily yield ids and `hours` of audio: the library reversed, at a new speed each pass."""
    paths, sample_count = harness.list_library(corpus), 0
    read_reversed = functools.cache(lambda path: harness.read_samples(path)[::-1].copy())
    for pass_index in range(1, 1000):
        speed = 1.35 ** (2 * (pass_index * 0.618034 % 1) - 1)
        for path in paths:
            samples = soxr.resample(read_reversed(path), SAMPLE_RATE * speed, SAMPLE_RATE, "LQ")
            yield f"filler_{pass_index}_{path.name}", samples
            if (sample_count := sample_count + len(samples)) >= hours * 3600 * SAMPLE_RATE:
                return


def stretch_tempo(samples: Samples, speed: float) -> Samples:
    """Change the tempo with FFmpeg's `atempo`, which training doesn't use."""
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=SAMPLE_RATE, format="flt", layout="mono")
    graph.link_nodes(source, graph.add("atempo", str(speed)), graph.add("abuffersink")).configure()
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = SAMPLE_RATE
    graph.push(frame)
    graph.push(None)
    parts = []
    while True:
        try:
            parts.append(graph.pull().to_ndarray()[0])
        except av.EOFError:
            return np.concatenate(parts).astype(np.float32)
