"""`earmark monitor`, against stations and webhooks on the loopback interface."""

import contextlib
import functools
import json
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.harness import find_earmark_command, wait_until
from benchmarks.mock_stations import MockStation, encode_slots, serve_stations
from benchmarks.synthetic import to_pcm
from earmark.api import Filter, InvalidInputError
from earmark.clients import Client
from earmark.clients.cli import main
from earmark.clients.monitoring.event_log import open_event_log
from earmark.clients.monitoring.records import get_record_span
from earmark.clients.monitoring.station_list import Station
from earmark.clients.monitoring.supervisor import Supervisor
from earmark.clients.monitoring.threads import start_thread
from earmark.server.serving import Server
from examples import sounds
from tests.conftest import add_all, build_library, concatenate_audio, cut_excerpt


@functools.cache
def build_programme():
    """`low/0` plays from 4 to 12 s, and `high/0` from 28 to 40 s."""
    return concatenate_audio(
        sounds.synthesise_voice(70, 4),
        cut_excerpt(build_library()["low/0"], 0, 8),
        sounds.synthesise_voice(71, 16),
        cut_excerpt(build_library()["high/0"], 0, 12),
    )


@functools.cache
def encode_programme():
    return encode_slots(build_programme(), "aac")


def get_encoded_span(start_seconds, end_seconds):
    return b"".join(encode_programme()[4 * start_seconds : 4 * end_seconds])


def read_records(path, kind):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("\n")]
    return [record for record in records if record["kind"] == kind]


def get_span_seconds(record, origin_time):
    return [moment.timestamp() - origin_time for moment in get_record_span(record)]


@contextlib.contextmanager
def serve_http(respond):
    """Yield the URL of a server. `respond(request)` returns a body, or a status and headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            result = respond(self)
            if isinstance(result, bytes):
                if result.startswith(b"ICY"):
                    self.wfile.write(result)
                    return
                result = 200, {"Content-Length": len(result)}, result
            status, headers, *body = result
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.writelines(body)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def run_station(archive, url, log_path):
    """Monitor `url` during the block. Yield the list of warnings."""
    warnings, stop_event = [], threading.Event()
    with open_event_log(log_path, lambda _: None) as log:
        supervisor = Supervisor(
            archive, log, {"filter": Filter()}, lambda _, warning: warnings.append(warning)
        )
        future = start_thread(lambda: supervisor.run([Station("fm1", url)], stop_event.is_set))
        try:
            yield warnings
        finally:
            stop_event.set()
            future.result()


@pytest.fixture
def run_monitor(filled):
    """Return a function that runs the command in this process."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield lambda *arguments: CliRunner().invoke(
        main, ["monitor", "--server", filled.address, *map(str, arguments)]
    )
    for signal_number, handler in handlers.items():
        signal.signal(signal_number, handler)


@pytest.fixture
def programme_path(tmp_path):
    (path := tmp_path / "programme.wav").write_bytes(sounds.encode_wav(build_programme()))
    return path


def format_playlist(origin_time, segment_names, first_sequence=0):
    """Format a live playlist of 4 s segments."""
    program_time = time.gmtime(origin_time + 4 * first_sequence)
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:4", f"#EXT-X-MEDIA-SEQUENCE:{first_sequence}"]
    lines.append(time.strftime("#EXT-X-PROGRAM-DATE-TIME:%Y-%m-%dT%H:%M:%SZ", program_time))
    return "\n".join([*lines, *(f"#EXTINF:4.0,\n{name}" for name in segment_names)]).encode()


