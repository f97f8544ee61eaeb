"""Turns a stream's spans into events: one occurrence, of one version, for each interval."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from earmark.api.requests import MonitorOptions
from earmark.api.results import Event, Kind
from earmark.index.features.grid import STEP_SECONDS
from earmark.index.kernels.intervals import measure_overlap
from earmark.index.matching.matches import to_matches
from earmark.index.matching.occurrences import MAX_OVERLAP_FRACTION, Occurrences
from earmark.index.matching.spans import MIN_AGREEMENT_RATIO, Span, WindowResult
from earmark.index.matching.spectral_errors import matches_only_background
from earmark.index.queries.event_ids import EventIdGenerator, is_same_occurrence
from earmark.index.queries.playbacks import (
    EDGE_TOLERANCE_STEPS,
    PlaybackMerger,
)
from earmark.index.sources.readers import Origin
from earmark.index.sources.windows import HOP_STEPS, Window

# A span continues through this many steps of other sound. `PlaybackMerger` bridges longer gaps.
_MAX_GAP_STEPS = 40
_MAX_MISMATCHED_FRACTION = 0.4
# A recording shorter than `min_seconds` needs this fraction of it to play.
_MIN_PLAYED_FRACTION = 0.8
# Of two versions that match equally well, one wins if its played fraction is this much higher.
_PLAYED_FRACTION_MARGIN = 0.05
_MIN_PROVISIONAL_STEPS, _MIN_PROVISIONAL_CONFIDENCE = 7, 0.9


class _Occurrence(NamedTuple):
    id: str  # Empty if an earlier call delivered it.
    span: Span


class EventTracker:
    """Takes the search results of one stream's windows, in order, and yields its events."""

    def __init__(self, options: MonitorOptions) -> None:
        self._options, self._origin = options, Origin(None, options.start_time)
        self._occurrences = Occurrences(options.min_confidence, _MAX_GAP_STEPS, joins_dropouts=True)
        self._merger, self._id_generator = PlaybackMerger(), EventIdGenerator(options)
        self._undecided_playbacks: list[Span] = []
        self._provisional: list[_Occurrence] = []
        self._final = deque[_Occurrence](maxlen=32)
        self._skip_until_step = 0.0

    def needs_low_latency_search(self, window: Window) -> bool:
        """Tell whether to search `window`. During a known occurrence, every other is skipped."""
        return window.first_step + window.step_count > self._skip_until_step

    def add_low_latency_result(self, window: Window, result: WindowResult) -> Iterator[Event]:
        """Yield a provisional event for what plays at the end of `window`, unless it has one."""
        end_step = window.first_step + window.step_count
        spans = [
            span.shift_query(window.first_step)
            for span in result.spans
            if span.query_end_step > window.step_count - _MIN_PROVISIONAL_STEPS
        ]
        known_spans = [occurrence.span for occurrence in (*self._provisional, *self._final)]
        if continuing := [
            span for span in spans if any(is_same_occurrence(span, known) for known in known_spans)
        ]:
            remaining_steps = min(span.track_steps - span.end_step for span in continuing)
            if max(span.query_end_step for span in continuing) > end_step - 1:
                self._skip_until_step = end_step + min(remaining_steps, _MIN_PROVISIONAL_STEPS)
        elif confident_spans := [*filter(self._is_provisional_candidate, spans)]:
            # Of equal spans, as in a loop, the earliest in its recording is the likeliest.
            best = max(
                confident_spans,
                key=lambda span: span.rank * (1 + 0.2 * (span.start_step < _MIN_PROVISIONAL_STEPS)),
            )
            self._provisional.append(_Occurrence(self._id_generator.generate_id(best), best))
            yield from self._emit_event("provisional", self._provisional[-1])

    def add_window_result(self, window: Window, result: WindowResult) -> Iterator[Event]:
        """Yield the final and retracted events that the next full window decides."""
        next_step = window.first_step + HOP_STEPS
        self._occurrences.add(window, result)
        self._occurrences.close(lambda span: span.map_query_step(next_step) > span.track_steps - 2)
        yield from self._decide_events(next_step)
        self._occurrences.discard_history(window.first_step)

    def finish(self) -> Iterator[Event]:
        """Yield the remaining events, at the end of the stream."""
        self._occurrences.close(lambda _: True)
        yield from self._decide_events(math.inf)

    def _decide_events(self, next_step: float) -> Iterator[Event]:
        open_spans = self._occurrences.open_spans
        closed_spans = [*filter(_is_dense, self._occurrences.take_closed())]
        playbacks = self._merger.merge_spans(closed_spans, open_spans, next_step)
        self._undecided_playbacks += filter(self._is_occurrence, playbacks)
        incomplete_spans = [*open_spans, *self._merger.pending_spans]
        for span in self._take_decided_playbacks(incomplete_spans):
            provisional = self._take_provisional(span)
            id = provisional.id if provisional else self._id_generator.generate_id(span)
            self._final.append(_Occurrence(id, span))
            yield from self._emit_event("final", self._final[-1])
        undecided_spans = [*incomplete_spans, *self._undecided_playbacks]
        occurrences, self._provisional = self._provisional, []
        for occurrence in occurrences:
            if occurrence.span.query_end_step >= next_step or any(
                is_same_occurrence(occurrence.span, span) for span in undecided_spans
            ):
                self._provisional.append(occurrence)
            else:
                yield from self._emit_event("retracted", occurrence)

    def _take_decided_playbacks(self, incomplete_spans: Sequence[Span]) -> list[Span]:
        """Remove and return, in query order, the playbacks that no other can displace."""
        playbacks = self._undecided_playbacks
        candidates = [
            span
            for span in playbacks
            if not any(_is_more_complete_version(other, span) for other in playbacks)
        ]
        final_spans = [occurrence.span for occurrence in self._final]
        accepted, deferred = list[Span](), list[Span]()
        for span in sorted(candidates, key=lambda span: span.rank, reverse=True):
            if not any(_displaces(other, span) for other in (*accepted, *final_spans)):
                is_contested = any(
                    _displaces(other, span) for other in (*incomplete_spans, *deferred)
                )
                (deferred if is_contested else accepted).append(span)
        # Final events are in query order, so that the last one tells a client where to resume.
        max_start_step = min(
            (span.query_start_step for span in (*incomplete_spans, *deferred)), default=math.inf
        )
        accepted.sort(key=lambda span: span.query_start_step)
        decided = [span for span in accepted if span.query_start_step <= max_start_step]
        self._undecided_playbacks = deferred + accepted[len(decided) :]
        return decided

    def _take_provisional(self, span: Span) -> _Occurrence | None:
        """Remove and return the provisional occurrence that the final `span` confirms, if any."""
        for index, (_, provisional) in enumerate(self._provisional):
            if is_same_occurrence(provisional, span) and (
                provisional.track == span.track or _displaces(span, provisional)
            ):
                return self._provisional.pop(index)
        return None

    def _is_provisional_candidate(self, span: Span) -> bool:
        min_steps = min(_MIN_PROVISIONAL_STEPS, _MIN_PLAYED_FRACTION * span.track_steps)
        min_confidence = max(_MIN_PROVISIONAL_CONFIDENCE, self._options.min_confidence)
        return span.length_steps >= min_steps and span.confidence >= min_confidence

    def _is_occurrence(self, playback: Span) -> bool:
        """Tell whether enough of the track played, and not only its music under another voice."""
        min_fraction = self._options.min_seconds / STEP_SECONDS / playback.track_steps
        return _compute_played_fraction(playback) >= min(
            min_fraction, _MIN_PLAYED_FRACTION
        ) and not matches_only_background(playback)

    def _emit_event(self, kind: Kind, occurrence: _Occurrence) -> Iterator[Event]:
        id, span = occurrence
        if id:
            (match,) = to_matches([span], self._origin, self._options.offset_seconds)
            yield Event(id, kind, match, _compute_played_fraction(span))


