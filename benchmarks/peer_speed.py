"""Earmark's speed against Olaf's core. They alternate, since the machine's speed drifts."""

import functools
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import cases, harness, report, scale
from benchmarks.peers import Olaf, find_olaf_or_warn
from earmark.api import Archive
from earmark.index.features.grid import SAMPLE_RATE

_FILLER_HOURS = 100
_ROUND_COUNT = 4
_LIBRARY_COPIES = 2
_CLI_CLIP_COUNT = 1000
_CALLER_COUNT = 8

# A measure's name, Earmark's figure, and the baseline that it is compared with.
type Comparison = tuple[str, float, float]


def run_benchmark(corpus: Path, index: Path) -> None:
    """$OLAF names Olaf's program."""
    if not (program := find_olaf_or_warn()):
        return
    comparisons = [*_compare_indexing(corpus, program)]
    with harness.open_cached_directory("olaf") as (home, is_new):
        olaf = create_olaf(corpus, program, home, 0) if is_new else Olaf(program, home)
        comparisons.append(_compare_command_line(corpus, olaf, index))
        comparisons += _compare_searches(corpus, olaf, index, "9 h")
    with (
        harness.open_cached_directory(f"olaf {_FILLER_HOURS} h") as (home, is_new),
        scale.build_padded_index(corpus, index, _FILLER_HOURS) as large_index,
    ):
        olaf = create_olaf(corpus, program, home, _FILLER_HOURS) if is_new else Olaf(program, home)
        comparisons += _compare_searches(corpus, olaf, large_index, f"{_FILLER_HOURS} h")
    rows = ([name, value, baseline, value / baseline] for name, value, baseline in comparisons)
    report.print_table("Speed beside Olaf", ["", "Earmark", "Baseline", "Ratio"], rows)


def create_olaf(corpus: Path, program: Path, home: Path, filler_hours: int) -> Olaf:
    """Store the library and `filler_hours` of filler in a new Olaf database under `home`."""
    olaf = Olaf(program, home)
    olaf.store_files(harness.list_library(corpus))
    if filler_hours:
        olaf.store(cases.generate_filler(corpus, filler_hours))
    return olaf


def _measure_interleaved(
    measures: Mapping[str, Callable[[], float]], round_count: int
) -> dict[str, float]:
    """Run every measure once in each round, and return the median of each."""
    rounds = [[measure() for measure in measures.values()] for _ in range(round_count)]
    return dict(zip(measures, np.median(rounds, 0).tolist(), strict=True))


def _compare_indexing(corpus: Path, program: Path) -> Iterator[Comparison]:
    paths = harness.list_library(corpus)
    audio_seconds = sum(soundfile.info(path).duration for path in paths)

    def measure_olaf() -> float:
        with tempfile.TemporaryDirectory() as home:
            return float(audio_seconds / Olaf(program, Path(home)).store_files(paths))

    def time_add(copy_count: int, core_count: int) -> float:
        with tempfile.TemporaryDirectory() as directory:
            links = [Path(directory, str(copy_index)) for copy_index in range(copy_count)]
            for link in links:
                link.symlink_to(corpus / "library")
            flags = "--index", Path(directory, "index")
            return harness.run_earmark("add", *links or paths[:1], *flags, cores=core_count)

    def measure_earmark(core_count: int) -> float:
        copy_count = _LIBRARY_COPIES * core_count
        seconds = time_add(copy_count, core_count) - time_add(0, core_count)
        return float(copy_count * audio_seconds / seconds)

    measures = {"one": lambda: measure_earmark(1), "olaf": measure_olaf}
    speeds = _measure_interleaved(measures | {"two": lambda: measure_earmark(2)}, 2)
    yield "Indexing on one core, x real time", speeds["one"], speeds["olaf"]
    yield "The same on two cores, against one", speeds["two"], speeds["one"]


def _compare_command_line(corpus: Path, olaf: Olaf, index: Path) -> Comparison:
    rows = harness.load_queries(corpus, seconds=5)
    indices = np.linspace(0, len(rows) - 1, _CLI_CLIP_COUNT, dtype=int)
    paths = [rows[row_index]["path"] for row_index in indices]

    def time_search(count: int) -> float:
        return harness.run_earmark("search", *paths[:count], "--index", index, "--json", cores=1)

    def measure_olaf() -> float:
        raw_paths, decode_seconds = olaf.decode_files(paths)
        return 1 / (olaf.measure_milliseconds(raw_paths) / 1000 + decode_seconds / len(paths))

    def measure_earmark() -> float:
        return (len(paths) - 20) / (time_search(len(paths)) - time_search(20))

    rates = _measure_interleaved({"earmark": measure_earmark, "olaf": measure_olaf}, 2)
    name = f"`earmark search` of {len(paths):,} WAV clips, clips a second"
    return name, rates["earmark"], rates["olaf"]


def _compare_searches(corpus: Path, olaf: Olaf, index: Path, size: str) -> Iterator[Comparison]:
    clips, latencies = scale.load_timing_clips(corpus), list[float]()
    raw_paths = olaf.write_clips(clips)
    parts = itertools.batched(clips, len(clips) // _ROUND_COUNT)
    with (
        tempfile.TemporaryDirectory() as directory,
        harness.serve_index(index, cores=1) as client,
        harness.serve_index(
            shutil.copytree(index, Path(directory, "copy")), cores=2
        ) as two_core_client,
    ):

        def measure_latency() -> float:
            latencies.extend(harness.time_searches(client, next(parts)))
            return 0

        measures: dict[str, Callable[[], float]] = {
            "olaf": lambda: olaf.measure_milliseconds(raw_paths),
            "batch": lambda: _measure_batch_rate(client, clips),
            "latency": measure_latency,
            "alone": lambda: _measure_caller_rate(two_core_client, clips[:240], 1),
            "together": lambda: _measure_caller_rate(two_core_client, clips[:240], _CALLER_COUNT),
        }
        for server in client, two_core_client:
            _measure_batch_rate(server, clips[:48])
        figures = _measure_interleaved(measures, _ROUND_COUNT)
    median, p99 = np.percentile(latencies, [50, 99]).tolist()
    olaf_rate = 1000 / figures["olaf"]
    yield f"{size}: `SearchBatch`, clips a second", figures["batch"], olaf_rate
    yield f"{size}: one search through gRPC, median ms", median, figures["olaf"]
    yield f"{size}: its p99, against its median", p99, median
    name = f"{size}: {_CALLER_COUNT} callers on two cores, searches a second, against one"
    yield name, figures["together"], figures["alone"]


def _measure_batch_rate(archive: Archive, clips: Sequence[bytes]) -> float:
    start_time = time.perf_counter()
    archive.search_batch(clips, sample_rate=SAMPLE_RATE)
    return len(clips) / (time.perf_counter() - start_time)


def _measure_caller_rate(archive: Archive, clips: Sequence[bytes], caller_count: int) -> float:
    start_time = time.perf_counter()
    with ThreadPoolExecutor(caller_count) as callers:
        list(callers.map(functools.partial(archive.search, sample_rate=SAMPLE_RATE), clips))
    return len(clips) / (time.perf_counter() - start_time)
