"""Positions one track's decoded frames at the times that their container's timestamps give."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av

from earmark.index.audio.errors import record_decode_error
from earmark.index.audio.frames import create_silence, get_duration_seconds, trim_frame

# Drift is a frame's timestamp minus its position in the output. Within these bounds, it is
# rounding or jitter.
_MIN_DRIFT_SECONDS, _MAX_DRIFT_SECONDS = -0.05, 0.008
# Drift outside the bounds is corrected once it has lasted this long, which excludes outliers.
_CONFIRMATION_SECONDS = 0.5
# A shorter gap is accumulated clock skew, not a lost packet.
_MIN_REPORTED_GAP_SECONDS = 0.015
# Timestamps that go back further than this were reset.
_MAX_OVERLAP_SECONDS = 0.25
# The tolerance for recognising a discontinuity's frame, or the return to an earlier time base.
_RESET_TOLERANCE_SECONDS = 1.0
_MAX_EARLIER_TIME_BASES = 8
# A longer gap is filled at the output rate, which saves resampling it.
_MAX_RESAMPLED_GAP_SECONDS = 10.0


class _PendingFrame(NamedTuple):
    frame: av.AudioFrame
    start_seconds: float  # The duration of the frames decoded before it.
    lead_seconds: float  # Its timestamp minus `start_seconds`.


class Timeline:
    """Fills gaps with silence, trims overlaps, and continues across resets of the time base.

    Attributes:
        decoded_seconds: The total duration of the frames pushed.
        origin_seconds: The timestamp of output time 0. If None, the next frame sets it.
        max_gap_seconds: A longer forward jump of the timestamps is a reset.
        max_timestamp_seconds: A jump past this timestamp is corruption, and so a reset too.
    """

    def __init__(self, output_rate: int, decode_errors: list[str]) -> None:
        self._output_rate, self._decode_errors = output_rate, decode_errors
        self.origin_seconds: float | None = None
        self.max_gap_seconds = self.max_timestamp_seconds = math.inf
        self.decoded_seconds = 0.0
        self._inserted_seconds = 0.0  # Silence inserted, minus overlaps trimmed.
        self._discontinuity_seconds = -math.inf  # In decoded time.
        self._pending = deque[_PendingFrame]()
        # The origin and the last timestamp of each time base that a reset replaced.
        self._earlier_time_bases = deque[tuple[float, float]](maxlen=_MAX_EARLIER_TIME_BASES)

    @property
    def duration_seconds(self) -> float:
        """The length of the output, once it is flushed."""
        return self.decoded_seconds + self._inserted_seconds

    def mark_discontinuity(self) -> None:
        """Treat a jump of the timestamps near the next frame as a reset, not as a gap."""
        self._discontinuity_seconds = self.decoded_seconds

    def skip_to(self, seconds: float) -> None:
        """Set the position of the flushed output, to which the caller may have appended audio."""
        self._inserted_seconds = seconds - self.decoded_seconds

    def push(self, frame: av.AudioFrame, timestamp: float | None) -> Iterable[av.AudioFrame]:
        """Add a frame with its timestamp in seconds. Exhaust the result before the next call."""
        start_seconds = self.decoded_seconds
        self.decoded_seconds += frame.samples / frame.sample_rate
        if timestamp is None:
            if not self._pending:
                return (frame,)
            timestamp = start_seconds + self._pending[-1].lead_seconds
        lead_seconds = timestamp - start_seconds
        if self.origin_seconds is None:
            self.origin_seconds = lead_seconds - self._inserted_seconds
        if _MIN_DRIFT_SECONDS <= self._get_drift(lead_seconds) <= _MAX_DRIFT_SECONDS:
            frames = [pending.frame for pending in self._pending] if self._pending else []
            self._pending.clear()
            frames.append(frame)
            return frames
        self._pending.append(_PendingFrame(frame, start_seconds, lead_seconds))
        return self._release_frames(_CONFIRMATION_SECONDS)

    def flush(self) -> Iterator[av.AudioFrame]:
        """Yield the frames whose drift was awaiting confirmation."""
        return self._release_frames(0)

    def _get_drift(self, lead_seconds: float) -> float:
        return lead_seconds - (self.origin_seconds or 0) - self._inserted_seconds

    def _release_frames(self, confirmation_seconds: float) -> Iterator[av.AudioFrame]:
        while self._pending:
            first, last = self._pending[0], self._pending[-1]
            if _MIN_DRIFT_SECONDS <= self._get_drift(first.lead_seconds) <= _MAX_DRIFT_SECONDS:
                yield self._pending.popleft().frame
            elif last.start_seconds - first.start_seconds >= confirmation_seconds:
                yield from self._correct_drift()
            else:
                return

    def _correct_drift(self) -> Iterable[av.AudioFrame]:
        """Remove the first pending frame, corrected by the drift that all pending frames share."""
        drifts = [self._get_drift(pending.lead_seconds) for pending in self._pending]
        first, min_drift, max_drift = self._pending.popleft(), min(drifts), max(drifts)
        if min_drift > _MAX_DRIFT_SECONDS:
            if not self._is_forward_reset(first, min_drift):
                return itertools.chain(self._fill_gap(first, min_drift), [first.frame])
            self._reset_origin(first, min_drift)
        elif max_drift < _MIN_DRIFT_SECONDS:
            is_constant = min_drift - max_drift > _MIN_DRIFT_SECONDS
            if is_constant and -max_drift < _MAX_OVERLAP_SECONDS:
                self._inserted_seconds -= get_duration_seconds(first.frame)
                remainder = trim_frame(first.frame, -max_drift)
                self._inserted_seconds += sum(map(get_duration_seconds, remainder))
                return remainder
            self._reset_origin(first, drifts[0])
        return (first.frame,)

    def _is_forward_reset(self, first: _PendingFrame, gap_seconds: float) -> bool:
        if gap_seconds < _RESET_TOLERANCE_SECONDS:
            return False
        if abs(first.start_seconds - self._discontinuity_seconds) < _RESET_TOLERANCE_SECONDS:
            return True
        timestamp = first.start_seconds + first.lead_seconds
        output_seconds = first.start_seconds + self._inserted_seconds
        # After an inserted segment, the earlier time base either has run on or resumes.
        if any(
            abs(timestamp - expected) < _RESET_TOLERANCE_SECONDS
            for origin, last_timestamp in self._earlier_time_bases
            for expected in (origin + output_seconds, last_timestamp)
        ):
            return True
        if gap_seconds > self.max_gap_seconds or timestamp > self.max_timestamp_seconds:
            record_decode_error(self._decode_errors, "an implausible timestamp jump was ignored")
            return True
        return False

    def _reset_origin(self, first: _PendingFrame, drift_seconds: float) -> None:
        origin = self.origin_seconds or 0
        last_timestamp = origin + first.start_seconds + self._inserted_seconds
        self._earlier_time_bases.append((origin, last_timestamp))
        self.origin_seconds = origin + drift_seconds

    def _fill_gap(self, first: _PendingFrame, gap_seconds: float) -> Iterator[av.AudioFrame]:
        is_late_start = not first.start_seconds
        if gap_seconds >= _MIN_REPORTED_GAP_SECONDS and not is_late_start:
            record_decode_error(self._decode_errors, "gaps in the audio were filled with silence")
        is_long = gap_seconds > _MAX_RESAMPLED_GAP_SECONDS
        sample_rate = self._output_rate if is_long else first.frame.sample_rate
        sample_count = round(gap_seconds * sample_rate)
        self._inserted_seconds += sample_count / sample_rate
        return create_silence(first.frame, sample_count, sample_rate)
