"""A shared directory or a prefix in an object store, whose files are created atomically."""

import contextlib
import copy
import io
import os
import shutil
import uuid
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import fsspec

from earmark.api.audio import Url, is_url, translate_errors
from earmark.api.errors import StorageError
from earmark.index.store.segment import sync_path

_PARTIAL_SUFFIX = ".partial"


class ObjectStore:
    """The files under `location`, a path or a URL. Every failure is a `StorageError`."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._is_local = not is_url(location)
        self.location = str(Path(location).resolve() if self._is_local else location).rstrip("/")
        with self._translate_errors():
            self._filesystem = (
                fsspec.filesystem("file") if self._is_local else Url(self.location).get_filesystem()
            )

    def __truediv__(self, name: str) -> "ObjectStore":
        child = copy.copy(self)
        child.location = self._get_path(name)
        return child

    def __str__(self) -> str:
        return self.location

    def list_names(self, *, include_partial: bool = False) -> list[str]:
        """Return the names of the direct children. A partial file is an unfinished upload."""
        with self._translate_errors(), contextlib.suppress(FileNotFoundError):
            paths = self._filesystem.ls(self.location, detail=False)
            # A web console represents a directory as an empty object whose key ends in a slash.
            names = (PurePosixPath(path).name for path in paths if not path.endswith("/"))
            return [name for name in names if include_partial or not name.endswith(_PARTIAL_SUFFIX)]
        return []

    def list_numbers(self) -> list[int]:
        """Return the numbers of the children that are named `NUMBER` or `NUMBER.SUFFIX`."""
        stems = (name.partition(".")[0] for name in self.list_names())
        return [int(stem) for stem in stems if stem.isdecimal()]

    def exists(self, name: str) -> bool:
        """Tell whether `name` exists. Unlike fsspec's `exists`, this raises on other failures."""
        with self._translate_errors(), contextlib.suppress(FileNotFoundError):
            return bool(self._filesystem.info(self._get_path(name)))
        return False

    def read(self, name: str) -> bytes:
        """Return the content of a file that must exist."""
        if (content := self.read_if_exists(name)) is None:
            raise StorageError(f"{self / name} is missing")
        return content

    def read_if_exists(self, name: str) -> bytes | None:
        """Return the content, or None. This is one S3 request, where `exists` may be two."""
        with self._translate_errors(), contextlib.suppress(FileNotFoundError):
            # Without `start`, s3fs first asks for the size, with a HEAD and a LIST request.
            return bytes(self._filesystem.cat_file(self._get_path(name), start=0))
        return None

    def download(self, name: str, target: Path) -> None:
        """Copy a file to the local path `target`."""
        with self._translate_errors():
            self._filesystem.get_file(self._get_path(name), str(target))

    def upload(self, name: str, source: Path) -> None:
        """Copy the local file `source` to a `name` that is not in use."""
        with self._translate_errors():
            if self._is_local:
                with source.open("rb") as file:
                    self._create_local(name, file)
            else:
                self._filesystem.put_file(str(source), self._get_path(name))

    def create(self, name: str, content: bytes) -> bool:
        """Create a file unless it exists, and tell whether the file now has `content`.

        Of several callers with distinct contents, only one gets True. The content decides, since
        a client that lost a response repeats its request, and then conflicts with its own write.
        """
        with self._translate_errors():
            try:
                if self._is_local:
                    self._create_local(name, io.BytesIO(content))
                else:
                    self._filesystem.pipe_file(self._get_path(name), content, mode="create")
            except OSError as error:
                # An S3 conflict is 412 or 409, and s3fs recognises only AWS's wording of a 412.
                may_be_conflict = isinstance(error, FileExistsError) or not self._is_local
                if not may_be_conflict or (existing := self.read_if_exists(name)) is None:
                    raise
                return existing == content
            return True

    def remove(self, name: str) -> None:
        """Remove a file if it exists."""
        with self._translate_errors(), contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(self._get_path(name))

    def remove_all(self) -> None:
        """Remove everything under `location`."""
        with self._translate_errors(), contextlib.suppress(FileNotFoundError):
            if self._is_local:
                shutil.rmtree(self.location)
            else:  # `rm` would interpret a name as a glob pattern.
                for path in self._filesystem.find(self.location):
                    self._filesystem.rm_file(path)

    def _get_path(self, name: str) -> str:
        return f"{self.location}/{name}"

    def _create_local(self, name: str, content: BinaryIO) -> None:
        path = Path(self._get_path(name))
        new_directories = [parent for parent in path.parents if not parent.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_name(uuid.uuid4().hex + _PARTIAL_SUFFIX)
        try:
            with partial_path.open("xb") as file:
                shutil.copyfileobj(content, file)
            sync_path(partial_path)
            os.link(partial_path, path)  # Atomic, on NFS too, and it replaces nothing.
        finally:
            partial_path.unlink(missing_ok=True)
        for new_path in path, *new_directories:
            sync_path(new_path.parent)

    def _translate_errors(self) -> contextlib.AbstractContextManager[None]:
        return translate_errors(
            lambda error: StorageError(f"can't use {self}: {type(error).__name__}: {error}")
        )
