"""Hours of synthetic broadcast: as a query against adverts, and as one indexed file."""

import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import soundfile

from benchmarks import accuracy, cases, harness
from benchmarks.cases import Cases
from benchmarks.report import print_table
from earmark.api import NewRecording
from earmark.index import Index
from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE

_ADVERT_COUNT = 200
_OCCURRENCES_PER_HOUR = 20
_LEAD_HOURS = 10


def run_benchmark(corpus: Path, _: Path) -> None:
    """Measure broadcasts of 2 h and 24 h, and the position error late in a long file."""
    generator = Cases(corpus, seed=4)
    adverts = _cut_adverts(corpus, generator)
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        with Index(work_directory / "adverts") as index:
            index.add_many(
                NewRecording.of(samples, id=str(advert_index), sample_rate=SAMPLE_RATE)
                for advert_index, samples in enumerate(adverts)
            )
        rows = [
            _measure_broadcast(corpus, generator, adverts, work_directory, hours)
            for hours in (2, 24)
        ]
        headers = (
            "Hours",
            "Occurrences",
            "Found once",
            "Other matches",
            "Search, s",
            "Peak MB",
            "Add, s",
            "Peak MB",
        )
        print_table(
            f"A broadcast against {len(adverts)} adverts, and added as one file", headers, rows
        )
        _measure_late_positions(corpus, generator, work_directory)


def _cut_adverts(corpus: Path, generator: Cases) -> list[Samples]:
    """Return excerpts of 10 to 30 s, each from a different recording of the library."""
    paths = generator.rng.permutation(sorted(map(str, (corpus / "library").iterdir())))[
        :_ADVERT_COUNT
    ]
    recordings = (harness.read_samples(Path(path)) for path in paths)
    return [
        samples[5 * SAMPLE_RATE :][: int(generator.rng.uniform(10, 30) * SAMPLE_RATE)]
        for samples in recordings
    ]


def _measure_broadcast(
    corpus: Path, generator: Cases, adverts: Sequence[Samples], work_directory: Path, hours: int
) -> list[float]:
    path, occurrences = work_directory / "broadcast.wav", list[tuple[str, float]]()
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1, "PCM_16") as file:
        for _, filler in cases.generate_filler(corpus, hours):
            file.write(filler.clip(-1, 1))
            while len(occurrences) < _OCCURRENCES_PER_HOUR * file.tell() / SAMPLE_RATE / 3600:
                advert_index = int(generator.rng.integers(len(adverts)))
                occurrences.append((str(advert_index), file.tell() / SAMPLE_RATE))
                condition = generator.rng.choice(["clean", "white20", "mp3", "phone"])
                file.write(generator.degrade(str(condition), adverts[advert_index]).clip(-1, 1))
    output, *search_cost = measure_command(
        "search", path, "--top-k", "9999", "--index", work_directory / "adverts"
    )
    matches = json.loads(output)["matches"]
    starts = [
        (match["id"], match["query_start_seconds"] - match["start_seconds"]) for match in matches
    ]
    counts = [
        sum(id == match_id and abs(start - match_start) < 0.25 for match_id, match_start in starts)
        for id, start in occurrences
    ]
    _, *add_cost = measure_command("add", path, "--index", work_directory / f"{hours} h")
    return [
        hours,
        len(occurrences),
        counts.count(1),
        len(matches) - sum(counts),
        *search_cost,
        *add_cost,
    ]


def _measure_late_positions(corpus: Path, generator: Cases, work_directory: Path) -> None:
    path, clips_and_starts = work_directory / "long.wav", []
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1, "PCM_16") as file:
        for _, filler in cases.generate_filler(corpus, _LEAD_HOURS):
            file.write(filler.clip(-1, 1))
        for case_index in range(cases.CASES):
            samples = generator.cut_excerpt(
                "library", case_index, 4 + generator.rng.random()
            ).samples
            clip = generator.degrade("white20", samples[SAMPLE_RATE : 3 * SAMPLE_RATE])
            clips_and_starts.append((clip, file.tell() / SAMPLE_RATE + 1))
            file.write(samples.clip(-1, 1))
    with Index(work_directory / "long") as index:
        index.add(path)
        results = index.search_batch(
            [clip for clip, _ in clips_and_starts], sample_rate=SAMPLE_RATE
        )
    errors = [
        min(abs(harness.get_offset_seconds(match) - start) for match in result.matches)
        for (_, start), result in zip(clips_and_starts, results, strict=True)
        if result.matches
    ]
    accuracy.print_position_table(f"{_LEAD_HOURS} hours into a file, 2 s at 20 dB", errors)


def measure_command(*arguments: str | Path) -> tuple[str, float, float]:
    """Run an `earmark` command. Return its JSON, seconds, and largest process's peak MiB."""
    start_time = time.perf_counter()
    command = [
        "/usr/bin/time",
        "--format",
        "%M",
        harness.find_earmark_command(),
        *arguments,
        "--json",
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return process.stdout, time.perf_counter() - start_time, int(process.stderr.split()[-1]) / 1024
