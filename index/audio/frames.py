"""Creates, trims and resamples PyAV's audio frames."""

import itertools
import operator
from collections.abc import Iterable, Iterator

import av
import numpy as np

from earmark.api.audio import PcmFormat
from earmark.index.audio.pcm import RawSamples, Samples, convert_to_float

CHUNK_SAMPLES = 32768
# At the output rate. Merging more would delay a live stream.
_MIN_MERGED_SAMPLES = 1024

_get_format = operator.attrgetter("sample_rate", "layout", "format.name")


def get_duration_seconds(frame: av.AudioFrame) -> float:
    """Return the duration of a frame's samples."""
    return frame.samples / frame.sample_rate


def wrap_pcm_frames(chunks: Iterable[RawSamples], sample_rate: int) -> Iterator[av.AudioFrame]:
    """Wrap chunks of shape `(channels, samples)` as frames."""
    for chunk in chunks:
        interleaved = np.ascontiguousarray(chunk.T).reshape(1, -1)
        sample_format = "s16" if chunk.dtype.kind == "i" else "flt"
        frame = av.AudioFrame.from_ndarray(interleaved, sample_format, f"{len(chunk)} channels")
        frame.sample_rate = sample_rate
        yield frame


def create_silence(
    template: av.AudioFrame, sample_count: int, sample_rate: int
) -> Iterator[av.AudioFrame]:
    """Yield `sample_count` samples of silence, in the sample format and layout of `template`."""
    zero = b"\x80" if template.format.name.startswith("u8") else b"\0"
    for start in range(0, sample_count, CHUNK_SAMPLES):
        frame_samples = min(CHUNK_SAMPLES, sample_count - start)
        frame = av.AudioFrame(template.format, template.layout, frame_samples)
        frame.sample_rate = sample_rate
        for plane in frame.planes:
            plane.update(zero * plane.buffer_size)
        yield frame


def trim_frame(frame: av.AudioFrame, seconds: float) -> list[av.AudioFrame]:
    """Return the part of `frame` after its first `seconds`: one frame, or none."""
    fifo, frame.pts = av.AudioFifo(), None
    fifo.write(frame)
    fifo.read(max(1, round(seconds * frame.sample_rate)), partial=True)
    return [remainder] if (remainder := fifo.read()) else []


def resample_frames(
    frames: Iterable[av.AudioFrame], output_rate: int, chunk_samples: int
) -> Iterator[Samples]:
    """Yield chunks of shape `(channels, samples)`. The frames' format may change at any frame."""
    for (input_rate, layout, sample_format), run in itertools.groupby(frames, _get_format):
        channels = layout.nb_channels
        PcmFormat(input_rate, channels).check()  # Files have the same limits as raw PCM.
        if input_rate == output_rate and sample_format == "s16":
            for merged in _merge_frames(run, chunk_samples):
                yield convert_to_float(merged.to_ndarray().reshape(-1, channels).T)
            continue
        # By default each filter graph starts a thread for each core, which resampling never uses.
        resampler = av.AudioResampler("flt", rate=output_rate, frame_size=chunk_samples, threads=1)
        min_samples = input_rate * max(chunk_samples // 8, _MIN_MERGED_SAMPLES) // output_rate
        for frame in itertools.chain(_merge_frames(run, min_samples), [None]):
            for chunk in resampler.resample(frame):
                yield np.ascontiguousarray(chunk.to_ndarray().reshape(-1, channels).T, np.float32)


def _merge_frames(frames: Iterable[av.AudioFrame], min_samples: int) -> Iterator[av.AudioFrame]:
    """Concatenate a codec's small frames, for which call overhead equals the resampling time."""
    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        if frame.samples >= min_samples and not fifo.samples:
            yield frame
            continue
        fifo.write(frame)
        if fifo.samples >= min_samples and (merged := fifo.read()):
            yield merged
    if fifo.samples and (merged := fifo.read()):
        yield merged
