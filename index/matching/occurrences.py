"""Joins the spans of a query's windows into occurrences, each reported once."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from earmark.index.features.grid import STEP_SAMPLES
from earmark.index.matching.spans import Gap, Span, WindowResult, pool_scores
from earmark.index.sources.windows import Window
from earmark.index.store.snapshot import Track

# Spans on one diagonal join across this many non-stationary steps, and any number of stationary.
MAX_GAP_STEPS = 12
_MAX_OFFSET_STEPS = 0.8
_MAX_DRIFT = 0.012
# Off that diagonal, spans join if neither side repeats or omits more non-stationary steps than
# this, as when a pause is cut or stretched.
_MAX_SLIP_STEPS = 8
MAX_OVERLAP_FRACTION = 0.35
# Only spans whose offsets are in the same or adjacent buckets of this size are compared.
_BUCKET_STEPS = 32
_EDGE_STEPS = 0.32


class Occurrences:
    """Collects one query's spans, a window at a time and in order.

    With `joins_dropouts`, a span continues where the query is stationary, whatever the track has.
    With `max_count`, only that many of the best occurrences are kept, which bounds the memory.
    """

    def __init__(
        self,
        min_confidence: float,
        max_gap_steps: int = MAX_GAP_STEPS,
        *,
        joins_dropouts: bool = False,
        max_count: int | None = None,
    ) -> None:
        self._joins_dropouts, self._max_count = joins_dropouts, max_count
        self._min_confidence, self._max_gap_steps = min_confidence, max_gap_steps
        self.open_spans: list[Span] = []
        self._closed_spans: list[Span] = []
        self._is_non_stationary = bytearray()  # For each step since `_history_start_step`.
        self._history_start_step = self._query_start_step = -1
        self._query_end_step = 0.0

    def add(self, window: Window, result: WindowResult) -> None:
        """Extend or open a span for each of the next window's, and close those that have ended."""
        first_step, open_spans = window.first_step, self.open_spans
        if self._query_start_step < 0:
            self._history_start_step = self._query_start_step = first_step
        self._is_non_stationary[first_step - self._history_start_step :] = result.is_non_stationary
        self._query_end_step = first_step + window.sample_count / STEP_SAMPLES
        buckets = defaultdict[tuple[Track, float], list[int]](list)
        for index, span in enumerate(open_spans):
            buckets[span.track, (span.end_step - span.query_end_step) // _BUCKET_STEPS].append(
                index
            )
        shifted = (span.shift_query(first_step) for span in deduplicate_spans(result.spans))
        for span in sorted(shifted, key=lambda span: span.query_start_step):
            bucket = (span.start_step - span.query_start_step) // _BUCKET_STEPS
            predecessors = [
                index
                for delta in (0, -1, 1)
                for index in buckets.get((span.track, bucket + delta), ())
                if self._can_join(open_spans[index], span)
            ]
            if predecessors:
                best = min(predecessors, key=lambda index: _measure_slip(open_spans[index], span))
                open_spans[best] = self._join_spans(open_spans[best], span)
            else:
                buckets[span.track, bucket].append(len(open_spans))
                open_spans.append(span)
        self.close(
            lambda span: (
                self.count_non_stationary_steps(span.query_end_step, first_step)
                > self._max_gap_steps
            )
        )

    def close(self, has_ended: Callable[[Span], bool]) -> None:
        """Close the open spans for which `has_ended` is true. Unconfident ones are dropped."""
        open_spans = []
        for span in self.open_spans:
            if not has_ended(span):
                open_spans.append(span)
            elif span.confidence >= self._min_confidence:
                self._closed_spans.append(span)
        self.open_spans = open_spans
        if self._max_count and len(self._closed_spans) > 4 * self._max_count:
            # The surplus replaces spans that later ones turn out to duplicate.
            self._closed_spans = _select_occurrences(self._closed_spans)[: 2 * self._max_count]

    def take_closed(self) -> list[Span]:
        """Remove and return the spans that have been closed."""
        closed_spans, self._closed_spans = self._closed_spans, []
        return [self._snap_to_edges(span) for span in closed_spans]

    def finish(self) -> list[Span]:
        """Return every occurrence, best first."""
        self.close(lambda _: True)
        return _select_occurrences(self.take_closed())[: self._max_count]

    def count_non_stationary_steps(self, start_step: float = 0, end_step: float = 2**62) -> int:
        """Count the query's non-stationary steps from `start_step` to `end_step`."""
        bounds = (max(0, int(step) - self._history_start_step) for step in (start_step, end_step))
        return self._is_non_stationary.count(1, *bounds)

    def discard_history(self, end_step: int) -> None:
        """Free the flags of the steps before `end_step`, except since an open span's start."""
        end_step = int(min([end_step, *(span.query_start_step for span in self.open_spans)]))
        if end_step > self._history_start_step:
            del self._is_non_stationary[: end_step - self._history_start_step]
            self._history_start_step = end_step

    def _snap_to_edges(self, span: Span) -> Span:
        """Clamp both sides to their audio, and extend to an edge that is a few frames away."""
        margins = (
            min(span.start_step, span.query_start_step - self._query_start_step),
            min(span.track_steps - span.end_step, self._query_end_step - span.query_end_step),
        )
        before, after = (margin if margin < _EDGE_STEPS else 0 for margin in margins)
        return span._replace(
            start_step=span.start_step - before,
            end_step=span.end_step + after,
            query_start_step=span.query_start_step - before,
            query_end_step=span.query_end_step + after,
        )

    def _can_join(self, before: Span, after: Span) -> bool:
        gap = self._measure_gap(before, after)
        track_gap_steps = 0 if self._joins_dropouts else gap.track_step_count
        if max(gap.query_step_count, track_gap_steps) > self._max_gap_steps:
            return False
        if is_on_same_diagonal(before, after):
            return True
        repeated_steps = max(
            before.end_step - after.start_step, before.query_end_step - after.query_start_step
        )
        return (
            min(before.confidence, after.confidence) >= self._min_confidence
            and after.end_step > before.end_step
            and after.query_end_step > before.query_end_step
            and max(gap.query_step_count, gap.track_step_count, repeated_steps) <= _MAX_SLIP_STEPS
        )

    def _measure_gap(self, before: Span, after: Span) -> Gap:
        """Return the gap from the end of `before` to the start of `after`. It may be empty."""
        start_step = before.query_end_step
        end_step = max(start_step, after.query_start_step)
        return Gap(
            start_step,
            end_step,
            self.count_non_stationary_steps(start_step, end_step),
            max(0, after.non_stationary_counts[0] - before.non_stationary_counts[1]),
        )

    def _join_spans(self, before: Span, after: Span) -> Span:
        gaps = before.gaps
        if after.query_start_step > before.query_end_step + 1:
            gaps += (self._measure_gap(before, after),)
        gaps += tuple(gap for gap in after.gaps if gap.query_start_step >= before.query_end_step)
        first = after if after.query_start_step < before.query_start_step else before
        last = after if after.query_end_step > before.query_end_step else before
        return pool_scores([before, after])._replace(
            start_step=first.start_step,
            end_step=last.end_step,
            query_start_step=first.query_start_step,
            query_end_step=last.query_end_step,
            gaps=gaps,
            non_stationary_counts=(first.non_stationary_counts[0], last.non_stationary_counts[1]),
        )


