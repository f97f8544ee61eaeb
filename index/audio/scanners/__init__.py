"""Finds the byte offsets at which a stream's header, codec or transport stream PIDs change.

FFmpeg's demuxers, as PyAV exposes them, follow none of these changes, so each part between two
boundaries is opened as its own container.
"""

from earmark.index.audio.scanners.base import Scanner
from earmark.index.audio.scanners.concatenation import ConcatenationScanner
from earmark.index.audio.scanners.elementary import FrameScanner
from earmark.index.audio.scanners.transport import TransportStreamScanner


def create_scanner(format_name: str, decode_errors: list[str], *, is_live: bool) -> Scanner | None:
    """Return a scanner for an FFmpeg demuxer's format, or None if the format has only one part."""
    if format_name == "mpegts":
        return TransportStreamScanner(decode_errors)
    if format_name in ("aac", "ac3", "eac3", "loas", "mp3", "ogg"):
        return FrameScanner(decode_errors)
    # A WAV file's size already shows whether more follows it.
    if format_name in ("flac", "flv", "matroska") or (is_live and format_name == "wav"):
        return ConcatenationScanner(format_name, decode_errors)
    return None
