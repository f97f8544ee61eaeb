"""Reads headerless, interleaved samples."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from earmark.api.audio import PcmFormat

Samples = NDArray[np.float32]
type RawSamples = NDArray[Any]  # int16 or float32.


def _get_sample_type(pcm: PcmFormat) -> np.dtype[np.int16 | np.float32]:
    """Return the dtype of one sample of one channel."""
    return np.dtype("<i2" if pcm.encoding == "s16le" else "<f4")


def get_frame_bytes(pcm: PcmFormat) -> int:
    """Return the size of one sample of every channel."""
    return _get_sample_type(pcm).itemsize * pcm.channels


def read_pcm(file: BinaryIO, pcm: PcmFormat, chunk_samples: int) -> Iterator[RawSamples]:
    """Yield `(channels, samples)` views of the interleaved bytes."""
    dtype, remainder = _get_sample_type(pcm), b""
    frame_bytes = get_frame_bytes(pcm)
    while new_data := file.read(chunk_samples * frame_bytes):
        data = remainder + new_data
        frame_count = len(data) // frame_bytes
        remainder = data[frame_count * frame_bytes :]
        if frame_count:
            yield np.frombuffer(data, dtype, frame_count * pcm.channels).reshape(frame_count, -1).T


def convert_to_float(samples: RawSamples) -> Samples:
    """Return a C-contiguous copy with a full scale of 1."""
    scale = 2**-15 if samples.dtype.kind == "i" else 1
    converted: Samples = np.multiply(samples, scale, dtype=np.float32, order="C")
    return converted
