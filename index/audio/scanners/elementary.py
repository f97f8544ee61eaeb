"""Finds changes of codec in a stream of self-delimiting frames, and the links of chained Ogg."""

import functools
import re
from typing import NamedTuple

from earmark.index.audio.errors import record_decode_error
from earmark.index.audio.scanners.base import Scanner, compute_crc

_SYNC_WORD = re.compile(rb"\xff[\xe2-\xff]|\x0b\x77|\x56[\xe0-\xff]|OggS\0|ID3[\2-\4]\0")
_HEADER_BYTES = 6
_ID3_HEADER_BYTES = 10
_OGG_HEADER_BYTES = 27
_OGG_FIRST_PAGE = b"OggS\0\2" + bytes(8)  # The beginning-of-stream flag, and granule position 0.
# Sync words occur by chance, so a codec is accepted only after this many consecutive frames.
_CONFIRMING_FRAMES = 4
# Bit rates in kbit/s, for header indices 1 to 14, by (is MPEG-1, layer).
_MPEG_2_BIT_RATES = 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160
_MPEG_BIT_RATES = {
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 2): _MPEG_2_BIT_RATES,
    (False, 3): _MPEG_2_BIT_RATES,
}
_AC3_BIT_RATES = *_MPEG_BIT_RATES[True, 3], 384, 448, 512, 576, 640


class FrameHeader(NamedTuple):
    """The codec and the length of a frame, an Ogg page or an ID3 tag."""

    codec: str
    size_bytes: int


class _IncompleteError(Exception):
    """The buffer ends before the bytes that the parser needs."""


class FrameScanner(Scanner):
    """Follows the frames of MPEG audio, ADTS, LOAS and AC-3, and the pages of Ogg."""

    def __init__(self, decode_errors: list[str]) -> None:
        super().__init__(decode_errors)
        self._codec = ""
        self._frame_sizes: dict[bytes, int] = {}  # Since the last change of codec or loss of sync.
        self._is_synchronised = self._has_ogg_data = False
        self._link_offset = self._audio_page_count = 0

    def _scan(self, *, is_final: bool) -> int:
        index = self.scanned_bytes - self._buffer_offset
        try:
            while True:
                # An MPEG frame's first three bytes determine its size.
                while size := self._frame_sizes.get(self._buffer[index : index + 3]):
                    index += size
                index += self._consume_frame(index)
        except _IncompleteError:
            if is_final and self._codec == "ogg" and self._buffer.startswith(b"OggS", index):
                record_decode_error(self._decode_errors, "the last Ogg page is truncated")
        self.scanned_bytes = self._buffer_offset + (len(self._buffer) if is_final else index)
        return index

    def _consume_frame(self, index: int) -> int:
        """Return the length of the frame at `index`, or the distance to the next sync word."""
        header = self._parse_header(index)
        if header and header.codec == "id3":
            return header.size_bytes
        if header and (
            (self._is_synchronised and header.codec == self._codec)
            or self._is_confirmed(index, header)
        ):
            is_new_part = self._codec not in ("", header.codec)
            # FFmpeg's ADTS demuxer can fail on corrupt data, so it is reopened after it.
            is_new_part |= self._codec == "adts" and not self._is_synchronised
            if header.codec == "ogg":
                is_new_part |= self._track_ogg_link(index)
            if is_new_part:
                self.boundaries.append(self._buffer_offset + index)
                self._frame_sizes.clear()
            if header.codec.startswith("mp"):
                self._frame_sizes[self._buffer[index : index + 3]] = header.size_bytes
            self._codec, self._is_synchronised = header.codec, True
            return header.size_bytes
        self._is_synchronised = False
        self._frame_sizes.clear()
        sync_word = _SYNC_WORD.search(self._buffer, index + 1)
        return (sync_word.start() if sync_word else len(self._buffer) - _HEADER_BYTES + 1) - index

    def _track_ogg_link(self, index: int) -> bool:
        """Update the link's state with the page at `index`. Return whether it starts another."""
        offset, had_data = self._buffer_offset + index, self._has_ogg_data
        self._has_ogg_data = not self._buffer.startswith(_OGG_FIRST_PAGE, index)
        if not self._has_ogg_data:  # A link starts with a first page for each of its streams.
            if had_data or self._codec not in ("", "ogg"):
                self._link_offset, self._audio_page_count = offset, 0
            return had_data
        if not self._is_synchronised:
            record_decode_error(self._decode_errors, "some Ogg pages are corrupt")
            if not self._audio_page_count:
                self.corrupt_starts.add(self._link_offset)
        elif self._audio_page_count == 1 and self._link_offset not in self.corrupt_starts:
            # A listener joins a broadcast at any granule position, but FFmpeg starts the first
            # page of Vorbis or FLAC at 0.
            self.discontinuities.append(offset)
        granule_position = int.from_bytes(
            self._buffer[index + 6 : index + 14], "little", signed=True
        )
        self._audio_page_count += self._audio_page_count > 0 or granule_position > 0
        return False

    def _is_confirmed(self, index: int, header: FrameHeader) -> bool:
        for _ in range(0 if header.codec == "ogg" else _CONFIRMING_FRAMES - 1):
            index += header.size_bytes
            next_header = self._parse_header(index)
            if not next_header or next_header.codec != header.codec:
                return False
            header = next_header
        return True

    def _parse_header(self, index: int) -> FrameHeader | None:
        header = self._read(index, _HEADER_BYTES)
        if header.startswith(b"OggS\0"):
            segment_count = self._read(index, _OGG_HEADER_BYTES)[-1]
            body_bytes = sum(self._read(index + _OGG_HEADER_BYTES, segment_count))
            page = self._read(index, _OGG_HEADER_BYTES + segment_count + body_bytes)
            crc = compute_crc(page[:22] + bytes(4) + page[26:], 0)
            return (
                FrameHeader("ogg", len(page)) if crc.to_bytes(4, "little") == page[22:26] else None
            )
        if header.startswith((b"ID3\2\0", b"ID3\3\0", b"ID3\4\0")):
            digits = self._read(index, _ID3_HEADER_BYTES)[-4:]  # Base 128.
            size = functools.reduce(lambda total, digit: total << 7 | digit, digits)
            return FrameHeader("id3", _ID3_HEADER_BYTES + size) if digits.isascii() else None
        if header[0] == 0xFF and header[1] & 0xF6 == 0xF0:
            size = int.from_bytes(header[3:6]) >> 5 & 0x1FFF
            return FrameHeader("adts", size) if size > _HEADER_BYTES else None
        if header[0] == 0xFF and header[1] >= 0xE0:
            return _parse_mpeg_header(header[1], header[2])
        if header[0] == 0x56 and header[1] >= 0xE0:
            return FrameHeader("loas", 3 + (int.from_bytes(header[1:3]) & 0x1FFF))
        return _parse_ac3_header(header) if header.startswith(b"\x0b\x77") else None

    def _read(self, index: int, size: int) -> bytes:
        if index + size > len(self._buffer):
            raise _IncompleteError
        return self._buffer[index : index + size]


