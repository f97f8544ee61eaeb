"""Verifying, backing up and restoring an index, and the committed indexes of each format."""

import hashlib
import json
import os
import re
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks import harness
from earmark.api import Filter, InvalidInputError, StorageError
from earmark.clients.cli import main
from earmark.index import Index
from earmark.index.store.segment import Segment
from earmark.shards.combining import combine_indexes
from tests import format_1
from tests.conftest import add_all, add_bulk, build_library, cut_excerpt, search_samples

CLIP = cut_excerpt(build_library()["low/1"], 3, 3)
FORMAT_1_DIRECTORY = Path(format_1.__file__).parent
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format_2")


def overwrite_bytes(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 40)


def test_verify_names_corrupt_recordings_until_they_are_replaced(archive, index):
    calls = archive.create_collection("calls")
    add_all(calls, {"recording-1": build_library()["low/1"]})
    (path,) = index.path.glob("segments/*.segment")
    add_all(archive, {"intact": build_library()["low/0"]})
    assert (archive.verify().files, archive.verify().faults) == (3, [])
    overwrite_bytes(path, 9000)
    (fault,) = archive.verify().faults
    assert (fault.collection, fault.ids) == (
        "calls",
        ["recording-1"],
    ) and "checksum" in fault.message
    result = CliRunner().invoke(main, ["verify", "--index", str(index.path)])
    assert result.exit_code == 1 and "recording-1" in result.stdout
    with pytest.raises(StorageError, match="checksum"):
        index.backup(index.path.parent / "copy")
    assert [item.name for item in index.path.parent.iterdir()] == ["index"]
    calls.add(build_library()["low/1"], id="recording-1", sample_rate=8000, replace=True)
    assert archive.verify().faults == []


