"""The library with 100 h and 1,000 h of filler: accuracy, speed, size and the time to open."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import accuracy, cases, harness
from benchmarks.report import print_table
from benchmarks.synthetic import to_pcm
from earmark.api import NewRecording
from earmark.index.features.grid import SAMPLE_RATE

_FILLER_HOURS = 100, 1000
_OPEN_PROGRAM = """
import sys, time, torch
start_time = time.perf_counter()
from earmark.index import Index
Index(sys.argv[1]).warm_up()
print(time.perf_counter() - start_time)
"""


@contextlib.contextmanager
def build_padded_index(corpus: Path, index: Path, hours: int) -> Iterator[Path]:
    """Yield a copy of `index` with `hours` of filler added."""
    with harness.open_cached_directory(f"{hours} h") as (padded_index, is_new):
        if is_new:
            shutil.copytree(index, padded_index)
            filler = cases.generate_filler(corpus, hours)
            items = (
                NewRecording.of(to_pcm(samples), id=id, sample_rate=SAMPLE_RATE)
                for id, samples in filler
            )
            harness.fill_index(padded_index, items)
        yield padded_index


def load_timing_clips(corpus: Path) -> list[bytes]:
    """Return 480 clips of 5 s under every degradation, as PCM. Half are in the library."""
    splits = (
        harness.load_queries(corpus, seconds=5, folder=split) for split in ("library", "absent")
    )
    present_rows, absent_rows = (rows[:: len(rows) // 240][:240] for rows in splits)
    pairs = zip(present_rows, absent_rows, strict=True)
    return [to_pcm(harness.read_samples(row["path"])) for pair in pairs for row in pair]


def run_benchmark(corpus: Path, index: Path) -> None:
    """Measure a server of each size."""
    rows, clips = harness.load_queries(corpus), load_timing_clips(corpus)
    with (
        tempfile.TemporaryDirectory() as empty_directory,
        harness.start_server(Path(empty_directory)) as (_, pid),
    ):
        idle_megabytes = harness.get_anonymous_megabytes(pid)
    with contextlib.ExitStack() as stack:
        directories = [
            index,
            *(
                stack.enter_context(build_padded_index(corpus, index, filler_hours))
                for filler_hours in _FILLER_HOURS
            ),
        ]
        servers = [
            stack.enter_context(harness.start_server(directory)) for directory in directories
        ]
        # The sizes are interleaved, so that a change in the machine's speed affects them all.
        times = np.concatenate(
            [
                [harness.time_searches(client, clips[round_index::8]) for client, _ in servers]
                for round_index in range(8)
            ],
            1,
        )
        columns = []
        for directory, (client, pid), search_times in zip(directories, servers, times, strict=True):
            scores = accuracy.summarise_results(
                corpus, rows, client.search_batch(row["path"] for row in rows)
            )
            stats, memory = client.stats(), harness.get_anonymous_megabytes(pid) - idle_megabytes
            hours = stats.duration_seconds / 3600
            two_stage_times = harness.time_searches(client, clips[:60], method="two-stage")
            columns.append(
                [
                    *(*scores, *np.percentile(search_times, [50, 99]), np.median(two_stage_times)),
                    float(
                        subprocess.check_output([sys.executable, "-c", _OPEN_PROGRAM, directory])
                    ),
                    *(stats.disk_bytes / 1e6 / hours, memory / hours),
                    (harness.get_anonymous_megabytes(pid) - idle_megabytes) / hours,
                ]
            )
    names = [
        *(f"{name}, %" for name in accuracy.HEADERS),
        *("A 5 s search, median ms", "p99", "By `two-stage`, median ms"),
        *("Opening and a first search, s", "Disk, MB/h", "Anonymous memory, MB/h"),
        "After `two-stage` searches",
    ]
    headers = "", "The library", *(f"With {hours:,} h" for hours in _FILLER_HOURS)
    print_table("Scale", headers, zip(names, *columns, strict=True))
