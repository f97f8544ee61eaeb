"""Adding, replacing, listing and deleting, embedded and through a server."""

import dataclasses
import errno
import hashlib
import io
import os
import queue
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from earmark.api import (
    AlreadyExistsError,
    Audio,
    Filter,
    InvalidInputError,
    NewRecording,
    NotFoundError,
    PcmFormat,
    Recording,
    Source,
    UnavailableError,
)
from earmark.api.cancellation import cancellation_scope
from earmark.clients import Client
from earmark.index.audio.decode import Decoder
from earmark.index.ingest import ingester
from earmark.index.store import recordings
from earmark.server.serving import Server
from examples import sounds
from tests.conftest import add_all, build_library, cut_excerpt, get_offset_seconds, search_samples

SHORT = cut_excerpt(build_library()["low/0"], 0, 0.5)


def create_item(id, samples=SHORT, **fields):
    return NewRecording.of(samples, id=id, sample_rate=8000, **fields)


def test_add_and_get_preserve_all_fields(archive):
    labels = {"agent": "Zoë", "'; DROP TABLE recordings; --": "=1+1\n\0"}
    wav = sounds.encode_wav(SHORT)
    added = archive.add(wav, id="../通話 %_\0 1", labels=labels, source_version="v1")
    source = Source("", len(wav), hashlib.sha256(wav).hexdigest())
    assert added == Recording("../通話 %_\0 1", 0.5, labels, "v1", source=source)
    assert archive.get(added.id) == added
    assert list(archive.list()) == [added]
    stats = archive.stats()
    assert (stats.recordings, stats.duration_seconds, stats.format_version) == (1, 0.5, 2)


def test_add_uses_path_as_default_id(archive, tmp_path):
    (tmp_path / "a.wav").write_bytes(sounds.encode_wav(SHORT))
    assert archive.add(tmp_path / "." / "a.wav").id == str(tmp_path / "a.wav")


def test_add_replaces_only_on_request_and_only_if_it_succeeds(archive):
    old, replacement = build_library()["low/0"], build_library()["music/0"]
    archive.add(old, id="a", sample_rate=8000)
    with pytest.raises(AlreadyExistsError):
        archive.add(replacement, id="a", sample_rate=8000)
    with pytest.raises(InvalidInputError):
        archive.add(
            np.append(np.tile(replacement, 4), np.nan), id="a", sample_rate=8000, replace=True
        )
    assert [match.id for match in search_samples(archive, cut_excerpt(old, 2, 3))] == ["a"]
    archive.add(replacement, id="a", sample_rate=8000, replace=True)
    assert search_samples(archive, cut_excerpt(old, 2, 3)) == []
    assert [match.id for match in search_samples(archive, cut_excerpt(replacement, 2, 3))] == ["a"]


def test_delete_removes_recording_from_every_query(archive):
    archive.add_many(create_item(id, samples) for id, samples in build_library().items())
    archive.delete("low/1")
    clip = cut_excerpt(build_library()["low/1"], 2, 3)
    assert search_samples(archive, clip) == search_samples(archive, clip, method="two-stage") == []
    similar = archive.similar(clip, sample_rate=8000, top_k=99).neighbours
    clustered = [id for cluster in archive.cluster().clusters for id in cluster.members]
    assert (
        sorted(n.id for n in similar)
        == sorted(clustered)
        == sorted(set(build_library()) - {"low/1"})
    )
    for call in archive.get, archive.delete, lambda id: archive.similar(id=id):
        with pytest.raises(NotFoundError, match="low/1"):
            call("low/1")


def test_list_page_orders_by_id_and_filters_by_prefix(archive):
    ids = ["a", "a%", "a/1", "a/2", "ab", "b", "é"]
    archive.add_many(create_item(id) for id in reversed(ids))
    first = archive.list_page(page_size=4)
    second = archive.list_page(page_size=4, page_token=first.next_page_token)
    assert [item.id for item in first.recordings + second.recordings] == ids
    assert second.next_page_token == ""
    assert [item.id for item in archive.list(filter=Filter(id_prefix="a/"))] == ["a/1", "a/2"]
    assert [item.id for item in archive.list(filter=Filter(id_prefix="a%"))] == ["a%"]
    with pytest.raises(InvalidInputError, match="page_token"):
        archive.list_page(page_token="?")


def test_list_page_ends_at_byte_limit(archive):
    labels = {str(n): "é" * 2000 for n in range(64)}  # 256 kB.
    ids = [f"{n:02}" for n in range(10)]
    archive.add_many(create_item(id, labels=labels) for id in ids)
    assert [item.id for item in archive.list_page().recordings] == ids[:8]
    assert [item.id for item in archive.list()] == ids


