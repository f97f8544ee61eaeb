"""Decodes the tracks of a file or a live stream, part by part, onto one timeline."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from earmark.api.audio import PcmFormat
from earmark.api.cancellation import raise_if_cancelled
from earmark.api.errors import InvalidInputError
from earmark.index.audio import containers
from earmark.index.audio.errors import SKIPPED_TRACKS_NOTE, record_decode_error
from earmark.index.audio.frames import CHUNK_SAMPLES, resample_frames
from earmark.index.audio.parts import FilePart, LivePart, Part
from earmark.index.audio.pcm import Samples
from earmark.index.audio.scanners import create_scanner
from earmark.index.audio.timeline import Timeline
from earmark.index.audio.track import TrackDecoder

# More than the rounding of the resampler, so that tracks can always be padded to one length.
_TRACK_PADDING_SAMPLES = 32


class ContainerReader:
    """Yields chunks of shape `(channels, samples)` at `sample_rate`.

    If `channel` is 0, they are the default track's. Otherwise channels are numbered from 1 across
    all tracks, and only the rows of the track that has `channel` are filled.
    """

    def __init__(
        self, sample_rate: int, chunk_samples: int, channel: int, decode_errors: list[str]
    ) -> None:
        self._sample_rate, self._chunk_samples, self._channel = sample_rate, chunk_samples, channel
        self._decode_errors = decode_errors
        self._timelines = defaultdict[int, Timeline](
            functools.partial(Timeline, sample_rate, decode_errors)
        )
        self._discontinuities, self._corrupt_starts = deque[int](), set[int]()
        self._sample_count = 0

    def read_chunks(self, file: BinaryIO, filename: str) -> Iterator[Samples]:
        """Decode `file`. Raise `InvalidInputError` if no part of it can be opened."""
        whole = FilePart(file) if file.seekable() else LivePart(file)
        with containers.open_container(whole, filename, self._decode_errors) as container:
            format_name = containers.get_format_name(container)
            parts = self._split_parts(whole, format_name)
            if parts is None:
                yield from self._read_part(whole, container)
                return
        for part in parts:
            with contextlib.ExitStack() as stack:
                try:
                    container = stack.enter_context(
                        containers.open_container(part, filename, self._decode_errors, format_name)
                    )
                    containers.list_tracks(container)
                except InvalidInputError:
                    if not part.seekable() and not part.start_offset:
                        raise  # A live stream might never have another part.
                    self._record_error("a part of the stream has no audio that can be decoded")
                    continue
                yield from self._read_part(part, container)

    def _record_error(self, message: str) -> None:
        record_decode_error(self._decode_errors, message)

    def _split_parts(self, whole: Part, format_name: str) -> Iterator[Part] | None:
        """Return the parts to open, or None if `whole` is the only one."""
        is_live = not whole.seekable()
        if scanner := create_scanner(format_name, self._decode_errors, is_live=is_live):
            self._discontinuities = scanner.discontinuities
            self._corrupt_starts = scanner.corrupt_starts
            return whole.split(scanner)
        if isinstance(whole, LivePart):
            whole.end_probing()
        return None

    def _read_part(self, part: Part, container: InputContainer) -> Iterator[Samples]:
        tracks = containers.list_tracks(container)
        if not self._channel:
            tracks = [containers.get_default_track(tracks)]
        if len(tracks) < len(all_tracks := container.streams.audio):
            numbers = ", ".join(str(all_tracks.index(track) + 1) for track in tracks)
            self._record_error(f"{SKIPPED_TRACKS_NOTE} {numbers} of {len(all_tracks)} was read")
        # A track whose first packet comes late has an unknown channel count.
        channel_counts = [max(1, track.codec_context.channels) for track in tracks]
        channel_ends = list(itertools.accumulate(channel_counts))
        selected_index = sum(end < self._channel for end in channel_ends[:-1])
        for index in range(len(tracks)):
            self._timelines[index].skip_to(self._sample_count / self._sample_rate)
        decoders = [
            TrackDecoder(part, container, track, self._timelines[index], self._decode_errors)
            for index, track in enumerate(tracks)
        ]
        frames = self._decode_packets(part, container, decoders, decoders[selected_index])
        chunks = resample_frames(frames, self._sample_rate, self._chunk_samples)
        if len(tracks) > 1:
            PcmFormat(self._sample_rate, channel_ends[-1]).check()
            end_row = channel_ends[selected_index]
            rows = range(end_row - channel_counts[selected_index], end_row)
            chunks = self._pad_track(chunks, rows, channel_ends[-1])
        for chunk in chunks:
            self._sample_count += chunk.shape[1]
            yield chunk

    def _pad_track(
        self, chunks: Iterable[Samples], rows: range, row_count: int
    ) -> Iterator[Samples]:
        """Put a track's channels in `rows`, and append silence to the longest track's length."""
        for chunk in chunks:
            padded = np.zeros((row_count, chunk.shape[1]), np.float32)
            padded[rows.start :][: min(len(chunk), len(rows))] = chunk[: len(rows)]
            yield padded
        seconds = max(timeline.duration_seconds for timeline in self._timelines.values())
        end_sample = math.ceil(seconds * self._sample_rate) + _TRACK_PADDING_SAMPLES
        while (missing_samples := end_sample - self._sample_count) > 0:
            yield np.zeros((row_count, min(missing_samples, CHUNK_SAMPLES)), np.float32)

    def _decode_packets(
        self,
        part: Part,
        container: InputContainer,
        decoders: list[TrackDecoder],
        selected: TrackDecoder,
    ) -> Iterator[av.AudioFrame]:
        """Yield the frames of `selected`. The other tracks give only their lengths and errors."""
        decoders_by_stream = {decoder.stream_index: decoder for decoder in decoders}
        unstarted = decoders
        try:
            for packet in container.demux():
                if self._discontinuities and packet.pos is not None:
                    self._mark_discontinuities(part.start_offset + packet.pos)
                if unstarted:
                    unstarted = [decoder for decoder in unstarted if decoder.awaits_first_frame]
                    for decoder in unstarted:
                        decoder.has_corrupt_start |= part.start_offset in self._corrupt_starts
                        decoder.observe_packet(packet)
                if packet.stream_index == selected.stream_index:
                    yield from selected.decode_packet(packet)
                    continue
                raise_if_cancelled()
                if other := decoders_by_stream.get(packet.stream_index):
                    deque(other.decode_packet(packet), maxlen=0)
        except av.FFmpegError:
            self._record_error("the end of the file can't be read")
        except IndexError:  # From PyAV's final flush, if FFmpeg added a stream after opening.
            pass
        for decoder in decoders:
            yield from (frame for frame in decoder.finish() if decoder is selected)

    def _mark_discontinuities(self, packet_offset: int) -> None:
        while self._discontinuities and self._discontinuities[0] <= packet_offset:
            self._discontinuities.popleft()
            for timeline in self._timelines.values():
                timeline.mark_discontinuity()
