"""Finds repeated file headers, as in concatenated files or a stream that reconnected."""

import re

from earmark.index.audio.scanners.base import Scanner

# Format -> (magic number, pattern of the next bytes). Together they don't occur by chance.
_SIGNATURES = {
    "flac": (b"fLaC", rb"[\0\x80]\0\0\x22"),
    "flv": (b"FLV\1", rb"[\1\4\5]\0\0\0\x09"),
    "matroska": (b"\x1a\x45\xdf\xa3", rb"(?:[\x80-\xff]|\x01\0{6}.)\x42[\x82\x86]"),
    "wav": (b"RIFF", rb".{4}WAVE"),
}
_MAX_SIGNATURE_BYTES = 14


class ConcatenationScanner(Scanner):
    """Starts a part at each header of the format after the first."""

    def __init__(self, format_name: str, decode_errors: list[str]) -> None:
        super().__init__(decode_errors)
        self._magic, pattern = _SIGNATURES[format_name]
        self._signature = re.compile(re.escape(self._magic) + pattern, re.DOTALL)
        self._has_header = False

    def _scan(self, *, is_final: bool) -> int:
        buffer, index = self._buffer, -1
        end_index = max(0, len(buffer) - _MAX_SIGNATURE_BYTES)
        while (index := buffer.find(self._magic, index + 1)) >= 0:
            if signature := self._signature.match(buffer, index):
                if self._has_header:
                    self.boundaries.append(self._buffer_offset + index)
                self._has_header, end_index = True, max(end_index, signature.end())
        # Hold back only bytes that may start a signature, so that other reads aren't delayed.
        while end_index < len(buffer) and (
            is_final or not self._magic.startswith(buffer[end_index : end_index + len(self._magic)])
        ):
            end_index += 1
        self.scanned_bytes = self._buffer_offset + end_index
        return end_index
