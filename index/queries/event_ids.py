"""Event ids: each names the second at which its occurrence began, so a replay gives the same."""

import itertools
import math
import re
from collections import deque

from earmark.api.errors import InvalidInputError
from earmark.api.requests import MonitorOptions
from earmark.index.features.grid import STEP_SECONDS
from earmark.index.matching.spans import MAX_SPEED_CHANGE, Span

# Spans whose tracks would have begun within this many steps of each other are one occurrence.
_SAME_START_STEPS = 12
# A span that starts this far into both its track and the stream was joined late.
_LATE_START_STEPS = 16
# Schedules start on whole and half seconds, so ids change at another phase of the second.
_ID_PHASE_SECONDS = 0.37


class EventIdGenerator:
    """Generates the ids of one `monitor` call, and suppresses those up to `last_event_id`."""

    def __init__(self, options: MonitorOptions) -> None:
        self._stream_id = options.stream_id
        self._recent_ids = deque[str](maxlen=64)
        self._origin_seconds = options.offset_seconds + (
            options.start_time.timestamp() if options.start_time else 0
        )
        self._last_event_step = -math.inf
        if options.last_event_id:
            pattern = re.escape(options.stream_id) + r"@(-?\d{1,12})(\.\d+)?"
            if not (match := re.fullmatch(pattern, options.last_event_id)):
                raise InvalidInputError(
                    f"last_event_id {options.last_event_id!r} isn't the id of an event"
                    f" of stream_id {options.stream_id!r}"
                )
            seconds = int(match[1]) + 0.5 - _ID_PHASE_SECONDS - self._origin_seconds
            self._last_event_step = seconds / STEP_SECONDS

    def generate_id(self, span: Span) -> str:
        """Return a new id for the occurrence, or "" if an earlier call delivered it."""
        if self._was_delivered(span):
            return ""
        seconds = self._origin_seconds + _compute_id_step(span) * STEP_SECONDS
        stem = f"{self._stream_id}@{math.floor(seconds + _ID_PHASE_SECONDS)}"
        ids = itertools.chain([stem], (f"{stem}.{count}" for count in itertools.count(2)))
        self._recent_ids.append(id := next(id for id in ids if id not in self._recent_ids))
        return id

    def _was_delivered(self, span: Span) -> bool:
        tolerance_steps = _compute_tolerance_steps(span) + 0.5 / STEP_SECONDS
        if (
            span.query_start_step < _LATE_START_STEPS
            and _compute_origin_step(span) < self._last_event_step - tolerance_steps
        ):  # It was cut by this call's start, or joined late.
            return span.query_end_step < self._last_event_step + tolerance_steps
        return _compute_id_step(span) < self._last_event_step + tolerance_steps


def is_same_occurrence(first: Span, second: Span) -> bool:
    """Tell whether the spans' tracks began together. They may be different versions."""
    drift_steps = MAX_SPEED_CHANGE * abs(first.query_start_step - second.query_start_step)
    tolerance_steps = min(map(_compute_tolerance_steps, (first, second))) + drift_steps
    return abs(_compute_origin_step(first) - _compute_origin_step(second)) < tolerance_steps


def _compute_origin_step(span: Span) -> float:
    """Return the stream's step at which the track began, or would have."""
    return span.query_start_step - span.start_step


def _compute_id_step(span: Span) -> float:
    """Return the origin, or the span's own start if it was joined late during this call."""
    is_late = min(span.start_step, span.query_start_step) >= _LATE_START_STEPS
    return span.query_start_step if is_late else _compute_origin_step(span)


def _compute_tolerance_steps(span: Span) -> float:
    return min(_SAME_START_STEPS, span.track_steps / 2)