def is_on_same_diagonal(before: Span, after: Span) -> bool:
    """Tell whether two spans of one track have the same offset, allowing for drift between them."""
    distance_steps = abs(after.query_start_step - before.query_end_step) + 16
    max_slip_steps = min(_MAX_OFFSET_STEPS + _MAX_DRIFT * distance_steps, 3 * _MAX_OFFSET_STEPS)
    return _measure_slip(before, after) < max_slip_steps


def _measure_slip(before: Span, after: Span) -> float:
    """Return the steps by which two spans disagree about where the query lies in their track.

    A span's path may slip anywhere, so within it every offset between those of its ends is valid.
    """
    is_ordered = before.query_end_step <= after.query_end_step
    first, last = (before, after) if is_ordered else (after, before)
    offset = first.end_step - first.query_end_step
    end_offset = last.end_step - last.query_end_step
    if last.query_start_step >= first.query_end_step:
        end_offset = last.map_query_step(first.query_end_step) - first.query_end_step
    min_offset, max_offset = sorted((last.start_step - last.query_start_step, end_offset))
    return max(min_offset - offset, offset - max_offset, 0)


def _select_occurrences(spans: Sequence[Span]) -> list[Span]:
    return deduplicate_spans([span for span in spans if span.occurrence_logit >= 0])


def deduplicate_spans(spans: Sequence[Span]) -> list[Span]:
    """Sort spans best first, and drop those that better ones overlap on both sides.

    Repetitive music aligns with itself at every bar, but that is one occurrence.
    """
    ranked = sorted(spans, key=lambda span: -span.rank)
    spans_by_track = defaultdict[Track, list[Span]](list)
    for span in ranked:
        spans_by_track[span.track].append(span)
    dropped_ids = set()
    for track_spans in (group for group in spans_by_track.values() if len(group) > 1):
        accepted, count = np.empty((len(track_spans), 4)), 0
        for span in track_spans:
            edges = *span.track_interval, *span.query_interval
            ends = np.minimum(accepted[:count, 1::2], edges[1::2])
            overlaps = ends - np.maximum(accepted[:count, ::2], edges[::2])
            overlap_steps = overlaps[(overlaps > 0).all(1)].min(1).sum()
            if overlap_steps > MAX_OVERLAP_FRACTION * span.length_steps:
                dropped_ids.add(id(span))
            else:
                accepted[count], count = edges, count + 1
    return [span for span in ranked if id(span) not in dropped_ids]
