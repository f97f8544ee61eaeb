"""The catalogue file: erasure of deleted rows, and migration of its schema."""

import contextlib
import hashlib
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from benchmarks.harness import wait_until
from earmark.api import Audio, Filter, NewRecording, Source, StorageError
from earmark.index import Index
from earmark.index.store import catalogue as catalogue_module
from earmark.index.store import recordings, schema
from earmark.index.store.catalogue import Catalogue
from earmark.index.store.collections import CollectionRow
from earmark.index.store.erasure import Eraser
from earmark.index.store.operations import InsertSegment
from examples import sounds

WAV = sounds.encode_wav(sounds.synthesise_voice(1, 0.5))
DEFAULT = CollectionRow(1, False)


def find_secrets(directory):
    content = b"".join(path.read_bytes() for path in directory.glob("catalogue.sqlite*"))
    return {secret.decode() for secret in re.findall(rb"SECRET[0-9a-f]{8}", content)}


def insert_rows(catalogue, ids, label_bytes=lambda: 0):
    with catalogue.write() as transaction:
        transaction.apply(InsertSegment(1, segment := str(hash(ids[0])), 0, 0))
        for slot, id in enumerate(ids):
            item = NewRecording(id, Audio(b""), {"k": id + "x" * label_bytes()}, source_location=id)
            written = recordings.WrittenRecording({0: slot}, 1, "", 1, "00")
            recordings.insert_recording(transaction, DEFAULT, segment, item, written)


def delete_rows(catalogue, ids):
    with catalogue.write() as transaction:
        recordings.delete_recordings(transaction, DEFAULT, Filter(ids=ids))


@pytest.fixture
def catalogue(tmp_path):
    with contextlib.closing(Catalogue(tmp_path)) as opened:
        opened.create(b"model", 2)
        yield opened


SECRET = "SECRET00000000"
REMOVALS = {
    "delete": lambda calls: calls.delete("a"),
    "delete_many": lambda calls: calls.delete_many(Filter(labels={"k": SECRET})),
    "replace": lambda calls: calls.add(WAV, id="a", replace=True),
    "overwrite_label": lambda calls: calls.update("a", labels={"k": "other"}),
    "remove_label": lambda calls: calls.update("a", remove_labels=["k"]),
    "delete_collection": lambda calls: calls.delete_collection("calls", force=True),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_removal_erases_label_before_it_returns(client, index, removal):
    calls = client.create_collection("calls")
    calls.add(WAV, id="a", labels={"k": SECRET})
    assert find_secrets(index.path) == {SECRET}
    REMOVALS[removal](calls)
    assert find_secrets(index.path) == set()


def test_rename_erases_old_id_and_source_location(index):
    index.add_many([NewRecording.of(WAV, id=SECRET, source_location=SECRET)])
    index.update(SECRET, new_id="new", source_location="/new")
    assert find_secrets(index.path) == set()


def test_delete_erases_copies_left_by_btree_rebalancing(catalogue, tmp_path):
    generator, live_ids = random.Random(0), []
    for _ in range(4):
        new_ids = [f"SECRET{generator.getrandbits(32):08x}" for _ in range(1000)]
        insert_rows(catalogue, new_ids, lambda: generator.choice([0, 10, 50, 200, 3000]))
        generator.shuffle(live_ids := live_ids + new_ids)
        for _ in range(5):
            delete_rows(catalogue, [live_ids.pop() for _ in range(120)])
            assert find_secrets(tmp_path) <= set(live_ids)
    with catalogue.read() as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert recordings.find_corrupt_ids(database, DEFAULT) == []
        assert {id for (id,) in database.execute("SELECT id FROM recordings")} == set(live_ids)


def test_delete_erases_rows_that_an_earlier_release_deleted(catalogue, tmp_path):
    insert_rows(catalogue, ["a", SECRET, "b"])
    with contextlib.closing(sqlite3.connect(catalogue.path)) as database:
        database.executescript(
            f"""PRAGMA secure_delete = OFF; PRAGMA foreign_keys = ON;
            DELETE FROM recordings WHERE id = '{SECRET}'"""
        )
    delete_rows(catalogue, ["unknown"])
    assert find_secrets(tmp_path) == set()


def test_delete_waits_for_older_read_without_blocking_writes(catalogue, tmp_path):
    insert_rows(catalogue, [SECRET])
    deletion = threading.Thread(target=delete_rows, args=(catalogue, [SECRET]))
    with catalogue.read() as database:
        recordings.get_recording(database, DEFAULT, SECRET)
        deletion.start()
        wait_until(lambda: catalogue._is_erasure_pending)
        insert_rows(catalogue, ["other"])
        assert recordings.get_recording(database, DEFAULT, SECRET).id == SECRET
    deletion.join()
    assert find_secrets(tmp_path) == set()


@pytest.mark.parametrize("obstacle", ["long_read", "io_error"])
def test_delete_succeeds_and_retries_failed_erasure(
    catalogue, tmp_path, monkeypatch, caplog, obstacle
):
    def fail(*_):
        raise OSError("injected")

    monkeypatch.setattr(catalogue_module, "ERASURE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(catalogue_module, "ERASURE_RETRY_SECONDS", 0.01)
    insert_rows(catalogue, [SECRET])
    with catalogue.read() as database, monkeypatch.context() as patch:
        if obstacle == "long_read":
            recordings.get_recording(database, DEFAULT, SECRET)
        else:
            patch.setattr(Eraser, "erase", fail)
        delete_rows(catalogue, [SECRET])
        assert "will be erased" in caplog.text
    wait_until(lambda: not find_secrets(tmp_path))


def test_closing_one_catalogue_keeps_file_locks_of_another(catalogue, tmp_path):
    insert_rows(catalogue, ["a"])
    with contextlib.closing(Catalogue(tmp_path)) as other:
        delete_rows(other, ["a"])
    # A process that believes it has the last connection removes the WAL as it closes.
    script = (
        "import sqlite3, sys; database = sqlite3.connect(sys.argv[1]);"
        " database.execute('SELECT * FROM state').fetchall(); database.close()"
    )
    subprocess.run([sys.executable, "-c", script, catalogue.path], check=True)
    assert (tmp_path / "catalogue.sqlite-wal").exists()


@pytest.mark.parametrize("fixture_name", ["format_1", "format_2"])
def test_schema_1_is_migrated_at_first_write_only(tmp_path, fixture_name):
    def read_schema_version():
        with index._store.catalogue.read() as database:
            return schema.read_schema_version(database)

    directory = shutil.copytree(Path(__file__).with_name(fixture_name) / "index", tmp_path / "old")
    (source_path := tmp_path / "new.wav").write_bytes(WAV)
    with Index(directory, create=False) as index:
        existing = list(index.list())
        assert existing and not any(recording.source for recording in existing)
        assert (index.verify().faults, read_schema_version()) == ([], 1)
        added = index.add(source_path)
        assert added.source == Source(str(source_path), len(WAV), hashlib.sha256(WAV).hexdigest())
        assert list(index.list()) == [added, *existing]
        assert (index.verify().faults, read_schema_version()) == ([], 2)


def test_catalogue_rejects_newer_schema(catalogue):
    with catalogue.connections.write() as database:
        database.execute("UPDATE state SET schema_version = 3")
    with pytest.raises(StorageError, match=r"catalogue schema 3.*upgrade Earmark"):
        catalogue.load_model()
