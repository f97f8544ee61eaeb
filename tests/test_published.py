"""A shard's published files: its log, and restoring from it. No Ray."""

import contextlib
import gzip
import hashlib
import json
import shutil
import uuid
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from earmark.api import Filter, Recording, Source, StorageError, UnavailableError
from earmark.index import Index
from earmark.index.store import recordings
from earmark.index.store.catalogue import Catalogue
from earmark.index.store.collections import get_collection, list_collections
from earmark.shards import log_format, published
from earmark.shards.combining import combine_indexes
from earmark.shards.epochs import Claim, create_claim
from earmark.shards.object_store import ObjectStore
from tests import format_1
from tests.conftest import add_all, cut_excerpt, search_samples
from tests.shard_helpers import MUSIC, VOICE, list_contents, list_ids


@pytest.fixture
def start_writer(shard_store, tmp_path):
    """Starts a writer, as a shard does. The earlier ones are left running."""

    def start():
        publisher, directory = (
            published.Publisher(shard_store, create_claim(shard_store, uuid.uuid4().hex)),
            tmp_path / uuid.uuid4().hex,
        )
        published.restore_shard(shard_store, directory)
        publisher.publish_directory(directory)
        index = stack.enter_context(Index(directory, create=False))
        index.set_mirror(publisher)
        return index

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize("epoch_writes", [3, 1000])
def test_restore_replays_every_type_of_write(start_writer, shard_store, monkeypatch, epoch_writes):
    monkeypatch.setattr(published, "MAX_EPOCH_WRITES", epoch_writes)
    first = start_writer()
    add_all(
        first,
        {f"é/{n}": cut_excerpt(VOICE, 0, 1) for n in range(5)} | {"retained": VOICE, "a": VOICE},
    )
    first.add(MUSIC, id="a", sample_rate=8000, replace=True, labels={"x": "1"})
    first.update("a", labels={"y": "'; --"}, recorded_at=datetime(2020, 1, 1, tzinfo=UTC))
    first.update("é/1", new_id="é/renamed", source_version="2")
    first.delete("é/0")
    assert first.delete_many(Filter(id_prefix="é/")) == 4
    calls = first.create_collection("calls", split_channels=True)
    calls.add(np.stack([VOICE, MUSIC]), id="call", sample_rate=8000)
    first.create_collection("gone")
    first.delete_collection("gone")
    first._compactor.close()
    second = start_writer()
    assert list_contents(second) == list_contents(first) and second.verify().faults == []
    assert [match.id for match in search_samples(second, cut_excerpt(VOICE, 1, 3))] == ["retained"]
    assert search_samples(second.collection("calls"), cut_excerpt(MUSIC, 1, 3))[0].channel == 2
    assert len((shard_store / "logs").list_names()) == 1
    assert set((shard_store / "segments").list_names()) == {
        p.name for p in second.path.glob("*/*.segment")
    }


@pytest.mark.parametrize("epoch_writes", [1, 1000])
def test_publisher_rejects_writes_after_takeover(start_writer, monkeypatch, epoch_writes):
    monkeypatch.setattr(published, "MAX_EPOCH_WRITES", epoch_writes)
    stale = start_writer()
    add_all(stale, {"before": VOICE})
    add_all(start_writer(), {"after": MUSIC})
    for _ in range(2):
        with pytest.raises(UnavailableError, match="taken over"):
            stale.delete("before")
        with pytest.raises(UnavailableError, match="taken over"):
            add_all(stale, {"stale": VOICE})
    last = start_writer()
    assert list_ids(last) == ["after", "before"] and last.verify().faults == []


def test_restore_omits_write_that_failed_after_upload(start_writer, shard_store, monkeypatch):
    def create(object_store, name, content):
        if original(object_store, name, content) and name.endswith(".json.gz"):
            raise StorageError("the response was lost")

    index, original = start_writer(), ObjectStore.create
    add_all(index, {"a": VOICE})
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="lost"):
        patch.setattr(ObjectStore, "create", create)
        index.add(MUSIC, id="a", sample_rate=8000, replace=True)
    assert len((shard_store / "segments").list_names()) == 2  # A restart now would need both.
    add_all(index, {"b": MUSIC})
    assert len((shard_store / "segments").list_names()) == 2
    assert [match.id for match in search_samples(start_writer(), cut_excerpt(VOICE, 1, 3))] == ["a"]


