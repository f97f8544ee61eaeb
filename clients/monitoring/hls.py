"""Follows an HLS playlist, and decodes and dates its segments."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urljoin

import m3u8
import tenacity

from earmark.clients.monitoring.blocks import (
    SAMPLE_RATE,
    Block,
    Interruption,
    Samples,
    StreamError,
)
from earmark.clients.monitoring.decoding import DecoderPool
from earmark.clients.monitoring.http_client import TIMEOUT_SECONDS, HttpClient, join_chunks

MAX_PLAYLIST_BYTES = 16 << 20
_MAX_SEGMENT_BYTES = 64 << 20
_POLL_SECONDS = 0.5
# EXT-X-PROGRAM-DATE-TIME is ignored if it is this far from the local clock, as in a wrong zone.
_MAX_CLOCK_ERROR_SECONDS = 600
# A segment that appears later than this may follow a gap. The next segment confirms it.
_MAX_DELAY_SECONDS = 4.0
_MAX_TIME_ERROR_SECONDS = 1.0
_ORIGIN_WINDOW_SEGMENTS = 10


class _Segment(NamedTuple):
    sequence: int
    duration_seconds: float
    program_time: float | None  # From EXT-X-PROGRAM-DATE-TIME, in seconds since the epoch.
    is_discontinuity: bool
    is_encrypted: bool
    # The URL and byte range of the initialisation section, if any, and of the media.
    resources: list[tuple[str, range | None]]


class _Playlist(NamedTuple):
    segments: list[_Segment]
    target_seconds: float
    has_ended: bool
    variant_url: str | None  # In a multivariant playlist: the cheapest source of the audio.


def parse_playlist(content: bytes, url: str) -> _Playlist:
    """Parse a playlist that came from `url`. Nothing that it names is opened."""
    try:
        playlist = m3u8.loads(content.decode("utf-8-sig", "replace"))
        target_seconds = min(max(float(playlist.target_duration or 1), 1), 60)
        variant_url = urljoin(url, _select_variant(playlist)) if playlist.is_variant else None
        return _Playlist(
            [*_convert_segments(playlist, url)], target_seconds, playlist.is_endlist, variant_url
        )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise StreamError("undecodable", "the HLS playlist is malformed") from error


def _select_variant(playlist: Any) -> str:
    variant = min(playlist.playlists, key=lambda entry: entry.stream_info.bandwidth or 0)
    renditions = [media for media in variant.media if media.type == "AUDIO"]
    rendition = max(renditions, key=lambda media: media.default == "YES", default=variant)
    return str(rendition.uri or variant.uri)


def _convert_segments(playlist: Any, url: str) -> Iterator[_Segment]:
    next_offset = 0
    for sequence, segment in enumerate(playlist.segments, playlist.media_sequence or 0):
        if segment.uri is None:  # In low-latency HLS, a segment of which only parts exist.
            continue
        if not 0 <= segment.duration < math.inf:
            raise ValueError(f"invalid duration: {segment.duration}")
        byte_range = _parse_byte_range(segment.byterange, next_offset)
        next_offset = byte_range.stop if byte_range else 0
        resources = [(urljoin(url, segment.uri), byte_range)]
        if section := segment.init_section:
            resources.insert(0, (urljoin(url, section.uri), _parse_byte_range(section.byterange)))
        program_time = segment.current_program_date_time
        yield _Segment(
            sequence,
            segment.duration,
            program_time and program_time.timestamp(),
            segment.discontinuity,
            segment.key is not None and segment.key.method != "NONE",
            resources,
        )


def _parse_byte_range(text: str | None, default_offset: int = 0) -> range | None:
    if not text:
        return None
    length, _, offset = text.partition("@")
    start = int(offset or default_offset)
    return range(start, start + int(length))


class HlsReader:
    """Reads a media playlist until it ends, fails or stalls.

    A segment's time is its EXT-X-PROGRAM-DATE-TIME. Without one, the newest segment is taken to
    have ended when it appeared in the playlist, so the first blocks wait for one to appear.
    """

    def __init__(
        self,
        http: HttpClient,
        decoders: DecoderPool,
        url: str,
        stop_event: threading.Event,
        on_interruption: Callable[[Interruption], None],
    ) -> None:
        self._http, self._url, self._stop_event = http, url, stop_event
        self._decoders, self._on_interruption = decoders, on_interruption
        # The media clock is the sum of the segments' durations. Its origin is a wall-clock time.
        self._media_seconds = 0.0
        self._origins = deque[float](maxlen=_ORIGIN_WINDOW_SEGMENTS)
        self._late_origins: list[float] = []  # Estimates that await confirmation.
        self._pending: list[tuple[_Segment, float, Samples | Interruption]] = []
        self._previous_end_time = -math.inf

    def read_blocks(self, playlist: _Playlist, since_time: float) -> Iterator[Block]:
        """Yield the audio from `since_time` on. A playlist that has ended is read as a file."""
        if playlist.has_ended:
            self._origins.append(time.time())
            for segment in playlist.segments:
                self._enqueue([segment._replace(program_time=None)])
                yield from self._release_pending()
            return
        try:
            yield from self._follow(playlist, since_time)
        except StreamError:
            yield from self._release_if_dated()
            raise
        yield from self._release_pending()

    def _follow(self, playlist: _Playlist, since_time: float) -> Iterator[Block]:
        update_time = time.time()
        segments = _select_recent(playlist, update_time, since_time)
        next_sequence = None
        while not self._stop_event.is_set():
            if segments:
                if next_sequence not in (None, segments[0].sequence):
                    yield from self._release_if_dated()
                    self._on_interruption(Interruption("stalled", "segments expired unread"))
                    self._origins.clear()
                    self._late_origins.clear()
                self._enqueue(segments)
                next_sequence = segments[-1].sequence + 1
                is_dated = self._update_origin(update_time - self._media_seconds, segments)
                if is_dated or segments[-1].program_time is not None:
                    yield from self._release_pending()
            if playlist.has_ended:
                return
            playlist, update_time = self._wait_for_update(playlist, update_time, next_sequence)
            segments = [
                segment
                for segment in _discard_wrong_times(playlist, update_time)
                if segment.sequence >= (next_sequence or 0)
            ]

    def _wait_for_update(
        self, playlist: _Playlist, update_time: float, next_sequence: int | None
    ) -> tuple[_Playlist, float]:
        """Poll until there is a segment from `next_sequence` on. Return when it was seen."""
        timeout_seconds = max(TIMEOUT_SECONDS, 3 * playlist.target_seconds)
        deadline, delay_seconds = time.monotonic() + timeout_seconds, _POLL_SECONDS
        if self._origins and playlist.segments:  # No segment is due before then.
            due_time = update_time + playlist.segments[-1].duration_seconds - 2 * _POLL_SECONDS
            delay_seconds = max(delay_seconds, min(due_time - time.time(), playlist.target_seconds))
        while not self._stop_event.wait(delay_seconds):
            playlist = parse_playlist(self._fetch(self._url, None, MAX_PLAYLIST_BYTES), self._url)
            end_sequence = playlist.segments[-1].sequence + 1 if playlist.segments else 0
            if playlist.has_ended or end_sequence > (next_sequence or 0):
                break
            if playlist.segments and end_sequence + len(playlist.segments) < (next_sequence or 0):
                raise StreamError("disconnected", "the playlist's media sequence restarted")
            if time.monotonic() > deadline:
                raise StreamError("stalled", f"no new segment for {timeout_seconds:.0f} s")
            delay_seconds = _POLL_SECONDS
        return playlist, time.time()

    def _update_origin(self, origin: float, segments: list[_Segment]) -> bool:
        """Take an estimate, which can only be too late. Return whether the origin is known."""
        has_discontinuity = any(segment.is_discontinuity for segment in segments)
        tolerance = _MAX_TIME_ERROR_SECONDS if has_discontinuity else _MAX_DELAY_SECONDS
        if origin > min(self._origins, default=-math.inf) + tolerance:
            if self._origins:
                self._on_interruption(Interruption("stalled", "no new segment appeared"))
            self._late_origins.append(origin)
            # Several segments at once are a playlist catching up, which says little about time.
            if len(self._late_origins) < (2 if len(segments) == 1 else 3):
                return False
            origin = min(self._late_origins)
            self._origins.clear()
        self._late_origins.clear()
        self._origins.append(origin)
        return True

    def _release_if_dated(self) -> Iterator[Block]:
        """Discard the segments of a playlist that has never advanced: their age is unknown."""
        if not self._origins and len(self._late_origins) < 2:
            self._pending.clear()
        yield from self._release_pending()

    def _enqueue(self, segments: list[_Segment]) -> None:
        for segment in itertools.takewhile(lambda _: not self._stop_event.is_set(), segments):
            try:
                result: Samples | Interruption = self._decode(segment)
            except StreamError as error:
                result = error.interruption
            self._pending.append((segment, self._media_seconds, result))
            self._media_seconds += _get_duration(segment, result)

    def _release_pending(self) -> Iterator[Block]:
        pending, self._pending = self._pending, []
        origin = min(self._late_origins or self._origins, default=0)
        for segment, media_seconds, result in pending:
            if isinstance(result, Interruption):
                self._on_interruption(result)
                self._previous_end_time = -math.inf
                continue
            start_time = segment.program_time or origin + media_seconds
            is_continuous = start_time < self._previous_end_time + _MAX_TIME_ERROR_SECONDS
            yield (block := Block(result, start_time, is_continuous))
            self._previous_end_time = block.end_time

    def _decode(self, segment: _Segment) -> Samples:
        if segment.is_encrypted:
            raise StreamError("undecodable", "the HLS stream is encrypted")
        content = b"".join(self._fetch(url, byte_range) for url, byte_range in segment.resources)
        return self._decoders.decode_segment(content)

    @tenacity.retry(
        retry=tenacity.retry_if_exception(
            lambda error: (
                isinstance(error, StreamError) and error.interruption.cause == "disconnected"
            )
        ),
        stop=tenacity.stop_after_attempt(3),
        wait=tenacity.wait_exponential(0.25),
        reraise=True,
    )
    def _fetch(
        self, url: str, byte_range: range | None, max_bytes: int = _MAX_SEGMENT_BYTES
    ) -> bytes:
        headers = {"Range": f"bytes={byte_range[0]}-{byte_range[-1]}"} if byte_range else None
        with self._http.open(url, headers) as response:
            content = join_chunks(self._http.iter_body(response), max_bytes)
        if byte_range and response.status_code != 206:  # The server ignores ranges.
            return content[byte_range.start : byte_range.stop]
        return content


def _get_duration(segment: _Segment, result: Samples | Interruption) -> float:
    """Prefer the decoded duration to an EXTINF that has been rounded to whole seconds."""
    if not isinstance(result, Interruption) and float(segment.duration_seconds).is_integer():
        decoded_seconds = len(result) / SAMPLE_RATE
        if abs(decoded_seconds - segment.duration_seconds) < 1:
            return decoded_seconds
    return segment.duration_seconds


def _discard_wrong_times(playlist: _Playlist, now: float) -> list[_Segment]:
    newest_time = playlist.segments[-1].program_time if playlist.segments else None
    if newest_time is not None and abs(newest_time - now) < _MAX_CLOCK_ERROR_SECONDS:
        return playlist.segments
    return [segment._replace(program_time=None) for segment in playlist.segments]


def _select_recent(playlist: _Playlist, now: float, since_time: float) -> list[_Segment]:
    """Select the segments that may end after `since_time`, and at least the newest."""
    segments = _discard_wrong_times(playlist, now)
    end_time, first_index = now, len(segments)
    while first_index and (end_time > since_time or first_index == len(segments)):
        first_index -= 1
        segment = segments[first_index]
        end_time = segment.program_time or end_time - segment.duration_seconds
    return segments[first_index:]
