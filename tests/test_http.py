"""The HTTP API, through a real server."""

import contextlib
import io
import itertools
import json
import os
import socket
import subprocess
import threading
import urllib.parse
from datetime import datetime
from pathlib import Path

import httpx
import numpy as np
import pytest
import requests
import schemathesis
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error
from schemathesis.core.control import SkipTest
from schemathesis.specs.openapi import checks as openapi_checks

from benchmarks.harness import wait_until
from earmark.api import Audio, EarmarkError, Filter, Finding, StorageError, Stored
from earmark.api.cancellation import raise_if_cancelled
from earmark.api.json_encoding import encode_json
from earmark.clients import Client
from earmark.index import Index
from earmark.index.matching import pipeline
from earmark.server import call_slots
from earmark.server.http import query_routes
from earmark.server.http.routing import router
from earmark.server.serving import Server
from earmark.v1 import convert
from examples import sounds
from tests.conftest import build_library, concatenate_audio, cut_excerpt

TIME = "2026-03-02T09:00:00+01:00"
JINGLE = cut_excerpt(build_library()["music/0"], 0, 6)
CLIP = sounds.encode_wav(JINGLE)
FILES = {
    f"../{name} #?.wav": sounds.encode_wav(concatenate_audio(build_library()[id][:32000], ending))
    for name, id, ending in [("a", "low/0", JINGLE), ("b", "high/0", JINGLE), ("c", "low/1", [])]
}
FIRST_ID, SECOND_ID, THIRD_ID = FILES
VECTORS = [[0.0, 0.0], [0.1, 0.0], [9.0, 9.0], [9.1, 9.0]]
FORM_HEADERS = {"content-type": "multipart/form-data; boundary=a"}
DEFAULT = "/v1/collections/default"


def connect_http(server, **options):
    return httpx.Client(
        base_url=f"http://{server.http_address}", trust_env=False, timeout=120, **options
    )


@pytest.fixture
def audio_root(tmp_path):
    (tmp_path / "audio").mkdir()
    return tmp_path / "audio"


@pytest.fixture
def server(index, audio_root):
    with Server(index, http_port=0, audio_roots=[audio_root]) as started:
        yield started


@pytest.fixture
def http(server):
    with connect_http(server) as connection:
        yield connection


def flatten_events(events):
    return [
        {"event_id": e.id, "stream_id": "fm", "kind": e.kind, "played_fraction": e.played_fraction}
        | json.loads(encode_json(e.match))
        for e in events
    ]


def list_audit_lines(report):
    return [*report.rows, {"totals": report.totals}]


