"""Decodes a span of a file, for listening or plotting."""

import io
import wave

import numpy as np

from earmark.api.audio import Audio
from earmark.api.errors import InvalidInputError
from earmark.index.audio.decode import Decoder, Samples

_LISTENING_SAMPLE_RATE = 32_000


def read_excerpt(
    audio: Audio, start_seconds: float, end_seconds: float, sample_rate: int, channel: int = 0
) -> Samples:
    """Return the mono samples of a span, cut to the file's length. Channel 0 is the mix."""
    start_sample, end_sample = round(start_seconds * sample_rate), round(end_seconds * sample_rate)
    parts, decoder = [np.zeros(0, np.float32)], Decoder(audio, sample_rate, channel)
    for chunk in decoder:
        first_sample = decoder.sample_count - len(chunk)
        if decoder.sample_count > start_sample:
            parts.append(chunk[max(0, start_sample - first_sample) : end_sample - first_sample])
        if decoder.sample_count >= end_sample:
            break
    return np.concatenate(parts)


def encode_excerpt(
    audio: Audio, start_seconds: float, end_seconds: float, channel: int | None
) -> bytes:
    """Return a span as a mono 16-bit WAV file."""
    samples = read_excerpt(audio, start_seconds, end_seconds, _LISTENING_SAMPLE_RATE, channel or 0)
    if not len(samples):
        raise InvalidInputError(f"the recording has no audio from {start_seconds} s")
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, _LISTENING_SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return content.getvalue()
