"""Kills writers at random moments, and checks what is left.

`python -m benchmarks.crashes [--kills N]` runs only the kills at I/O calls.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TextIO

from benchmarks.crash_points import FORKSERVER_MODULES, run_crash_point_test
from benchmarks.report import print_table
from earmark.api import Filter, NewRecording, NotFoundError, UnavailableError
from earmark.clients import Client
from earmark.clients.cli import main
from earmark.index import Index
from examples import sounds

COMMAND_KILL_COUNT, IO_CALL_KILL_COUNT = 200, 1000
# Each version has a distinct length, so that both the catalogue and the features name it.
_VERSIONS = [sounds.encode_wav(sounds.synthesise_music(200 + n, 2 + n / 4)) for n in range(6)]
_WRITER_COUNT, _ID_COUNT = 3, 12
# Each id's versions that may be stored: one, unless a write was in progress. None is no recording.
type Expected = dict[str, set[int | None]]


def run_benchmark(_: Path, __: Path) -> None:
    """Print the counts of both crash tests, which raise if anything is lost."""
    with tempfile.TemporaryDirectory() as directory:
        counts = run_crash_test(Path(directory), COMMAND_KILL_COUNT, seed=0)
    print_table("Kills of a server or a bulk add", [*counts], [[*counts.values()]])
    _report_crash_points(IO_CALL_KILL_COUNT)


def _report_crash_points(kill_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        counts = run_crash_point_test(Path(directory), kill_count, seed=0)
    print_table("Kills at I/O calls", [*counts], [[*counts.values()]])


def run_crash_test(directory: Path, kill_count: int, *, seed: int) -> Counter[str]:
    """Raise if an acknowledged write is lost, a write is partial, or a rerun doesn't resume."""
    rng, counts = random.Random(seed), Counter[str]()
    expected: Expected = {}
    for kill_index in range(kill_count):
        if kill_index % 4 == 3:
            counts["Of a bulk add"] += 1
            _kill_bulk_add(directory / f"bulk {kill_index}", rng, counts)
        else:
            counts["Of a server"] += 1
            _kill_server(directory / "served", rng, expected, counts)
    return counts


def _kill_server(index: Path, rng: random.Random, expected: Expected, counts: Counter[str]) -> None:
    arguments = "serve", "--index", index, "--port", "0", "--log-level", "warning"
    with ThreadPoolExecutor(_WRITER_COUNT) as threads, _start_command(*arguments) as (output, kill):
        address = json.loads(output.readline())["address"]
        writers = [
            threads.submit(
                _write_until_killed, address, str(n), random.Random(rng.random()), expected
            )
            for n in range(_WRITER_COUNT)
        ]
        time.sleep(rng.uniform(0.02, 0.6))
        kill()
    counts["Acknowledged writes"] += sum(writer.result() for writer in writers)
    _check_index(index, expected, counts)


def _write_until_killed(address: str, name: str, rng: random.Random, expected: Expected) -> int:
    acknowledged_count = 0
    with Client(address) as client, contextlib.suppress(UnavailableError):
        while True:
            ids = [f"{name}/{n}" for n in rng.sample(range(_ID_COUNT), rng.choice([1, 1, 5]))]
            version = rng.choice([None, None, *range(len(_VERSIONS))])
            for id in ids:
                expected.setdefault(id, {None}).add(version)
            acknowledged: Iterator[str] = iter(ids)
            if version is None and len(ids) > 1:
                client.delete_many(Filter(ids))
            elif version is None:
                with contextlib.suppress(NotFoundError):
                    client.delete(ids[0])
            elif len(ids) > 1:
                items = [NewRecording.of(_VERSIONS[version], id=id, replace=True) for id in ids]
                acknowledged = (result.unwrap().id for result in client.add_stream(items))
            else:
                client.add(_VERSIONS[version], id=ids[0], replace=True)
            for id in acknowledged:
                expected[id], acknowledged_count = {version}, acknowledged_count + 1
    return acknowledged_count


def _kill_bulk_add(directory: Path, rng: random.Random, counts: Counter[str]) -> None:
    (audio := directory / "audio").mkdir(parents=True)
    expected: Expected = {}
    for n in range(rng.choice([190, 190, 190, 400])):  # The larger starts worker processes.
        (path := audio / f"{n}.wav").write_bytes(_VERSIONS[version := n % len(_VERSIONS)])
        expected[str(path)] = {None, version}
    arguments = "add", audio, "--index", directory / "index"
    with _start_command(*arguments) as (output, kill):
        lines = list(itertools.islice(output, rng.choice([0, rng.randrange(len(expected))])))
        time.sleep(rng.uniform(0, 0.15))
        kill()
        acknowledged = {json.loads(line)["id"] for line in [*lines, *output] if line[-1] == "\n"}
    final = {id: versions - {None} for id, versions in expected.items()}
    counts["Acknowledged writes"] += len(acknowledged)
    _check_index(directory / "index", expected | {id: final[id] for id in acknowledged}, counts)
    with _start_command(*arguments) as (output, _):
        statuses = {line["id"]: line["status"] for line in map(json.loads, output)}
    if any(statuses[id] != "unchanged" for id in acknowledged):
        raise AssertionError("the rerun repeated an acknowledged add")
    _check_index(directory / "index", final, Counter())


def _check_index(path: Path, expected: Expected, counts: Counter[str]) -> None:
    with Index(path, device="cpu") as index:
        listed = {item.id: round((item.duration_seconds - 2) * 4) for item in index.list()}
        matched = {
            finding.id: version
            for version, clip in enumerate(_VERSIONS)
            for finding in index.search_all(clip, min_coverage=0.9)
        }
        verification = index.verify()
    mismatched_ids = {
        id for id in {*expected, *listed} if listed.get(id) not in expected.get(id, ())
    }
    if mismatched_ids or matched != listed or verification.faults:
        raise AssertionError(
            f"{mismatched_ids=}, {matched.items() ^ listed.items()=}, {verification=}"
        )
    expected.update({id: {listed.get(id)} for id in expected})
    file_count = len(list(path.glob("segments/*.segment")))
    counts["With an orphaned segment file"] += file_count >= verification.files


@contextlib.contextmanager
def _start_command(*arguments: str | Path) -> Iterator[tuple[TextIO, Callable[[], None]]]:
    """Run a command, from a process that has imported torch. Yield its output and `kill`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(FORKSERVER_MODULES)
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_run_command, args=(writer, [*map(str, arguments), "--json"]))
    with reader, open(reader.fileno(), closefd=False) as output:
        with writer:
            process.start()
        try:
            yield output, process.kill
        finally:
            process.kill()
            process.join()


def _run_command(output: Connection, arguments: list[str]) -> None:
    sys.stdout = os.fdopen(output.fileno(), "w")
    main(arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=IO_CALL_KILL_COUNT)
    _report_crash_points(parser.parse_args().kills)