def _is_dense(span: Span) -> bool:
    mismatched_steps = sum(gap.query_step_count for gap in span.gaps)
    return mismatched_steps <= _MAX_MISMATCHED_FRACTION * span.length_steps


def _compute_played_fraction(span: Span) -> float:
    """Return the fraction of the track that played. Its pauses count with what surrounds them."""
    played_steps = span.length_steps - sum(gap.track_step_count for gap in span.gaps)
    return min(1, played_steps / span.track_steps)


def _is_more_complete_version(span: Span, other: Span) -> bool:
    """Tell whether `span` matches the audio of `other` as well, with more of its own track.

    A cut-down that plays whole matches its full version too. Their ranks differ only by chance.
    """
    return (
        span.query_start_step < other.query_start_step + EDGE_TOLERANCE_STEPS
        and span.query_end_step > other.query_end_step - EDGE_TOLERANCE_STEPS
        and span.rank >= MIN_AGREEMENT_RATIO * other.rank
        and _compute_played_fraction(span)
        > _compute_played_fraction(other) + _PLAYED_FRACTION_MARGIN
    )


def _displaces(span: Span, other: Span) -> bool:
    """Tell whether `span` covers so much of the query under `other` that only one is logged.

    Another recording may play during a long gap of `span`, as a jingle does over a ducked song.
    """
    overlap_steps = measure_overlap(span.query_interval, other.query_interval)
    if span.track != other.track:
        overlap_steps -= sum(
            max(0, measure_overlap((start_step, end_step), other.query_interval))
            for start_step, end_step, *_ in span.gaps
            if end_step - start_step > _MAX_GAP_STEPS
        )
    return overlap_steps > MAX_OVERLAP_FRACTION * (other.query_end_step - other.query_start_step)
