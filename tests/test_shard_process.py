"""One shard, without Ray: its lease, its cancelled calls and its erasure."""

import contextlib
import gzip
import pickle
import shutil
import subprocess
import sys
import threading
import time
import uuid
from operator import methodcaller

import pytest

from benchmarks.harness import wait_until
from earmark.api import UnavailableError
from earmark.api.cancellation import raise_if_cancelled
from earmark.index.runtime import device
from earmark.index.store import compaction
from earmark.shards import epochs, layout, published
from earmark.shards import shard as shard_module
from earmark.shards.combining import combine_indexes
from earmark.shards.epochs import Claim, Lease, SupersededError, create_claim
from earmark.shards.gpus import plan_gpu_use
from earmark.shards.object_store import ObjectStore
from earmark.shards.shard import Shard, StartingError
from tests.shard_helpers import MUSIC, VOICE


@pytest.fixture
def start_shard(tmp_path, monkeypatch):
    """Starts a `Shard` of the index in `tmp_path`, and waits until it is up or has failed."""

    def start(claim=None):
        claim = claim or Claim("first", 2)
        shard = Shard(str(tmp_path / "shard-0"), uuid.uuid4().hex, "test", claim, 0)
        stack.callback(shard.close, "test")
        wait_until(lambda: not isinstance(shard.get_health_error(False), StartingError))
        return shard

    monkeypatch.setattr(shard_module, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(epochs, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(device, "reserved_fraction", device.reserved_fraction)  # A shard sets it.
    combine_indexes([], tmp_path, shards=1)
    with contextlib.ExitStack() as stack:
        yield start


def call_shard(shard, method_name, *arguments, **keywords):
    request = pickle.dumps(methodcaller(method_name, *arguments, **keywords))
    return pickle.loads(shard.call(0, request))


def test_stale_shard_stops_answering_before_successor_writes(start_shard):
    stale = start_shard(Claim("first", 2))
    successor = start_shard(Claim("second", 3))
    assert call_shard(successor, "add", VOICE, id="new", sample_rate=8000)[1] is None
    assert isinstance(call_shard(stale, "get", "new")[1], UnavailableError)
    wait_until(lambda: isinstance(stale.get_health_error(False), SupersededError))
    restarted = start_shard(Claim("first", 2))  # Ray restarts an actor with the same arguments.
    assert isinstance(restarted.get_health_error(False), SupersededError)
    assert call_shard(successor, "update", "new", labels={"k": "v"})[1] is None


def test_lease_accepts_restart_only_with_latest_claim(shard_store):
    first_claim, concurrent_claim = (create_claim(shard_store, name) for name in "ab")
    Lease(shard_store, first_claim).begin_next_epoch()
    assert create_claim(shard_store, "a") == first_claim
    Lease(shard_store, first_claim)
    second_claim = create_claim(shard_store, "b")
    Lease(shard_store, second_claim)
    latest = Lease(shard_store, create_claim(shard_store, "a"))
    for stale_claim in first_claim, concurrent_claim, second_claim:
        with pytest.raises(SupersededError):
            Lease(shard_store, stale_claim)
    latest.renew()


def test_shard_renews_lease_only_while_it_has_calls(start_shard, monkeypatch):
    shard, polls, renewals = start_shard(), [], []
    run_maintenance, renew = shard._run_maintenance, Lease.renew
    wait_until(lambda: not shard._publisher.is_new_epoch_due)
    monkeypatch.setattr(shard_module, "IDLE_RENEWAL_SECONDS", 1e6)
    monkeypatch.setattr(Lease, "renew", lambda lease: renewals.append(renew(lease)))
    monkeypatch.setattr(shard, "_run_maintenance", lambda *a: polls.append(run_maintenance(*a)))
    wait_until(lambda: len(polls) > 3)
    assert renewals == []
    call_shard(shard, "stats")
    wait_until(lambda: renewals)


def test_lease_renewal_is_one_s3_request(s3, monkeypatch):
    def record_request(method_name, *arguments, **keywords):
        method_names.append(method_name)
        return call_s3(method_name, *arguments, **keywords)

    shard_store, method_names = ObjectStore(f"s3://bucket/{uuid.uuid4().hex}"), []
    lease, call_s3 = Lease(shard_store, Claim("a", 1)), shard_store._filesystem._call_s3
    monkeypatch.setattr(shard_store._filesystem, "_call_s3", record_request)
    lease.renew()
    assert method_names == ["get_object"]


def wait_for_cancellation(index):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        raise_if_cancelled()
        time.sleep(0.01)


def test_shard_stops_only_the_cancelled_call(start_shard):
    shard = start_shard()
    threading.Timer(0.05, shard.cancel_call, [7]).start()
    _, error = pickle.loads(shard.call(7, pickle.dumps(wait_for_cancellation)))
    assert "cancelled" in str(error)
    assert call_shard(shard, "add", VOICE, id="a", sample_rate=8000)[1] is None


@pytest.mark.parametrize("trigger", ["delay", "close"])
def test_shard_erases_deleted_recording_from_published_files(
    start_shard, tmp_path, monkeypatch, trigger
):
    def find_leaks():
        leaks = []
        for path in (tmp_path / "shard-0").rglob("*.*"):
            with contextlib.suppress(FileNotFoundError):
                content = path.read_bytes()
                content = gzip.decompress(content) if path.suffix == ".gz" else content
                leaks += [path] * (b"SECRET" in content or features in content)
        return leaks

    if trigger == "delay":
        monkeypatch.setattr(published, "ERASURE_DELAY_SECONDS", 0.1)
        monkeypatch.setattr(compaction, "ERASURE_DELAY_SECONDS", 0.1)
    shard = start_shard()
    call_shard(shard, "add", VOICE, id="SECRET", labels={"k": "SECRET"}, sample_rate=8000)
    (segment_path,) = (tmp_path / "shard-0/segments").iterdir()
    features = segment_path.read_bytes()[2000:2100]
    call_shard(shard, "add", MUSIC, id="retained", sample_rate=8000)
    assert len(find_leaks()) == 2
    call_shard(shard, "delete", "SECRET")
    if trigger == "delay":
        wait_until(lambda: not find_leaks())
    shard.close("test")
    assert find_leaks() == []
    assert combine_indexes([tmp_path], tmp_path / "merged") == 1


@pytest.mark.parametrize(("gpu_count", "shard_count"), [(1, 1), (4, 4), (4, 8), (8, 256), (4, 0)])
def test_gpu_plan_leaves_no_room_for_uneven_packing(gpu_count, shard_count):
    plan = plan_gpu_use(gpu_count, 2 * gpu_count, shard_count)
    shard_units, task_units = int(plan.shard_fraction * 10_000), int(plan.task_fraction * 10_000)
    free_units = 10_000 - shard_count // gpu_count * shard_units
    assert free_units // task_units == 2
    assert not shard_count or free_units < shard_units


def test_instance_name_differs_for_copied_index(tmp_path):
    combine_indexes([], tmp_path / "a", shards=1)
    (tmp_path / "link").symlink_to("a")
    roots = [
        ObjectStore(path)
        for path in (
            tmp_path / "a",
            tmp_path / "link",
            shutil.copytree(tmp_path / "a", tmp_path / "b"),
        )
    ]
    first, linked, copied = (
        layout.get_instance_name(root, layout.read_layout(root)) for root in roots
    )
    assert first == linked != copied


def test_single_machine_modules_do_not_import_ray():
    modules = "earmark.clients.cli, earmark.server.serving, earmark.shards.combining"
    check = f"import sys, {modules}; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
