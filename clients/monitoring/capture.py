"""Connects to a station, again whenever it fails, and writes its audio to the spool."""

import itertools
import re
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime

import numpy as np
import requests
import tenacity

from earmark.clients.monitoring import hls
from earmark.clients.monitoring.blocks import SAMPLE_RATE, Block, Interruption, StreamError
from earmark.clients.monitoring.decoding import DecoderPool
from earmark.clients.monitoring.http_client import HttpClient, join_chunks
from earmark.clients.monitoring.outages import NOT_RUNNING, Outage, OutageTracker
from earmark.clients.monitoring.progressive import read_progressive_stream
from earmark.clients.monitoring.splicing import TAIL_SAMPLES, splice_block
from earmark.clients.monitoring.spool import Spool

_BACKOFF = tenacity.wait_exponential(0.5, max=8) + tenacity.wait_random(0, 0.5)
# A connection that lasts this long resets the backoff.
_STABLE_SECONDS = 10
_MAX_PLAYLIST_DEPTH = 4
_PLAYLIST_START = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U|\[playlist\]|https?://)", re.IGNORECASE)
_PLAYLIST_ENTRY = re.compile(rb"^(?:\xef\xbb\xbf|File\d+=)?(https?://\S+)", re.I | re.MULTILINE)
_SNIFF_BYTES = 16
# How far back an HLS playlist is read: on the first connection, and to fill a gap.
_INITIAL_BACKLOG_SECONDS, _MAX_BACKLOG_SECONDS = 20, 600
# Less audio than this after a gap is the residue of a stale burst or of corrupt data.
_MIN_FRAGMENT_SAMPLES = 3 * SAMPLE_RATE // 2
# Some stream servers declare a huge Content-Length.
_MAX_FILE_BYTES = 1_000_000_000
# Capture pauses while the spool has this much audio that the matcher hasn't read.
_MAX_UNREAD_SAMPLES = 3600 * SAMPLE_RATE


