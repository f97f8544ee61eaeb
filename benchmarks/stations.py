"""`earmark monitor --stations` against a local mock server, with faults or under load."""

import argparse
import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import psutil

from benchmarks import harness
from benchmarks.mock_stations import (
    CODECS,
    SLOT_SECONDS,
    Fault,
    FaultType,
    MockStation,
    encode_slots,
    serve_stations,
)
from benchmarks.report import print_table
from benchmarks.synthetic import Synthesiser, to_pcm
from earmark.api import NewRecording
from earmark.clients.monitoring.records import Record, get_record_span
from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE

_PROGRAMME_COUNT, _PROGRAMME_SECONDS = 10, 90
_RESTART_DELAY_SECONDS = 8
_MAX_TIME_ERROR_SECONDS, _MIN_GAP_SECONDS = 1, 5
# A gap may exceed its outage by this much at each end: a segment or a burst is cut short there.
_GAP_MARGIN_SECONDS = 1
_MAX_DELAY_SECONDS = 30


class Span(NamedTuple):
    """An occurrence of the advert `id`, or silence if `id` is empty, on the mock's clock."""

    id: str
    start_seconds: float
    end_seconds: float


class Programme(NamedTuple):
    """Encoded audio, by codec, and the spans in it."""

    slots: dict[str, list[bytes]]
    spans: list[Span]


@dataclass
class Run:
    """What one run observed. Times are in seconds on the mock's clock."""

    records: list[Record] = field(default_factory=list)
    # By event id: how long after its end a record appeared in the log.
    delay_seconds: dict[str, float] = field(default_factory=dict)
    received_slots: dict[str, set[int]] = field(default_factory=dict)
    memory_megabytes: list[float] = field(default_factory=list)
    monitor_cores: float = 0
    server_cores: float = 0
    connect_seconds: float = 0


def create_programme(
    adverts: Sequence[Samples], synthesiser: Synthesiser, rng: np.random.Generator, has_faults: bool
) -> Programme:
    """Generate speech and music with two adverts, and in some a silence."""
    samples = np.concatenate(
        [
            synthesiser.generate_speech(_PROGRAMME_SECONDS / 2),
            synthesiser.generate_music(_PROGRAMME_SECONDS / 2),
        ]
    )
    spans = []
    for min_start_seconds in 3, 47:
        advert_index = int(rng.integers(len(adverts)))
        start, advert = (
            int((min_start_seconds + rng.uniform(0, 6)) * SAMPLE_RATE),
            adverts[advert_index],
        )
        samples[start : start + len(advert)] = advert
        spans.append(
            Span(str(advert_index), start / SAMPLE_RATE, (start + len(advert)) / SAMPLE_RATE)
        )
    if has_faults and rng.random() < 0.3:
        samples[78 * SAMPLE_RATE : 85 * SAMPLE_RATE] = 0
        spans.append(Span("", 78, 85))
    codecs = CODECS if has_faults else ["mp3"]
    return Programme({codec: encode_slots(samples, codec) for codec in codecs}, spans)


def create_station(
    programmes: Sequence[Programme], rng: np.random.Generator, seconds: float, has_faults: bool
) -> tuple[MockStation, list[Span]]:
    """Schedule random programmes and codecs, and with `has_faults` a fault every 2 minutes."""
    skipped_slots = int(rng.integers(round(_PROGRAMME_SECONDS / SLOT_SECONDS)))
    slots, spans = list[bytes](), list[Span]()
    while (offset := (len(slots) - skipped_slots) * SLOT_SECONDS) < seconds + 60:
        programme = programmes[int(rng.integers(len(programmes)))]
        slots += programme.slots[str(rng.choice([*programme.slots]))]
        spans += [Span(id, start + offset, end + offset) for id, start, end in programme.spans]
    faults, start_seconds = [], rng.uniform(30, 120)
    while has_faults and start_seconds < seconds - 60:
        fault_type = get_args(FaultType.__value__)[rng.integers(4)]
        end_seconds = start_seconds + (0.5 if fault_type == "drop" else rng.uniform(3, 40))
        faults.append(Fault(fault_type, start_seconds, end_seconds))
        start_seconds = end_seconds + rng.uniform(30, 170)
    burst_seconds = int(rng.choice([0, 4, 16] if has_faults else [4]))
    return MockStation(slots[skipped_slots:], faults, burst_seconds, rng.random() < 0.5), spans