def test_merge_pages_skips_nothing_after_a_shard_ends_its_page_early(index):
    def list_shard_page(shard_ids, token):
        arguments = Filter(ids=shard_ids), 4, token, 150
        return index._store.read("default", recordings.list_page, *arguments)

    index.add_many(
        create_item(id, labels={"k": "x" * 200 * (id in "bcg")}) for id in "abcdefghijkl"
    )
    listed_ids, token = "", ""
    for _ in range(12):
        pages = [list_shard_page([*shard_ids], token) for shard_ids in ("bcg", "adefhijkl")]
        page = recordings.merge_pages(pages, 4)
        assert 1 <= len(page.recordings) <= 4
        listed_ids += "".join(item.id for item in page.recordings)
        if not (token := page.next_page_token):
            break
    assert listed_ids == "abcdefghijkl"


def test_replace_with_keep_labels_merges_stored_labels(archive):
    archive.add_many([create_item("a", labels={"stored": "1", "both": "old"})])
    too_many_labels = {str(n): "" for n in range(63)}
    rejected, replaced = archive.add_many(
        create_item("a", labels=labels, replace=True, keep_labels=True)
        for labels in (too_many_labels, {"both": "new"})
    )
    assert isinstance(rejected.error, InvalidInputError)
    assert replaced.recording.labels == archive.get("a").labels == {"stored": "1", "both": "new"}


def test_update_removes_recorded_at(archive):
    archive.add_many([create_item("a", recorded_at=datetime(2026, 1, 1, tzinfo=UTC))])
    assert archive.update("a", labels={"k": "v"}).recorded_at
    assert archive.update("a", remove_recorded_at=True).recorded_at is None
    assert list(archive.list(filter=Filter(until=datetime(2027, 1, 1, tzinfo=UTC)))) == []


def test_update_renames_recording_and_its_source(archive):
    voice = cut_excerpt(build_library()["low/0"], 0, 4)
    original = archive.add(sounds.encode_wav(voice), id="old", labels={"k": "v"})
    archive.add_many([create_item("other", cut_excerpt(build_library()["music/0"], 0, 1))])
    assert [match.id for match in search_samples(archive, voice)] == ["old"]
    with pytest.raises(AlreadyExistsError, match="other"):
        archive.update("old", new_id="other", labels={"k": "changed"})
    renamed = archive.update("old", new_id="new", source_location="/new", source_version="2")
    source = dataclasses.replace(original.source, location="/new")
    assert renamed == dataclasses.replace(original, id="new", source=source, source_version="2")
    assert archive.update("new", new_id="new") == renamed
    assert [item.id for item in archive.list()] == ["new", "other"]
    assert [match.id for match in search_samples(archive, voice)] == ["new"]
    assert archive.verify().faults == []


def test_add_many_reports_each_item_separately_in_order(archive, tmp_path):
    late_nan = np.append(np.tile(build_library()["low/0"], 4), np.nan)
    items = [
        tmp_path / "missing.wav",
        create_item("a"),
        create_item("nan", late_nan),
        create_item("a"),
        create_item(""),
        create_item("b", build_library()["music/1"]),
        create_item("c"),
        create_item("c", SHORT[:800], replace=True),
        create_item("x" * 5000),
    ]
    results = archive.add_many(items)
    invalid, exists, no_error = InvalidInputError, AlreadyExistsError, type(None)
    assert [type(result.error) for result in results] == [
        invalid,
        no_error,
        invalid,
        exists,
        invalid,
        no_error,
        no_error,
        no_error,
        invalid,
    ]
    assert {item.id: item.duration_seconds for item in archive.list()} == {
        "a": 0.5,
        "b": 20,
        "c": 0.1,
    }
    (match,) = search_samples(archive, cut_excerpt(build_library()["music/1"], 7, 3))
    assert (match.id, get_offset_seconds(match)) == ("b", pytest.approx(7, abs=0.02))


def test_add_stream_yields_result_before_next_item(archive):
    pending_items = queue.SimpleQueue()
    results = archive.add_stream(iter(pending_items.get, None))
    for id in "ab":
        pending_items.put(create_item(id))
        assert next(results).recording == archive.get(id)
    pending_items.put(None)
    assert list(results) == []


def test_add_many_propagates_error_from_iterable(archive):
    def iter_items():
        yield create_item("a")
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        archive.add_many(iter_items())
    assert [item.id for item in archive.list()] == ["a"]


