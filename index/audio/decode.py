"""Decodes an `Audio` into mono float32 chunks at the analysis rate."""

import contextlib
import io
from collections.abc import Iterator
from typing import BinaryIO, cast

import numpy as np

from earmark.api.audio import Audio, LiveAudio
from earmark.api.cancellation import raise_if_cancelled
from earmark.api.errors import InvalidInputError
from earmark.index.audio import wav
from earmark.index.audio.errors import check_duration
from earmark.index.audio.pcm import Samples as Samples
from earmark.index.audio.pcm import convert_to_float, get_frame_bytes, read_pcm
from earmark.index.audio.pipe import Pipe

_PCM_CHUNK_SAMPLES = 1 << 17
_OPPOSITE_PHASE_CORRELATION = -0.5
# Float files scaled like 32-bit integers exist; past this, powers overflow float32.
_MAX_AMPLITUDE = 2.0**32


class Decoder:
    """Iterates once over chunks of shape `(samples,)`, at the times that a player would show.

    `channel` 0 is the mix of the default track. Other channels count from 1 across all tracks, and
    have equal lengths. A live stream that is resampled comes `live_samples` at a time.

    Attributes:
        sample_count: The number of samples yielded so far.
        channels: The highest channel count so far.
        decode_errors: A message for each type of lost or unread audio so far.
    """

    def __init__(
        self,
        audio: Audio | LiveAudio,
        sample_rate: int,
        channel: int = 0,
        *,
        live_samples: int = 1024,
    ) -> None:
        self._live_samples = live_samples
        self._audio, self._sample_rate, self._channel = audio, sample_rate, channel
        self._pipe: Pipe | None = None
        self._covariance = np.zeros((0, 0))
        self.sample_count = self.channels = 0
        self.decode_errors: list[str] = []

    @property
    def may_block(self) -> bool:
        """Whether the next chunk might not have arrived yet."""
        return self._pipe is not None and self._pipe.is_buffer_low

    def __iter__(self) -> Iterator[Samples]:
        with self._open_file() as file:
            decoded = self._read_channels(file)
            for channels in self._pipe.synchronise_decoding(decoded) if self._pipe else decoded:
                raise_if_cancelled()
                if not -_MAX_AMPLITUDE <= channels.min() <= channels.max() <= _MAX_AMPLITUDE:
                    raise InvalidInputError("the audio holds NaN, infinite or out-of-range samples")
                self.sample_count += channels.shape[1]
                self.channels = max(self.channels, len(channels))
                if not self._pipe:
                    check_duration(self.sample_count / self._sample_rate)
                if not self._channel:
                    yield self._downmix(channels)
                elif self._channel <= len(channels):
                    yield channels[self._channel - 1]
                else:  # The file has fewer channels in this part.
                    yield np.zeros_like(channels[0])
        if not self.sample_count:
            raise InvalidInputError("; ".join(["the audio holds no samples", *self.decode_errors]))

    def _open_file(self) -> contextlib.AbstractContextManager[BinaryIO]:
        audio, pcm = self._audio, self._audio.pcm
        if pcm:
            pcm.check()
        if isinstance(audio, LiveAudio):
            self._pipe = Pipe(audio.chunks)
            return contextlib.nullcontext(cast(BinaryIO, self._pipe))
        if not (size := audio.size()):
            raise InvalidInputError("the audio is empty (0 bytes)")
        if pcm and size % (frame_bytes := get_frame_bytes(pcm)):
            raise InvalidInputError(
                f"the PCM ends inside a sample: {pcm.channels}-channel {pcm.encoding}"
                f" comes in multiples of {frame_bytes} bytes"
            )
        return audio.open()

    def _read_channels(self, file: BinaryIO) -> Iterator[Samples]:
        """Return chunks of shape `(channels, samples)`."""
        pcm = self._audio.pcm or (None if self._pipe else wav.seek_to_samples(file))
        if pcm and not self._pipe:
            start_offset = file.tell()
            size = file.seek(0, io.SEEK_END) - file.seek(start_offset)
            check_duration(size / get_frame_bytes(pcm) / pcm.sample_rate)
        if pcm and pcm.sample_rate == self._sample_rate:
            return map(convert_to_float, read_pcm(file, pcm, _PCM_CHUNK_SAMPLES))
        from earmark.index.audio import demuxing, frames  # The case above needs no PyAV.

        chunk_samples = self._live_samples if self._pipe else frames.CHUNK_SAMPLES
        if pcm is None:
            reader = demuxing.ContainerReader(
                self._sample_rate, chunk_samples, self._channel, self.decode_errors
            )
            return reader.read_chunks(file, self._audio.filename)
        chunks = read_pcm(file, pcm, frames.CHUNK_SAMPLES)
        pcm_frames = frames.wrap_pcm_frames(chunks, pcm.sample_rate)
        return frames.resample_frames(pcm_frames, self._sample_rate, chunk_samples)

    def _downmix(self, channels: Samples) -> Samples:
        """Average the channels, first inverting any that would cancel the loudest."""
        channel_count = len(channels)
        if channel_count == 1:
            return channels.reshape(-1)
        if len(self._covariance) != channel_count:
            self._covariance = np.zeros((channel_count, channel_count))
        centred = channels - channels.mean(axis=1, keepdims=True)
        self._covariance += np.einsum("at,bt->ab", centred, centred)
        power = self._covariance.diagonal()
        loudest = power.argmax()
        threshold = _OPPOSITE_PHASE_CORRELATION * np.sqrt(power * power[loudest])
        weights = np.where(self._covariance[loudest] < threshold, -1, 1) / channel_count
        mono: Samples = np.einsum("a,at->t", weights.astype(np.float32), channels)
        return mono
