"""A radio monitor with 5,000 adverts: a day's logger file, and many live streams."""

import contextlib
import itertools
import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from benchmarks import cases, harness, long_audio
from benchmarks.cases import Cases
from benchmarks.harness import compute_percentage
from benchmarks.mock_stations import encode_slots
from benchmarks.report import print_table
from benchmarks.synthetic import Synthesiser, normalise_level, to_pcm
from earmark.api import Archive, LiveAudio, NewRecording, PcmFormat
from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.kernels.intervals import measure_covered_fraction

ADVERT_COUNT, OCCURRENCE_COUNT, HOURS = 5000, 500, 24
STREAM_COUNT, LIVE_SECONDS = 100, 90
_OCCURRENCE_TYPES = (
    "plain",
    "back to back",
    "cut short",
    "time-compressed",
    "shared bed",
    "another ending",
)
_CONDITIONS = "clean", "white30", "white20", "mp3", "phone"
_GROUP_SIZE = 10
_CHUNK_SECONDS = 0.25


class Occurrence(NamedTuple):
    """A span of a broadcast in which the advert `id` played."""

    type: str
    id: str
    start_seconds: float
    end_seconds: float


class Station:
    """Of each ten adverts, three share a music bed, and two differ only in their ending."""

    def __init__(self, corpus: Path) -> None:
        self._cases = Cases(corpus, seed=7)
        self._rng = rng = self._cases.rng
        self._library, self._filler = (
            Synthesiser(corpus / "library", rng),
            Synthesiser(corpus / "absent", rng),
        )
        self.adverts: list[Samples] = []
        self._beds: list[Samples] = []
        for advert_index in range(ADVERT_COUNT):
            if advert_index % _GROUP_SIZE not in (1, 2, 4):
                bed = self._library.generate_music(int(rng.choice([10, 15, 20, 30])))
            advert = self._library.mix_voice_over(bed)
            if advert_index % _GROUP_SIZE == 4:
                advert[: -3 * SAMPLE_RATE] = self.adverts[-1][: -3 * SAMPLE_RATE]
            self.adverts.append(advert)
            self._beds += [bed] * (advert_index % _GROUP_SIZE == 0)

    def generate_broadcast(
        self, seconds: float, count: int, occurrences: list[Occurrence]
    ) -> Iterator[Samples]:
        """Yield speech and music, with unindexed voices over the adverts' music beds.

        It contains `count` adverts, which are appended to `occurrences`.
        """
        rng, elapsed_seconds = self._rng, 0.0
        while elapsed_seconds < seconds or len(occurrences) < count:
            filler_seconds = rng.uniform(0.03, 0.25) * seconds / count
            parts = [
                self._filler.generate_speech(filler_seconds)
                if rng.random() < 0.5
                else self._filler.generate_music(filler_seconds)
            ]
            if rng.random() < 0.14:
                parts.append(self._filler.mix_voice_over(self._beds[rng.integers(len(self._beds))]))
            if len(occurrences) < count * min(1, (elapsed_seconds + 30) / seconds):
                occurrence_type = str(rng.choice(_OCCURRENCE_TYPES))
                for _ in range(
                    min(3 if occurrence_type == "back to back" else 1, count - len(occurrences))
                ):
                    start = elapsed_seconds + sum(map(len, parts)) / SAMPLE_RATE
                    advert_index, samples = self._create_occurrence(occurrence_type)
                    occurrences.append(
                        Occurrence(
                            occurrence_type,
                            str(advert_index),
                            start,
                            start + len(samples) / SAMPLE_RATE,
                        )
                    )
                    parts.append(samples)
            yield (joined := np.concatenate(parts))
            elapsed_seconds += len(joined) / SAMPLE_RATE

    def _create_occurrence(self, occurrence_type: str) -> tuple[int, Samples]:
        rng = self._rng
        group_offsets = {"shared bed": [0, 1, 2], "another ending": [3, 4]}.get(
            occurrence_type, [0, 5, 6, 7, 8, 9]
        )
        advert_index = int(
            rng.integers(ADVERT_COUNT // _GROUP_SIZE) * _GROUP_SIZE + rng.choice(group_offsets)
        )
        samples = self.adverts[advert_index]
        if occurrence_type == "cut short":
            samples = samples[: int(len(samples) * rng.uniform(0.5, 0.9))]
        elif occurrence_type == "time-compressed":
            speed = rng.uniform(1.02, 1.08)
            resampled = soxr.resample(samples, SAMPLE_RATE * speed, SAMPLE_RATE)
            samples = cases.stretch_tempo(samples, speed) if rng.random() < 0.5 else resampled
        return advert_index, normalise_level(self._cases.degrade(rng.choice(_CONDITIONS), samples))


@contextlib.contextmanager
def _open_index(station: Station) -> Iterator[Path]:
    with harness.open_cached_directory("adverts") as (index, is_new):
        if is_new:
            adverts = enumerate(map(to_pcm, station.adverts))
            items = (NewRecording.of(x, id=str(n), sample_rate=SAMPLE_RATE) for n, x in adverts)
            harness.fill_index(index, items)
        yield index


def benchmark_logger_file(corpus: Path, _: Path) -> None:
    """Measure the accuracy and cost of `earmark monitor` on a file of `HOURS` hours."""
    station, occurrences = Station(corpus), list[Occurrence]()
    with _open_index(station) as index, tempfile.TemporaryDirectory() as directory:
        with soundfile.SoundFile(path := Path(directory, "day.wav"), "w", SAMPLE_RATE, 1) as file:
            for samples in station.generate_broadcast(HOURS * 3600, OCCURRENCE_COUNT, occurrences):
                file.write(samples.clip(-1, 1))
        output, *cost = long_audio.measure_command("monitor", path, "--index", index)
    lines = [json.loads(line) for line in output.splitlines()]
    logged = [
        Occurrence("", m["id"], m["query_start_seconds"], m["query_end_seconds"]) for m in lines
    ]
    is_found = [sum(_is_same(expected, event) for event in logged) == 1 for expected in occurrences]
    false_count = sum(
        not any(_is_same(expected, event) for expected in occurrences) for event in logged
    )
    row = [len(occurrences), compute_percentage(is_found), false_count, *cost]
    headers = "Occurrences", "Found once, right version, %", "False", "Seconds", "Peak MB"
    print_table(f"{HOURS} h against {ADVERT_COUNT:,} adverts", headers, [row])
    totals = Counter(expected.type for expected in occurrences)
    hits = Counter(expected.type for expected in itertools.compress(occurrences, is_found))
    rows = ([name, totals[name], hits[name]] for name in _OCCURRENCE_TYPES)
    print_table("Radio: by type of occurrence", ["", "Occurrences", "Found"], rows)


def benchmark_live_streams(corpus: Path, _: Path) -> None:
    """Measure the latency and cost of provisional events, with `STREAM_COUNT` streams."""
    station, programmes = Station(corpus), []
    for _n in range(10):
        occurrences: list[Occurrence] = []
        samples = np.concatenate(
            list(station.generate_broadcast(LIVE_SECONDS * 0.8, 2, occurrences))
        )
        programmes.append((np.resize(samples, LIVE_SECONDS * SAMPLE_RATE), occurrences))
    with _open_index(station) as index:
        rows = [
            [
                "PCM",
                *_run_streams(
                    index,
                    [(to_pcm(audio), spans) for audio, spans in programmes],
                    PcmFormat(SAMPLE_RATE),
                ),
            ],
            [
                "MP3",
                *_run_streams(
                    index, [(_encode_mp3(audio), spans) for audio, spans in programmes], None
                ),
            ],
        ]
    headers = (
        "",
        "First event within 3 s, %",
        "Median, s",
        "Worst lag event_seconds the end, s",
        "Cores",
        "MB",
    )
    print_table("Live streams", headers, rows)


def _run_streams(
    index: Path, programmes: Sequence[tuple[bytes, list[Occurrence]]], pcm_format: PcmFormat | None
) -> list[object]:
    with harness.start_server(index) as (client, pid), ThreadPoolExecutor(STREAM_COUNT) as threads:
        start_time, initial_cpu_seconds = time.monotonic(), harness.get_cpu_seconds(pid)
        futures = [
            threads.submit(
                _send_stream, client, *programmes[n % 10], pcm_format, start_time + n * 0.067
            )
            for n in range(STREAM_COUNT)
        ]
        memory = []
        for fraction in 0.3, 0.65, 1:
            time.sleep(start_time + fraction * LIVE_SECONDS - time.monotonic())
            memory.append(harness.get_anonymous_megabytes(pid))
        cores = (harness.get_cpu_seconds(pid) - initial_cpu_seconds) / (
            time.monotonic() - start_time
        )
        results = [future.result() for future in futures]
    delays = [delay for stream_delays, _ in results for delay in stream_delays]
    return [
        *(compute_percentage(delay <= 3 for delay in delays), np.median(delays)),
        *(max(lag for _, lag in results), cores, " / ".join(f"{mb:.0f}" for mb in memory)),
    ]


def _send_stream(
    archive: Archive,
    content: bytes,
    occurrences: Sequence[Occurrence],
    pcm_format: PcmFormat | None,
    start_time: float,
) -> tuple[list[float], float]:
    """Send in real time. Return the delay of each first event, and the final lag, in seconds."""

    def iter_chunks() -> Iterator[bytes]:
        count = round(LIVE_SECONDS / _CHUNK_SECONDS)
        for n in range(count):
            time.sleep(max(0, start_time + (n + 1) * _CHUNK_SECONDS - time.monotonic()))
            yield content[n * len(content) // count : (n + 1) * len(content) // count]

    events = [
        (event, time.monotonic() - start_time)
        for event in archive.monitor(LiveAudio(iter_chunks(), pcm=pcm_format))
    ]
    lag = time.monotonic() - start_time - LIVE_SECONDS
    delays = []
    for expected in (span for span in occurrences if span.start_seconds + 5 < LIVE_SECONDS):
        ids = {
            event.id
            for event, _ in events
            if event.kind == "final"
            and abs(event.match.query_start_seconds - expected.start_seconds) < 2
        }
        delays.append(
            min((event_seconds for e, event_seconds in events if e.id in ids), default=np.inf)
            - expected.start_seconds
        )
    return delays, lag


def _is_same(expected: Occurrence, logged: Occurrence) -> bool:
    return expected.id == logged.id and measure_covered_fraction(logged[2:], expected[2:]) > 0.5


def _encode_mp3(samples: Samples) -> bytes:
    return b"".join(encode_slots(samples, "mp3"))
