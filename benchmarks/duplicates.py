"""Planted copies in 100 h of synthetic recordings, a tenth of which open with one greeting."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import harness, make_corpus
from benchmarks.cases import Cases
from benchmarks.harness import compute_percentage
from benchmarks.report import print_table
from benchmarks.synthetic import Synthesiser, normalise_level, to_pcm
from earmark.api import DuplicateGroup, NewRecording, Segment
from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.kernels.intervals import measure_covered_fraction

HOURS, COPIES = 100, 500
_SECONDS = 60


def run_benchmark(corpus: Path, _: Path) -> None:
    """Print the recall of `duplicates`, its unexpected groups and its time."""
    cases = Cases(corpus, seed=8)
    rng, synthesiser = cases.rng, Synthesiser(corpus / "library", cases.rng)
    count = HOURS * 3600 // _SECONDS
    greeting, order = (
        normalise_level(cases.cut_excerpt("absent", 0, 4).samples),
        rng.permutation(count),
    )
    greeted, planted = set(order[-count // 10 :].tolist()), dict[int, tuple[Samples, int]]()
    pairs = []
    for position, pair in enumerate(order[: 2 * COPIES].reshape(-1, 2).tolist()):
        seconds = _SECONDS - 1 if position % 5 == 0 else rng.uniform(4, 30)
        original = (
            synthesiser.generate_speech(seconds)
            if position % 2
            else synthesiser.mix_voice_over(synthesiser.generate_music(seconds))
        )
        copy = normalise_level(cases.degrade(rng.choice(make_corpus.CONDITIONS), original))
        for recording_index, samples in zip(pair, (original, copy), strict=True):
            samples = samples[: _SECONDS * SAMPLE_RATE - 1]
            planted[recording_index] = (
                samples,
                int(rng.integers(_SECONDS * SAMPLE_RATE - len(samples))),
            )
        pairs.append(
            [
                _create_segment(recording_index, *planted[recording_index])
                for recording_index in pair
            ]
        )

    def iter_recordings() -> Iterator[NewRecording]:
        for position in range(count):
            samples = (
                synthesiser.generate_speech(_SECONDS)
                if position % 2
                else synthesiser.mix_voice_over(synthesiser.generate_music(_SECONDS))
            )
            if position in greeted:
                planted[position] = cases.degrade("white20", greeting), 0
            if position in planted:
                part, start = planted[position]
                samples[start : start + len(part)] = part
            yield NewRecording.of(to_pcm(samples), id=str(position), sample_rate=SAMPLE_RATE)

    with harness.open_cached_directory("duplicates") as (index, is_new):
        if is_new:
            harness.fill_index(index, iter_recordings())
        with harness.serve_index(index) as client:
            started = time.perf_counter()
            groups = client.duplicates()
            seconds = time.perf_counter() - started
    small_groups = [group for group in groups if len(group.segments) < len(greeted) / 2]
    is_grouped = [any(_contains_pair(group, pair) for group in small_groups) for pair in pairs]
    unexpected_count = sum(
        not any(_contains_pair(group, pair, 0) for pair in pairs) for group in small_groups
    )
    largest_group_ids = {int(segment.id) for segment in groups[0].segments}
    row = [
        compute_percentage(is_grouped),
        compute_percentage(n in largest_group_ids for n in greeted),
        unexpected_count,
        seconds,
    ]
    headers = "Copies found, %", "Greetings in one group, %", "Other groups", "Seconds"
    print_table(f"{COPIES} copies in {HOURS} h", headers, [row])


def _create_segment(recording_index: int, samples: Samples, start: int) -> Segment:
    return Segment(str(recording_index), start / SAMPLE_RATE, (start + len(samples)) / SAMPLE_RATE)


def _contains_pair(group: DuplicateGroup, pair: Sequence[Segment], fraction: float = 0.5) -> bool:
    """Return whether the group covers over `fraction` of each of the two spans."""
    return all(
        any(
            member.id == expected.id
            and measure_covered_fraction(
                (expected.start_seconds, expected.end_seconds),
                (member.start_seconds, member.end_seconds),
            )
            > fraction
            for member in group.segments
        )
        for expected in pair
    )
