"""`add --prune` of a large directory: when nothing has changed, and after files are renamed."""

import json
import resource
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.report import print_table
from examples import sounds

_FILES_PER_DIRECTORY = 1000


def run_benchmark(corpus: Path, index: Path, file_count: int = 50_000) -> None:
    """Index `file_count` distinct files of 0.1 s in a temporary index, and then prune it."""
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        audio_directory, index_directory = Path(name, "audio"), Path(name, "index")
        for file_index in range(file_count):
            path = audio_directory / str(file_index // _FILES_PER_DIRECTORY) / f"{file_index}.wav"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(sounds.encode_wav(generator.normal(0, 0.1, 800).astype(np.float32)))
        harness.run_earmark("add", audio_directory, "--index", index_directory)
        rows = [["Unchanged", *_measure_prune(audio_directory, index_directory)]]
        (audio_directory / "0").rename(audio_directory / "renamed")
        title = f"{_FILES_PER_DIRECTORY:,} renamed"
        rows.append([title, *_measure_prune(audio_directory, index_directory)])
    headers = ["Files", "Elapsed, s", "CPU, s", "Moved", "Decoded"]
    print_table(f"Pruning {file_count:,} files", headers, rows)


def _measure_prune(audio_directory: Path, index_directory: Path) -> list[float]:
    """Return the elapsed seconds, the CPU seconds, and the counts of moved and added files."""
    command = [harness.find_earmark_command(), "add", str(audio_directory), "--prune", "--json"]
    command += ["--index", str(index_directory)]
    start_time, start_cpu_seconds = time.perf_counter(), _get_child_cpu_seconds()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    times = [time.perf_counter() - start_time, _get_child_cpu_seconds() - start_cpu_seconds]
    counts = Counter(json.loads(line)["status"] for line in output.splitlines())
    return [*times, counts["moved"], counts["added"]]


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
