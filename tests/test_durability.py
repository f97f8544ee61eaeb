"""Faults around an index directory: replacement, corruption, forks, and full or read-only disks."""

import contextlib
import hashlib
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent import futures
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks import crash_points, fuzz_segments
from earmark.api import InvalidInputError, NewRecording, StorageError
from earmark.api.audio import Audio
from earmark.index import Index
from earmark.index.ingest import ingester, tracks
from earmark.index.kernels.budget import HOST
from earmark.index.store import checksums, compaction
from earmark.index.store.reserve import DiskReserve
from earmark.index.store.segment import Segment, SegmentWriter
from examples import sounds
from tests.conftest import add_all, add_bulk, build_library, cut_excerpt, search_samples

CLIP = cut_excerpt(build_library()["low/1"], 3, 3)
OTHER_CLIP = cut_excerpt(build_library()["music/1"], 3, 3)


def list_ids(path):
    with Index(path, create=False) as index:
        assert index.verify().faults == []
        return [recording.id for recording in index.list()]


def overwrite_bytes(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"corrupt")


def copy_over(source, target):
    """In another process: closing the catalogue's files in this one would drop SQLite's locks."""
    subprocess.run(["cp", "-R", f"{source}/.", target], check=True)


@pytest.mark.parametrize("fault", ["deleted", "swapped", "overwritten"])
def test_add_fails_after_the_directory_is_replaced(tmp_path, fault):
    path, backup_path = tmp_path / "index", tmp_path / "backup"
    with Index(path) as index:
        add_all(index, {"first": CLIP})
        index.backup(backup_path)
        add_all(index, {"second": CLIP})
        assert not index.is_superseded()
        if fault != "overwritten":
            shutil.rmtree(path)
        if fault != "deleted":
            copy_over(backup_path, path)
        with pytest.raises(StorageError, match="deleted or replaced"):
            add_all(index, {"third": CLIP})
        with pytest.raises(StorageError, match="deleted or replaced"):
            index.delete("first")
        assert index.is_superseded()
    if fault == "overwritten":
        Index.restore(backup_path, path, replace=True)
    assert not path.exists() if fault == "deleted" else list_ids(path) == ["first"]


def test_reserve_makes_second_borrower_wait_for_the_refill(tmp_path, monkeypatch):
    (catalogue_path := tmp_path / "catalogue.sqlite").write_bytes(b"x")
    reserve, reserve_path = DiskReserve(catalogue_path), tmp_path / "writer.reserve"
    reserve.refill()
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=0 if reserve_path.exists() else 1 << 20)
    )

    def is_space_free_while_borrowed():
        with reserve.borrow():
            return not reserve_path.exists()

    with futures.ThreadPoolExecutor(1) as executor:
        with reserve.borrow():
            second = executor.submit(is_space_free_while_borrowed)
            assert not futures.wait([second], 0.2).done
        assert second.result()
    assert reserve_path.exists()


def test_write_fails_after_the_wal_is_removed(index):
    add_all(index, {"a": CLIP})
    (index.path / "catalogue.sqlite-wal").unlink()
    with pytest.raises(StorageError, match="sqlite-wal was deleted"):
        index.update("a", labels={"key": "value"})


@pytest.mark.parametrize("copy_name", ["backup", "copy of a closed index"])
def test_open_rejects_a_copy_over_a_stale_wal(tmp_path, copy_name):
    with Index(tmp_path / "index") as index:
        add_all(index, {"first": CLIP})
        index.backup(tmp_path / "backup")
    copy_over(tmp_path / "index", tmp_path / "copy of a closed index")
    with Index(tmp_path / "index") as index:
        add_all(index, {"second": CLIP})
        for name in "killed", "recovered":  # What a kill at this moment would leave.
            copy_over(index.path, tmp_path / name)
    assert list_ids(tmp_path / "recovered") == ["first", "second"]
    copy_over(tmp_path / copy_name, tmp_path / "killed")
    with pytest.raises(StorageError, match="earmark restore"):
        Index(tmp_path / "killed")
    Index.restore(tmp_path / copy_name, tmp_path / "killed", replace=True)
    assert list_ids(tmp_path / "killed") == ["first"]
    assert len(list(tmp_path.glob("killed/segments/*"))) == 1


def test_second_writer_is_refused_after_the_lock_files_are_removed(index):
    add_all(index, {"a": CLIP})
    for path in index.path.glob("writer.*"):
        path.unlink()
    with Index(index.path) as other, pytest.raises(StorageError, match="being written by"):
        other.delete("a")
    index.delete("a")


def test_writer_removes_only_orphaned_segment_files(tmp_path):
    (tmp_path / "segments" / "lost+found").mkdir(parents=True)
    Index(tmp_path).close()
    for name in "notes.txt", "mine.segment", f"{'0' * 32}.wav", f"{'0' * 32}.segment":
        (tmp_path / "segments" / name).touch()
    with Index(tmp_path) as index:
        index.acquire_writer_lock()
    remaining = sorted(path.name for path in (tmp_path / "segments").iterdir())
    assert remaining == [f"{'0' * 32}.wav", "lost+found", "mine.segment", "notes.txt"]


