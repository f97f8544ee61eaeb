"""Files and audio in an object store."""

import contextlib
import errno
import uuid

import pytest

from earmark.index import Index
from earmark.shards.object_store import ObjectStore
from examples import sounds
from tests.shard_helpers import MUSIC, VOICE, run_cli


@pytest.mark.parametrize("conflict", [FileExistsError(), OSError(errno.EBUSY, "409")])
def test_create_accepts_conflict_with_its_retried_request(s3, monkeypatch, conflict):
    def put_twice(*arguments, **keywords):
        with contextlib.suppress(FileExistsError):
            pipe_file(*arguments, **keywords)
        raise conflict

    object_store = ObjectStore(f"s3://bucket/{uuid.uuid4().hex}")
    pipe_file = object_store._filesystem.pipe_file
    monkeypatch.setattr(object_store._filesystem, "pipe_file", put_twice)
    assert object_store.create("name", b"first")
    assert not object_store.create("name", b"second")
    assert object_store.read("name") == b"first"


def test_add_accepts_object_urls_and_prefixes(s3, tmp_path):
    for name, samples in {"a [1]*.wav": VOICE, "deep/b::c.wav": MUSIC, ".hidden": VOICE}.items():
        s3.pipe_file(f"bucket/audio/{name}", sounds.encode_wav(samples))
    s3.pipe_file("bucket/audio/notes.txt", b"text")
    s3.pipe_file("bucket/audio2/beside.wav", sounds.encode_wav(VOICE))
    prefix, index_flags = "s3://bucket/audio", ("--index", tmp_path / "index")

    def add(*arguments):
        lines = run_cli("add", *arguments, *index_flags)[1]
        return {line["id"].removeprefix(prefix): line["status"] for line in lines}

    skipped = {"/.hidden": "skipped", "/notes.txt": "skipped"}
    assert add(prefix) == skipped | {"/a [1]*.wav": "added", "/deep/b::c.wav": "added"}
    s3.pipe_file("bucket/audio/deep/b::c.wav", sounds.encode_wav(MUSIC[::-1]))
    assert add(prefix + "/") == skipped | {"/a [1]*.wav": "unchanged", "/deep/b::c.wav": "added"}
    assert add(prefix + "/a [1]*.wav", prefix + "/no") == {
        "/a [1]*.wav": "unchanged",
        "/no": "failed",
    }
    (tmp_path / "list.csv").write_text(f"path,k\n{prefix}/a [1]*.wav,v\n{prefix}/no.wav,v\n")
    assert add("--manifest", tmp_path / "list.csv") == {
        "/a [1]*.wav": "updated",
        "/no.wav": "failed",
    }
    with Index(tmp_path / "index") as index:
        assert index.search(prefix + "2/beside.wav").matches[0].id == prefix + "/a [1]*.wav"
