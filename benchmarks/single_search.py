"""One 5 s search of the library, embedded and on one core, beside Olaf on the same core."""

import functools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks import harness, peers, report, scale
from earmark.index import Index

_ROUND_COUNT = 8


def run_benchmark(corpus: Path, index: Path) -> None:
    """Time both systems in alternating rounds."""
    if not (program := peers.find_olaf_or_warn()):
        return
    clips, olaf_times, times = scale.load_timing_clips(corpus), [], []
    spawn, cores = multiprocessing.get_context("spawn"), {min(os.sched_getaffinity(0))}
    with (
        tempfile.TemporaryDirectory() as home,
        ProcessPoolExecutor(1, spawn, os.sched_setaffinity, (0, cores)) as executor,
    ):
        olaf = peers.Olaf(program, Path(home))
        olaf.store((path.stem, harness.read_samples(path)) for path in harness.list_library(corpus))
        raw_paths = olaf.write_clips(clips)
        executor.submit(_time_searches, index, clips).result()
        for clip_indices in np.array_split(np.arange(len(clips)), _ROUND_COUNT):
            olaf_times.append(olaf.measure_milliseconds(raw_paths))
            times.append(
                executor.submit(
                    _time_searches, index, [clips[clip_index] for clip_index in clip_indices]
                ).result()
            )
    median, p99 = np.percentile(np.concatenate(times), [50, 99])
    olaf_mean = float(np.median(olaf_times))
    row = [median, float(np.concatenate(times).mean()), p99, olaf_mean, median / olaf_mean]
    report.print_table(
        "One search, embedded, ms",
        ["Median", "Mean", "p99", "Olaf, mean", "Median against Olaf"],
        [row],
    )


_open_index = functools.cache(Index)


def _time_searches(index: Path, clips: list[bytes]) -> NDArray[np.float64]:
    return harness.time_searches(_open_index(index), clips)
