"""Receives audio that arrives in parts: in memory while it is small, and otherwise on disk."""

import dataclasses
import io
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol, Self

from earmark.api import limits
from earmark.api.audio import Audio
from earmark.api.errors import InvalidInputError, StorageError
from earmark.v1 import convert
from earmark.v1 import earmark_pb2 as pb

_MAX_MEMORY_BYTES = 4 << 20  # For all the uploads of one call.


class Request(Protocol):
    """Any request message that carries audio."""

    @property
    def audio(self) -> pb.Audio: ...


class Uploads:
    """The temporary files of one call, which are deleted when it ends."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._paths: set[Path] = set()
        self._memory_bytes = 0
        self._closed = False

    def receive(self, first: pb.Audio, rest: Iterator[Request]) -> Audio:
        """Return the audio that starts with `first`, reading any further parts from `rest`."""
        audio = convert.message_to_audio(first)
        if not first.continued:
            return audio
        return dataclasses.replace(audio, content=self.store_chunks(_iter_contents(first, rest)))

    def store_chunks(self, chunks: Iterable[bytes]) -> bytes | Path:
        """Return the concatenated chunks, or the path of a file that holds them."""
        chunks, buffer = iter(chunks), io.BytesIO()
        for chunk in chunks:
            buffer.write(chunk)
            if self._memory_bytes + buffer.tell() > _MAX_MEMORY_BYTES:
                return self._write_file(buffer.getvalue(), chunks)
        self._memory_bytes += buffer.tell()
        return buffer.getvalue()

    def release(self, audio: Audio) -> None:
        """Delete the file of audio that is no longer needed."""
        if isinstance(audio.content, Path):
            self._paths.discard(audio.content)
            audio.content.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        for path in list(self._paths):
            path.unlink(missing_ok=True)

    def _write_file(self, head: bytes, chunks: Iterator[bytes]) -> Path:
        try:
            with tempfile.NamedTemporaryFile(dir=self._directory, delete=False) as file:
                self._paths.add(Path(file.name))
                file.write(head)
                for chunk in chunks:
                    file.write(chunk)
                    check_upload_size(file.tell())
            return Path(file.name)
        except OSError as error:
            raise StorageError(f"can't store the upload: {error.strerror}") from error
        finally:
            if self._closed:  # The call ended while another thread was receiving.
                self.__exit__()


def check_upload_size(byte_count: int) -> None:
    """Refuse an upload of over `limits.MAX_UPLOAD_BYTES`."""
    if byte_count > limits.MAX_UPLOAD_BYTES:
        raise InvalidInputError(f"an upload is over {limits.MAX_UPLOAD_BYTES} bytes")


def _iter_contents(first: pb.Audio, rest: Iterator[Request]) -> Iterator[bytes]:
    yield first.content
    for request in rest:
        yield request.audio.content
        if not request.audio.continued:
            return
    raise InvalidInputError("the stream ended inside an upload: its last part says `continued`")
