"""Shards and builds on a real Ray cluster of several nodes, through real servers."""

import dataclasses
import inspect
import ipaddress
import json
import os
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest

from benchmarks import harness, ray_nodes
from benchmarks.harness import is_up, wait_until
from earmark.api import (
    AlreadyExistsError,
    Filter,
    InvalidInputError,
    LiveAudio,
    NewRecording,
    NotFoundError,
    PcmFormat,
    Stored,
    UnavailableError,
)
from earmark.index import Index
from earmark.shards.layout import Layout
from examples import sounds
from tests.conftest import (
    add_all,
    add_bulk,
    build_library,
    concatenate_audio,
    cut_excerpt,
    search_samples,
)
from training import effects

JINGLE = sounds.synthesise_music(77, 5)
# Two recordings, one in each shard, share the jingle.
RECORDINGS = build_library() | {
    "show/1": concatenate_audio(sounds.synthesise_voice(50, 6), JINGLE),
    "show/2": concatenate_audio(JINGLE, sounds.synthesise_voice(51, 6)),
}
get_shard_index = Layout(2, "").get_shard_index


@pytest.fixture(scope="module")
def cluster(s3):
    with ray_nodes.start_cluster(2) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def sharded(cluster):
    with harness.serve_index(
        "s3://bucket/served", "--ray", cluster.address, "--shards", "2"
    ) as client:
        add_bulk(client, RECORDINGS)
        yield client


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    with Index(tmp_path_factory.mktemp("single")) as index:
        add_bulk(index, RECORDINGS)
        yield index


def flatten(value):
    if dataclasses.is_dataclass(value):
        return flatten(dataclasses.astuple(value))
    if isinstance(value, dict):
        return flatten([*value.items()])
    return (
        [leaf for child in value for leaf in flatten(child)]
        if isinstance(value, list | tuple)
        else [value]
    )


@pytest.mark.parametrize(("size", "chunk_count"), [(10, 1), (108_000, 2), (3 << 20, 1)])
def test_split_request_splits_only_small_requests(size, chunk_count):
    from earmark.shards.actors import split_request  # Ray reads its environment at import.

    chunks = split_request(request := np.random.default_rng(0).bytes(size))
    assert len(chunks) == chunk_count and b"".join(chunks) == request


def test_patched_ray_functions_have_expected_callers():
    from ray._private import node, worker

    call = "self._webui_url, process_info = ray._private.services.start_api_server("
    assert call in inspect.getsource(node.Node.start_api_server)
    assert "partial(print_to_stdstream, ignore_prefix=" in inspect.getsource(worker.connect)
    assert [*inspect.signature(worker.print_to_stdstream).parameters] == ["data", "ignore_prefix"]


def sort_by_id(results):
    return sorted(results, key=lambda result: result.id)