def test_replace_rejects_a_truncated_file_and_accepts_a_grown_one(archive):
    content = sounds.encode_wav(CLIP)
    assert archive.add(content[:20_000], id="a").damage
    assert archive.add(content[:30_000], id="a", replace=True).damage
    archive.add(content, id="a", replace=True)
    with pytest.raises(InvalidInputError, match=r"indexed 3\.0 s were kept"):
        archive.add(content[:30_000], id="a", replace=True)
    assert archive.get("a").duration_seconds == 3
    assert archive.add(sounds.encode_wav(CLIP[:8000]), id="a", replace=True).duration_seconds == 1


@pytest.mark.parametrize("stage", ["decoding", "analysis"])
def test_bulk_add_isolates_an_unexpected_exception(index, monkeypatch, stage):
    extract_batch, decode = tracks.extract_columns_batch, tracks.Decoder.__iter__

    def extract_or_fail(*arguments):
        (batch,) = (argument for argument in arguments if isinstance(argument, list))
        if any(len(samples) == 1234 for samples in batch):
            raise IndexError("injected")
        return extract_batch(*arguments)

    def decode_or_fail(decoder):
        yield from decode(decoder)
        if decoder.sample_count == 1234:
            raise IndexError("injected")

    if stage == "analysis":
        monkeypatch.setattr(tracks, "extract_columns_batch", extract_or_fail)
    else:
        monkeypatch.setattr(tracks.Decoder, "__iter__", decode_or_fail)
    audios = [NewRecording.of(x, id="a", sample_rate=8000).audio for x in (CLIP, CLIP[:1234])] * 2
    batch = ingester.write_batch(audios, index.path / "segments", index._model_runner, False)
    assert [outcome.sample_count for outcome in batch.outcomes[::2]] == [len(CLIP)] * 2
    assert all("IndexError('injected')" in str(outcome) for outcome in batch.outcomes[1::2])
    assert [path.stem for path in index.path.glob("segments/*")] == [batch.file.name]


class FatalAudio(Audio):
    """Ends the worker process that receives it, as a crash in a decoder would."""

    def __reduce__(self):
        return os._exit, (1,)


def test_bulk_add_isolates_a_file_that_kills_its_worker(index, monkeypatch):
    monkeypatch.setattr(ingester, "_POOL_ITEMS", 0)
    monkeypatch.setattr(index._ingester, "_core_count", 2)
    monkeypatch.setattr(index._ingester, "_start_workers", start_one_worker(index))
    items = [NewRecording.of(CLIP, id=id, sample_rate=8000) for id in "ab"]
    fatal, *others = index.add_many([NewRecording("fatal", FatalAudio(b"x")), *items])
    assert "worker process died" in str(fatal.error)
    assert [result.unwrap().id for result in others] == ["a", "b"]


def start_one_worker(index):
    start_workers = index._ingester._start_workers
    return lambda _: start_workers(1)


def test_add_records_the_size_and_hash_of_its_file(tmp_path, index):
    (path := tmp_path / "a.wav").write_bytes(content := sounds.encode_wav(CLIP))
    audios = [Audio(path), NewRecording.of(CLIP, id="a", sample_rate=8000).audio]
    file, pcm = ingester.write_batch(audios, tmp_path, index._model_runner, False).outcomes
    assert file.source_size_bytes == len(content) and pcm.source_sha256 == ""
    assert file.source_sha256 == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize("method", ["auto", "two-stage"])
@pytest.mark.parametrize("fraction", [0.03, 0.4, 0.8])
def test_search_fails_on_a_corrupt_segment_until_it_is_repaired(index, method, fraction):
    add_all(index, {"a": CLIP})
    assert search_samples(index, CLIP[:16000], method=method)[0].id == "a"
    (path,) = index.path.glob("segments/*.segment")
    content = path.read_bytes()
    overwrite_bytes(path, round(fraction * len(content)))
    with pytest.raises(StorageError, match=f"{path.name} is corrupt"):
        search_samples(index, CLIP[:16000], method=method)
    path.write_bytes(content)
    assert search_samples(index, CLIP[:16000], method=method)[0].id == "a"