@contextlib.contextmanager
def _start_monitor(arguments: Sequence[str | Path]) -> Iterator[subprocess.Popen[bytes]]:
    command = [harness.find_earmark_command(), "monitor", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def run_monitor(
    index: Path,
    stations: dict[str, MockStation],
    seconds: float,
    *,
    has_faults: bool,
    uses_server: bool,
) -> Run:
    """Run the command for `seconds`. With `has_faults`, kill it once, and use HLS for some."""
    run = Run()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        arguments: list[str | Path] = ["--index", index]
        server_pids = []
        if uses_server:
            client, server_pid = stack.enter_context(harness.start_server(index))
            arguments, server_pids = ["--server", client.address], [server_pid]
        mock = stack.enter_context(serve_stations(stations, time.time()))
        rows = [
            f"{name},{mock.url}/{name}{'/index.m3u8' * (has_faults and station_index % 4 == 3)}"
            for station_index, name in enumerate(stations)
        ]
        (list_path := directory / "stations.csv").write_text("\n".join(["id,url", *rows]))
        (log_path := directory / "events.jsonl").touch()
        arguments += ["--stations", list_path, "--log", log_path]
        log_file = stack.enter_context(log_path.open())

        def follow_log(end_seconds: float) -> None:
            while (now := time.time()) < mock.start_time + end_seconds:
                for record in map(json.loads, log_file.readlines()):
                    delay_seconds = now - get_record_span(record)[1].timestamp()
                    run.delay_seconds[record["event_id"]] = delay_seconds
                time.sleep(0.5)

        if has_faults:
            with _start_monitor(arguments) as process:
                follow_log(seconds / 3)
                process.kill()
            follow_log(seconds / 3 + _RESTART_DELAY_SECONDS)
        with _start_monitor(arguments) as process:
            sample_times = np.linspace(time.time() - mock.start_time, seconds, 6)[1:]
            cpu_samples = []
            for sample_seconds in sample_times:
                follow_log(sample_seconds)
                worker_pids = [child.pid for child in psutil.Process(process.pid).children()]
                groups = [process.pid, *worker_pids], server_pids
                pids = itertools.chain(*groups)
                run.memory_megabytes.append(sum(map(harness.get_anonymous_megabytes, pids)))
                cpu_samples.append(np.array([sum(map(harness.get_cpu_seconds, g)) for g in groups]))
            cores = (cpu_samples[-1] - cpu_samples[1]) / (sample_times[-1] - sample_times[1])
            run.monitor_cores, run.server_cores = cores.tolist()
            run.received_slots = {name: set(slots) for name, slots in mock.sent_slots.items()}
        if process.returncode:
            raise RuntimeError(f"the monitor exited with status {process.returncode}")
        for record in map(json.loads, log_path.read_text().splitlines()):
            start, end = (
                moment.timestamp() - mock.start_time for moment in get_record_span(record)
            )
            run.records.append(record | {"span": Span(record.get("id", ""), start, end)})
    return run


def _to_slot_range(span: Span, margin_seconds: float = 0) -> range:
    start, end = span.start_seconds + margin_seconds, span.end_seconds - margin_seconds
    return range(int(start // SLOT_SECONDS), int(end // SLOT_SECONDS) + 1)


def _find_gaps(received_slots: set[int]) -> Iterator[Span]:
    for before, after in itertools.pairwise(sorted(received_slots)):
        if after > before + 1:
            yield Span("", (before + 1) * SLOT_SECONDS, after * SLOT_SECONDS)


def score_station(
    name: str, spans: Sequence[Span], run: Run, counts: Counter[str]
) -> Iterator[float]:
    """Add to `counts`, print each failure, and yield the error of each logged start time."""

    def count(total_name: str, failure_name: str, is_failure: bool, span: Span) -> None:
        counts.update({total_name: 1, failure_name: is_failure})
        if is_failure:
            print(f"{name}: {failure_name}: {span}, near:", file=sys.stderr)
            for record in records:
                if abs(record["span"].start_seconds - span.start_seconds) < 45:
                    print(f"  {record['span']} {record.get('cause', '')}", file=sys.stderr)

    def is_overlapping(first: Span, second: Span) -> bool:
        return first.id == second.id and not {*_to_slot_range(first)}.isdisjoint(
            _to_slot_range(second)
        )

    received = run.received_slots[name]
    records = [record for record in run.records if record["stream_id"] == name]
    logged: list[Span] = [record["span"] for record in records]
    for span in (span for span in spans if span.id):
        events = [event for event in logged if is_overlapping(event, span)]
        count("Aired", "Doubled", len(events) > 1, span)
        if received.issuperset(_to_slot_range(span)):
            errors = [abs(event.start_seconds - span.start_seconds) for event in events]
            is_missed = min(errors, default=np.inf) > _MAX_TIME_ERROR_SECONDS
            count("Wholly received", "Missed", is_missed, span)
            yield from errors
    for event in (event for event in logged if event.id):
        count("Events", "False", not any(is_overlapping(event, span) for span in spans), event)
    outages = [span for span in logged if not span.id]
    outage_slots = {slot for outage in outages for slot in _to_slot_range(outage)}
    end_seconds = max(received) * SLOT_SECONDS
    silences = [s for s in spans if not s.id and min(received) * SLOT_SECONDS < s.start_seconds]
    gaps = [*_find_gaps(received), *(s for s in silences if s.end_seconds < end_seconds)]
    for gap in gaps:
        if gap.end_seconds - gap.start_seconds > _MIN_GAP_SECONDS:
            is_reported = outage_slots.issuperset(_to_slot_range(gap, _GAP_MARGIN_SECONDS))
            count("Gaps over 5 s", "Unreported", not is_reported, gap)
    audible_slots = received.difference(*(_to_slot_range(s) for s in spans if not s.id))
    for outage in outages:
        audible_seconds = len(audible_slots.intersection(_to_slot_range(outage))) * SLOT_SECONDS
        count("Outages", "With over 5 s of audio", audible_seconds > _MIN_GAP_SECONDS, outage)


def run_benchmark(
    corpus: Path,
    station_count: int,
    seconds: float,
    advert_count: int,
    *,
    has_faults: bool,
    uses_server: bool = False,
) -> bool:
    """Print the tables of one run, and return whether it passed."""
    rng = np.random.default_rng(17)
    library, filler = (Synthesiser(corpus / name, rng) for name in ("library", "absent"))
    adverts = [
        library.mix_voice_over(library.generate_music(int(rng.choice([10, 15, 20]))))
        for _ in range(advert_count)
    ]
    programmes = [
        create_programme(adverts, filler, rng, has_faults) for _ in range(_PROGRAMME_COUNT)
    ]
    schedules = {
        f"station{n}": create_station(programmes, rng, seconds, has_faults)
        for n in range(station_count)
    }
    with harness.open_cached_directory(f"stations-{advert_count}") as (index, is_new):
        if is_new:
            items = enumerate(map(to_pcm, adverts))
            harness.fill_index(
                index,
                (NewRecording.of(pcm, id=str(n), sample_rate=SAMPLE_RATE) for n, pcm in items),
            )
        stations = {name: station for name, (station, _) in schedules.items()}
        run = run_monitor(index, stations, seconds, has_faults=has_faults, uses_server=uses_server)
    counts = Counter[str]()
    errors = [
        error
        for name, (_, spans) in schedules.items()
        for error in score_station(name, spans, run, counts)
    ]
    title = f"Stations {'with faults' if has_faults else 'under load'}"
    names = ["Wholly received", "Missed", "Doubled", "False"]
    names += ["Gaps over 5 s", "Unreported", "Outages", "With over 5 s of audio"]
    row = [
        station_count,
        seconds / 60,
        *(counts[name] for name in names),
        max(errors, default=None),
    ]
    print_table(f"{title}: records", ["Stations", "Minutes", *names, "Worst time error, s"], [row])
    delays = [run.delay_seconds.get(r["event_id"]) for r in run.records if r["kind"] == "final"]
    known_delays = [delay for delay in delays if delay is not None] or [np.nan]
    headers = "Median delay, s", "Worst delay, s", "Monitor's cores", "Server's cores", "Memory, MB"
    memory = " / ".join(f"{megabytes:.0f}" for megabytes in run.memory_megabytes)
    costs = [
        np.median(known_delays),
        max(known_delays),
        run.monitor_cores,
        run.server_cores,
        memory,
    ]
    print_table(f"{title}: cost", headers, [costs])
    is_late = not has_faults and max(known_delays) > _MAX_DELAY_SECONDS
    return not (is_late or any(counts[n] for n in ("Missed", "Doubled", "False", "Unreported")))


def benchmark_faults(corpus: Path, _: Path) -> None:
    """Run 20 stations for 30 minutes, with faults and a SIGKILL."""
    run_benchmark(corpus, 20, 1800, 500, has_faults=True)


def benchmark_load(corpus: Path, _: Path) -> None:
    """Run 200 MP3 stations for 10 minutes, through a server."""
    run_benchmark(corpus, 200, 600, 500, has_faults=False, uses_server=True)


def main() -> None:
    """Exit with status 1 if an event or an outage is wrong, or under load is late."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stations", description=__doc__)
    parser.add_argument("corpus", type=Path, help="what make_corpus wrote")
    parser.add_argument("--stations", type=int, default=20)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--adverts", type=int, default=500)
    parser.add_argument("--no-faults", action="store_true", help="no fault, HLS, AAC or SIGKILL")
    parser.add_argument("--server", action="store_true", help="match on a server, not embedded")
    arguments = parser.parse_args()
    has_passed = run_benchmark(
        *(arguments.corpus, arguments.stations, 60 * arguments.minutes, arguments.adverts),
        has_faults=not arguments.no_faults,
        uses_server=arguments.server,
    )
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
