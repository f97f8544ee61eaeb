"""Recognises intact mono 16-bit WAV files, whose samples can be read without FFmpeg."""

import io
import wave
from typing import BinaryIO

from earmark.api import limits
from earmark.api.audio import PcmFormat


def seek_to_samples(file: BinaryIO) -> PcmFormat | None:
    """Return the format if the rest of `file` is now exactly its samples, and otherwise None.

    Opening a container in FFmpeg takes longer than reading a clip. Files with more channels
    still go to FFmpeg, because they may hold DTS or AC-3 under a PCM header.
    """
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if file.read(8) != b"RIFF" + ((file_size - 8) % 2**32).to_bytes(4, "little"):
        return None
    file.seek(0)
    try:
        with wave.open(file, "rb") as reader:
            header = reader.getparams()
    except (wave.Error, EOFError, RuntimeError):  # RuntimeError: a chunk overruns the file.
        return None
    is_supported = (
        (header.nchannels, header.sampwidth) == (1, 2)
        and limits.MIN_SAMPLE_RATE <= header.framerate <= limits.MAX_SAMPLE_RATE
        and file.tell() + 2 * header.nframes == file_size
    )
    return PcmFormat(header.framerate) if is_supported else None
