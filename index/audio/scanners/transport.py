"""Finds changes of program tables, and discontinuities, in an MPEG transport stream."""

import functools
import re

from earmark.index.audio.scanners.base import Scanner, compute_crc

_PACKET_BYTES = 188
_PACKET_STRIDES = 188, 192, 204  # Plain, with a timestamp (M2TS), and with error correction.
_CONFIRMING_PACKETS = 3
_CONTEXT_BYTES = _CONFIRMING_PACKETS * max(_PACKET_STRIDES)
# A sync byte, then a payload unit start, or an adaptation field with the discontinuity indicator.
_RELEVANT_PACKET = re.compile(
    rb"\x47(?=[\x40-\x5f].[\x10-\x1f\x30-\x3f]|[\0-\x1f].[\x20-\x3f][\1-\xb7][\x80-\xff])",
    re.DOTALL,
)
_PES_START_CODE = b"\0\0\1"
_PAT, _PMT = 0, 2  # Table ids: program association, and program map.
# MPEG audio, private data (AC-3 in DVB), AAC, and the types of ATSC and Blu-ray.
_AUDIO_STREAM_TYPES = {0x03, 0x04, 0x06, 0x0F, 0x11, 0x1C, *range(0x80, 0x86), 0x87}


class TransportStreamScanner(Scanner):
    """Starts a part where the programs, or a program's audio PIDs or codecs, change."""

    def __init__(self, decode_errors: list[str]) -> None:
        super().__init__(decode_errors)
        self._next_offset = 0
        self._pat_offset: int | None = None
        self._programs: bytes | None = None
        self._audio_streams: dict[bytes, list[bytes]] = {}  # By program number.

    def _scan(self, *, is_final: bool) -> int:
        end_index = max(0, len(self._buffer) - _PACKET_BYTES + 1)
        start_index = self._next_offset - self._buffer_offset
        for match in _RELEVANT_PACKET.finditer(self._buffer, start_index):
            if match.start() < end_index:
                self._scan_packet(match.start())
        self._next_offset = self._buffer_offset + max(start_index, end_index)
        self.scanned_bytes = (
            self._buffer_offset + len(self._buffer)
            if is_final
            else self._get_part_start(self._next_offset)
        )
        return max(0, end_index - _CONTEXT_BYTES)

    def _scan_packet(self, index: int) -> None:
        packet, offset = self._buffer[index : index + _PACKET_BYTES], self._buffer_offset + index
        has_adaptation_field = packet[3] & 0x20
        if has_adaptation_field and packet[4] and packet[5] & 0x80 and self._is_aligned(index):
            self.discontinuities.append(offset)
        payload = packet[5 + packet[4] :] if has_adaptation_field else packet[4:]
        is_section_start = packet[1] & 0x40 and not payload.startswith(_PES_START_CODE)
        if not is_section_start or not (section := _parse_section(payload)):
            return
        if section[0] == _PAT and packet[1:3] == b"\x40\0":
            if self._programs not in (None, section[8:]):
                self._add_boundary(offset)
            self._programs, self._pat_offset = section[8:], offset
        elif section[0] == _PMT:
            program, streams = section[3:5], _list_audio_streams(section)
            if self._audio_streams.get(program, streams) != streams:
                self._add_boundary(self._get_part_start(offset))
            self._audio_streams[program] = streams

    def _add_boundary(self, offset: int) -> None:
        self.boundaries.append(offset)
        self._audio_streams.clear()

    def _get_part_start(self, pmt_offset: int) -> int:
        """Include the PAT just before a PMT, without which a demuxer ignores that PMT."""
        if self._pat_offset is not None and pmt_offset - self._pat_offset <= _CONTEXT_BYTES:
            return self._pat_offset
        return pmt_offset

    def _is_aligned(self, index: int) -> bool:
        """Return whether the packets before `index`, or those after it, start with sync bytes."""
        return any(
            self._buffer[start : start + _CONFIRMING_PACKETS * stride : stride]
            == b"\x47" * _CONFIRMING_PACKETS
            for stride in _PACKET_STRIDES
            for start in (index - _CONFIRMING_PACKETS * stride, index + stride)
            if start >= 0
        )


@functools.lru_cache(maxsize=1024)  # A stream repeats its tables many times a second.
def _parse_section(payload: bytes) -> bytes | None:
    """Return the valid, current section that starts in `payload`, without its CRC.

    Of a section that continues in another packet, return the unverified part in this one.
    """
    section = payload[1 + payload[0] :] if payload else b""
    if len(section) < 12 or section[1] & 0xFC != 0xB0 or section[5] & 0xC1 != 0xC1 or section[6]:
        return None
    size = 3 + (int.from_bytes(section[1:3]) & 0xFFF)
    if size > len(section):
        return section
    is_valid = compute_crc(section[:size], 0xFFFF_FFFF) == 0
    return section[: size - 4] if is_valid and size >= 12 else None


def _list_audio_streams(pmt: bytes) -> list[bytes]:
    """Return the stream type and the PID, three bytes in all, of each audio stream in a PMT."""
    streams, index = [], 12 + (int.from_bytes(pmt[10:12]) & 0xFFF)
    while index + 5 <= len(pmt):
        if pmt[index] in _AUDIO_STREAM_TYPES:
            streams.append(pmt[index : index + 3])
        index += 5 + (int.from_bytes(pmt[index + 3 : index + 5]) & 0xFFF)
    return streams
