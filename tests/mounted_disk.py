"""Checks an index on a real full or read-only file system. Run it in a private mount namespace."""

import subprocess
import sys
from pathlib import Path

import pytest

from earmark.api import StorageError
from earmark.index import Index
from earmark.shards.combining import combine_indexes
from examples import sounds

CLIPS = {id: sounds.encode_wav(sounds.synthesise_music(seed, 3)) for seed, id in enumerate("abc")}


def run_command(*arguments):
    subprocess.run(arguments, check=True)


def fill_disk(disk):
    with (disk / "filler").open("ab", buffering=0) as file, pytest.raises(OSError, match="space"):
        while True:
            file.write(bytes(1 << 20))


def check_readable(index, expected_ids, backup_path):
    assert [match.id for match in index.search(CLIPS["c"]).matches] == ["c"]
    assert index.verify().faults == []
    index.backup(backup_path)
    with Index(backup_path, create=False) as backup:
        assert [recording.id for recording in backup.list()] == expected_ids


def check_full_disk(disk, output_directory):
    with Index(disk / "full") as index:
        for id, content in CLIPS.items():
            index.add(content, id=id)
    fill_disk(disk)
    with pytest.raises(StorageError, match="No space"):
        Index(disk / "new")
    with Index(disk / "full") as index:
        check_readable(index, ["a", "b", "c"], output_directory / "before deletes")
        for id in "ab":
            fill_disk(disk)
            with pytest.raises(StorageError, match="No space"):
                index.add(CLIPS["a"], id="new")
            index.delete(id)
        check_readable(index, ["c"], output_directory / "after deletes")
        (disk / "filler").unlink()
        index.add(CLIPS["a"], id="new")


def check_read_only_mount(disk, output_directory):
    with Index(disk / "closed") as index:
        index.add(CLIPS["c"], id="c")
        for name in "killed", "without shm":
            run_command("cp", "-R", index.path, disk / name)
    (disk / "without shm" / "catalogue.sqlite-shm").unlink()
    run_command("mount", "--bind", "-o", "ro", disk, mount := output_directory / "read-only")
    for name in "closed", "killed", "without shm":
        with Index(mount / name) as index:
            check_readable(index, ["c"], output_directory / name)
            with pytest.raises(StorageError, match="Read-only file system"):
                index.delete("c")
    assert combine_indexes([mount / "closed"], output_directory / "merged") == 1
    with Index(mount / "closed") as reader, Index(disk / "closed") as writer:
        assert reader.stats().recordings == 1
        writer.add(CLIPS["a"], id="a")
        assert reader.stats().recordings == 2


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    for name in "disk", "read-only":
        (directory / name).mkdir()
    run_command("mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", directory / "disk")
    check_full_disk(directory / "disk", directory)
    check_read_only_mount(directory / "disk", directory)