@pytest.mark.parametrize("target", [b"a very particular id", b"verifier.input.weight", b"SQLite"])
def test_verify_detects_a_corrupt_catalogue_or_model(tmp_path, target):
    with Index(tmp_path) as index:
        add_all(index, {"a very particular id": CLIP})
    path = tmp_path / "catalogue.sqlite"
    overwrite_bytes(path, path.read_bytes().index(target))
    result = CliRunner().invoke(main, ["verify", "--index", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == 1 and re.search("corrupt|damaged|database", result.stderr)


def test_verify_and_backup_detect_a_corrupt_label(tmp_path):
    with Index(tmp_path / "a") as index:
        index.add(CLIP, id="a", sample_rate=8000, labels={"team": "sales"})
        index.add(CLIP, id="b", sample_rate=8000)
        index.update("b", labels={"team": "other"})
    path = tmp_path / "a" / "catalogue.sqlite"
    path.write_bytes(path.read_bytes().replace(b'"sales"', b'"tales"'))
    with Index(tmp_path / "a") as index:
        assert [fault.ids for fault in index.verify().faults] == [["a"]]
        with pytest.raises(StorageError, match="checksums"):
            index.backup(tmp_path / "b")


def test_backup_is_consistent_under_concurrent_adds(index, tmp_path):
    add_all(index, {"first": build_library()["low/1"]})
    stop = threading.Event()

    def add_until_stopped():
        for n in range(1, 10**6):
            add_all(index, {f"{n:06}": CLIP[:8000]})
            if stop.is_set():
                return

    (writer := threading.Thread(target=add_until_stopped)).start()
    try:
        with Index(index.path) as reader:
            for n in range(8):
                reader.backup(tmp_path / str(n))
    finally:
        stop.set()
        writer.join()
    for n in range(8):
        with Index(tmp_path / str(n), create=False) as copy:
            *numbered, first = [item.id for item in copy.list()]
            assert numbered == [f"{k + 1:06}" for k in range(len(numbered))] and first == "first"
            assert copy.verify().faults == [] and search_samples(copy, CLIP)[0].id == "first"
    with pytest.raises(InvalidInputError, match="already exists"):
        index.backup(tmp_path / "0")


@pytest.mark.parametrize("max_file_bytes", [100, 30_000])
def test_failed_file_write_fails_the_add_but_not_searches(archive, max_file_bytes):
    add_all(archive, {"existing": build_library()["low/1"]})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"too large|disk"):
            add_all(archive, {"lost": CLIP})
        with pytest.raises(StorageError, match=r"too large|disk"):
            add_bulk(archive, {"lost too": CLIP})
        assert [match.id for match in search_samples(archive, CLIP)] == ["existing"]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    add_all(archive, {"later": CLIP})
    assert [item.id for item in archive.list()] == ["existing", "later"]
    assert archive.verify().faults == []


def test_delete_collection_reclaims_space(tmp_path):
    def measure_size():
        with Index(tmp_path) as index:
            return index.stats().disk_bytes

    empty = measure_size()
    with Index(tmp_path) as index:
        add_bulk(index.create_collection("a"), {"x" * 999 + str(n): CLIP for n in range(150)})
    assert measure_size() > empty + 1_000_000
    with Index(tmp_path) as index:
        index.delete_collection("a", force=True)
    assert measure_size() < empty + 50_000


def run_command(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


def test_restore_replaces_an_index_only_on_request_and_without_a_writer(tmp_path):
    path, backup_path = tmp_path / "index", tmp_path / "backup"
    command = "restore", backup_path, "--index", path
    with Index(path) as index:
        add_all(index, {"first": CLIP})
        index.backup(backup_path)
        add_all(index, {"second": CLIP})
        assert "being written by" in run_command(*command, "--replace").stderr
    assert "--replace" in run_command(*command).stderr
    (segment_path,) = backup_path.glob("segments/*.segment")
    content = segment_path.read_bytes()
    overwrite_bytes(segment_path, 1000)
    assert "checksum" in run_command(*command, "--replace").stderr
    segment_path.write_bytes(content)
    with Index(path) as reader:
        assert [item.id for item in reader.list()] == ["first", "second"]
        assert json.loads(run_command(*command, "--replace", "--json").stdout)["recordings"] == 1
        assert [match.id for match in search_samples(reader, CLIP)] == ["first"]
        with pytest.raises(StorageError, match="reopen"):
            reader.delete("first")


@pytest.fixture(params=["backup", "restore", "merge", "reshard"])
def copy_command(request, tmp_path):
    """The arguments of a command that copies the index `source` to `target`."""
    source, target = tmp_path / "source", tmp_path / "target"
    with Index(source) as index:
        add_all(index, {"a": CLIP})
    return request.param, *{
        "backup": (target, "--index", source),
        "restore": (source, "--index", target),
        "merge": (source, "--into", target),
        "reshard": (source, "--into", target, "--shards", 2),
    }[request.param]


@pytest.mark.parametrize(
    ("name", "mode", "expected_mode"),
    [("", 0o700, 0o700), ("", 0o750, 0o750), ("catalogue.sqlite", 0o600, 0o700)],
)
def test_copy_is_no_more_readable_than_its_source(
    tmp_path, copy_command, name, mode, expected_mode
):
    (tmp_path / "source" / name).chmod(mode)
    assert run_command(*copy_command).exit_code == 0
    assert (tmp_path / "target").stat().st_mode & 0o777 & ~expected_mode == 0


def test_terminated_copy_leaves_nothing_and_can_be_retried(tmp_path, copy_command, monkeypatch):
    def terminate(_):
        assert callable(signal.getsignal(signal.SIGTERM))
        os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patched:
        patched.setattr(Segment, "verify", terminate)
        assert run_command(*copy_command).exit_code == 128 + signal.SIGTERM
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    (tmp_path / ".target.12345678.partial" / "index").mkdir(parents=True)  # As SIGKILL leaves it.
    assert run_command(*copy_command).exit_code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["source", "target"]


def check_frozen_index(archive, answers_path, format_version=1):
    """Assert that `archive` gives the recorded answers, and accepts an add and a delete."""
    expected = json.loads(answers_path.read_text())
    if format_version == 1:  # Its release took this distance over an unaligned window: 7.78.
        expected["/two-stage/0/kl_distance"] = 0.126
    assert format_1.collect_answers(archive) == pytest.approx(expected, abs=0.02)
    assert (archive.verify().faults, archive.stats().format_version) == ([], format_version)
    add_all(archive, {"new": build_library()["high/3"]})
    assert search_samples(archive, cut_excerpt(build_library()["high/3"], 1, 3))[0].id == "new"
    assert archive.delete_many(Filter(labels={"kind": "music"})) == 1


@pytest.mark.parametrize("directory", [FORMAT_1_DIRECTORY, FORMAT_2_DIRECTORY])
def test_frozen_fixtures_are_unchanged(directory):
    for line in (directory / "SHA256SUMS").read_text().splitlines():
        expected, filename = line.split()
        content = (directory / filename).read_bytes()
        assert hashlib.sha256(content).hexdigest() == expected, filename


def test_format_1_fixture_is_searchable_and_writable(tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY / "index", tmp_path / "index")
    with Index(directory, create=False) as index:
        check_frozen_index(index, FORMAT_1_DIRECTORY / "answers.json")


def test_format_2_fixture_is_searchable_and_writable(tmp_path):
    directory = shutil.copytree(FORMAT_2_DIRECTORY / "index", tmp_path / "index")
    with Index(directory, create=False) as index:
        check_frozen_index(index, FORMAT_2_DIRECTORY / "answers.json", format_version=2)


def test_format_1_merges_with_format_1_only(tmp_path):
    first, second = (
        shutil.copytree(FORMAT_1_DIRECTORY / "index", tmp_path / name) for name in "ab"
    )
    with Index(second) as index:
        for name in "default", "calls":
            archive = index.collection(name)
            archive.delete_many(Filter(ids=[recording.id for recording in archive.list()]))
        add_all(index, {"new": build_library()["high/3"]})
    combine_indexes([first, second], tmp_path / "merged")
    with harness.serve_index(tmp_path / "merged") as client:
        assert client.stats().format_version == 1
        assert search_samples(client, cut_excerpt(build_library()["high/3"], 1, 3))[0].id == "new"
        assert search_samples(client, cut_excerpt(format_1.MUSIC, 1, 3))[0].id == "é music"
    Index(tmp_path / "current").close()
    with pytest.raises(InvalidInputError, match="architecture"):
        combine_indexes([first, tmp_path / "current"], tmp_path / "mixed")


def test_sharded_format_1_fixture_is_served_on_ray(tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY / "sharded", tmp_path / "sharded")
    with harness.serve_index(directory, "--ray", "local") as client:
        check_frozen_index(client, FORMAT_1_DIRECTORY / "sharded_answers.json")


def test_sharded_format_1_fixture_merges_into_one_directory(tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY / "sharded", tmp_path / "sharded")
    assert combine_indexes([directory], tmp_path / "merged") == 4
    with Index(tmp_path / "merged", create=False) as index:
        check_frozen_index(index, FORMAT_1_DIRECTORY / "sharded_answers.json")
