"""A sharded index on a Ray cluster of three nodes on this machine, beside a single index."""

import contextlib
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import accuracy, harness, ray_nodes, scale
from benchmarks.harness import is_up, wait_until
from benchmarks.report import print_table
from earmark.api import Archive, Filter, UnavailableError
from earmark.index.features.grid import SAMPLE_RATE

_ROUND_COUNT, _KILL_COUNT, _CLIENT_COUNT = 8, 4, 3


def run_benchmark(corpus: Path, index: Path) -> None:
    """Compare accuracy and latency, and count what killing workers and shards loses."""
    rows, clips = harness.load_queries(corpus), scale.load_timing_clips(corpus)
    with ray_nodes.start_cluster(2) as cluster, tempfile.TemporaryDirectory() as directory:
        flags = "--ray", cluster.address, "--shards", "2"
        command = [
            harness.find_earmark_command(),
            "add",
            str(corpus / "library"),
            "--index",
            directory,
            *flags,
        ]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as add_process:
            for _ in range(2):
                wait_until(lambda: ray_nodes.find_processes("_analyse"))[0].kill()
                time.sleep(4)
        with (
            harness.serve_index(Path(directory), *flags) as sharded,
            harness.serve_index(index) as single,
        ):
            is_same = add_process.returncode == 0 and list(sharded.list()) == list(single.list())
            archives = single, sharded
            scores = [
                accuracy.summarise_results(
                    corpus, rows, archive.search_batch(row["path"] for row in rows)
                )
                for archive in archives
            ]
            rounds = [
                [
                    harness.time_searches(archive, clips[round_index::_ROUND_COUNT])
                    for archive in archives
                ]
                for round_index in range(_ROUND_COUNT)
            ]
            times = np.percentile(np.concatenate(rounds, 1), [50, 99], 1)
            # With an empty selection, only feature extraction and the fan-out remain.
            empty_filter = Filter(id_prefix="nothing")
            overhead_times = [
                np.median(harness.time_searches(archive, clips[:200], filter=empty_filter))
                for archive in archives
            ]
            add_times = [_measure_add_ms(archive, clips[:30]) for archive in archives]
            lines = [
                *zip((f"{name}, %" for name in accuracy.HEADERS), *scores, strict=True),
                ("A 5 s search, median ms", *times[0]),
                ("p99", *times[1]),
                ("With a filter that selects nothing, median ms", *overhead_times),
                ("An add of 5 s, median ms", *add_times),
            ]
            print_table("Shards", ["", "One index", "Two shards"], lines)
            outcome = _kill_under_load(cluster, sharded, clips)
    names = "Acknowledged writes", "Lost", "Wrong answers", "Seconds to recover, median"
    lines = [("A build that lost two workers lists the same", "yes" if is_same else "no")]
    print_table("Shards under kills", ["", ""], [*lines, *zip(names, outcome, strict=True)])


def _measure_add_ms(archive: Archive, clips: Sequence[bytes]) -> float:
    collection = archive.create_collection("timed")
    times = harness.measure_milliseconds(
        lambda clip: collection.add(
            clip, id=str(hash(clip)), sample_rate=SAMPLE_RATE, replace=True
        ),
        clips,
    )
    archive.delete_collection("timed", force=True)
    return float(np.median(times))


def _kill_under_load(cluster: Any, archive: Archive, clips: Sequence[bytes]) -> list[float]:
    """Kill shards, and last a whole node, while clients add, delete and search."""
    collection, stop = archive.create_collection("load"), threading.Event()
    expected = archive.search_batch(clips[:40], sample_rate=SAMPLE_RATE)
    expected_presence, wrong_answers, recovery_seconds, writes = (
        dict[str, bool](),
        list[int](),
        [],
        list[str](),
    )

    def run_client(client_index: int) -> None:
        for iteration in range(10**9):
            if stop.is_set():
                return
            with contextlib.suppress(UnavailableError):
                writes.append(
                    id := collection.add(
                        clips[0], id=f"{client_index}/{iteration}", sample_rate=SAMPLE_RATE
                    ).id
                )
                if iteration % 3 == 0:
                    collection.delete(id)
                    writes.append(id)
                expected_presence[id] = iteration % 3 > 0
            with contextlib.suppress(UnavailableError):
                matches = archive.search(clips[iteration % 40], sample_rate=SAMPLE_RATE).matches[:1]
                if [match.id for match in matches] != [
                    match.id for match in expected[iteration % 40].matches[:1]
                ]:
                    wrong_answers.append(iteration)
            time.sleep(0.05)

    threads = [threading.Thread(target=run_client, args=(index,)) for index in range(_CLIENT_COUNT)]
    for thread in threads:
        thread.start()
    for kill_index in range(_KILL_COUNT + 1):
        time.sleep(4)
        if kill_index < _KILL_COUNT:
            ray_nodes.find_processes("Shard")[kill_index % 2].kill()
        else:
            ray_nodes.kill_shard_node(cluster)
        start_time = time.perf_counter()
        wait_until(lambda: not is_up(archive))
        wait_until(lambda: is_up(archive))
        recovery_seconds.append(time.perf_counter() - start_time)
    stop.set()
    for thread in threads:
        thread.join()
    listed_ids = {recording.id for recording in collection.list()}
    lost = sum((id in listed_ids) != is_present for id, is_present in expected_presence.items())
    return [len(writes), lost, len(wrong_answers), float(np.median(recovery_seconds))]
