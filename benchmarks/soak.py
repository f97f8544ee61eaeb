"""Ten minutes of 32 clients at once, with a bulk add in every other minute."""

import itertools
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.report import print_table
from benchmarks.synthetic import Synthesiser, to_pcm
from earmark.api import Archive, EarmarkError, Filter, NewRecording
from earmark.clients import Client
from earmark.index.features.grid import SAMPLE_RATE

CLIENT_COUNT, MINUTES = 32, 10
_PAUSE_SECONDS = 0.6


class Soak:
    """The clients' workload, with its call counts and search latencies."""

    def __init__(self, corpus: Path, client: Client) -> None:
        self._address = client.address
        rows = harness.load_queries(corpus, folder="library", seconds=5, condition="white20")
        clips = [to_pcm(harness.read_samples(row["path"])) for row in rows]
        baseline_results = client.search_batch(clips, sample_rate=SAMPLE_RATE)
        self._expected_matches = [
            (clip, result.matches[0].id)
            for clip, result in zip(clips, baseline_results, strict=True)
            if result.matches
        ]
        self._library_ids = [item.id for item in client.list()]
        self._clusters = self._get_cluster_members(client)
        synthesiser = Synthesiser(corpus / "absent", np.random.default_rng(9))
        self._client_clips = [
            to_pcm(synthesiser.generate_speech(5)[::-1]) for _ in range(CLIENT_COUNT)
        ]
        self._bulk_clips = [to_pcm(synthesiser.generate_speech(60)[::-1]) for _ in range(200)]
        self.counts, self.search_milliseconds = Counter[str](), defaultdict[bool, list[float]](list)
        self._is_bulk, self._deadline = False, time.monotonic() + 60 * MINUTES

    def run_client(self, client_index: int) -> None:
        """Search, add, delete and cluster at random until the deadline."""
        rng, is_indexed = np.random.default_rng(client_index), False
        with Client(self._address) as client:
            while time.monotonic() < self._deadline:
                time.sleep(rng.exponential(_PAUSE_SECONDS))
                try:
                    if (choice := rng.random()) < 0.9:
                        self._check_search(
                            client,
                            *self._expected_matches[rng.integers(len(self._expected_matches))],
                        )
                    elif choice < 0.99:
                        is_indexed = self._toggle_recording(client, client_index, is_indexed)
                    else:
                        self._record_result(
                            "Clusterings", self._get_cluster_members(client) == self._clusters
                        )
                except EarmarkError as error:
                    self.counts[type(error).__name__] += 1

    def add_in_bulk(self, client: Archive, seconds: float) -> None:
        """Add to the collection that is being searched, and then delete it all again."""

        def iter_items(deadline: float) -> Iterator[NewRecording]:
            for n, content in enumerate(itertools.cycle(self._bulk_clips)):
                if time.monotonic() > deadline:
                    return
                yield NewRecording.of(content, id=f"bulk/{n}", sample_rate=SAMPLE_RATE)

        self._is_bulk = True
        for result in client.add_stream(iter_items(time.monotonic() + seconds)):
            self._record_result("Bulk minutes", not result.error)
        self._is_bulk = False
        client.delete_many(Filter(id_prefix="bulk/"))

    def _check_search(self, client: Client, clip: bytes, expected_id: str) -> None:
        start_time, is_bulk = time.perf_counter(), self._is_bulk
        matches = client.search(clip, sample_rate=SAMPLE_RATE).matches
        self.search_milliseconds[is_bulk].append(1000 * (time.perf_counter() - start_time))
        self._record_result("Searches", [match.id for match in matches[:1]] == [expected_id])

    def _toggle_recording(self, client: Client, client_index: int, is_indexed: bool) -> bool:
        """Add or delete this client's recording, and check that the next search reflects it."""
        id, clip = f"client/{client_index}", self._client_clips[client_index]
        if is_indexed:
            client.delete(id)
        else:
            client.add(clip, id=id, sample_rate=SAMPLE_RATE)
        matched_ids = [match.id for match in client.search(clip, sample_rate=SAMPLE_RATE).matches]
        self._record_result("Adds and deletes", (id in matched_ids) != is_indexed)
        return not is_indexed

    def _get_cluster_members(self, client: Client) -> Sequence[object]:
        return [cluster.members for cluster in client.cluster(ids=self._library_ids).clusters]

    def _record_result(self, name: str, is_correct: bool) -> None:
        self.counts.update({name: 1, "Wrong": int(not is_correct)})


def run_benchmark(corpus: Path, index: Path) -> None:
    """Run the workload against a copy of `index`, and print its tables."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(index, copy, dirs_exist_ok=True)
        with (
            harness.start_server(Path(copy)) as (client, pid),
            ThreadPoolExecutor(CLIENT_COUNT) as threads,
        ):
            soak, memory, start_time = Soak(corpus, client), [], time.monotonic()
            workers = [
                threads.submit(soak.run_client, client_index)
                for client_index in range(CLIENT_COUNT)
            ]
            for minute in range(2, MINUTES + 1, 2):
                soak.add_in_bulk(client, 60)
                time.sleep(max(0, start_time + 60 * minute - time.monotonic()))
                memory.append(harness.get_anonymous_megabytes(pid))
            for worker in workers:
                worker.result()
    print_table("Soak: calls", [*soak.counts], [[*soak.counts.values()]])
    rows = (
        [is_bulk, *np.percentile(soak.search_milliseconds[is_bulk], [50, 99])]
        for is_bulk in (False, True)
    )
    print_table("Soak: search, ms", ["During a bulk add", "Median", "p99"], rows)
    print_table(
        "Soak: anonymous memory, MB", [f"{2 * n + 2} min" for n in range(len(memory))], [memory]
    )
