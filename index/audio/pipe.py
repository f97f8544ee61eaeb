"""A live stream's chunks, as a non-seekable file whose reads may be short."""

import threading
from collections.abc import Iterable, Iterator

from earmark.api.audio import convert_chunk_to_bytes

# FFmpeg reads up to 32 KiB ahead of what it has decoded.
_LOW_BUFFER_BYTES = 64 << 10
# FFmpeg releases the GIL for each packet. Streams that decode concurrently would spend most of
# their time contending for it, so this lock serialises them.
_decoding_lock = threading.Lock()


class Pipe:
    """Must be read only by an iterator that `synchronise_decoding` wraps."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, map(convert_chunk_to_bytes, chunks))
        self._buffer = memoryview(b"")

    @property
    def is_buffer_low(self) -> bool:
        """Whether decoding the next chunk might have to wait for input."""
        return len(self._buffer) < _LOW_BUFFER_BYTES

    def synchronise_decoding[Item](self, decoded: Iterator[Item]) -> Iterator[Item]:
        """Advance `decoded` under the decoding lock, which `read` releases while it blocks."""
        while True:
            with _decoding_lock:
                item = next(decoded, None)
            if item is None:
                return
            yield item

    def seekable(self) -> bool:
        return False

    def read(self, size: int) -> bytes:
        if not self._buffer:
            _decoding_lock.release()
            try:
                self._buffer = memoryview(next(self._chunks, b""))
            finally:
                _decoding_lock.acquire()
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return bytes(data)
