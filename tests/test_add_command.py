"""`earmark add` on a directory or a manifest that changes between runs."""

import json
import os
import shutil
import threading
from datetime import UTC, datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

from earmark.api.audio import format_path, parse_path
from earmark.clients import add_plan, watching
from earmark.clients.cli import main
from examples import sounds
from tests.conftest import build_library

TIME = datetime(2026, 3, 1, tzinfo=UTC)


@pytest.fixture
def run_add(server, tmp_path, monkeypatch):
    """Return a function that runs `add` and maps each relative id to its status."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, exit_code=0):
        command = ["add", *arguments, "--server", server.address, "--json"]
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        lines = map(json.loads, result.stdout.splitlines())
        return {os.path.relpath(line["id"]): line["status"] for line in lines}

    return run_command


def write_wav(name, variant=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(sounds.encode_wav(build_library()["low/0"][variant:][:4000]))
    return str(Path(name).absolute())


def list_ids(client):
    return [os.path.relpath(recording.id) for recording in client.list()]


def test_distinct_file_names_have_distinct_ids(run_add):
    names = [os.fsdecode(b"d/\xe9.wav"), r"d/\xe9.wav", r"d/\x5cxe9.wav", r"d/a\b.wav"]
    for name in names:
        write_wav(name)
    assert [parse_path(format_path(name)) for name in names] == list(map(Path, names))
    expected_ids = [r"d/\xe9.wav", r"d/\x5cxe9.wav", r"d/\x5cx5cxe9.wav", r"d/a\b.wav"]
    assert run_add("d") == dict.fromkeys(expected_ids, "added")


@pytest.mark.parametrize("variant", [0, 1], ids=["same_audio", "changed_audio"])
def test_empty_cell_removes_label_and_time(run_add, client, variant):
    id = write_wav("a.wav")
    Path("m.csv").write_text("path,time,agent,team\na.wav,2026-03-01T00:00Z,Zoë,x")
    run_add("--manifest", "m.csv")
    write_wav("a.wav", variant)
    Path("m.csv").write_text("path,time,agent\na.wav,,")
    assert run_add("--manifest", "m.csv") == {"a.wav": "added" if variant else "updated"}
    assert (client.get(id).labels, client.get(id).recorded_at) == ({"team": "x"}, None)
    assert run_add("--manifest", "m.csv") == {"a.wav": "unchanged"}


def test_time_survives_touch_but_not_changed_audio(run_add, client):
    id = write_wav("a.wav")
    run_add("a.wav", "--recorded-at", TIME.isoformat())
    os.utime("a.wav", (0, 0))
    assert (run_add("a.wav"), client.get(id).recorded_at) == ({"a.wav": "updated"}, TIME)
    write_wav("a.wav", 1)
    assert (run_add("a.wav"), client.get(id).recorded_at) == ({"a.wav": "added"}, None)


def test_replacement_keeps_concurrent_label_update(run_add, client, monkeypatch):
    def update_and_hash(audio):
        client.update(id, labels={"state": "reviewed"}, remove_labels=["queue"])
        return hash_audio(audio)

    id, hash_audio = write_wav("a.wav"), add_plan.hash_audio
    run_add("a.wav", "--label", "state=new", "--label", "queue=1")
    write_wav("a.wav", 1)
    monkeypatch.setattr(add_plan, "hash_audio", update_and_hash)  # Runs after labels are read.
    assert run_add("a.wav") == {"a.wav": "added"}
    assert client.get(id).labels == {"state": "reviewed"}


def test_prune_follows_moves_and_deletes_only_missing_files(run_add, client):
    names = "d/a.wav", "d/b.wav", "d/.hidden.wav", "d2/c.wav", "disk/e.wav"
    ids = [write_wav(name, variant) for variant, name in enumerate(names)]
    Path("d/link").symlink_to("../disk")
    run_add("d", "d2", "d/.hidden.wav")
    client.update(ids[0], labels={"team": "x"}, recorded_at=TIME)
    os.renames("d/a.wav", "d/new/z.wav")
    for name in "d/b.wav", "d2/c.wav":
        Path(name).unlink()
    shutil.rmtree("disk")
    ids_before, others = list_ids(client), {"d/.hidden.wav": "skipped", "d/link": "failed"}
    assert run_add("d", "--prune", "--dry-run", exit_code=1) == others | {
        "d/new/z.wav": "would be moved",
        "d/b.wav": "would be deleted",
    }
    assert list_ids(client) == ids_before
    expected = others | {"d/new/z.wav": "moved", "d/b.wav": "deleted"}
    assert run_add("d", "--prune", exit_code=1) == expected
    assert list_ids(client) == ["d/.hidden.wav", "d/link/e.wav", "d/new/z.wav", "d2/c.wav"]
    moved = client.get(str(Path("d/new/z.wav").absolute()))
    assert (moved.labels, moved.recorded_at, moved.source.location) == (
        {"team": "x"},
        TIME,
        moved.id,
    )
    assert run_add("d", "--prune", exit_code=1)["d/new/z.wav"] == "unchanged"


def test_prune_of_most_recordings_requires_force(run_add, client):
    paths = [Path(write_wav(f"d/{index}.wav", index)) for index in range(21)]
    run_add("d")
    for path in paths[:11]:
        path.unlink()
    assert run_add("d", "--prune", exit_code=1) == {} and len(list_ids(client)) == 21
    run_add("d", "--prune", "--force")
    assert len(list_ids(client)) == 10


def test_watch_waits_until_file_stops_growing(tmp_path, monkeypatch):
    def emit_events(roots, settle_seconds):
        for clock[0] in range(30):
            if 0 < clock[0] < 12:  # Only the first write has an event.
                path.write_bytes(bytes(clock[0]))
            yield [path] if clock[0] == 1 else []

    path, clock = tmp_path / "a.wav", [0]
    monkeypatch.setattr(watching, "_watch_paths", emit_events)
    monkeypatch.setattr(watching, "monotonic", lambda: clock[0])
    changes = watching.watch_directories([tmp_path], 5)
    assert [file.version.split(":")[0] for files, _ in changes for file in files] == ["11"]


def test_watch_adds_moves_and_prunes(run_add, client, monkeypatch):
    def change_files():
        for change, expected_ids in steps:
            change()
            while list_ids(client) != expected_ids and not stop_event.wait(0.05):
                pass
        stop_event.set()

    stop_event, watch = threading.Event(), watching.watchfiles.watch
    monkeypatch.setattr(
        watching.watchfiles,
        "watch",
        lambda *roots, **options: watch(*roots, stop_event=stop_event, **options),
    )
    write_wav("d/a.wav")
    steps = [
        (lambda: write_wav("d/.partial/x.wav", 2), ["d/a.wav"]),
        (lambda: write_wav("d/new/b.wav", 1), ["d/a.wav", "d/new/b.wav"]),
        (lambda: Path("d/new").rename("d/old"), ["d/a.wav", "d/old/b.wav"]),
        (Path("d/a.wav").unlink, ["d/old/b.wav"]),
    ]
    threads = threading.Thread(target=change_files), threading.Timer(60, stop_event.set)
    for thread in threads:
        thread.start()
    try:
        statuses = run_add("d", "--watch", "--prune", "--settle-seconds", "0.2")
    finally:
        stop_event.set()
        threads[1].cancel()
        threads[0].join()
    assert (statuses["d/a.wav"], statuses["d/new/b.wav"]) == ("deleted", "added")
    assert statuses["d/old/b.wav"] == "moved" and list_ids(client) == ["d/old/b.wav"]
