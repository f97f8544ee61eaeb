"""Decodes the packets of one audio track."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import av
from av.container import InputContainer

from earmark.api import limits
from earmark.api.cancellation import raise_if_cancelled
from earmark.index.audio import containers
from earmark.index.audio.errors import check_duration, record_decode_error
from earmark.index.audio.frames import create_silence
from earmark.index.audio.parts import Part
from earmark.index.audio.timeline import Timeline

# Formats that store timestamps. Elsewhere FFmpeg estimates them, and false gaps appear.
_TIMESTAMPED_FORMATS = {
    "asf",
    "flac",
    "flv",
    "matroska",
    "mov",
    "mpeg",
    "mpegts",
    "nut",
    "ogg",
    "wtv",
}
# In these, timestamps are an encoder's clock, which a change of source sets to any value.
_BROADCAST_FORMATS = {"mpeg", "mpegts"}
_MAX_BROADCAST_GAP_SECONDS = 3600
_MAX_PADDING_SECONDS = 0.5


class TrackDecoder:
    """Decodes one track of one part, and passes its frames through the track's `Timeline`.

    Attributes:
        has_corrupt_start: Whether the first audio was lost, so that time 0 is timestamp 0.
    """

    def __init__(
        self,
        part: Part,
        container: InputContainer,
        track: av.AudioStream,
        timeline: Timeline,
        decode_errors: list[str],
    ) -> None:
        self.stream_index, self.awaits_first_frame = track.index, True
        self.has_corrupt_start = False
        self._track, self._timeline, self._decode_errors = track, timeline, decode_errors
        self._decoded_bytes = self._lost_bytes = 0
        self._start_decoded_seconds = timeline.decoded_seconds
        self._start_seconds, self._declared_seconds = timeline.duration_seconds, 0.0
        format_name = containers.get_format_name(container)
        self._has_timestamps = format_name in _TIMESTAMPED_FORMATS
        self._awaits_first_flac_packet = format_name == "flac" and part.seekable()
        if part.seekable():
            check_duration(self._start_seconds + containers.get_min_file_seconds(container, track))
            self._declared_seconds = containers.get_track_seconds(container, track)
        if format_name in _BROADCAST_FORMATS:  # Its time base continues from the previous part.
            timeline.max_gap_seconds = _MAX_BROADCAST_GAP_SECONDS
        else:
            timeline.origin_seconds = None
            timeline.max_gap_seconds = limits.MAX_AUDIO_HOURS * 3600
        if format_name == "matroska" and container.duration_estimation_method == "stream":
            end_time = (container.duration or 0) + max(0, container.start_time or 0)
            timeline.max_timestamp_seconds = end_time / av.time_base or math.inf
        # The first timestamp of each other stream. The earliest is time 0 in a player.
        self._start_timestamps = {
            stream.index: math.inf
            if stream.start_time is None
            else containers.convert_to_seconds(stream.start_time, stream)
            for stream in containers.list_synchronised_streams(container, track)
        }

    def observe_packet(self, packet: av.Packet[Any]) -> None:
        """Find time 0 from a packet of any stream, up to this track's first frame."""
        if self._awaits_first_flac_packet and packet.stream_index == self.stream_index:
            self._awaits_first_flac_packet = False
            # A file that was cut without re-encoding starts at an intact frame after frame 0.
            if packet.pts and not re.match(rb"\xff[\xf8\xf9]..[^\0]", bytes(packet), re.DOTALL):
                self.has_corrupt_start = True
                record_decode_error(self._decode_errors, "some packets can't be decoded")
        if self._start_timestamps.get(packet.stream_index) == math.inf and packet.pts is not None:
            self._start_timestamps[packet.stream_index] = float(
                packet.pts * (packet.time_base or 0)
            )

    def decode_packet(self, packet: av.Packet[Any]) -> Iterable[av.AudioFrame]:
        """Return the frames that are ready, with silence in place of lost audio."""
        try:
            frames = self._track.decode(packet)
        except av.FFmpegError:
            raise_if_cancelled()
            self._record_lost_packet(packet)
            return ()
        if len(frames) == 1 and not (self.awaits_first_frame or self._lost_bytes):
            self._decoded_bytes += packet.size
            frame = frames[0]
            return self._timeline.push(frame, frame.time if self._has_timestamps else None)
        return self._push_frames(frames, packet.size)

    def finish(self) -> Iterator[av.AudioFrame]:
        """Yield the remaining frames, and compare the duration with the header's."""
        yield from self._timeline.flush()
        seconds = self._timeline.duration_seconds - self._start_seconds
        if seconds < self._declared_seconds - _MAX_PADDING_SECONDS:
            record_decode_error(
                self._decode_errors,
                f"the file holds {seconds:.1f} s of the {self._declared_seconds:.1f} s"
                " in its header",
            )

    def _set_origin(self, timestamp: float | None) -> None:
        self.awaits_first_frame = False
        if timestamp is not None and self._timeline.origin_seconds is None:
            earliest = min(
                [0 if self.has_corrupt_start else timestamp, *self._start_timestamps.values()]
            )
            self._timeline.origin_seconds = earliest - self._start_seconds

    def _record_lost_packet(self, packet: av.Packet[Any]) -> None:
        if bytes(packet).startswith((b"ID3", b"TAG", b"APETAGEX")):  # Between concatenated files.
            return
        record_decode_error(self._decode_errors, "some packets can't be decoded")
        if not self._has_timestamps:
            self._lost_bytes += packet.size

    def _push_frames(
        self, frames: list[av.AudioFrame], packet_bytes: int
    ) -> Iterator[av.AudioFrame]:
        for frame in frames:
            if self._lost_bytes and self._decoded_bytes:
                yield from self._replace_lost_bytes(frame)
            self._lost_bytes = 0
            timestamp = frame.time if self._has_timestamps or self.awaits_first_frame else None
            if self.awaits_first_frame:
                self._set_origin(timestamp)
            yield from self._timeline.push(frame, timestamp)
        self._decoded_bytes += packet_bytes

    def _replace_lost_bytes(self, next_frame: av.AudioFrame) -> Iterator[av.AudioFrame]:
        """Yield silence as long as the undecodable packets would be at the mean bit rate."""
        seconds = self._timeline.decoded_seconds - self._start_decoded_seconds
        sample_count = round(
            seconds * next_frame.sample_rate * self._lost_bytes / self._decoded_bytes
        )
        self._decoded_bytes += self._lost_bytes
        for frame in create_silence(next_frame, sample_count, next_frame.sample_rate):
            yield from self._timeline.push(frame, None)
