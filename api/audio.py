"""Audio inputs: paths, URLs, bytes and arrays, each converted to encoded bytes and a format."""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, get_args

from earmark.api import limits
from earmark.api.errors import EarmarkError, InvalidInputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

PcmEncoding = Literal["s16le", "f32le"]

_URL_SCHEMES = "s3://", "gs://", "gcs://", "az://", "abfs://"
_URL_BLOCK_BYTES = 8 << 20
# The escapes that `format_path` writes: a backslash, or a byte that is not UTF-8.
_PATH_ESCAPE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")


@dataclass(frozen=True)
class PcmFormat:
    """How to read headerless, interleaved samples."""

    sample_rate: int
    channels: int = 1
    encoding: PcmEncoding = "s16le"

    def check(self) -> None:
        """Raise `InvalidInputError` if a field is outside its limits."""
        ranges = {
            "sample_rate": (limits.MIN_SAMPLE_RATE, limits.MAX_SAMPLE_RATE),
            "channels": (1, limits.MAX_CHANNELS),
        }
        for name, (minimum, maximum) in ranges.items():
            if (
                not isinstance(value := getattr(self, name), Integral)
                or not minimum <= int(value) <= maximum
            ):
                raise InvalidInputError(
                    f"{name} must be a whole number from {minimum} to {maximum}, not {value!r}"
                )
        if self.encoding not in get_args(PcmEncoding):
            raise InvalidInputError(f"encoding must be s16le or f32le, not {self.encoding!r}")


@dataclass(frozen=True)
class Url:
    """A file in an object store. `size`, if it is known, saves a metadata request."""

    text: str
    size: int | None = None

    def __str__(self) -> str:
        return self.text

    def get_filesystem(self) -> Any:
        """Return the fsspec file system. Unlike `fsspec.open`, it expands no glob patterns."""
        import fsspec

        return fsspec.filesystem(self.text.partition("://")[0], use_listings_cache=False)

    def translate_read_errors(self) -> contextlib.AbstractContextManager[None]:
        """Raise any failure of the object store as an `InvalidInputError` that names the URL."""

        def create_error(error: Exception) -> EarmarkError:
            cause = "there is no such file" if isinstance(error, FileNotFoundError) else error
            return InvalidInputError(f"can't read {self.text!r}: {cause}")

        return translate_errors(create_error)


@contextlib.contextmanager
def translate_errors(create_error: Callable[[Exception], EarmarkError]) -> Iterator[None]:
    """Raise `create_error(error)` for any exception that is not an `EarmarkError`.

    For libraries with no common exception class, such as fsspec's backends.
    """
    try:
        yield
    except EarmarkError:
        raise
    except Exception as error:
        raise create_error(error) from error


def is_url(location: object) -> bool:
    """Return whether `location` is a string with the scheme of an object store."""
    return isinstance(location, str) and location.startswith(_URL_SCHEMES)


