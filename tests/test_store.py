"""The index directory: durability, one writer, compaction and corruption."""

import contextlib
import errno
import os
import sqlite3
import threading

import pytest
import torch

from benchmarks import crashes
from earmark.api import NewRecording, StorageError
from earmark.index import Index
from earmark.index.model.weights import Model, read_default_model
from earmark.index.store import directory
from tests.conftest import add_all, build_library, cut_excerpt, search_samples

CLIP = cut_excerpt(build_library()["low/1"], 3, 3)


def list_segments(path):
    return sorted((path / "segments").glob("*.segment"))


def test_reopened_index_gives_the_same_results(tmp_path):
    with Index(tmp_path) as index:
        add_all(index, build_library())
        before = (
            list(index.list()),
            index.cluster().clusters,
            [m.id for m in search_samples(index, CLIP)],
        )
    with Index(tmp_path, create=False) as index:
        assert (
            list(index.list()),
            index.cluster().clusters,
            [m.id for m in search_samples(index, CLIP)],
        ) == before
    assert before[2] == ["low/1"]


def test_killed_server_and_bulk_add_lose_no_acknowledged_write(tmp_path):
    counts = crashes.run_crash_test(tmp_path, 8, seed=1)
    assert counts["Acknowledged writes"] > 0 and counts["Of a bulk add"] == 2


def test_add_leaves_no_file_when_fsync_fails(index, monkeypatch):
    add_all(index, {"existing": build_library()["low/1"]})

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(StorageError, match="No space"):
            add_all(index, {"lost": CLIP})
        (result,) = index.add_many([NewRecording.of(CLIP, id="lost", sample_rate=8000)])
    assert isinstance(result.error, StorageError)
    assert [match.id for match in search_samples(index, CLIP)] == ["existing"]
    assert len(list_segments(index.path)) == 1


def test_second_index_reads_writes_and_cannot_write(index):
    with Index(index.path) as other:
        assert search_samples(other, CLIP) == []
        add_all(index, build_library())
        assert [match.id for match in search_samples(other, CLIP)] == ["low/1"]
        with pytest.raises(StorageError, match=f"process {os.getpid()}"):
            other.delete("low/1")
        index.delete("low/1")
        assert search_samples(other, CLIP) == []


def test_compaction_merges_small_segments_and_reclaims_space(tmp_path):
    with Index(tmp_path) as index:
        add_all(index, build_library())
    assert len(list_segments(tmp_path)) <= 4
    size = sum(path.stat().st_size for path in list_segments(tmp_path))
    with Index(tmp_path) as index:
        for id in set(build_library()) - {"low/1"}:
            index.delete(id)
    assert sum(path.stat().st_size for path in list_segments(tmp_path)) < size / 8
    with Index(tmp_path) as index:
        assert [match.id for match in search_samples(index, CLIP)] == ["low/1"]


def test_compaction_preserves_concurrent_writes(tmp_path, monkeypatch):
    merging, resume, commit_merge = (
        threading.Event(),
        threading.Event(),
        directory.Store.commit_merge,
    )

    def commit_when_resumed(*arguments):
        merging.set()
        assert resume.wait(30)
        commit_merge(*arguments)

    monkeypatch.setattr(directory.Store, "commit_merge", commit_when_resumed)
    with Index(tmp_path) as index:
        add_all(index, {id: build_library()[id] for id in ("low/0", "low/1", "low/2", "low/3")})
        assert merging.wait(30)
        assert [match.id for match in search_samples(index, CLIP)] == ["low/1"]
        index.delete("low/1")
        index.add(CLIP, id="low/2", sample_rate=8000, replace=True)
        resume.set()
    with Index(tmp_path) as index:
        assert {item.id: item.duration_seconds for item in index.list()} == {
            "low/0": 20,
            "low/2": 3,
            "low/3": 20,
        }
        assert [match.id for match in search_samples(index, CLIP)] == ["low/2"]


def test_compaction_skips_a_corrupt_segment(tmp_path, caplog):
    with Index(tmp_path) as index:
        add_all(index, {"low/0": build_library()["low/0"]})
    (corrupt_path,) = list_segments(tmp_path)
    with corrupt_path.open("r+b") as file:
        file.seek(5000)
        file.write(b"rot")
    with Index(tmp_path) as index:
        add_all(index, dict(list(build_library().items())[1:]))
    assert corrupt_path.exists() and "checksum" in caplog.text


@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b"x"),
        lambda path: path.write_bytes(b"\x7f" * 64 + path.read_bytes()[64:]),
    ],
)
def test_search_names_a_lost_segment_until_its_recordings_are_replaced(tmp_path, corrupt_file):
    with Index(tmp_path) as index:
        add_all(index, {"a": CLIP})
    (path,) = list_segments(tmp_path)
    corrupt_file(path)
    with Index(tmp_path) as index:
        with pytest.raises(StorageError, match=f"{path.name}.*'a'"):
            search_samples(index, CLIP)
        index.add(CLIP, id="a", sample_rate=8000, replace=True)
        assert [match.id for match in search_samples(index, CLIP)] == ["a"]
    assert not path.exists()


def test_closed_index_takes_no_lock(tmp_path):
    closed = Index(tmp_path)
    closed.close()
    with pytest.raises(StorageError, match="closed"):
        add_all(closed, {"a": CLIP})
    with Index(tmp_path) as index:
        add_all(index, {"a": CLIP})
        assert index.stats().recordings == 1


def test_index_uses_its_stored_model(tmp_path, monkeypatch):
    with Index(tmp_path) as index:
        add_all(index, {"a": build_library()["low/1"]})
    model = Model.from_bytes(read_default_model())
    other = Model(model.settings, {name: tensor.flip(0) for name, tensor in model.tensors.items()})
    monkeypatch.setattr(directory, "read_default_model", other.to_bytes)
    with Index(tmp_path) as index:
        add_all(index, {"b": build_library()["low/1"]})
        assert sorted(match.id for match in search_samples(index, CLIP)) == ["a", "b"]


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [({}, "is missing"), ({"verifier.row.bias": torch.zeros(3)}, r"has shape \(3,\)")],
)
def test_open_names_a_tensor_that_does_not_fit_the_architecture(tmp_path, replacement, cause):
    model = Model.from_bytes(read_default_model())
    tensors = {
        name: tensor for name, tensor in model.tensors.items() if name != "verifier.row.bias"
    }
    Index(tmp_path).close()
    with contextlib.closing(sqlite3.connect(tmp_path / "catalogue.sqlite")) as database, database:
        database.execute(
            "UPDATE model SET content = ?",
            (Model(model.settings, tensors | replacement).to_bytes(),),
        )
    with pytest.raises(StorageError, match=f"architecture 2: tensor 'verifier.row.bias' {cause}"):
        Index(tmp_path)


def test_open_rejects_a_newer_format(tmp_path):
    Index(tmp_path).close()
    database = sqlite3.connect(tmp_path / "catalogue.sqlite")
    database.execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(StorageError, match="format 99"):
        Index(tmp_path)


def test_create_rejects_an_unrelated_segments_directory(tmp_path):
    (tmp_path / "segments").mkdir()
    (tmp_path / "segments" / "mine.wav").write_bytes(b"precious")
    with pytest.raises(StorageError, match="segments directory"):
        Index(tmp_path)
    assert (tmp_path / "segments" / "mine.wav").read_bytes() == b"precious"
