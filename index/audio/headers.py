"""Compares the size that a file's header declares with its actual size, which FFmpeg does not."""

import io
import re
import struct
from typing import Literal

from earmark.index.audio.errors import record_decode_error
from earmark.index.audio.parts import FilePart

HEADER_BYTES = 64

# A writer that can't seek back leaves a placeholder of about 2 or 4 GiB, or of 2**63 bytes.
_UNKNOWN_32_BIT_SIZES = range(0x7F00_0000, 0x8100_0000), range(0xFF00_0000, 1 << 32)
_MAX_64_BIT_SIZE = 1 << 62
# Writers differ in whether a size includes the header, and in padding.
_SIZE_TOLERANCE_BYTES = 64
_TRAILER_BYTES = 1024
_EBML_MAGIC = b"\x1a\x45\xdf\xa3"
_ASF_MAGIC = bytes.fromhex("3026b2758e66cf11")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def is_mono_wav(header: bytes) -> bool:
    """Return whether a RIFF header is that of a WAV file whose first chunk declares one channel."""
    return bool(re.match(rb"RIFF.{4}WAVEfmt .{6}\x01\0", header, re.DOTALL))


def has_stale_size(file: FilePart, header: bytes, decode_errors: list[str]) -> bool:
    """Return whether a recorder wrote more samples after its last update of the WAV header."""
    size = int.from_bytes(header[4:8] if header.startswith(b"RIFF") else header[20:28], "little")
    trailer = _read_at(file, 8 + size, _TRAILER_BYTES)
    is_stale = len(trailer) > 4 and not re.match(rb"\0?(ID3|id3|TAG|APET|LIST)", trailer)
    if is_stale and size > _TRAILER_BYTES and len(trailer) == _TRAILER_BYTES:
        record_decode_error(
            decode_errors, "the header's length is too short, so the file was read to its end"
        )
    return is_stale


def check_size(file: FilePart, header: bytes, decode_errors: list[str]) -> None:
    """Record a decode error if `file` is shorter than its header declares."""
    actual_bytes = file.seek(0, io.SEEK_END)
    declared_bytes = _get_declared_bytes(file, header)
    tolerance_bytes = 0 if header.startswith(_EBML_MAGIC) else _SIZE_TOLERANCE_BYTES
    if actual_bytes + tolerance_bytes < declared_bytes < _MAX_64_BIT_SIZE:
        record_decode_error(
            decode_errors,
            f"the file is truncated: it has {actual_bytes} of the {declared_bytes} bytes"
            " in its header",
        )


def _get_declared_bytes(file: FilePart, header: bytes) -> int:
    """Return the file size that the header declares, or 0 if it declares none."""
    match header[:4]:
        case b"RIFF":
            return 8 + _parse_32_bit_size(header[4:8], "little")
        case b"RIFX" | b"FORM":
            return 8 + _parse_32_bit_size(header[4:8], "big")
        case b"RF64" | b"BW64":
            return 8 + int.from_bytes(header[20:28], "little")
        case b"riff":  # W64.
            return int.from_bytes(header[16:24], "little")
        case b".snd":  # AU: the offset of the samples, and their size.
            return int.from_bytes(header[4:8]) + _parse_32_bit_size(header[8:12], "big")
        case b"DSD ":  # DSF.
            return int.from_bytes(header[12:20], "little")
        case b"FRM8":  # DFF.
            return 12 + int.from_bytes(header[4:12])
        case b"caff":
            return _get_caf_bytes(file)
        case b"FLV\1":
            field = re.search(rb"\0\x08filesize\0(.{8})", _read_at(file, 0, 4096), re.DOTALL)
            size: float = struct.unpack(">d", field[1])[0] if field else 0
            return int(size) if 0 < size < _MAX_64_BIT_SIZE else 0
        case b"NIST":
            return _get_sphere_bytes(file)
    if header.startswith(b"Creative Voice File"):
        return _get_voc_bytes(file, int.from_bytes(header[20:22], "little"))
    if header.startswith(_ASF_MAGIC):
        return _get_asf_bytes(file)
    return _get_matroska_bytes(file) if header.startswith(_EBML_MAGIC) else 0


def _parse_32_bit_size(field: bytes, byte_order: Literal["little", "big"]) -> int:
    size = int.from_bytes(field, byte_order)
    return 0 if any(size in placeholders for placeholders in _UNKNOWN_32_BIT_SIZES) else size


def _read_at(file: FilePart, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _get_sphere_bytes(file: FilePart) -> int:
    """Multiply the counts in a NIST SPHERE header. Compressed samples have no declared size."""
    text = _read_at(file, 0, 1024)
    counts = dict(re.findall(rb"(\w+) -i (\d{1,18})\n", text))
    if b"embedded" in text:
        return 0
    sample_bytes = int(counts.get(b"sample_n_bytes", 1)) * int(counts.get(b"channel_count", 1))
    return len(text) + int(counts.get(b"sample_count", 0)) * sample_bytes


def _get_asf_bytes(file: FilePart) -> int:
    """Read the size in the File Properties object, which is invalid with the broadcast flag."""
    properties = _read_at(file, 0, 1 << 16).partition(_ASF_FILE_PROPERTIES)[2]
    is_broadcast = int.from_bytes(properties[72:76], "little") & 1
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")


def _get_caf_bytes(file: FilePart) -> int:
    """Return the end of the data chunk. Each chunk has a type and a size, which may be -1."""
    offset = 8
    while len(chunk := _read_at(file, offset, 12)) == 12 and chunk[:4].isalpha():
        offset += 12 + int.from_bytes(chunk[4:])
        if chunk.startswith(b"data"):
            return offset
    return 0


def _get_voc_bytes(file: FilePart, offset: int) -> int:
    """Return the end of the last block. Each has a type, which is 0 at the end, and a size."""
    while len(block := _read_at(file, offset, 4)) == 4 and 1 <= block[0] <= 9:
        offset += 4 + int.from_bytes(block[1:], "little")
    return offset


def _get_matroska_bytes(file: FilePart) -> int:
    """Return the end of the last EBML element. Live muxers write parents of unknown size."""
    offset = 0
    while element := _read_at(file, offset, 12):
        id_bytes = 9 - element[0].bit_length()
        size_bytes = 9 - element[id_bytes].bit_length() if id_bytes < len(element) else 1
        if id_bytes > 4 or size_bytes > 8:
            return 0
        unknown_size = (1 << 7 * size_bytes) - 1
        size = int.from_bytes(element[id_bytes : id_bytes + size_bytes]) & unknown_size
        offset += id_bytes + size_bytes + (0 if size == unknown_size else size)
        if element.startswith(b"\x18\x53\x80\x67") and size != unknown_size:  # The whole Segment.
            break
    return offset