def test_monitor_logs_each_occurrence_once_after_sigkill(filled, tmp_path):
    log_path, origin_time = tmp_path / "events.jsonl", int(time.time()) - 4
    playlist = format_playlist(origin_time, range(9))  # It ends inside `high/0`.
    request_paths = []

    def respond(request):
        request_paths.append(request.path)
        if request.path == "/index.m3u8":
            return playlist if playlist else (503, {})
        return get_encoded_span(4 * int(request.path[1:]), 4 * int(request.path[1:]) + 4)

    with serve_http(respond) as url:
        command = [find_earmark_command(), "monitor", f"{url}/index.m3u8", "--log", log_path]
        with subprocess.Popen([*command, "--server", filled.address]) as process:
            try:
                wait_until(lambda: read_records(log_path, "final") and "/8" in request_paths)
                wait_until(lambda: request_paths[-1] == "/index.m3u8")
            finally:
                process.kill()
        assert [record["id"] for record in read_records(log_path, "final")] == ["low/0"]
        with log_path.open("a") as file:
            file.write('{"kind": "fin')
        playlist = None
        with subprocess.Popen(
            [*command, "--server", filled.address], stderr=subprocess.PIPE
        ) as process:
            assert b"HTTP 503" in process.stderr.readline()
            process.terminate()
            assert process.wait() == 0
    events = read_records(log_path, "final")
    assert [(record["id"], get_span_seconds(record, origin_time)) for record in events] == [
        ("low/0", pytest.approx([4, 12], abs=0.4)),
        ("high/0", pytest.approx([28, 36], abs=0.4)),
    ]
    assert events[0]["event_id"] == f"{url[7:]}/index.m3u8@{origin_time + 4}"


def test_monitor_reports_missing_and_corrupt_hls_segments_as_outages(filled, tmp_path):
    log_path, origin_time = tmp_path / "events.jsonl", int(time.time()) - 4
    (local_path := tmp_path / "local.aac").write_bytes(get_encoded_span(28, 40))
    names = [0, 1, 2, "missing", 4, "corrupt", 6, local_path.as_uri(), "redirect", 3]
    request_paths = []

    def respond(request):
        request_paths.append(request.path)
        match request.path.split("/")[1:]:
            case ["master.m3u8"]:
                return b"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=96000\naudio/index.m3u8"
            case ["audio", "index.m3u8"]:
                return format_playlist(origin_time, names)
            case ["audio", "corrupt"]:
                return b"<html>Offline</html>"
            case ["audio", "redirect"]:
                return 302, {"Location": local_path.as_uri()}
            case ["audio", name] if name.isdecimal():
                return get_encoded_span(4 * int(name), 4 * int(name) + 4)
        return 404, {}

    with serve_http(respond) as url, run_station(filled, f"{url}/master.m3u8", log_path):
        wait_until(lambda: len(read_records(log_path, "outage")) >= 3)
    outages = read_records(log_path, "outage")
    assert [(r["cause"], get_span_seconds(r, origin_time)) for r in outages[:3]] == [
        ("disconnected", pytest.approx([12, 16], abs=0.4)),
        ("undecodable", pytest.approx([20, 24], abs=0.4)),
        ("undecodable", pytest.approx([28, 36], abs=0.4)),
    ]
    assert [record["id"] for record in read_records(log_path, "final")] == ["low/0"]


def test_monitor_dates_icecast_burst_before_connection(filled, tmp_path):
    log_path = tmp_path / "events.jsonl"
    station = MockStation(encode_programme(), burst_seconds=3600)
    with (
        serve_stations({"fm1": station}, time.time() - 26) as mock,
        run_station(filled, f"{mock.url}/fm1", log_path),
    ):
        event = wait_until(lambda: read_records(log_path, "final"))[0]
    assert get_span_seconds(event, mock.start_time) == pytest.approx([4, 12], abs=1)


def test_monitor_reconnects_to_shoutcast_stream_from_pls_link(filled, tmp_path):
    log_path = tmp_path / "events.jsonl"
    responses = iter([(503, {}), b"ICY 200 OK\r\nicy-name: fm1\r\n\r\n" + get_encoded_span(0, 24)])

    def respond(request):
        if request.path == "/listen.pls":
            return f"[playlist]\r\nFile1={url}/stream\r\n".encode()
        return next(responses, (503, {}))

    with serve_http(respond) as url, run_station(filled, f"{url}/listen.pls", log_path) as warnings:
        wait_until(lambda: len(warnings) >= 3)
    assert warnings[:2] == ["disconnected: HTTP 503", "disconnected: the station ended the stream"]
    assert [record["id"] for record in read_records(log_path, "final")] == ["low/0"]