# Each step is a Python call, and then the HTTP method, path, query and body of the same operation.
CONTRACT = [
    (lambda a: a.create_collection("extra") and {}, "PUT", "/v1/collections/extra", {}, None),
    *(
        (
            lambda a, id=id: a.add(
                FILES[id], id=id, labels={"team": "a=b"}, recorded_at=datetime.fromisoformat(TIME)
            ),
            *("POST", "recordings", {"id": id, "label": "team=a=b", "recorded_at": TIME}, content),
        )
        for id, content in FILES.items()
    ),
    (lambda a: a.add(CLIP, id=FIRST_ID), "POST", "recordings", {"id": FIRST_ID}, CLIP),
    (lambda a: a.add(b"junk", id="x"), "POST", "recordings", {"id": "x"}, b"junk"),
    (lambda a: {"results": a.list_collections()}, "GET", "/v1/collections", {}, None),
    (lambda a: a.get(FIRST_ID), "GET", "recording", {"id": FIRST_ID}, None),
    (lambda a: a.get("absent"), "GET", "recording", {"id": "absent"}, None),
    (lambda a: a.list_page(page_size=2), "GET", "recordings", {"page_size": 2}, None),
    (
        lambda a: a.update(THIRD_ID, labels={"state": "é"}, remove_labels=["team"]),
        *("PATCH", "recording", {"id": THIRD_ID}),
        {"labels": {"state": "é"}, "remove_labels": ["team"]},
    ),
    (lambda a: a.search(CLIP, top_k=1), "POST", "search", {"top_k": 1}, CLIP),
    (lambda a: a.search(CLIP, top_k=0), "POST", "search", {"top_k": 0}, CLIP),
    (
        lambda a: a.search(Stored(FIRST_ID, start_seconds=5), filter=Filter([SECOND_ID])),
        *("POST", "search", {"id": FIRST_ID, "id_start": 5, "only": SECOND_ID}, None),
    ),
    (
        lambda a: {"results": a.search_batch([CLIP, b"junk"])},
        *("POST", "search-batch", {}, [CLIP, b"junk"]),
    ),
    (lambda a: [*a.search_all(CLIP, lacking=True)], "POST", "search-all", {"lacking": 1}, CLIP),
    (lambda a: list_audit_lines(a.audit(CLIP)), "POST", "audit", {}, [CLIP]),
    (
        lambda a: [*a.search_collection("default", source_filter=Filter([THIRD_ID]))],
        *("POST", "search-collection", {"source": "default"}, {"ids": [THIRD_ID]}),
    ),
    (lambda a: a.duplicates(), "POST", "duplicates", {}, None),
    (lambda a: a.similar(CLIP), "POST", "similar", {}, CLIP),
    (lambda a: a.cluster(points=True), "POST", "cluster", {"points": True}, None),
    (lambda a: a.cluster_vectors(VECTORS), "POST", "/v1/cluster-vectors", {}, {"vectors": VECTORS}),
    (
        lambda a: flatten_events(
            a.monitor(Audio(FILES[FIRST_ID]), stream_id="fm", finals_only=True)
        ),
        *("POST", "monitor", {"stream_id": "fm", "finals_only": True, "whole_file": True}),
        FILES[FIRST_ID],
    ),
    (
        lambda a: {"deleted": a.delete_many(Filter([], labels={"team": "a=b"}))},
        *("POST", "recordings/delete", {}, {"ids": [], "labels": {"team": "a=b"}}),
    ),
    (
        lambda a: {"deleted": a.delete_many(Filter(labels={"team": "a=b"}))},
        *("POST", "recordings/delete", {}, {"labels": {"team": "a=b"}}),
    ),
    (lambda a: a.delete(THIRD_ID) or {}, "DELETE", "recording", {"id": THIRD_ID}, None),
    (lambda a: a.delete_collection("extra") or {}, "DELETE", "/v1/collections/extra", {}, None),
    (lambda a: [*a.search_all(CLIP, lacking=True)], "POST", "search-all", {"lacking": 1}, CLIP),
]


def parse_rounded_json(text):
    return json.loads(text, parse_float=lambda number: round(float(number), 2))


def run_python_step(archive, call):
    try:
        return parse_rounded_json(encode_json(call(archive)))
    except EarmarkError as error:
        return {"error": {"code": convert.error_to_status(error).name, "message": str(error)}}


def run_http_step(http, method, path, query, body):
    files = [("file", ("clip", content)) for content in body] if isinstance(body, list) else None
    arguments = {bytes: {"content": body}, dict: {"json": body}}.get(type(body), {"files": files})
    url = path if path.startswith("/") else f"{DEFAULT}/{path}"
    response = http.request(method, url, params=query, **arguments)
    if response.headers["content-type"] == "application/jsonl":
        return [parse_rounded_json(line) for line in response.iter_lines()]
    assert response.is_error == ("error" in response.json())
    return parse_rounded_json(response.text)


