"""The server under load and failure: batches, overload, deadlines, retries and stopping."""

import json
import os
import signal
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.harness import find_earmark_command, wait_until
from earmark.api import DeadlineExceededError, OverloadedError, UnavailableError
from earmark.api.cancellation import raise_if_cancelled
from earmark.clients import Client
from earmark.index.features import frames
from earmark.index.matching import pipeline
from earmark.index.runtime.batching import DynamicBatcher
from earmark.server import call_slots, serving
from earmark.server.serving import Server
from earmark.v1 import earmark_pb2 as pb
from earmark.v1.earmark_pb2_grpc import EarmarkStub
from examples import sounds
from tests.conftest import add_all, build_library, cut_excerpt, search_samples

CLIPS = {id: cut_excerpt(samples, 2, 3) for id, samples in build_library().items()}


@pytest.fixture
def running_batches():
    """The batches that `block_searches` is blocking."""
    return []


@pytest.fixture
def block_searches(monkeypatch, running_batches):
    """Return a function that blocks searches, and returns their batch sizes and release event."""

    def start_blocking():
        sizes, search_windows = [], pipeline.search_windows

        def search_when_released(*arguments):
            sizes.append(len(arguments[-1]))
            running_batches.append(arguments)
            try:
                while not release.wait(0.005):
                    raise_if_cancelled()
            finally:
                running_batches.pop()
            return search_windows(*arguments)

        monkeypatch.setattr(pipeline, "search_windows", search_when_released)
        return sizes, release

    release = threading.Event()
    yield start_blocking
    release.set()


def test_queued_searches_share_one_batch(index, client, block_searches):
    add_all(index, build_library())
    index._compactor.close()  # Only searches of one snapshot share a batch.
    sizes, release = block_searches()
    with ThreadPoolExecutor(len(CLIPS)) as threads:
        best_ids = threads.map(lambda clip: search_samples(client, clip)[0].id, CLIPS.values())
        wait_until(lambda: len(index._searcher._batcher._pending) + sum(sizes) == len(CLIPS))
        running_count = len(sizes)  # One batch on each search thread.
        release.set()
        assert list(best_ids) == list(CLIPS)
    assert len(sizes) <= running_count + 1 and sum(sizes) == len(CLIPS)


