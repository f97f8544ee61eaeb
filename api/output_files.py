"""Output files that appear complete or not at all."""

import contextlib
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from earmark.api.errors import InvalidInputError


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Raise `InvalidInputError`, with the cause, if the block can't write `path`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The plots' font lacks some scripts.
            yield
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"can't write {str(path)!r}: {cause}") from error


@contextlib.contextmanager
def replace_file(path: Path, *, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds.

    A new file gets `mode`, less the umask, and an existing one keeps its mode and owner. A link is
    followed. A device or a pipe, such as /dev/stdout, can't be replaced, so `path` is yielded.
    """
    with translate_write_errors(path):
        is_device = path.absolute().parent in (Path("/dev"), Path("/dev/fd"))
        if is_device or (path.exists() and not path.is_file()):
            yield path
            return
        target = path.resolve()
        temporary = target.with_name(f".{secrets.token_hex(8)}{path.suffix}")
        try:
            temporary.touch(mode, exist_ok=False)
            if target.exists():
                shutil.copymode(target, temporary)
                with contextlib.suppress(PermissionError):  # Only root may give a file away.
                    os.chown(temporary, target.stat().st_uid, target.stat().st_gid)
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