def test_monitor_replays_spool_after_server_restart(index, tmp_path):
    add_all(index, {"low/0": build_library()["low/0"]})
    log_path, server_stopped = tmp_path / "events.jsonl", threading.Event()
    connected = threading.Event()

    def respond(_):
        connected.set()
        server_stopped.wait()
        return get_encoded_span(0, 40)

    with contextlib.ExitStack() as stack:
        with Server(index) as server:
            client = stack.enter_context(Client(server.address))
            url = stack.enter_context(serve_http(respond))
            warnings = stack.enter_context(run_station(client, url, log_path))
            assert connected.wait(60)
        server_stopped.set()
        wait_until(lambda: any("retrying" in warning for warning in warnings))
        with Server(index, port=int(server.address.rpartition(":")[2])):
            wait_until(lambda: read_records(log_path, "final"))
            stack.close()
    assert [record["id"] for record in read_records(log_path, "final")] == ["low/0"]


def test_monitor_reads_finite_url_once(run_monitor):
    with serve_http(lambda _: get_encoded_span(0, 40)) as url:
        result = run_monitor(f"{url}/show.aac?token=secret", "--json")
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(record["id"], record["query_start_seconds"]) for record in records] == [
        ("low/0", pytest.approx(4, abs=0.3)),
        ("high/0", pytest.approx(28, abs=0.3)),
    ]
    assert result.exit_code == 0 and "secret" not in result.output


def test_webhook_receives_each_record_in_order_after_failures(run_monitor, programme_path):
    statuses, posts = iter([503, 200, 200]), []
    log_path = programme_path.with_name("events.jsonl")

    def respond(request):
        record = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        posts.append((request.headers["Idempotency-Key"], record))
        return next(statuses), {}

    with serve_http(respond) as url:
        for _ in range(2):  # The second run finds its events in the log.
            assert run_monitor(programme_path, "--log", log_path, "--webhook", url).exit_code == 0
    first, second = read_records(log_path, "final")
    assert posts == [(record["event_id"], record) for record in (first, first, second)]


@pytest.mark.parametrize("stream_flags", [[], ["--stream-id", "=fm1"]])
def test_last_event_id_accepts_csv_id(run_monitor, programme_path, stream_flags):
    _, first, second = run_monitor(programme_path, *stream_flags).stdout.splitlines()
    assert first.startswith("'=fm1@4," if stream_flags else "file-")
    result = run_monitor(programme_path, *stream_flags, "--last-event-id", first.split(",")[0])
    assert result.stdout.splitlines()[1:] == [second]


def test_sigterm_finalises_piped_occurrence_with_unique_id(filled):
    command = [find_earmark_command(), "monitor", "--sample-rate=8000", "--server", filled.address]
    pcm = to_pcm(concatenate_audio(build_library()["low/0"][:48_000], np.zeros(80_000)))
    event_ids = set()
    for _ in range(2):
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdin.write(pcm)  # More than a pipe holds, so the handler is installed.
            process.stdin.flush()
            process.terminate()
            assert process.wait(60) == 0
            event_id, id, *_ = process.stdout.read().decode().splitlines()[1].split(",")
        assert id == "low/0"
        event_ids.add(event_id)
    assert len(event_ids) == 2


def test_event_log_rejects_foreign_file_and_second_writer(tmp_path):
    (path := tmp_path / "report.csv").write_text("id,start\ncars,12")
    with pytest.raises(InvalidInputError, match="isn't an event log"), open_event_log(path, print):
        pass
    assert path.read_text() == "id,start\ncars,12"
    with (
        open_event_log(path := tmp_path / "events.jsonl", print),
        pytest.raises(InvalidInputError, match="another monitor"),
        open_event_log(path, print),
    ):
        pass


def test_event_log_keeps_last_record_after_rotation(tmp_path):
    record = {"kind": "final", "stream_id": "fm1", "event_id": "fm1@12"}
    with open_event_log(path := tmp_path / "events.jsonl", print) as log:
        log.append(record)
    path.rename(tmp_path / "events.1.jsonl")
    with open_event_log(path, print) as log:
        assert (log.get_last_record("fm1", "final"), log.size_bytes) == (record, 0)
