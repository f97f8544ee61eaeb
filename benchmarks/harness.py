"""Helpers of the benchmarks: loading the corpus, running a real server, and timing."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import score
from benchmarks.score import Row
from earmark.api import Archive, Match, NewRecording, SearchResult, UnavailableError
from earmark.api.audio import as_audio
from earmark.clients import Client
from earmark.index import Index
from earmark.index.audio.decode import Decoder, Samples
from earmark.index.features.grid import SAMPLE_RATE

_TIMEOUT_SECONDS = 120


def load_queries(corpus: Path, **fields: object) -> list[Row]:
    """Return the ground truth and `path` of each query that has the values in `fields`."""
    rows = score.read_lines(corpus / "queries.jsonl")
    selected_rows = (row for row in rows if fields.items() <= row.items())
    return [row | {"path": corpus / "queries" / row["query"]} for row in selected_rows]


def read_samples(path: Path) -> Samples:
    """Decode a file to 1-D samples at 8 kHz."""
    return np.concatenate(list(Decoder(as_audio(path), SAMPLE_RATE)))


def list_library(corpus: Path) -> list[Path]:
    """Return the files to index, sorted."""
    return sorted((corpus / "library").iterdir())


def get_offset_seconds(match: Match) -> float:
    """Return the position of the query's first sample in the matching recording."""
    return match.start_seconds - match.query_start_seconds


def to_answers(rows: Sequence[Row], results: Sequence[SearchResult]) -> list[Row]:
    """Convert each best match to the answer format of `score`."""
    return [
        {
            "query": row["query"],
            "file": best.id,
            "start": get_offset_seconds(best),
        }
        if (best := next(iter(result.matches), None))
        else {"query": row["query"], "file": None}
        for row, result in zip(rows, results, strict=True)
    ]


def score_search(archive: Archive, corpus: Path, rows: Sequence[Row], **options: Any) -> Row:
    """Search for the queries in `rows` with `options`, and return their scores."""
    results = archive.search_batch([row["path"] for row in rows], **options)
    return score.score_search(corpus, to_answers(rows, results), subset=True)


@contextlib.contextmanager
def open_cached_directory(name: str) -> Iterator[tuple[Path, bool]]:
    """Yield a path, and whether it is new. Under $BENCHMARK_CACHE, it persists between runs."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(os.environ.get("BENCHMARK_CACHE", temporary_directory), name)
        yield directory, not directory.exists()


def fill_index(index: Path, items: Iterable[NewRecording]) -> None:
    """Add `items` to the index in the directory `index`. Raises if any add fails."""
    with Index(index) as archive:
        for result in archive.add_stream(items):
            result.unwrap()


def build_affinity_prefix(core_count: int | None) -> list[str]:
    """Return the prefix that pins a command to the first `core_count` cores, or all if None."""
    cores = sorted(os.sched_getaffinity(0))[:core_count]
    return ["taskset", "-c", ",".join(map(str, cores))]


def run_earmark(*arguments: str | Path, cores: int | None = None) -> float:
    """Run an `earmark` command on `cores` cores, and return its elapsed seconds."""
    start_time, command = (
        time.perf_counter(),
        [*build_affinity_prefix(cores), find_earmark_command(), *arguments],
    )
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def get_cpu_seconds(pid: int) -> float:
    """Return a process's user and system time."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def get_anonymous_megabytes(pid: int) -> float:
    """Return a process's RssAnon, in MiB."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1024


@contextlib.contextmanager
def serve_index(index: Path | str, *flags: str, cores: int | None = None) -> Iterator[Client]:
    """Start a server with `flags`, and yield a client of it."""
    with start_server(index, *flags, cores=cores) as (client, _):
        yield client


@contextlib.contextmanager
def start_server(
    index: Path | str, *flags: str, cores: int | None = None
) -> Iterator[tuple[Client, int]]:
    """Start a server with `flags`. Yield a client of it, and its process id."""
    program = [*build_affinity_prefix(cores), find_earmark_command()]
    with run_server(program, index, *flags) as (address, pid), Client(address) as client:
        yield client, pid


@contextlib.contextmanager
def run_server(program: Sequence[str], index: Path | str, *flags: str) -> Iterator[tuple[str, int]]:
    """Run `serve` with the command line `program`. Yield the server's address and process id."""
    command = [*program, "serve", "--index", str(index), *flags]
    command += ["--port", "0", "--json", "--log-level", "warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            yield json.loads(server.stdout.readline())["address"], server.pid
        finally:
            server.terminate()


def find_earmark_command() -> str:
    """Return the path of this environment's `earmark` script."""
    return str(Path(sys.executable).with_name("earmark"))


def measure_median_ms(call: Callable[[], object], run_count: int, *, warm: bool = True) -> float:
    """Return the median time of `run_count` calls. If `warm`, an untimed call precedes them."""
    return float(np.median(measure_milliseconds(lambda _: call(), range(run_count), warm=warm)))


def measure_milliseconds[Item](
    call: Callable[[Item], object], items: Sequence[Item], *, warm: bool = True
) -> NDArray[np.float64]:
    """Return the time of `call` on each item. If `warm`, an untimed call precedes them."""
    if warm:
        call(items[0])
    durations = []
    for item in items:
        start_time = time.perf_counter()
        call(item)
        durations.append(time.perf_counter() - start_time)
    return np.array([1000 * seconds for seconds in durations])


def time_searches(archive: Archive, clips: Sequence[bytes], **options: Any) -> NDArray[np.float64]:
    """Return the milliseconds of a search for each clip of 8 kHz PCM."""
    return measure_milliseconds(
        lambda clip: archive.search(clip, sample_rate=SAMPLE_RATE, **options), clips
    )


def compute_percentage(flags: Iterable[object]) -> float:
    """Return the percentage of `flags` that are true."""
    return 100 * float(np.mean([bool(flag) for flag in flags]))


def is_up(archive: Archive) -> bool:
    """Return whether `archive` is available."""
    with contextlib.suppress(UnavailableError):
        return bool(archive.stats())
    return False


def wait_until(condition: Callable[[], Any]) -> Any:
    """Poll `condition`, and return its first true result. Raises TimeoutError otherwise."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition is still false after {_TIMEOUT_SECONDS} s")
        time.sleep(0.02)
    return result