def test_embedded_grpc_and_http_give_equal_results(tmp_path, http):
    with (
        Index(tmp_path / "embedded") as embedded,
        Index(tmp_path / "served") as served,
        Server(served) as grpc_server,
        Client(grpc_server.address) as client,
    ):
        outcomes = []
        for call, *request in CONTRACT:
            outcomes.append(expected := run_python_step(embedded, call))
            assert run_python_step(client, call) == expected, request[:3]
            assert run_http_step(http, *request) == expected, request[:3]
    assert [outcome["error"]["code"] for outcome in outcomes if "error" in outcome] == [
        "ALREADY_EXISTS", "INVALID_ARGUMENT", "NOT_FOUND", "INVALID_ARGUMENT", "NOT_FOUND",
    ]  # fmt: skip
    assert [] not in outcomes


def test_every_rpc_has_a_route():
    same_as_another = {"SearchUpload", "FindSimilarUpload", "StreamClusters"}
    rpc_names = {method.name for method in convert.SERVICE.methods} - same_as_another
    assert {route.name for route in router.routes} == rpc_names | {"GetExcerpt"}


def test_documented_curl_commands_run(server, index, tmp_path):
    page = (Path(__file__).parent.parent / "docs/http.md").read_text()
    commands = [line for line in page.splitlines() if line.startswith("curl ")]
    for name, content in {"call.wav": FILES[FIRST_ID], "clip.mp3": CLIP, "a.wav": CLIP}.items():
        (tmp_path / name).write_bytes(content)
    environment = {"HOST": server.http_address, "PATH": "/usr/bin:/bin"}
    added, searched, *others = (
        subprocess.check_output(["sh", "-c", command], cwd=tmp_path, env=environment, text=True)
        for command in commands
    )
    assert json.loads(added)["recorded_at"] == TIME
    assert json.loads(searched)["matches"][0]["start_seconds"] == pytest.approx(4, abs=0.1)
    assert len(others) >= 3 and not any('"error"' in output for output in others)


def test_large_multipart_upload_is_spooled_and_deleted(http, index):
    large = sounds.encode_wav(np.tile(build_library()["low/0"], 14))
    files = [("file", ("large.wav", large)), ("file", ("bad.wav", b"")), ("file", ("é.wav", CLIP))]
    results = http.post(f"{DEFAULT}/recordings/batch?id_prefix=x/", files=files).json()["results"]
    assert [(result["id"], "error" in result) for result in results] == [
        ("x/large.wav", False), ("x/bad.wav", True), ("x/é.wav", False),
    ]  # fmt: skip
    assert results[0]["recording"]["duration_seconds"] == 280
    assert not list((index.path / ".earmark-uploads").iterdir())