def test_worker_processes_match_in_process_indexing(index, filled, monkeypatch):
    monkeypatch.setattr(ingester, "_POOL_ITEMS", 0)
    results = index.add_many(
        [
            *(create_item(id, samples) for id, samples in build_library().items()),
            create_item("empty", [0.0][:0]),
        ]
    )
    assert [bool(result.error) for result in results] == [False] * 12 + [True]
    clip = cut_excerpt(build_library()["high/2"], 5, 3)
    (actual,), (expected,) = search_samples(index, clip), search_samples(filled, clip)
    assert vars(actual) == pytest.approx(vars(expected), abs=0.01)


def test_add_streams_large_audio_and_removes_upload(client, index):
    long = np.concatenate(
        [build_library()[f"{prefix}/{n}"] for prefix in ("low", "music") for n in range(4)]
    )
    add_all(client, {"long": long})  # 5 MB, past gRPC's usual limit.
    (match,) = search_samples(client, long)
    assert (match.start_seconds, match.end_seconds) == pytest.approx((0, 160), abs=0.2)
    assert client.similar(long, sample_rate=8000).neighbours[0].similarity > 0.99
    assert not list((index.path / ".earmark-uploads").iterdir())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "needs an id"),
        ({"id": "\udce9"}, "Unicode"),
        ({"id": "a", "labels": {"n": 3}}, "Unicode"),
        ({"id": "a", "labels": {"n": "x" * 5000}}, "limit"),
        ({"id": "a", "labels": {str(n): "" for n in range(65)}}, "at most 64"),
    ],
)
def test_add_rejects_invalid_text(archive, fields, cause):
    with pytest.raises(InvalidInputError, match=cause):
        archive.add(SHORT, sample_rate=8000, **fields)


def test_add_resolves_parent_of_symlink_in_id(index, tmp_path):
    (tmp_path / "real" / "deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/deep")
    (tmp_path / "real" / "a.wav").write_bytes(sounds.encode_wav(SHORT))
    assert index.add(f"/{tmp_path}/link/../a.wav").id == str(tmp_path / "real" / "a.wav")
    assert index.add(f"/{tmp_path}/real/a.wav", replace=True).id == str(tmp_path / "real" / "a.wav")


def test_unreadable_audio_fails_only_its_own_item(archive, tmp_path, monkeypatch):
    class FailingFile(io.BytesIO):
        def read(self, *_):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    (tmp_path / "unreadable.wav").write_bytes(sounds.encode_wav(SHORT))
    original_open = Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda p, *a, **k: (
            FailingFile() if p.name == "unreadable.wav" else original_open(p, *a, **k)
        ),
    )
    formats = PcmFormat(8000, 1, "s24le"), PcmFormat(8000, 0), PcmFormat(2**40), PcmFormat(8000.5)
    invalid = [
        tmp_path / "unreadable.wav",
        Audio("text"),
        *(Audio(bytes(960), pcm=pcm) for pcm in formats),
    ]
    clips = [*invalid, Audio(sounds.encode_wav(SHORT), "\udce9.wav")]
    added = archive.add_many(NewRecording.of(clip, id=str(n)) for n, clip in enumerate(clips))
    for results in added, archive.search_batch(clips):
        assert [type(result.error) for result in results] == [InvalidInputError] * len(invalid) + [
            type(None)
        ]
        assert "Input/output" in str(results[0].error)


@pytest.mark.parametrize("seconds", [0.5, 100])
def test_add_stops_and_leaves_no_files_after_timeout(index, monkeypatch, seconds):
    has_timed_out, chunks = threading.Event(), []
    downmix = Decoder._downmix

    def block_downmix(self, channels):
        assert has_timed_out.wait(30)
        chunks.append(channels)
        return downmix(self, channels)

    with Server(index) as server, Client(server.address, timeout=0.3) as client:
        monkeypatch.setattr(Decoder, "_downmix", block_downmix)
        with pytest.raises(UnavailableError):
            client.add(np.ones(int(seconds * 8000), np.int16), id="late", sample_rate=8000)
        time.sleep(0.3)
        has_timed_out.set()
    assert len(chunks) <= 1 and list(index.list()) == []
    assert not list((index.path / "segments").iterdir())


def test_cancelled_add_many_stops_worker_process(index, monkeypatch):
    monkeypatch.setattr(ingester, "_POOL_ITEMS", 0)
    index.add_many([create_item("starts the workers")])
    futures, submit = [], index._ingester._submit
    monkeypatch.setattr(
        index._ingester, "_submit", lambda *a: futures.append(submit(*a)) or futures[0]
    )
    day = Audio(bytes(20_000_000), pcm=PcmFormat(1000))
    with (
        cancellation_scope(lambda: not (futures and futures[0].running())),
        pytest.raises(UnavailableError),
    ):
        index.add_many([NewRecording("long", day)])
    assert isinstance(futures[0].exception(60), UnavailableError)