@functools.cache
def _parse_mpeg_header(second_byte: int, third_byte: int) -> FrameHeader | None:
    """Parse the header of an MPEG audio frame of layer II or III."""
    version, layer = second_byte >> 3 & 3, 4 - (second_byte >> 1 & 3)
    bit_rate_index, rate_index, padding = third_byte >> 4, third_byte >> 2 & 3, third_byte >> 1 & 1
    if version == 1 or layer not in (2, 3) or bit_rate_index in (0, 15) or rate_index == 3:
        return None
    is_mpeg_1 = version == 3
    sample_rate = (44100, 48000, 32000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    sample_count = 1152 if is_mpeg_1 or layer == 2 else 576
    bytes_per_second = _MPEG_BIT_RATES[is_mpeg_1, layer][bit_rate_index - 1] * 125
    return FrameHeader(f"mp{layer}", sample_count * bytes_per_second // sample_rate + padding)


def _parse_ac3_header(header: bytes) -> FrameHeader | None:
    """Parse the header of an AC-3 or E-AC-3 frame. Both have lengths in 16-bit words."""
    if header[5] >> 3 > 10:  # The bit stream id of E-AC-3.
        return FrameHeader("ac3", 2 * ((int.from_bytes(header[2:4]) & 0x7FF) + 1))
    rate_index, size_code = header[4] >> 6, header[4] & 0x3F
    if rate_index == 3 or size_code // 2 >= len(_AC3_BIT_RATES):
        return None
    sample_rate = (48000, 44100, 32000)[rate_index]
    word_count = _AC3_BIT_RATES[size_code // 2] * 96000 // sample_rate
    return FrameHeader("ac3", 2 * (word_count + (size_code % 2 if sample_rate == 44100 else 0)))
