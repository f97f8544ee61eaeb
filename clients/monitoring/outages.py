"""Finds the spans in which a station's audio wasn't received."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from earmark.clients.monitoring.blocks import SAMPLE_RATE, Block, Interruption

# A longer outage is reported in parts, so that it reaches the log while it lasts.
MAX_PART_SECONDS = 300
NOT_RUNNING = Interruption("disconnected", "the monitor wasn't running")
_SILENCE = Interruption("silent", "the level is under -60 dBFS")
_SILENCE_AMPLITUDE = 10 ** (-60 / 20)
_FRAME_SAMPLES = 256
_MIN_GAP_SECONDS = 1.0
# Connecting and stopping take some time even if nothing fails.
_MIN_UNEXPLAINED_GAP_SECONDS = 4.0
# Under 5 s, since a codec spreads sound into the silence around it.
_MIN_SILENCE_SECONDS = 4.7


class Outage(NamedTuple):
    """A span without audio. The times are in seconds since the epoch."""

    start_time: float
    end_time: float
    interruption: Interruption


class OutageTracker:
    """Reports the gaps between blocks and the silence in them, but nothing before `start_time`."""

    def __init__(self, start_time: float, report: Callable[[Outage], None]) -> None:
        self._report = report
        self._reported_time = self._audio_end_time = self._sound_end_time = start_time
        self._interruption: Interruption | None = None
        self._follows_gap = False

    def record_interruption(self, interruption: Interruption) -> None:
        """Record why audio is missing. Of several reasons for one gap, the first is reported."""
        self._interruption = self._interruption or interruption

    def add_block(self, block: Block) -> None:
        """Take the next audio."""
        if not block.is_continuous:
            self.end_gap(block.start_time)
            self._interruption = None
        elif len(block.samples) >= SAMPLE_RATE:  # A delayed stream has caught up.
            self._interruption = None
        frame_starts = np.arange(0, len(block.samples), _FRAME_SAMPLES)
        energies = np.add.reduceat(block.samples**2, frame_starts)
        is_audible = energies > _FRAME_SAMPLES * _SILENCE_AMPLITUDE**2
        for frame_start in frame_starts[is_audible].tolist():
            frame_time = block.start_time + frame_start / SAMPLE_RATE
            # A short silence directly after a gap extends it.
            min_seconds = _MIN_GAP_SECONDS if self._follows_gap else _MIN_SILENCE_SECONDS
            self._report_span(self._sound_end_time, frame_time, _SILENCE, min_seconds)
            self._follows_gap = False
            self._sound_end_time = frame_time + _FRAME_SAMPLES / SAMPLE_RATE
        self._audio_end_time = block.end_time
        # The margin leaves enough of the silence for the next part to be reported.
        part_end_time = block.end_time - _MIN_SILENCE_SECONDS
        self._report_span(self._sound_end_time, part_end_time, _SILENCE, MAX_PART_SECONDS)

    def report_long_gap(self, now: float) -> None:
        """Report the current gap up to `now`, if that makes a whole part."""
        if now - max(self._audio_end_time, self._reported_time) > MAX_PART_SECONDS:
            self.end_gap(now)
            self._interruption = None

    def end_gap(self, end_time: float) -> None:
        """Report the gap from the last audio to `end_time`, and any silence before it."""
        gap_start_time = self._audio_end_time
        min_seconds = _MIN_GAP_SECONDS if self._interruption else _MIN_UNEXPLAINED_GAP_SECONDS
        if end_time - gap_start_time < min_seconds:
            return
        # A short silence and the gap after it are one outage.
        if not self.end_silence():
            gap_start_time = min(gap_start_time, self._sound_end_time)
        interruption = self._interruption or Interruption("stalled", "the audio arrived late")
        self._report_span(gap_start_time, end_time, interruption, _MIN_GAP_SECONDS)
        self._audio_end_time = self._sound_end_time = end_time
        self._follows_gap = True

    def end_silence(self) -> bool:
        """Report the silence at the end of the last audio. Return whether it was long enough."""
        return self._report_span(
            self._sound_end_time, self._audio_end_time, _SILENCE, _MIN_SILENCE_SECONDS
        )

    def _report_span(
        self, start_time: float, end_time: float, interruption: Interruption, min_seconds: float
    ) -> bool:
        start_time = max(start_time, self._reported_time)
        if end_time - start_time < min_seconds:
            return False
        self._report(Outage(start_time, end_time, interruption))
        self._reported_time = end_time
        return True