def test_search_fails_on_a_corrupt_segment_of_format_1(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1" / "index", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("segments/*.segment"):
        overwrite_bytes(path, path.stat().st_size * 2 // 5)
    with Index(tmp_path) as index, pytest.raises(StorageError, match="checksum"):
        search_samples(index, CLIP)


@pytest.mark.parametrize("cache_state", ["written with the segment", "missing", "torn"])
def test_segment_verifies_only_the_blocks_that_are_used(tmp_path, cache_state):
    with contextlib.closing(SegmentWriter(tmp_path)) as writer:
        for slot in range(3):
            writer.add([{"codes": np.full(4 * checksums.BLOCK_BYTES, slot, np.uint8)}])
        file = writer.finish()
    cache_path = tmp_path / f"{file.name}.checksums"
    if cache_state != "written with the segment":
        cache = cache_path.read_bytes()
        cache_path.unlink() if cache_state == "missing" else cache_path.write_bytes(cache[:20])
        Segment(tmp_path, file, HOST).get_track_columns(0)
        assert cache_path.read_bytes() == cache
    overwrite_bytes(cache_path.with_suffix(".segment"), file.size // 2)
    segment = Segment(tmp_path, file, HOST)
    assert segment.get_columns_for_slots(("codes",), [-1, 0, 2, 3])["codes"][-1] == 2
    for read in (
        lambda: segment.get_track_columns(1),
        lambda: segment.get_columns_for_slots(("codes",), [1]),
        lambda: segment.get_tensor("codes"),
    ):
        with pytest.raises(StorageError, match="checksum"):
            read()
    cache_path.unlink()
    with pytest.raises(StorageError, match="checksum"):
        Segment(tmp_path, file, HOST).get_track_columns(0)


def test_segment_parser_raises_only_storage_errors(tmp_path):
    outcomes = itertools.islice(fuzz_segments.iter_outcomes(tmp_path, seed=1), 1000)
    assert set(outcomes) == {"read", "rejected"}


def test_kills_at_io_calls_lose_no_acknowledged_write(tmp_path):
    counts = crash_points.run_crash_point_test(tmp_path, 5, seed=1)
    assert [counts[f"Kills in {name}"] for name in crash_points.OPERATIONS] == [1] * 5


def add_and_delete_secret(index):
    """Return bytes of the features of a deleted recording that is a small part of its segment."""
    recordings = {"secret": OTHER_CLIP, "other": build_library()["low/1"]}
    items = [NewRecording.of(x, id=id, sample_rate=8000) for id, x in recordings.items()]
    audios = [item.audio for item in items]
    index.add_analysed_batch(
        items, ingester.worker.serialise_batch(audios, index._model_runner, False)
    )
    (view,) = index._store.get_snapshot().views
    features = view.segment.get_track_columns(0)["cepstra"].tobytes()
    index.delete("secret")
    assert has_features(index.path, features)
    return features


def has_features(path, features):
    return any(features in file.read_bytes() for file in path.glob("segments/*"))


def test_backup_and_close_erase_deleted_features(tmp_path):
    with Index(tmp_path / "index") as index:
        features = add_and_delete_secret(index)
        index.backup(tmp_path / "backup")
    for path in tmp_path / "index", tmp_path / "backup":
        assert not has_features(path, features)
        with Index(path) as index:
            assert [match.id for match in search_samples(index, CLIP)] == ["other"]


def test_running_writer_erases_deleted_features_after_the_delay(index, monkeypatch):
    may_erase, is_erased, merge = threading.Event(), threading.Event(), compaction.merge_segments

    def merge_when_allowed(*arguments):
        assert may_erase.wait(60)
        merge(*arguments)
        is_erased.set()

    monkeypatch.setattr(compaction, "ERASURE_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(compaction, "merge_segments", merge_when_allowed)
    features = add_and_delete_secret(index)
    may_erase.set()
    assert is_erased.wait(60) and not has_features(index.path, features)


def test_open_segments_hold_no_file_descriptors(index):
    def list_open_segments():
        paths = (Path(file.path) for file in psutil.Process().open_files())
        return [path for path in paths if path.is_relative_to(index.path / "segments")]

    for name in "abc":
        add_bulk(collection := index.create_collection(name), {"a": CLIP})
        assert search_samples(collection, CLIP)[0].id == "a"
    assert list_open_segments() == []


def test_forked_child_gets_an_error_and_leaves_the_parent_usable(index, tmp_path):
    def run_child():
        for call in (
            lambda: search_samples(index, CLIP),
            lambda: index.delete("a"),
            lambda: Index(index.path),
        ):
            with pytest.raises(StorageError, match="fork"):
                call()
        index.close()
        with Index(tmp_path / "child", device="cpu") as child_index:
            add_all(child_index, {"b": CLIP})
            assert search_samples(child_index, CLIP)[0].id == "b"

    add_all(index, {"a": CLIP})
    search_samples(index, CLIP)
    process = multiprocessing.get_context("fork").Process(target=run_child)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0
    with Index(index.path) as other, pytest.raises(StorageError, match="being written by"):
        other.delete("a")
    index.delete("a")


def test_index_works_on_a_full_disk_and_on_a_read_only_mount(tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("mounting a small file system needs Linux user namespaces")
    command = [*unshare, sys.executable, "-m", "tests.mounted_disk", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parent.parent)