def start_cli(*arguments, **options):
    command = [harness.find_earmark_command(), *map(str, arguments), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def read_statuses(process):
    output, errors = process.communicate(timeout=180)
    assert process.returncode == 0, errors
    return [json.loads(line)["status"] for line in output.splitlines()]


NOISY, RATE = sounds.add_noise(cut_excerpt(JINGLE, 1, 3), 10), {"sample_rate": 8000}
STREAM = concatenate_audio(
    sounds.synthesise_voice(60, 3), build_library()["low/1"], build_library()["music/2"]
).tobytes()
CALLS = {
    "search": lambda a: a.search(NOISY, **RATE),
    "pitch": lambda a: a.search(effects.change_speed(JINGLE, 1.07), **RATE),
    "cut": lambda a: a.search(NOISY, top_k=1, **RATE),
    "long": lambda a: a.search(
        concatenate_audio(build_library()["low/1"], build_library()["high/2"]), **RATE
    ),
    "batch": lambda a: a.search_batch(
        [cut_excerpt(x, 2, 2) for x in build_library().values()], **RATE
    ),
    "two-stage": lambda a: a.search(
        cut_excerpt(build_library()["low/2"], 3, 4), method="two-stage", **RATE
    ),
    "stored": lambda a: a.search(Stored("show/1", start_seconds=7)),
    "filter": lambda a: a.search(NOISY, filter=Filter(ids=["show/2", "low/0"]), **RATE),
    "all": lambda a: sort_by_id(a.search_all(JINGLE, **RATE)),
    "lacking": lambda a: sort_by_id(a.search_all(JINGLE, lacking=True, **RATE)),
    "audit": lambda a: a.audit(JINGLE, **RATE),
    "collection": lambda a: sort_by_id(
        a.search_collection("default", source_filter=Filter(id_prefix="s"))
    ),
    "monitor": lambda a: list(a.monitor(LiveAudio([STREAM], pcm=PcmFormat(8000, 1, "f32le")))),
    "similar": lambda a: a.similar(id="high/0", top_k=5),
    "cluster": lambda a: a.cluster(segments=True),
    "timbre": lambda a: a.cluster(features="timbre", ids=build_library()),
    "pages": lambda a: [
        first := a.list_page(page_size=5),
        a.list_page(page_token=first.next_page_token),
    ],
    "collections": lambda a: a.list_collections(),
}


@pytest.mark.parametrize("call", CALLS)
def test_sharded_results_equal_single_index(sharded, single, call):
    expected = flatten(CALLS[call](single))
    assert len(expected) > 3
    assert flatten(CALLS[call](sharded)) == pytest.approx(expected, abs=0.01)


def test_duplicates_groups_recordings_across_shards(sharded):
    (group,) = sharded.duplicates()
    assert {get_shard_index(segment.id) for segment in group.segments} == {0, 1}
    assert flatten(group.segments) == pytest.approx(
        ["show/1", 6, 11, None, "show/2", 0, 5, None], abs=0.5
    )


def test_sharded_writes_and_errors_match_single_index(sharded):
    calls = sharded.create_collection("calls", split_channels=True)
    voice, music = build_library()["low/0"], build_library()["music/0"]
    large = np.tile(np.stack([voice, music]), 2)  # An upload, which only the server's disk holds.
    assert calls.add(large, id="a", **RATE).channels == 2
    assert search_samples(calls, cut_excerpt(music, 3, 3))[0].channel == 2
    assert calls.update("a", labels={"k": "v"}).labels == calls.get("a").labels == {"k": "v"}
    for error, call in (
        (AlreadyExistsError, lambda: calls.add(voice, id="a", **RATE)),
        (AlreadyExistsError, lambda: sharded.create_collection("calls")),
        (InvalidInputError, lambda: sharded.delete_collection("calls")),
        (InvalidInputError, lambda: calls.add(b"not audio", id="b")),
        (NotFoundError, lambda: calls.delete("b")),
        (NotFoundError, lambda: search_samples(sharded.collection("none"), voice)),
        (NotFoundError, lambda: sharded.delete_collection("none")),
    ):
        with pytest.raises(error):
            call()
    assert get_shard_index("a") != get_shard_index("u")
    assert calls.update("a", new_id="u").labels == {"k": "v"}
    assert [match.id for match in search_samples(calls, cut_excerpt(music, 3, 3))][:1] == ["u"]
    assert calls.update("u", new_id="a") == calls.get("a")
    short = [NewRecording.of(cut_excerpt(voice, 0, 1), id=id, **RATE) for id in "bcdef"]
    refused = dataclasses.replace(short[0], id="")
    assert [bool(result.error) for result in calls.add_many([refused, *short])] == [True] + [
        False
    ] * 5
    assert calls.delete_many(Filter(ids=[*"bcdefg"])) == 5 and calls.stats().recordings == 1
    sharded.delete_collection("calls", force=True)
    assert [entry.name for entry in sharded.list_collections()] == ["default"]
    assert sharded.verify().faults == []


def test_build_survives_worker_kill_resumes_and_joins_server(cluster, sharded, s3, tmp_path):
    files = {f"bucket/build/{n}.wav": sounds.synthesise_voice(100 + n, 20) for n in range(8)}
    for path, samples in files.items():
        s3.pipe_file(path, sounds.encode_wav(np.tile(samples, 15)))
    flags = "s3://bucket/build", "--ray", cluster.address, "--index"
    build = start_cli("add", *flags, tmp_path)
    wait_until(lambda: ray_nodes.find_processes("_analyse"))[0].kill()
    assert read_statuses(build) == ["added"] * 8
    assert read_statuses(start_cli("add", *flags, tmp_path)) == ["unchanged"] * 8
    with Index(tmp_path) as index:
        assert [recording.duration_seconds for recording in index.list()] == [300] * 8
        for path, samples in files.items():
            assert {match.id for match in search_samples(index, cut_excerpt(samples, 3, 3))} == {
                f"s3://{path}"
            }
    shards = ray_nodes.find_processes("Shard")
    assert (
        read_statuses(start_cli("add", *flags, "s3://bucket/served", "--collection", "built"))
        == ["added"] * 8
    )
    assert sharded.collection("built").stats().recordings == 8
    assert ray_nodes.find_processes("Shard") == shards
    sharded.delete_collection("built", force=True)


@pytest.mark.parametrize("killed_part", ["shard", "node"])
def test_dead_shard_is_unavailable_and_recovers_every_write(cluster, sharded, killed_part):
    def add_until_stopped():
        for n in range(10**6):
            if stop.is_set():
                return
            try:
                added.append(load.add(cut_excerpt(JINGLE, 0, 1), id=str(n), **RATE).id)
            except UnavailableError:
                time.sleep(0.2)

    def find_missing_shards():
        result = sharded.search(NOISY, allow_partial=True, **RATE)
        assert {get_shard_index(match.id) for match in result.matches} == {0, 1} - {
            *result.missing_shards
        }
        return result.missing_shards

    load, added, stop = sharded.create_collection(killed_part), [], threading.Event()
    (writer := threading.Thread(target=add_until_stopped)).start()
    try:
        wait_until(lambda: len(added) > 5)
        if killed_part == "node":
            ray_nodes.kill_shard_node(cluster)
            wait_until(lambda: not is_up(sharded))
        else:  # It hangs first. Killed at once, it might be back within the client's retries.
            (shard := ray_nodes.find_processes("Shard")[0]).suspend()
            try:
                (missing,) = wait_until(find_missing_shards)
                similar = sharded.similar(NOISY, allow_partial=True, **RATE)
                assert similar.missing_shards == [missing]
                for call in (
                    lambda: search_samples(sharded, NOISY),
                    lambda: list(sharded.search_all(JINGLE, **RATE)),
                ):
                    with pytest.raises(UnavailableError, match=f"shard {missing} of 2"):
                        call()
            finally:
                shard.kill()
        wait_until(lambda: is_up(sharded))
    finally:
        stop.set()
        writer.join()
    assert (
        set(added) <= {recording.id for recording in load.list()} and sharded.verify().faults == []
    )
    assert len(search_samples(sharded, NOISY)) == 2


def test_connection_rejects_wrong_ray_token(cluster, tmp_path):
    wrong = os.environ | {"RAY_AUTH_TOKEN": "wrong"}
    process = start_cli("add", __file__, "--ray", cluster.address, "--index", tmp_path, env=wrong)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 1 and b"can't use Ray" in errors and b"Traceback" not in errors


def test_local_ray_binds_loopback_and_exits_with_server(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    with harness.start_server(tmp_path / "new", "--ray", "local", "--shards", "1") as (client, pid):
        add_all(client, {"a": JINGLE})
        assert search_samples(client, NOISY)[0].id == "a"
        descendants = psutil.Process(pid).children(recursive=True)
        hosts = {
            connection.laddr.ip.removeprefix("::ffff:")
            for process in descendants
            for connection in process.net_connections()
        }
        assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)
        assert not any(
            argument.endswith("dashboard.py")
            for process in descendants
            for argument in process.cmdline()
        )
        (head,) = (process for process in descendants if process.name() == "gcs_server")
        assert head.environ()["RAY_AUTH_MODE"] == "token"
        second = start_cli("add", __file__, "--index", tmp_path / "new", "--ray", "local")
        assert b"open in another process" in second.communicate(timeout=60)[1]
    assert psutil.wait_procs(descendants, 30)[1] == []
    for flags, message in (["--shards", 2], b"has 1 shards"), (["--device", "cuda:1"], b"on Ray"):
        refused = start_cli("serve", "--index", tmp_path / "new", "--ray", "local", *flags)
        assert message in refused.communicate(timeout=60)[1]