@dataclass(frozen=True)
class Audio:
    """An audio file, or raw PCM if `pcm` is set, in memory, on disk or in an object store.

    Only the extension of `filename` is used: it identifies headerless telephony formats.
    """

    content: bytes | Path | Url
    filename: str = ""
    pcm: PcmFormat | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the content. A failure to read it, then or later, is an `InvalidInputError`."""
        self.size()
        content = self.content
        if isinstance(content, Url):
            with (
                content.translate_read_errors(),
                content.get_filesystem().open(content.text, block_size=_URL_BLOCK_BYTES) as file,
            ):
                yield file
            return
        try:
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
                yield file
        except OSError as error:
            raise self._create_read_error(error) from error

    def size(self) -> int:
        """Check the fields, and return the length of the content in bytes."""
        if not isinstance(self.content, bytes | Path | Url):
            raise InvalidInputError(f"content must be bytes or a Path, not {type(self.content)}")
        if self.pcm:
            self.pcm.check()
        if isinstance(self.content, bytes):
            return len(self.content)
        if isinstance(self.content, Url):
            url = self.content
            with url.translate_read_errors():
                return int(url.get_filesystem().size(url.text)) if url.size is None else url.size
        try:
            status = self.content.stat()
        except (OSError, ValueError) as error:
            raise self._create_read_error(error) from error
        if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would block.
            raise self._create_read_error("not a regular file")
        return status.st_size

    def _create_read_error(self, cause: object) -> InvalidInputError:
        reason = getattr(cause, "strerror", cause)
        return InvalidInputError(f"can't read {str(self.content)!r}: {reason}")


@dataclass(frozen=True)
class LiveAudio:
    """A stream that is read as it arrives, in chunks of any size. See `Audio` for the rest."""

    chunks: Iterable[bytes]
    filename: str = ""
    pcm: PcmFormat | None = None


type AudioLike = Audio | str | os.PathLike[str] | bytes | ArrayLike


def as_audio(audio: AudioLike, sample_rate: int | None = None) -> Audio:
    """Wrap a path, an object store's URL, the bytes of a file, or an array of samples.

    With `sample_rate`, bytes are mono 16-bit PCM. Arrays are `(samples,)` or have a second,
    shorter axis of channels on either side; they hold floats in [-1, 1] or full-scale integers.
    """
    if isinstance(audio, Audio):
        return audio
    if isinstance(sample_rate, float) and sample_rate.is_integer():
        sample_rate = int(sample_rate)
    if sample_rate is not None:
        PcmFormat(sample_rate).check()
    if isinstance(audio, str | os.PathLike):
        if sample_rate is not None:
            raise InvalidInputError("sample_rate is for arrays and raw bytes: a file has its own")
        return Audio(Url(str(audio)) if is_url(audio) else Path(audio).absolute(), Path(audio).name)
    if isinstance(audio, bytes | bytearray | memoryview):
        return Audio(bytes(audio), pcm=None if sample_rate is None else PcmFormat(int(sample_rate)))
    if sample_rate is None:
        raise InvalidInputError("audio must be a path, bytes, or an array with its sample_rate")
    return _convert_array(audio, int(sample_rate))


def convert_chunk_to_bytes(chunk: object) -> bytes:
    """Return a live stream's chunk as `bytes`, or raise `InvalidInputError`."""
    if not isinstance(chunk, bytes | bytearray | memoryview):
        raise InvalidInputError(f"a stream's chunks must be bytes, not {type(chunk).__name__}")
    return bytes(chunk)


def format_path(path: str | os.PathLike[str]) -> str:
    r"""Encode a path as valid Unicode. Distinct paths give distinct strings.

    A byte that is not UTF-8 becomes an escape such as `\xe9`. A literal backslash that would be
    parsed as the start of an escape becomes `\x5c`.
    """
    return _PATH_ESCAPE.sub(rb"\\x5cx\1", os.fsencode(path)).decode("utf-8", "backslashreplace")


def parse_path(text: str) -> Path:
    """Invert `format_path`."""
    encoded = _PATH_ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), text.encode())
    return Path(os.fsdecode(encoded))


def _convert_array(array: Any, sample_rate: int) -> Audio:
    import numpy as np  # Here, so that a client that sends files starts without it.

    samples = np.asarray(array)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fiu" or samples.dtype == np.int64:
        raise InvalidInputError(
            "samples must have one or two axes and be floats or integers of up to 32 bits,"
            f" not {samples.dtype} of shape {samples.shape}"
        )
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T
    channels = samples.shape[1] if samples.ndim == 2 else 1
    if samples.dtype == np.int16:
        return Audio(samples.astype("<i2").tobytes(), pcm=PcmFormat(sample_rate, channels))
    if samples.dtype.kind != "f":
        samples = samples / 2.0 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return Audio(samples.astype("<f4").tobytes(), pcm=PcmFormat(sample_rate, channels, "f32le"))
