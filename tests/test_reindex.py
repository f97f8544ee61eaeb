"""`earmark reindex`, on copies of the indexes of format 1."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from earmark.api import InvalidInputError, StorageError
from earmark.clients.cli.reindex import reindex
from earmark.index import Index
from earmark.index.store import wal_session
from earmark.shards import reindexing
from earmark.shards.combining import combine_indexes
from earmark.shards.layout import read_layout
from earmark.shards.object_store import ObjectStore
from examples import sounds
from tests import format_1
from tests.conftest import cut_excerpt, search_samples

FIXTURE_DIRECTORY = Path(format_1.__file__).parent
SOURCES = {
    "é speech": format_1.VOICE,
    "é music": format_1.MUSIC,
    "call": np.stack([format_1.VOICE, format_1.OTHER], 1),
}
CLIP = cut_excerpt(format_1.MUSIC, 1, 3)


class SimulatedKill(BaseException):
    pass


@pytest.fixture
def index_path(tmp_path):
    path = shutil.copytree(FIXTURE_DIRECTORY / "index", tmp_path / "index")
    with Index(path) as index:
        index.delete("é more speech")  # `format_1` doesn't have its audio.
    return path


@pytest.fixture
def manifest(tmp_path):
    for id, samples in SOURCES.items():
        soundfile.write(tmp_path / f"{id}.wav", samples, sounds.RATE, "FLOAT")
    rows = (json.dumps({"id": id, "path": f"{id}.wav"}) for id in SOURCES)
    (path := tmp_path / "sources.jsonl").write_text("\n".join(rows))
    return path


def run_reindex(index_path, *arguments):
    """Return the exit code and the lines of JSON."""
    arguments = ["--index", str(index_path), "--json", *map(str, arguments)]
    result = CliRunner().invoke(reindex, arguments, catch_exceptions=False)
    return result.exit_code, [json.loads(line) for line in result.stdout.splitlines()]


def read_metadata(path):
    with Index(path, create=False) as index:
        assert index.verify().faults == []
        return {
            (collection.name, collection.split_channels): [
                repr(dataclasses.replace(recording, source=None))
                for recording in index.collection(collection.name).list()
            ]
            for collection in index.list_collections()
        }


def test_reindex_resumes_after_kills_and_answers_like_a_fresh_index(
    tmp_path, index_path, manifest, monkeypatch
):
    def kill(*_):
        raise SimulatedKill

    with Index(index_path) as index:
        index.create_collection("empty", split_channels=True)
        assert (index.stats().model, index.stats().better_model) == ("earmark-1", "earmark-2")
    expected_metadata = read_metadata(index_path)
    with Index(index_path) as reader:
        # After the first collection, and just before the switch.
        for target, name in (reindexing._Builder, "_has_same_audio"), (wal_session, "remove_wal"):
            with monkeypatch.context() as patched, pytest.raises(SimulatedKill):
                patched.setattr(target, name, kill)
                run_reindex(index_path, "--manifest", manifest)
            assert reader.stats().format_version == 1
            assert search_samples(reader, CLIP)[0].id == "é music"
        exit_code, (summary,) = run_reindex(index_path, "--manifest", manifest)
        assert (exit_code, summary["recordings"], summary["analysed"]) == (0, 3, 0)
        assert (reader.stats().model, reader.stats().better_model) == ("earmark-2", None)
        (match,) = search_samples(reader, CLIP)
    assert read_metadata(index_path) == expected_metadata
    assert not (index_path / ".reindex").exists()
    with Index(tmp_path / "fresh") as fresh:
        for id in SOURCES.keys() - {"call"}:
            fresh.add(tmp_path / f"{id}.wav", id=id)
        (expected,) = search_samples(fresh, CLIP)
    assert vars(match) == pytest.approx(vars(expected), abs=0.001)


def test_reindex_lists_missing_and_changed_sources_and_drops_nothing(
    tmp_path, index_path, manifest
):
    with Index(index_path) as index:
        (hashed := tmp_path / "hashed.wav").write_bytes(content := sounds.encode_wav(CLIP))
        index.add(hashed)
    expected_metadata = read_metadata(index_path)
    hashed.write_bytes(content[:-2] + b"xx")
    (tmp_path / "é speech.wav").unlink()
    edited = np.concatenate([format_1.MUSIC[:16000], format_1.VOICE[:8000], format_1.MUSIC[24000:]])
    soundfile.write(tmp_path / "é music.wav", edited, sounds.RATE, "FLOAT")
    manifest.write_text("\n".join(manifest.read_text().splitlines()[:-1]))
    exit_code, lines = run_reindex(index_path, "--manifest", manifest)
    errors = {line["id"]: line["error"] for line in lines}
    assert exit_code == 1 and len(errors) == 4
    assert "changed" in errors[str(hashed)] and "changed" in errors["é music"]
    assert "No such file" in errors["é speech"] and "--manifest" in errors["call"]
    assert read_metadata(index_path) == expected_metadata


def test_reindex_applies_the_writes_of_a_concurrent_writer(tmp_path, index_path, manifest):
    with Index(index_path) as writer:
        with pytest.raises(StorageError, match="new index is ready"):
            writer.acquire_writer_lock()
            run_reindex(index_path, "--manifest", manifest)
        (added := tmp_path / "added.wav").write_bytes(sounds.encode_wav(CLIP))
        writer.add(added, labels={"when": "meanwhile"})
        writer.delete("é speech")
        writer.update("é music", labels={"team": "a"}, remove_labels=["kind"])
        writer.collection("calls").update("call", remove_recorded_at=True)
        writer.create_collection("new")
    expected_metadata = read_metadata(index_path)
    exit_code, (summary,) = run_reindex(index_path)
    assert (exit_code, summary["analysed"]) == (0, 1)
    assert read_metadata(index_path) == expected_metadata


def test_reindex_builds_a_new_sharded_index_from_a_sharded_one(tmp_path, index_path, manifest):
    combine_indexes([index_path], sharded := tmp_path / "sharded", shards=2)
    sharded.chmod(0o700)
    with pytest.raises(InvalidInputError, match="--into"):
        run_reindex(sharded, "--manifest", manifest)
    assert run_reindex(sharded, "--manifest", manifest, "--into", tmp_path / "new")[0] == 0
    layout = read_layout(ObjectStore(tmp_path / "new"))
    assert (layout.shards, layout.format) == (2, 2)
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700 and not list(tmp_path.glob(".*"))
    for name in "sharded", "new":
        combine_indexes([tmp_path / name], tmp_path / f"merged {name}")
    assert read_metadata(tmp_path / "merged new") == read_metadata(tmp_path / "merged sharded")