def test_restore_replays_frozen_version_2_log(tmp_path):
    """`tests/log_2` has log version 2 and schema 2, and no model. Never regenerate it."""
    fixture = Path(__file__).with_name("log_2")
    for line in (fixture / "SHA256SUMS").read_text().splitlines():
        digest, filename = line.split()
        assert hashlib.sha256((fixture / filename).read_bytes()).hexdigest() == digest
    shard_store = ObjectStore(fixture / "shard-0")
    assert create_claim(shard_store, "new") == Claim("new", 2)
    logged_types = {
        type(operation)
        for path in fixture.rglob("*.json.gz")
        for operation in log_format.decode_entry(path.read_bytes(), path)
    }
    assert logged_types == set(log_format.OPERATION_TYPES.values())
    published.restore_shard(shard_store, tmp_path)
    with contextlib.closing(Catalogue(tmp_path)) as catalogue, catalogue.read() as database:
        assert [entry.name for entry in list_collections(database)] == ["calls", "default"]
        assert recordings.find_corrupt_ids(database, get_collection(database, "calls")) == []
        assert database.execute("SELECT name FROM segments").fetchall() == [("merged",)]
        rows = list(recordings.iter_segment_recordings(database, "merged"))
    assert [dict(written.slots) for _, written in rows] == [{1: 0, 2: 1}, {1: 2}]
    recorded_at = datetime.fromisoformat("2026-03-01T12:00+05:30")
    assert [recording for recording, _ in rows] == [
        Recording(
            "é stereo", 2, {"state": "done"}, "v1", "", recorded_at, 2, Source("/a", 9, "ab")
        ),
        Recording("mono", 1, {"k": "v"}, "", "truncated", None, 1, Source("s3://b/c", 7, "cd")),
    ]


def test_restore_rejects_newer_log_version(start_writer, shard_store):
    (epoch,) = (shard_store / "logs").list_names()
    shard_store.create(f"logs/{epoch}/0.json.gz", gzip.compress(b'{"version": 3}'))
    with pytest.raises(StorageError, match=r"log version 3.*upgrade Earmark"):
        start_writer()


def test_restore_reports_missing_files(start_writer, shard_store):
    add_all(start_writer(), {"a": VOICE, "b": MUSIC})
    shard_store.remove(f"segments/{(shard_store / 'segments').list_names()[0]}")
    index = start_writer()
    with pytest.raises(StorageError, match="delete or replace the 1 recordings"):
        search_samples(index, VOICE)
    index.update("a", labels={"x": "1"})
    index.update("a", labels={"x": "2"})
    (epoch,) = (shard_store / "logs").list_names()
    shard_store.remove(f"logs/{epoch}/0.json.gz")
    with pytest.raises(StorageError, match="writes is missing"):
        start_writer()
    shard_store.remove(f"logs/{epoch}/catalogue.sqlite.gz")
    with pytest.raises(StorageError, match="no catalogue"):
        start_writer()


def test_restore_replays_version_1_log_with_bytes_parameter(tmp_path):
    """The frozen sharded fixture has no such parameter, which a delete by prefix logged."""
    stored, log = Path(format_1.__file__).with_name("index"), tmp_path / "old/shard-0/logs/7"
    shutil.copytree(stored / "segments", log.parent.with_name("segments"))
    log.mkdir(parents=True)
    (log / "catalogue.sqlite.gz").write_bytes(
        gzip.compress((stored / "catalogue.sqlite").read_bytes(), 1)
    )
    write = ["INSERT INTO collections VALUES (NULL, CAST(? AS TEXT), ?)", [[{"hex": "78"}, True]]]
    (log / "0.json.gz").write_bytes(gzip.compress(json.dumps([write]).encode()))
    (tmp_path / "old/shards.json").write_text('{"shards": 1, "id": "0", "format": 1}')
    shutil.copytree(stored, tmp_path / "plain")
    with Index(tmp_path / "plain") as plain:
        (tmp_path / "old/model.npz").write_bytes(plain._store.model_bytes)
        plain.create_collection("x", split_channels=True)
        combine_indexes([tmp_path / "old"], tmp_path / "new")
        with Index(tmp_path / "new") as new:
            assert format_1.collect_answers(new) == pytest.approx(
                format_1.collect_answers(plain), abs=1e-3
            )
