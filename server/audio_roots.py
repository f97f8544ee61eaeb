"""Opens recordings' source files, only under the directories that the operator names."""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from cachetools import LRUCache, cached

from earmark.api.audio import Audio, parse_path
from earmark.api.errors import InvalidInputError, NotFoundError
from earmark.api.results import Recording
from earmark.api.sources import hash_audio


class AudioRoots:
    """A caller sets a source's location, but the index computes its hash from the upload.

    So a caller can make the server read only audio that it already has.
    """

    def __init__(self, roots: Sequence[Path]) -> None:
        for root in roots:
            if not root.is_dir():
                raise InvalidInputError(f"the audio root {str(root)!r} isn't a directory")
        # Locations keep the links that they were added through, so a root has two spellings.
        self._roots = {
            spelling: root.resolve()
            for root in roots
            for spelling in (Path(os.path.normpath(root.absolute())), root.resolve())
        }

    @contextlib.contextmanager
    def open_source(self, recording: Recording) -> Iterator[Audio]:
        """Yield a recording's audio, or raise `NotFoundError` with the reason."""
        if not self._roots:
            raise NotFoundError("the server can't play audio: it was started without --audio-root")
        if not (source := recording.source) or not source.location:
            raise NotFoundError(
                f"{recording.id!r} has no source location, as after an upload: to play it, run"
                " `earmark add PATH` on its file, or update its source_location"
            )
        path = parse_path(source.location)
        roots = [root for root in self._roots if path.is_relative_to(root)]
        if not roots or ".." in path.parts:
            raise NotFoundError(f"the source of {recording.id!r} isn't under an --audio-root")
        root = max(roots, key=lambda root: len(root.parts))
        with contextlib.ExitStack() as stack:
            try:
                descriptor = _open_without_links(self._roots[root], path.relative_to(root), stack)
                status, audio = (
                    os.fstat(descriptor),
                    Audio(Path(f"/dev/fd/{descriptor}"), path.name),
                )
                is_unchanged = (
                    stat.S_ISREG(status.st_mode)
                    and status.st_size == source.size_bytes
                    and _hash_file(audio, status) == source.sha256
                )
            except (OSError, ValueError):
                is_unchanged = False
            if not is_unchanged:  # One message, so that a caller can't test which files exist.
                raise NotFoundError(
                    f"the source of {recording.id!r} has changed, is missing or unreadable,"
                    " or is behind a symbolic link"
                )
            yield audio


def _open_without_links(root: Path, relative_path: Path, stack: contextlib.ExitStack) -> int:
    """Return a file descriptor, which `stack` closes. Opening a named pipe doesn't block."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    stack.callback(os.close, descriptor := os.open(root, flags))
    for name in relative_path.parts:
        stack.callback(os.close, descriptor := os.open(name, flags, dir_fd=descriptor))
    return descriptor


def _identify_file(_: Audio, status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cached(LRUCache(4096), _identify_file, threading.Lock())
def _hash_file(audio: Audio, status: os.stat_result) -> str:
    return hash_audio(audio)