class Capture:
    """Runs on a station's first thread. Only `interrupt` and `close` are for other threads."""

    def __init__(
        self,
        url: str,
        spool: Spool,
        decoders: DecoderPool,
        *,
        ends_with_file: bool,
        reported_time: datetime | None,
        stop_event: threading.Event,
        get_read_position: Callable[[], int],
        on_outage: Callable[[Outage], None],
        on_warning: Callable[[str], None],
    ) -> None:
        """`reported_time` is the end of the last outage in the log.

        With `ends_with_file`, `run` returns if `url` proves to be a file and not a live stream.
        """
        self._url, self._spool, self._stop_event = url, spool, stop_event
        self._ends_with_file, self._get_read_position = ends_with_file, get_read_position
        self._on_warning, self._http = on_warning, HttpClient(stop_event)
        self._decoders = decoders
        self._lock, self._is_closed = threading.Lock(), False
        self._warning = ""
        self._is_hls = self._is_file = self._has_received_audio = self._is_splicing = False
        start_time = spool.get_time(spool.start_position)
        self._outages = OutageTracker(
            max(start_time, reported_time.timestamp() if reported_time else 0), on_outage
        )
        if not spool.is_new:  # The previous run may have been killed with an outage unreported.
            for block in spool.iter_blocks(spool.start_position):
                self._outages.add_block(block)
            self._outages.record_interruption(NOT_RUNNING)

    def run(self) -> None:
        """Capture until the monitor stops."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda is_stable: not is_stable),
            wait=_BACKOFF,
            sleep=self._wait,
        )
        try:
            while not self._is_finished():
                retrying(self._capture_connection)
        finally:
            self._http.close()

    def interrupt(self) -> None:
        """End the current read. The stop event must be set."""
        self._http.interrupt()

    def close(self, stop_time: float) -> None:
        """Report any outage up to `stop_time`, and write no more audio."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                if self._warning or not self._is_hls:  # HLS is behind the clock by design.
                    self._outages.end_gap(stop_time)
                self._outages.end_silence()

    def _wait(self, seconds: float) -> None:
        self._stop_event.wait(seconds)

    def _is_finished(self) -> bool:
        is_file_read = self._ends_with_file and self._is_file and self._has_received_audio
        return is_file_read or self._stop_event.is_set()

    def _capture_connection(self) -> bool:
        """Capture until the connection ends. Return whether the backoff starts afresh."""
        if self._is_finished():
            return True
        start_time, start_position = time.monotonic(), self._spool.end_position
        try:
            for block in self._read_url(self._url, _MAX_PLAYLIST_DEPTH):
                self._write(block)
            if not self._is_finished():
                raise StreamError("disconnected", "the station ended the stream")
        except StreamError as error:
            if not self._stop_event.is_set():
                self._record_failure(error.interruption)
        has_audio = self._spool.end_position > start_position
        is_stable = has_audio and time.monotonic() - start_time > _STABLE_SECONDS
        return is_stable or self._is_finished()

    def _read_url(self, url: str, max_depth: int) -> Iterator[Block]:
        if not max_depth:
            raise StreamError(
                "undecodable", f"playlists are nested over {_MAX_PLAYLIST_DEPTH} deep"
            )
        with self._http.open(url) as response:
            chunks, head = self._http.iter_body(response), b""
            while len(head) < _SNIFF_BYTES and (chunk := next(chunks, b"")):
                head += chunk
            if not head:
                return
            chunks = itertools.chain([head], chunks)
            if not _PLAYLIST_START.match(head):
                self._set_source_type(is_hls=False, is_file=_is_file_response(response))
                yield from read_progressive_stream(
                    chunks, self._decoders, self._is_file, self._record_interruption
                )
                return
            content = join_chunks(chunks, hls.MAX_PLAYLIST_BYTES)
        if b"#EXT-X-" not in content:  # An M3U or PLS file that links to the stream.
            if not (entry := _PLAYLIST_ENTRY.search(content)):
                raise StreamError("undecodable", "the playlist names no HTTP URL")
            yield from self._read_url(entry[1].decode(errors="replace"), max_depth - 1)
        elif (playlist := hls.parse_playlist(content, response.url)).variant_url:
            yield from self._read_url(playlist.variant_url, max_depth - 1)
        else:
            self._set_source_type(is_hls=True, is_file=playlist.has_ended)
            since_time = max(
                self._spool.end_time - (_INITIAL_BACKLOG_SECONDS if self._spool.is_empty else 0),
                time.time() - _MAX_BACKLOG_SECONDS,
            )
            reader = hls.HlsReader(
                self._http, self._decoders, response.url, self._stop_event, self._record_failure
            )
            yield from reader.read_blocks(playlist, since_time - playlist.target_seconds)

    def _set_source_type(self, *, is_hls: bool, is_file: bool) -> None:
        # Reading a file again and again would log occurrences that never happened.
        is_repeat = self._has_received_audio if self._ends_with_file else not self._spool.is_empty
        if is_file and is_repeat:
            raise StreamError("disconnected", "the URL is a file, not a live stream")
        self._is_hls, self._is_file = is_hls, is_file

    def _record_interruption(self, interruption: Interruption) -> None:
        with self._lock:
            self._outages.record_interruption(interruption)

    def _record_failure(self, interruption: Interruption) -> None:
        with self._lock:
            self._outages.record_interruption(interruption)
            if not self._is_closed:
                self._outages.end_silence()
                self._outages.report_long_gap(time.time())
        if (warning := ": ".join(interruption)) != self._warning:
            self._on_warning(warning)
            self._warning = warning

    def _write(self, block: Block) -> None:
        while self._spool.count_samples_after(self._get_read_position()) > _MAX_UNREAD_SAMPLES:
            if self._stop_event.wait(1):
                return
        if (self._is_splicing or not block.is_continuous) and not self._spool.is_empty:
            min_samples = 1 if block.is_continuous or self._is_hls else _MIN_FRAGMENT_SAMPLES
            block = splice_block(self._read_tail(), block, self._is_hls or self._is_file)
            self._is_splicing = not block.is_continuous and len(block.samples) < min_samples
            if self._is_splicing and not self._is_file:
                return
        with self._lock:
            if len(block.samples) and not self._is_closed:
                # The outage is logged first: after a crash, the spool no longer shows its cause.
                self._outages.add_block(block)
                self._spool.append(block)
                self._has_received_audio, self._warning = True, ""

    def _read_tail(self) -> Block:
        blocks = self._spool.iter_blocks(self._spool.end_position - TAIL_SAMPLES)
        samples = np.concatenate([np.zeros(0, np.float32), *(block.samples for block in blocks)])
        return Block(samples, self._spool.end_time - len(samples) / SAMPLE_RATE, True)


def _is_file_response(response: requests.Response) -> bool:
    length = response.raw.headers.get("Content-Length", "")
    is_icecast = any(name.lower().startswith("icy-") for name in response.headers)
    return length.isdecimal() and int(length) < _MAX_FILE_BYTES and not is_icecast
