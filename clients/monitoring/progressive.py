"""Decodes one HTTP or Icecast response, and dates its audio by when it arrives.

Audio can arrive late (the burst on connect, a congested network) but never early. So the origin of
the stream's clock is the minimum of `arrival time - seconds of audio received`.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from earmark.clients.monitoring.blocks import (
    SAMPLE_RATE,
    Block,
    Interruption,
    Samples,
    StreamError,
)
from earmark.clients.monitoring.decoding import DecoderPool
from earmark.clients.monitoring.http_client import TIMEOUT_SECONDS

# Audio that is this late is buffered, until the stream catches up or proves to have skipped.
_MAX_DELAY_SECONDS = 1.5
_MAX_FINAL_DELAY_SECONDS = 4.0
# A burst is over once reads have blocked for this long without the origin moving earlier.
_SETTLE_SECONDS = 1.5
_JITTER_SECONDS = 0.25
_MAX_BUFFERED_SECONDS = 120
# The minimum is over this many blocks, so that it follows the drift of the encoder's clock.
_ORIGIN_WINDOW_BLOCKS = 60
# Waking for each packet would double the CPU time. So a stream that is known to be at its live edge
# is read only this often, for this many reads. The arrival of the next block is then timed again.
_READ_INTERVAL_SECONDS, _PACED_READ_COUNT = 2.5, 8
_MAX_PACED_DELAY_SECONDS = 1.0


class ArrivalClock:
    """Dates the blocks of one connection.

    `idle_seconds` is the total time for which reads have blocked. Unlike elapsed time, it doesn't
    advance while a busy monitor works through a backlog.
    """

    def __init__(self) -> None:
        self.delay_seconds = math.inf  # How late the last block arrived.
        self._received_seconds = 0.0
        self._origins = deque[float](maxlen=_ORIGIN_WINDOW_BLOCKS)
        self._buffer: list[Samples] = []
        self._buffer_start_seconds = 0.0
        self._buffer_origin, self._settle_deadline = math.inf, math.inf

    def add(
        self, samples: Samples, arrival_time: float, idle_seconds: float, sleep_seconds: float = 0
    ) -> Iterator[Block]:
        """Take decoded samples, and yield the blocks whose times are now known.

        They may have arrived up to `sleep_seconds` before `arrival_time`.
        """
        if idle_seconds > self._settle_deadline:
            yield from self.flush()
        if not self._buffer:
            self._buffer_start_seconds = self._received_seconds
        self._buffer.append(samples)
        self._received_seconds += len(samples) / SAMPLE_RATE
        origin = arrival_time - self._received_seconds
        self.delay_seconds = origin - min(self._origins, default=-math.inf)
        if origin < self._buffer_origin - _JITTER_SECONDS:
            self._settle_deadline = idle_seconds + _SETTLE_SECONDS
        self._buffer_origin = min(self._buffer_origin, origin)
        buffered_seconds = self._received_seconds - self._buffer_start_seconds
        if self._is_on_time(sleep_seconds) or buffered_seconds > _MAX_BUFFERED_SECONDS:
            yield from self.flush(sleep_seconds)

    def flush(self, sleep_seconds: float = 0) -> Iterator[Block]:
        """Yield the buffered audio, dated by the best estimate so far."""
        if not self._buffer:
            return
        if not (is_continuous := self._is_on_time(sleep_seconds)):
            self._origins.clear()
        self._origins.append(self._buffer_origin)
        samples, self._buffer = np.concatenate(self._buffer), []
        self._buffer_origin = self._settle_deadline = math.inf
        yield Block(samples, min(self._origins) + self._buffer_start_seconds, is_continuous)

    def finish(self) -> Iterator[Block]:
        """Flush at the end of the connection, where a small delay can't prove to be a skip."""
        if self._origins and self._buffer_origin < min(self._origins) + _MAX_FINAL_DELAY_SECONDS:
            self._buffer_origin = min(self._origins)
        yield from self.flush()

    def _is_on_time(self, sleep_seconds: float) -> bool:
        delay_seconds = self._buffer_origin - min(self._origins, default=-math.inf)
        return delay_seconds < _MAX_DELAY_SECONDS + sleep_seconds


class _TimedReader:
    """Times the reads of a response. It ends on an error, so that the decoder flushes."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self.error: StreamError | None = None
        self.arrival_time = time.time()
        self.idle_seconds = 0.0
        self.sleep_seconds = 0.0  # Before the last read, if its data was waiting already.
        self._paced_read_count, self._is_pace_due = 0, False
        # Since the decoder's last output: how long reads have blocked, and the longest one.
        self.undecoded_seconds = self.longest_read_seconds = 0.0

    def __iter__(self) -> Iterator[bytes]:
        try:
            while self.undecoded_seconds - self.longest_read_seconds < TIMEOUT_SECONDS:
                sleep_start = time.monotonic()
                if self._is_pace_due:
                    time.sleep(_READ_INTERVAL_SECONDS)
                    self._paced_read_count -= 1
                    self._is_pace_due = False
                read_start = time.monotonic()
                if (chunk := next(self._chunks, None)) is None:
                    return
                read_seconds = time.monotonic() - read_start
                self.arrival_time = time.time()
                self.sleep_seconds = (read_start - sleep_start) * (read_seconds < _JITTER_SECONDS)
                self.idle_seconds += read_seconds
                self.undecoded_seconds += read_seconds
                self.longest_read_seconds = max(self.longest_read_seconds, read_seconds)
                yield chunk
            self.error = StreamError("undecodable", "the data isn't audio")
        except StreamError as error:
            self.error = error

    def set_pacing(self, is_on_time: bool) -> None:
        """Decide, after a decoded block, whether to sleep before the next read."""
        if not self._paced_read_count and self.undecoded_seconds > _JITTER_SECONDS:
            self._paced_read_count = _PACED_READ_COUNT
        self._is_pace_due = is_on_time and self._paced_read_count > 0

    def classify_pause(self) -> Interruption | None:
        """Explain a pause in the decoder's output, if there was one, and restart the timers."""
        pause_seconds, longest_seconds = self.undecoded_seconds, self.longest_read_seconds
        self.undecoded_seconds = self.longest_read_seconds = 0.0
        if pause_seconds < _MAX_DELAY_SECONDS:
            return None
        if longest_seconds > pause_seconds / 2:
            return Interruption("stalled", "no data arrived")
        return Interruption("undecodable", "the data isn't audio")


def read_progressive_stream(
    chunks: Iterator[bytes],
    decoders: DecoderPool,
    is_file: bool,
    on_interruption: Callable[[Interruption], None],
) -> Iterator[Block]:
    """Yield the audio of a response, then raise its `StreamError`, if any.

    A file (`is_file`) may download at any speed, so it is dated as if it began to play on arrival.
    """
    reader, clock = _TimedReader(chunks), ArrivalClock()
    file_time, is_first = reader.arrival_time, True
    try:
        for samples in decoders.decode_stream(reader):
            if is_file:
                yield (block := Block(samples, file_time, not is_first))
                file_time = block.end_time
            else:
                yield from clock.add(
                    samples, reader.arrival_time, reader.idle_seconds, reader.sleep_seconds
                )
                reader.set_pacing(clock.delay_seconds < _MAX_PACED_DELAY_SECONDS)
            if (interruption := reader.classify_pause()) and not is_first:
                on_interruption(interruption)
            is_first = False
    except StreamError as error:
        reader.error = reader.error or error
    yield from clock.finish()
    if reader.error:
        raise reader.error
