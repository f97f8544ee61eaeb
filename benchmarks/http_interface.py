"""The time that HTTP adds to a search, and the page's load time on a large catalogue."""

import http.client
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks import harness, report, scale
from earmark.api import NewRecording
from earmark.clients import Client
from earmark.index.features.grid import SAMPLE_RATE

_RECORDING_COUNT = 50_000
_ROUND_COUNT = 6
_PAGE_LOAD_COUNT = 5


def run_benchmark(corpus: Path, index: Path) -> None:
    """Print the table of both measurements."""
    grpc_median, http_median = _time_searches(index, scale.load_timing_clips(corpus))
    report.print_table(
        "HTTP and the page, median ms",
        ["Search over gRPC", "Search over HTTP", f"Recordings screen, {_RECORDING_COUNT:,}"],
        [[grpc_median, http_median, _time_page_load()]],
    )


@contextmanager
def _serve_both_protocols(index: Path) -> Iterator[dict[str, str]]:
    command = [harness.find_earmark_command(), "serve", "--index", str(index), "--json"]
    command += ["--port", "0", "--http-port", "0", "--log-level", "warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            yield json.loads(server.stdout.readline())
        finally:
            server.terminate()


def _time_searches(index: Path, clips: list[bytes]) -> tuple[float, float]:
    """Alternate the protocols, each on one open connection."""

    def search_over_http(clip: bytes) -> None:
        connection.request(
            "POST", f"/v1/collections/default/search?sample_rate={SAMPLE_RATE}", clip
        )
        assert "matches" in json.load(connection.getresponse())

    grpc_times, http_times = [], []
    with _serve_both_protocols(index) as addresses, Client(addresses["address"]) as client:
        for _ in range(_ROUND_COUNT):
            grpc_times.append(harness.time_searches(client, clips))
            with closing(http.client.HTTPConnection(addresses["http_address"])) as connection:
                http_times.append(harness.measure_milliseconds(search_over_http, clips))
    return float(np.median(grpc_times)), float(np.median(http_times))


def _time_page_load() -> float:
    """Time a new browser tab until the first rows of recordings are visible."""
    noise, times = np.random.default_rng(0).integers(-999, 999, 1024, np.int16), []
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        harness.fill_index(
            Path(directory),
            (
                NewRecording.of(noise, id=f"{number}", labels={"a": "b"}, sample_rate=SAMPLE_RATE)
                for number in range(_RECORDING_COUNT)
            ),
        )
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        with _serve_both_protocols(Path(directory)) as addresses:
            for _ in range(_PAGE_LOAD_COUNT):
                page, start_time = browser.new_page(), time.perf_counter()
                page.goto(f"http://{addresses['http_address']}/#screen=recordings")
                page.wait_for_selector("tbody tr")
                times.append(1000 * (time.perf_counter() - start_time))
                page.close()
    return float(np.median(times))