def test_batch_error_reaches_only_its_caller():
    def divide_items(_, items):
        return [12 // item for item in items]

    release = threading.Event()
    with ThreadPoolExecutor(1) as executor, ThreadPoolExecutor(5) as threads:
        executor.submit(release.wait, 30)
        batcher = DynamicBatcher(divide_items, lambda _: 8, [executor])
        futures = [threads.submit(batcher.run, [("key", [item])]) for item in (1, 2, 0, 3, 4)]
        wait_until(lambda: len(batcher._pending) == 5)
        release.set()
    assert isinstance(futures.pop(2).exception(), ZeroDivisionError)
    assert [future.result() for future in futures] == [[[12]], [[6]], [[4]], [[3]]]


def test_overload_rejects_only_its_load_class(index, block_searches):
    with (
        Server(index, max_calls={"searches": 2}) as server,
        Client(server.address) as client,
        ThreadPoolExecutor(2) as threads,
    ):
        sizes, release = block_searches()
        admitted = [threads.submit(search_samples, client, CLIPS["low/0"]) for _ in range(2)]
        wait_until(lambda: len(index._searcher._batcher._pending) + sum(sizes) == 2)
        with pytest.raises(OverloadedError, match="2 searches"):
            search_samples(client, CLIPS["low/0"])
        add_all(client, {"a": CLIPS["low/0"]})
        release.set()
        assert [future.result() for future in admitted] == [[], []]
        assert len(search_samples(client, CLIPS["low/0"])) == 1


def test_deadline_cancels_search(server, block_searches, running_batches):
    sizes, _ = block_searches()
    with Client(server.address, timeout=0.2) as client, pytest.raises(DeadlineExceededError):
        search_samples(client, CLIPS["low/0"])
    wait_until(lambda: sizes and not running_batches)


def test_search_all_stops_when_cancelled(index, client, monkeypatch):
    def scan_until_cancelled(*_):
        try:
            while True:
                raise_if_cancelled()
                time.sleep(0.005)
        finally:
            stopped.set()

    def raise_interrupt(_):
        raise KeyboardInterrupt

    stopped = threading.Event()
    add_all(index, {"a": CLIPS["low/0"]})
    monkeypatch.setattr(pipeline, "scan_window", scan_until_cancelled)
    with pytest.raises(KeyboardInterrupt):
        list(client.search_all(CLIPS["low/0"], sample_rate=8000, progress=raise_interrupt))
    assert stopped.wait(30)


def test_client_retries_only_read_calls(index, client, monkeypatch):
    def inject_failure(name):
        def fail_once(*arguments):
            monkeypatch.undo()
            raise UnavailableError("for a moment")

        monkeypatch.setattr(type(index), name, fail_once)

    add_all(index, {"a": build_library()["low/0"]})
    inject_failure("_search")
    assert len(search_samples(client, CLIPS["low/0"])) == 1
    inject_failure("_delete")
    with pytest.raises(UnavailableError, match="for a moment"):
        client.delete("a")
    assert client.get("a").id == "a"


@pytest.mark.parametrize("method", ["auto", "two-stage"])
def test_out_of_memory_halves_batches_then_uses_cpu(index, monkeypatch, method):
    def extract_within_memory(padded, model, **options):
        if model is index._model_runner.primary_model and padded.numel() > max_sample_count:
            raise torch.OutOfMemoryError
        used_models.add(model)
        return extract_frame_features(padded, model, **options)

    extract_frame_features, used_models, max_sample_count = frames.extract_frame_features, set(), 0
    monkeypatch.setattr(frames, "extract_frame_features", extract_within_memory)
    add_all(index, build_library())
    for max_sample_count, model in (  # noqa: B007
        (0, index._model_runner.cpu_model),
        (80_000, index._model_runner.primary_model),
    ):
        used_models.clear()
        results = index.search_batch(CLIPS.values(), sample_rate=8000, method=method)
        assert [result.matches[0].id for result in results] == list(CLIPS) and used_models == {
            model
        }


def test_health_is_serving_only_after_warm_up(index, monkeypatch):
    def get_status():
        with grpc.insecure_channel(addresses[0]) as channel:
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        return response.ServingStatus.Name(response.status)

    addresses, statuses, bind = [], [], serving._bind_port
    monkeypatch.setattr(
        serving, "_bind_port", lambda *a: addresses.append(bind(*a)) or addresses[0]
    )
    monkeypatch.setattr(index, "warm_up", lambda: statuses.append(get_status()))
    with Server(index):
        assert [*statuses, get_status()] == ["NOT_SERVING", "SERVING"]


def test_serve_reads_environment_and_drains_on_sigterm(tmp_path):
    token = "a-secret-0123456789"
    (tmp_path / "tokens").write_text(token)
    settings = {"INDEX": "db", "PORT": "0", "METRICS_PORT": "0", "WRITE_TOKENS": "tokens"}
    settings |= {"LOG_LEVEL": "debug", "GRACE_SECONDS": "60"}
    environment = os.environ | {f"EARMARK_{name}": value for name, value in settings.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [find_earmark_command(), "serve", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as server:
        try:
            started = json.loads(server.stdout.readline())

            def iter_items():
                yield tmp_path / "first.wav"
                assert signalled.wait(30)
                yield tmp_path / "second.wav"

            signalled = threading.Event()
            for name in "first", "second":
                (tmp_path / f"{name}.wav").write_bytes(sounds.encode_wav(CLIPS["low/0"]))
            with Client(started["address"], token=token) as client:
                results = client.add_stream(iter_items())
                assert next(results).recording and search_samples(client, CLIPS["low/0"])
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                metrics = opener.open(f"http://{started['metrics_address']}").read().decode()
                server.send_signal(signal.SIGTERM)
                lines = [json.loads(server.stderr.readline())]
                while lines[-1]["message"] != "stopping":
                    lines.append(json.loads(server.stderr.readline()))
                signalled.set()
                assert [bool(result.recording) for result in results] == [True]
            assert server.wait(30) == 0
        finally:
            server.kill()
    assert 'earmark_calls_total{code="OK",method="SearchBatch"} 1.0' in metrics
    assert 'earmark_calls_total{code="INTERNAL",method="Search"} 0.0' in metrics
    assert 'earmark_recordings{collection="default"} 1.0' in metrics
    assert 'earmark_active_calls{kind="adds"} 1.0' in metrics
    assert {"time", "level", "method", "code", "seconds"} <= lines[1].keys()
    assert token not in json.dumps(lines) + metrics


@pytest.mark.parametrize("part_count", [0, 1])
def test_stalled_upload_is_evicted_when_its_slot_is_needed(index, monkeypatch, part_count):
    def iter_parts():
        yield from [pb.SearchRequest(audio={"content": b"RIFF", "continued": True})] * part_count
        finished.wait()

    def enter_slot(slots, call):
        slots_in_use.append(slots)
        return hold_slot(slots, call)

    slots_in_use, hold_slot = [], call_slots.CallSlots.hold_slot
    monkeypatch.setattr(call_slots, "STALL_SECONDS", 600)
    monkeypatch.setattr(call_slots.CallSlots, "hold_slot", enter_slot)
    finished = threading.Event()
    with (
        Server(index, max_calls={"searches": 1}) as server,
        grpc.insecure_channel(server.address) as channel,
        Client(server.address) as client,
    ):
        try:
            upload = EarmarkStub(channel).SearchUpload.future(iter_parts())
            wait_until(lambda: slots_in_use and slots_in_use[0]._calls)
            with pytest.raises(OverloadedError):
                search_samples(client, CLIPS["low/0"])
            assert not upload.done()
            monkeypatch.setattr(call_slots, "STALL_SECONDS", 1e-6)
            assert search_samples(client, CLIPS["low/0"]) == []
            assert upload.code() == grpc.StatusCode.CANCELLED
        finally:
            finished.set()


def test_stall_timer_accumulates_a_trickle_and_not_a_transfer(monkeypatch):
    clock = iter(range(0, 1000, 5))
    monkeypatch.setattr(call_slots, "time", mock.Mock(monotonic=lambda: next(clock)))
    for byte_count, expected_seconds in (0, 55), (1 << 20, 5):
        timer = call_slots.StallTimer()
        for _ in range(10):
            timer.start_wait()
            timer.end_wait(byte_count)
        assert timer.get_stalled_seconds() == 0
        timer.start_wait()
        assert timer.get_stalled_seconds() == expected_seconds


def test_close_ends_health_watch_without_waiting_for_grace_period(index):
    with Server(index, grace_seconds=60) as server:
        channel = grpc.insecure_channel(server.address)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    with channel:
        assert [response.status for response in watch] == [
            health_pb2.HealthCheckResponse.NOT_SERVING
        ]
        assert watch.code() == grpc.StatusCode.OK
