"""Other systems, run through their own programs. Times are CPU times."""

import itertools
import os
import re
import resource
import shutil
import subprocess
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from benchmarks import harness
from benchmarks.score import Row
from benchmarks.synthetic import from_pcm
from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE

_OLAF_RATE = 16_000
_FILES_PER_COMMAND = 200
_AUDFPRINT_MATCH = re.compile(r"Matched (\S+) .* as (\S+) at +(\S+) s with +(\d+) of")


class Olaf:
    """`olaf_core` takes raw samples at 16 kHz, which are decoded in this process: its best case."""

    def __init__(self, program: Path, home: Path) -> None:
        self._program, self._home = program, home
        (home / ".olaf/db").mkdir(parents=True, exist_ok=True)

    def store_files(self, paths: Sequence[Path]) -> float:
        """Return the seconds of decoding and storing."""
        raw_paths, decode_seconds = self.decode_files(paths)
        return decode_seconds + self._store(raw_paths)

    def decode_files(self, paths: Sequence[Path]) -> tuple[list[Path], float]:
        """Return files of raw samples, at full bandwidth, and the seconds of decoding alone."""
        raw_paths, seconds = [self._home / f"{path.name}.raw" for path in paths], 0.0
        for path, raw_path in zip(paths, raw_paths, strict=True):
            start_time = time.thread_time()
            samples = soxr.resample(*soundfile.read(path, dtype="float32"), _OLAF_RATE, "LQ")
            seconds += time.thread_time() - start_time
            samples.tofile(raw_path)
        return raw_paths, seconds

    def store(self, recordings: Iterable[tuple[str, Samples]]) -> float:
        """Store named 8 kHz recordings, and return the seconds of storing."""
        raw_paths = itertools.starmap(self.write_raw_file, recordings)
        return sum(map(self._store, itertools.batched(raw_paths, _FILES_PER_COMMAND)))

    def write_clips(self, clips: Iterable[bytes]) -> list[Path]:
        """Return a file of raw samples for each clip of 8 kHz PCM."""
        return [self.write_raw_file(str(index), from_pcm(clip)) for index, clip in enumerate(clips)]

    def write_raw_file(self, name: str, samples: Samples) -> Path:
        """Resample 8 kHz `samples` to a file that `olaf_core` reads, and return its path."""
        path = self._home / f"{name}.raw"
        np.asarray(soxr.resample(samples, SAMPLE_RATE, _OLAF_RATE), np.float32).tofile(path)
        return path

    def measure_milliseconds(self, raw_paths: Sequence[Path]) -> float:
        """Return the mean time of a query, in one process, with nothing to decode."""
        return 1000 * self._call("query", raw_paths)[1] / len(raw_paths)

    def run_queries(self, rows: Sequence[Row]) -> list[Row]:
        """Return an answer for each row, in the format of `score`."""
        answers = []
        for row in rows:
            (raw_path,), _ = self.decode_files([row["path"]])
            count, query_start, _, name, _, start, _ = (
                self._call("query", [raw_path])[0].splitlines()[0].split(", ")
            )
            raw_path.unlink()
            offset = float(start) - float(query_start)
            answers.append({**row, "file": name if int(count) else None, "start": offset})
        return answers

    def _store(self, raw_paths: Sequence[Path]) -> float:
        seconds = self._call("store", raw_paths)[1]
        for raw_path in raw_paths:
            raw_path.unlink()
        return seconds

    def _call(self, command: str, raw_paths: Sequence[Path]) -> tuple[str, float]:
        pairs = (part for raw_path in raw_paths for part in (str(raw_path), raw_path.stem))
        return _run_on_one_core(self._program, command, *pairs, env={"HOME": str(self._home)})


class Audfprint:
    """`flags` go to every command. Each command's start-up is timed separately, and subtracted."""

    def __init__(self, program: Path, home: Path, flags: Sequence[str] = ()) -> None:
        self._program, self._database, self._flags = program, home / "audfprint.pklz", flags

    def store_files(self, paths: Sequence[Path]) -> float:
        """Create the database, and return the seconds of that."""
        start_up_seconds = self._call("new", paths[:1])[1]
        return self._call("new", paths)[1] - start_up_seconds

    def run_queries(self, rows: Sequence[Row]) -> tuple[list[Row], float]:
        """Return the answers, and the mean milliseconds of one.

        An answer's `votes` is its number of aligned hashes, which `--min-count` thresholds.
        """
        paths = [row["path"] for row in rows]
        (output, seconds), (_, start_up_seconds) = (
            self._call("match", paths),
            self._call("match", paths[:1]),
        )
        matches = {
            query: {"file": file, "start": float(start), "votes": int(votes)}
            for query, file, start, votes in _AUDFPRINT_MATCH.findall(output)
        }
        answers = [row | matches.get(str(row["path"]), {"file": None, "votes": 0}) for row in rows]
        return answers, 1000 * (seconds - start_up_seconds) / (len(rows) - 1)

    def _call(self, command: str, paths: Sequence[Path]) -> tuple[str, float]:
        return _run_on_one_core(
            self._program, "-v", "-d", self._database, *self._flags, command, *paths
        )


def find_olaf() -> Path | None:
    """Return the program that $OLAF names, or `olaf_core` on the PATH."""
    return _find_program("OLAF", "olaf_core")


def find_olaf_or_warn() -> Path | None:
    """As `find_olaf`, and print that the part is skipped if there is no program."""
    if not (program := find_olaf()):
        print("\nSkipped: set OLAF to the path of olaf_core")
    return program


def find_audfprint() -> Path | None:
    """Return the program that $AUDFPRINT names, or `audfprint` on the PATH."""
    return _find_program("AUDFPRINT", "audfprint")


def _find_program(variable: str, default_name: str) -> Path | None:
    program = shutil.which(os.environ.get(variable, default_name))
    return Path(program) if program else None


def _run_on_one_core(*command: str | Path, **options: Any) -> tuple[str, float]:
    start_cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    process = subprocess.run(
        [*harness.build_affinity_prefix(1), *command],
        capture_output=True,
        text=True,
        check=True,
        **options,
    )
    return process.stdout + process.stderr, sum(
        resource.getrusage(resource.RUSAGE_CHILDREN)[:2]
    ) - start_cpu_seconds
