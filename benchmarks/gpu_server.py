"""Times a real server on a device and on the same machine's CPU, and compares their answers."""

import dataclasses
import functools
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soxr
import torch

from benchmarks import harness, report
from benchmarks.harness import measure_median_ms
from earmark.api import Filter
from earmark.clients import Client
from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.runtime.device import format_device
from examples import sounds

# The `earmark` script doesn't exist where the source runs from PYTHONPATH.
_PROGRAM = sys.executable, "-c", "from earmark.clients.cli import main; main()"
_FILE_SECONDS, _CLIP_SECONDS = 180, 5
_CHUNK_SAMPLES = 2400
_BATCH_CLIPS = 60
_LOAD_SECONDS = 4

type _Measurements = dict[str, float]  # By the row's name.
type _Answer = tuple[str, float] | None  # The best match's file name and start, in seconds.


@dataclasses.dataclass(frozen=True)
class Load:
    """The audio to add, and the searches to send."""

    added_hours: float
    clip_count: int
    caller_count: int

    @property
    def file_count(self) -> int:
        """The number of WAV files that make `added_hours`."""
        return max(1, round(self.added_hours * 3600 / _FILE_SECONDS))


def compare_devices(index: Path, device: torch.device, load: Load) -> None:
    """Serve a copy of `index` on `device`, and then on the CPU if that differs. Print a table."""
    devices = list(dict.fromkeys([device, torch.device("cpu")]))
    columns, answers = [], []
    with tempfile.TemporaryDirectory() as work_directory:
        (library := Path(work_directory, "library")).mkdir()
        file_names, clips = zip(*_write_library(library, load), strict=True)
        for server_device in devices:
            copy = shutil.copytree(index, Path(work_directory, "index"))
            flags = "--device", str(server_device)
            with (
                harness.run_server(_PROGRAM, copy, *flags) as (address, _),
                Client(address) as client,
            ):
                columns.append(_measure_server(client, address, library, clips, load))
                answers.append(_get_answers(client, clips))
            shutil.rmtree(copy)
    for column, device_answers in zip(columns, answers, strict=True):
        column["Right file, %"] = harness.compute_percentage(
            answer and answer[0] == name
            for answer, name in zip(device_answers, file_names, strict=True)
        )
        column["The same best match as the CPU, %"] = harness.compute_percentage(
            actual == expected for actual, expected in zip(device_answers, answers[-1], strict=True)
        )
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    report.print_table("GPU server", ["", *map(format_device, devices)], rows)


def _write_library(directory: Path, load: Load) -> list[tuple[str, bytes]]:
    """Write WAV files. Return noisy clips of them as PCM, each after its file's name."""
    sources = [sounds.synthesise_music(100 + seed, 60) for seed in range(min(4, load.file_count))]
    sources += [
        sounds.synthesise_voice(100 + n, 60, pitch=100 + 40 * n) for n in range(len(sources))
    ]

    def write_file(file_index: int) -> list[tuple[str, bytes]]:
        rng, name = np.random.default_rng(file_index), f"{file_index}.wav"
        samples = _shuffle_chunks(sources[file_index % len(sources)], rng)
        (directory / name).write_bytes(sounds.encode_wav(samples))
        length, count = _CLIP_SECONDS * SAMPLE_RATE, -(-load.clip_count // load.file_count)
        starts = rng.integers(len(samples) - length, size=count)
        return [
            (name, sounds.to_pcm(sounds.add_noise(samples[start:][:length], 10)))
            for start in starts
        ]

    with ThreadPoolExecutor() as pool:
        file_clips = pool.map(write_file, range(load.file_count))
        return [clip for clips in file_clips for clip in clips][: load.clip_count]


def _shuffle_chunks(source: Samples, rng: np.random.Generator) -> Samples:
    """Join random chunks of `source` at a random speed, so that no two files share a clip."""
    speed, length = np.exp(rng.uniform(-0.3, 0.3)), _FILE_SECONDS * SAMPLE_RATE
    chunk_count = int(length * speed / _CHUNK_SAMPLES) + 2
    starts = rng.integers(len(source) - _CHUNK_SAMPLES, size=chunk_count)
    joined = np.concatenate([source[start : start + _CHUNK_SAMPLES] for start in starts])
    resampled: Samples = soxr.resample(joined, SAMPLE_RATE * speed, SAMPLE_RATE, "LQ")
    return resampled[:length]


def _measure_server(
    client: Client, address: str, library: Path, clips: Sequence[bytes], load: Load
) -> _Measurements:

    values: _Measurements = {}
    command = [*_PROGRAM, "add", str(library), "--server", address]
    add = functools.partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    added_ms = 1000 * load.file_count * _FILE_SECONDS
    values["Bulk add, x real time"] = added_ms / measure_median_ms(add, 1, warm=False)
    values["Indexed audio, h"] = client.stats().duration_seconds / 3600
    search = functools.partial(client.search, clips[0], sample_rate=SAMPLE_RATE)
    values["First search, ms"] = measure_median_ms(search, 1, warm=False)
    for method, count in ("auto", 100), ("two-stage", 12):
        times = harness.time_searches(client, clips[:count], method=method)
        values[f"One search by `{method}`, median ms"] = float(np.median(times))
    batch_ms = measure_median_ms(lambda: client.search_batch(clips, sample_rate=SAMPLE_RATE), 1)
    values["One caller's batch, searches a second"] = 1000 * len(clips) / batch_ms
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(load.caller_count, context) as pool:
        wait_for_callers = manager.Barrier(load.caller_count).wait
        for size in 1, min(_BATCH_CLIPS, len(clips)):
            arguments = address, clips, size, wait_for_callers
            jobs = [pool.submit(_measure_caller, *arguments) for _ in range(load.caller_count)]
            name = f"{load.caller_count} callers, calls of {size}, searches a second"
            values[name] = sum(job.result() for job in jobs)
    # The synthetic features repeat a few recordings, which is no realistic input for clustering.
    added_filter = Filter(id_prefix=str(library))
    calls: dict[str, Callable[[], object]] = {
        "Sounds-like, ms": lambda: client.similar(clips[0], sample_rate=SAMPLE_RATE),
        "Search-all, ms": lambda: list(client.search_all(clips[0], sample_rate=SAMPLE_RATE)),
        "Clustering the added files, ms": lambda: client.cluster(filter=added_filter),
    }
    return values | {name: measure_median_ms(call, 1) for name, call in calls.items()}


def _measure_caller(
    address: str, clips: Sequence[bytes], size: int, wait_for_callers: Callable[[], object]
) -> float:
    """Return one caller's searches a second, in calls of `size` clips."""
    with Client(address) as client:
        client.stats()  # Connects.
        wait_for_callers()
        start_time, search_count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start_time) < _LOAD_SECONDS:
            batch = clips[search_count % len(clips) :][:size]
            search_count += len(client.search_batch(batch, sample_rate=SAMPLE_RATE))
    return search_count / elapsed


def _get_answers(client: Client, clips: Sequence[bytes]) -> list[_Answer]:
    results = client.search_batch(clips, sample_rate=SAMPLE_RATE)
    matches = (next(iter(result.matches), None) for result in results)
    return [
        (Path(match.id).name, round(match.start_seconds, 1)) if match else None for match in matches
    ]
