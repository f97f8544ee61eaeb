"""The interface of the scanners, and the checksum that two of them verify."""

import zlib
from abc import ABC, abstractmethod
from collections import deque

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Scanner(ABC):
    """Parses a stream incrementally. Offsets are in bytes from the start of the stream.

    Attributes:
        boundaries: Offsets at which a new part starts, in ascending order.
        discontinuities: Offsets of packets that declare a new time base, in ascending order.
        scanned_bytes: No boundary will be added before this offset.
        corrupt_starts: Offsets of the parts whose first audio was lost to corruption.
    """

    def __init__(self, decode_errors: list[str]) -> None:
        self._decode_errors = decode_errors
        self.boundaries, self.discontinuities = deque[int](), deque[int]()
        self.scanned_bytes, self.corrupt_starts = 0, set[int]()
        self._buffer, self._buffer_offset = b"", 0

    def feed(self, data: bytes) -> None:
        """Scan the next bytes. Empty `data` marks the end of the stream."""
        self._buffer += data
        consumed_bytes = min(self._scan(is_final=not data), len(self._buffer))
        self._buffer = self._buffer[consumed_bytes:]
        self._buffer_offset += consumed_bytes

    @abstractmethod
    def _scan(self, *, is_final: bool) -> int:
        """Advance `scanned_bytes`, and return how many bytes of `_buffer` can be discarded."""


def compute_crc(data: bytes, initial_value: int) -> int:
    """Return the CRC-32 of MPEG-2 (all ones initially) or Ogg (0): zlib's, with reversed bits."""
    crc = zlib.crc32(data.translate(_REVERSED_BITS), initial_value ^ 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return int.from_bytes(crc.to_bytes(4, "little").translate(_REVERSED_BITS))