@pytest.mark.parametrize(
    ("request_line", "options", "status", "cause"),
    [
        ("POST search", {"content": b"junk"}, 400, "audio"),
        ("POST search", {}, 400, "one clip"),
        ("POST search?lable=a=b", {"content": CLIP}, 400, "lable"),
        ("POST search?since=2026-01-01T00:00", {"content": CLIP}, 400, "time zone"),
        ("POST search", {"files": {"top_k": (None, "3")}}, 400, "query string"),
        ("POST search", {"content": b"--a\r\n", "headers": FORM_HEADERS}, 400, "ends before"),
        ("POST recordings/delete", {"json": {"label": {"a": "b"}}}, 400, "label"),
        ("POST recordings/delete", {"json": {"ids": None, "labels": {"a": "b"}}}, 400, "ids"),
        ("POST recordings/delete?prefix=a", {"json": {"labels": {"a": "b"}}}, 400, "prefix"),
        ("POST recordings/delete", {"content": b"{}"}, 400, "Content-Type"),
        ("DELETE recording?id=a&id=b", {}, 400, "one value"),
        ("POST duplicates", {"json": {"ids": ["a"]}}, 400, "no body"),
        ("GET stats?unknown=1", {}, 400, "unknown"),
        ("POST cluster?bandwidth=1e308&detail=0.01", {}, 400, "bandwidth"),
        ("GET search", {}, 405, "Not Allowed"),
        ("GET nothing", {}, 404, "Not Found"),
        ("GET stats", {"headers": {"host": "rebound.invalid"}}, 403, "Host"),
        ("GET stats", {"headers": {"origin": "http://other.invalid"}}, 403, "origin"),
        ("GET stats", {"headers": {"origin": "null"}}, 403, "origin"),
        ("GET stats", {"headers": {"sec-fetch-site": "same-site"}}, 403, "origin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_invalid_request_gets_status_and_cause(shared_server, request_line, options, status, cause):
    method, path = request_line.split()
    with connect_http(shared_server) as http:
        response = http.request(method, f"{DEFAULT}/{path}", **options)
    assert response.status_code == status
    assert [*response.json()["error"]] == ["code", "message"]
    assert cause in response.json()["error"]["message"]


def send_request_head(server, path, content_length):
    connection = socket.create_connection(server.http_address.split(":"), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n"
    connection.sendall(head.encode())
    return connection


@pytest.mark.parametrize("path", ["search", "recordings/delete"])
def test_oversized_body_is_refused_before_it_is_sent(shared_server, path):
    with send_request_head(shared_server, f"{DEFAULT}/{path}", 1 << 40) as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_limits_and_metrics_are_shared_with_grpc(index, monkeypatch):
    monkeypatch.setattr(call_slots, "STALL_SECONDS", 600)
    with (
        Server(index, http_port=0, metrics_port=0, max_calls={"searches": 1}) as server,
        Client(server.address) as client,
        connect_http(server) as http,
        send_request_head(server, f"{DEFAULT}/search", 1000) as stalled,
    ):

        def get_metrics():
            return http.get(f"http://{server.metrics_address}").text

        wait_until(lambda: 'earmark_active_calls{kind="searches"} 1.0' in get_metrics())
        assert http.post(f"{DEFAULT}/search", content=CLIP).status_code == 429
        assert 'calls_total{code="RESOURCE_EXHAUSTED",method="Search"} 1.0' in get_metrics()
        monkeypatch.setattr(call_slots, "STALL_SECONDS", 1e-6)
        assert client.search(CLIP).matches == []
        assert stalled.recv(12) == b"HTTP/1.1 408"
        assert http.get("/healthz").json() == {"status": "SERVING"}
        server.mark_not_serving()
        assert http.get("/healthz").status_code == 503


def test_disconnection_cancels_the_work(server, index, monkeypatch):
    def scan_until_cancelled(*_):
        started.set()
        try:
            wait_until(raise_if_cancelled)
        finally:
            stopped.set()

    started, stopped = threading.Event(), threading.Event()
    index.add(CLIP, id="a")
    monkeypatch.setattr(pipeline, "scan_window", scan_until_cancelled)
    with send_request_head(server, f"{DEFAULT}/search-all?id=a", 0):
        assert started.wait(60)
    assert stopped.wait(20)


def test_monitor_sends_events_while_the_body_arrives(server, index):
    index.add(CLIP, id="jingle")
    pcm = (concatenate_audio(JINGLE, build_library()["low/0"]) * 32767).astype("<i2").tobytes()
    path = f"{DEFAULT}/monitor?sample_rate=8000"
    with send_request_head(server, path, 2 * len(pcm)) as connection:
        connection.sendall(pcm)
        lines = (line for line in connection.makefile("rb") if line.startswith(b"{"))
        assert json.loads(next(lines))["id"] == "jingle"


def test_stream_that_fails_midway_is_not_complete(http, index, monkeypatch):
    def fail_after_one_row(*_):
        yield Finding("a", 1.0, [])
        assert received.wait(60)
        raise StorageError("a segment is corrupt")

    received, lines = threading.Event(), []
    monkeypatch.setattr(type(index), "_search_all", fail_after_one_row)
    with (
        http.stream("POST", f"{DEFAULT}/search-all", content=CLIP) as response,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        for line in response.iter_lines():
            lines.append(json.loads(line))
            received.set()
    assert lines[1] == {"error": {"code": "FAILED_PRECONDITION", "message": "a segment is corrupt"}}


def test_excerpt_is_read_only_from_unchanged_sources_under_a_root(
    http, index, audio_root, tmp_path
):
    def request_excerpt(id):
        query = urllib.parse.urlencode({"id": id, "start_seconds": 1, "end_seconds": 3})
        return http.get(f"{DEFAULT}/excerpt?{query}")

    (tmp_path / "outside").mkdir()
    for path in "audio/a.wav", "audio/changed.wav", "outside/a.wav":
        (tmp_path / path).write_bytes(CLIP)
    (audio_root / "link.wav").symlink_to(tmp_path / "outside/a.wav")
    (audio_root / "linked").symlink_to(tmp_path / "outside")
    index.add(audio_root / "a.wav", id="playable")
    samples, rate = soundfile.read(io.BytesIO(request_excerpt("playable").content))
    assert len(samples) == 2 * rate
    assert np.corrcoef(samples[:: rate // 8000], cut_excerpt(JINGLE, 1, 2))[0, 1] > 0.99
    locations = "link.wav", "linked/a.wav", "../outside/a.wav", "changed.wav", "absent.wav", "a\0"
    for location in *locations, tmp_path / "outside/a.wav":
        index.add(CLIP, id=str(location), source_location=str(audio_root / location))
    index.add(FILES[THIRD_ID], id="another's file", source_location=str(audio_root / "a.wav"))
    index.add(CLIP, id=str(audio_root / "a.wav"))
    (audio_root / "changed.wav").write_bytes(CLIP[:-1] + bytes([CLIP[-1] ^ 1]))
    statuses = {item.id: request_excerpt(item.id).status_code for item in index.list()}
    assert statuses.pop("playable") == 200 and [*statuses.values()] == [404] * 9


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with Index(tmp_path_factory.mktemp("http")) as index, Server(index, http_port=0) as server:
        for id, content in FILES.items():
            index.add(content, id=id)
        yield server


def test_head_is_allowed_only_on_get_routes(shared_server):
    with connect_http(shared_server) as http:
        assert [http.head(path).status_code for path in (DEFAULT, f"{DEFAULT}/stats")] == [405, 200]


def test_quiet_monitor_gets_its_status_and_then_unavailable_on_stop(index, monkeypatch):
    monkeypatch.setattr(query_routes, "_STATUS_DELAY_SECONDS", 0)
    with Server(index, http_port=0, grace_seconds=0) as server:
        connection = send_request_head(server, f"{DEFAULT}/monitor?sample_rate=8000", 1 << 20)
        connection.sendall(bytes(64_000))
        assert connection.recv(12) == b"HTTP/1.1 200"
    with connection:
        assert b'"code": "UNAVAILABLE"' in connection.makefile("rb").read()


def test_excerpt_without_audio_root_names_the_flag(shared_server):
    with connect_http(shared_server) as http:
        response = http.get(f"{DEFAULT}/excerpt", params={"id": FIRST_ID, "end_seconds": 1})
    assert "--audio-root" in response.json()["error"]["message"]


def test_generated_requests_conform_to_the_schema(shared_server):
    """SCHEMA_EXAMPLE_COUNT makes a longer run."""
    example_count = int(os.environ.get("SCHEMA_EXAMPLE_COUNT", 4))
    checks = [
        not_a_server_error,
        openapi_checks.content_type_conformance,
        openapi_checks.response_schema_conformance,
        openapi_checks.status_code_conformance,
    ]
    with connect_http(shared_server) as http:
        schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == len(router.routes) + 1
    for operation, mode in itertools.product(operations, schemathesis.GenerationMode):

        @settings(max_examples=example_count, suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def check_case(case):
            if "{collection}/" in case.path:
                case.path_parameters["collection"] = "default"
            response = case.call(f"http://{shared_server.http_address}", session=session)
            case.validate_response(response, checks=checks)

        with requests.Session() as session, contextlib.suppress(Unsatisfiable, SkipTest):
            session.trust_env = False
            check_case()  # An operation without parameters has no invalid request.
