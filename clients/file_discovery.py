"""Finds the files to add, and their versions."""

# ruff: noqa: PTH112, PTH116, PTH208

import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from earmark.api.audio import Url, as_audio, format_path, parse_path
from earmark.api.errors import InvalidInputError
from earmark.api.requests import get_path_id
from earmark.api.results import Recording

# Sidecar files, which are skipped in a directory. Files with any other extension are decoded.
_SIDECAR_EXTENSIONS = (
    ".bmp", ".csv", ".cue", ".db", ".docx", ".gif", ".htm", ".html", ".ini", ".jpeg", ".jpg",
    ".json", ".jsonl", ".log", ".lrc", ".md", ".md5", ".nfo", ".pdf", ".png", ".rttm", ".sha256",
    ".srt", ".tsv", ".txt", ".vtt", ".webp", ".xlsx", ".xml", ".yaml", ".yml",
)  # fmt: skip
_INDEX_FILES = "catalogue.sqlite", "segments", "writer."


@dataclass(frozen=True)
class RequestedFile:
    """A file to add, and the metadata to set or remove. Other metadata is left as it is."""

    file: Path | Url
    id: str
    labels: Mapping[str, str] = field(default_factory=dict)
    recorded_at: datetime | None = None
    version: str = ""  # If a listing gave it.
    remove_labels: frozenset[str] = frozenset()
    remove_recorded_at: bool = False


@dataclass(frozen=True)
class SkippedFile:
    """A file that needs no upload: `unchanged`, `updated`, `skipped` or `failed`."""

    id: str
    status: str
    error: str = ""


def walk_paths(paths: Iterable[Path | str]) -> Iterator[RequestedFile | SkippedFile]:
    """Yield the files under each path. A string is the URL of an object or of a prefix."""
    for path in paths:
        if isinstance(path, Path):
            yield from _walk_path(str(path), get_path_id(path), frozenset())
        else:
            yield from _list_objects(Url(path))


def is_skipped(path: Path) -> bool:
    """Return whether a walk of the parent directory skips `path`."""
    is_in_index = os.path.lexists(path.with_name(_INDEX_FILES[0]))
    return _is_skipped_name(path.name, str(path), is_in_index)


def _is_skipped_name(name: str, path: str, is_in_index: bool) -> bool:
    return (
        name.startswith(".")
        or (is_in_index and name.startswith(_INDEX_FILES))
        or (name.lower().endswith(_SIDECAR_EXTENSIONS) and not os.path.isdir(path))
    )


def get_source_path(recording: Recording) -> Path | None:
    """Return the file that a recording was added from, if it is on this machine, unchanged."""
    path = parse_path(recording.id)
    try:
        is_unchanged = path.is_absolute() and recording.source_version in (
            "",
            get_version(path, recording.id),
        )
        return path if is_unchanged and path.is_file() else None
    except (OSError, ValueError):
        return None


def get_version(file: Path | Url, id: str) -> str:
    """Return the size and modification time or ETag, with a hash of the path if it isn't `id`."""
    suffix = "" if id == get_path_id(file) else f":{zlib.crc32(os.fsencode(get_path_id(file))):08x}"
    if isinstance(file, Url):
        with file.translate_read_errors():
            return _format_object_version(file.get_filesystem().info(file.text)) + suffix
    as_audio(file).size()  # It raises unless this is a regular file.
    try:
        return _format_file_version(file.stat()) + suffix
    except OSError as error:
        raise InvalidInputError(f"can't read it: {error.strerror}") from None


def _format_file_version(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"


def _format_object_version(details: Mapping[str, Any]) -> str:
    return f"{details['size']}:{details.get('ETag') or details['etag']}"


def _list_objects(prefix: Url) -> Iterator[RequestedFile | SkippedFile]:
    try:
        with prefix.translate_read_errors():
            if not (objects := prefix.get_filesystem().find(prefix.text, detail=True)):
                raise FileNotFoundError
    except InvalidInputError as error:
        yield SkippedFile(prefix.text, "failed", str(error))
        return
    scheme, _, root = prefix.text.rstrip("/").partition("://")
    for key, details in objects.items():
        url, relative_key = f"{scheme}://{key}", key.removeprefix(root)
        if key.endswith("/"):  # Web consoles create a directory as an empty object.
            continue
        if "/." in relative_key or relative_key.lower().endswith(_SIDECAR_EXTENSIONS):
            yield SkippedFile(url, "skipped")
        else:
            yield RequestedFile(
                Url(url, details["size"]), url, version=_format_object_version(details)
            )


def _walk_path(
    path: str, id: str, ancestors: frozenset[tuple[int, int]]
) -> Iterator[RequestedFile | SkippedFile]:
    """Walk `path`, whose ancestors have these device and inode numbers.

    Paths are strings here, because `Path` objects would take most of the time.
    """
    try:
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            # Without a version, planning reports that this is not a regular file.
            version = _format_file_version(status) if stat.S_ISREG(status.st_mode) else ""
            yield RequestedFile(Path(path), id, version=version)
            return
        if (inode := (status.st_dev, status.st_ino)) in ancestors:  # A link to an ancestor.
            return
        names = sorted(os.listdir(path))
    except OSError as error:
        yield SkippedFile(id, "failed", f"can't read {id!r}: {error.strerror}")
        return
    is_index, ancestors = _INDEX_FILES[0] in names, ancestors | {inode}
    for name in names:
        child_path, child_id = f"{path}/{name}", f"{id.rstrip('/')}/{format_path(name)}"
        if _is_skipped_name(name, child_path, is_index):
            yield SkippedFile(child_id, "skipped")
        else:
            yield from _walk_path(child_path, child_id, ancestors)
