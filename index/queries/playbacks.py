"""Merges a stream's spans of one track into playbacks: one span for each time that it played.

The matcher gives several spans for one playback if speech masks a part, if a part was edited out,
or if the track is a loop, which matches on every diagonal that is a whole period away.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from earmark.index.kernels.intervals import measure_covered_fraction, measure_overlap
from earmark.index.matching.occurrences import MAX_GAP_STEPS, is_on_same_diagonal
from earmark.index.matching.spans import (
    MAX_SPEED_CHANGE,
    MIN_AGREEMENT_RATIO,
    Gap,
    Span,
    pool_scores,
)
from earmark.index.store.snapshot import Track

# A playback continues on its diagonal through this many steps (30 s) of other sound.
_MAX_MASKED_STEPS = 235
# The error that either end of a span may have.
EDGE_TOLERANCE_STEPS = 8
# Of diagonals that match equally well, the one from the track's start is the likeliest.
_FROM_START_BONUS = 0.1


class PlaybackMerger:
    """Holds closed spans until no later span can belong to the same playback."""

    def __init__(self) -> None:
        self.pending_spans: list[Span] = []

    def merge_spans(
        self, closed_spans: Sequence[Span], open_spans: Sequence[Span], next_step: float
    ) -> list[Span]:
        """Add `closed_spans`, and return the playbacks that are complete.

        `open_spans` may still grow. Any other span will start at `next_step` or later.
        """
        spans_by_track = defaultdict[Track, list[Span]](list)
        for span in *self.pending_spans, *closed_spans:
            spans_by_track[span.track].append(span)
        playbacks, self.pending_spans = [], []
        for track, spans in spans_by_track.items():
            open_track_spans = [span for span in open_spans if span.track == track]
            while spans:
                group, others = _split_first_group(spans)
                playback, remainder = _merge_group(group)
                if _may_continue(playback, group, open_track_spans, next_step):
                    break
                playbacks.append(playback)
                spans = remainder + others
            self.pending_spans += spans
        return playbacks


def _split_first_group(spans: Sequence[Span]) -> tuple[list[Span], list[Span]]:
    """Return the earliest span with those that are linked to it, and all the others."""
    first, *later_spans = sorted(spans, key=lambda span: span.query_start_step)
    group, others = [first], list[Span]()
    for span in later_spans:
        (group if _can_join_group(span, group) else others).append(span)
    return group, others


def _can_join_group(span: Span, group: Sequence[Span]) -> bool:
    max_start_step = group[0].query_start_step + _compute_max_duration_steps(span)
    return span.query_start_step < max_start_step and any(
        _overlaps(member, span) or _is_continuation(member, span) for member in group
    )


def _may_continue(
    playback: Span, group: Sequence[Span], open_spans: Sequence[Span], next_step: float
) -> bool:
    remaining_steps = playback.track_steps - playback.end_step - EDGE_TOLERANCE_STEPS
    max_gap_steps = min(remaining_steps, _MAX_MASKED_STEPS)
    return next_step < playback.query_end_step + max_gap_steps or any(
        span.query_start_step < playback.query_end_step - _compute_tolerance_steps(span)
        or _can_join_group(span, group)
        for span in open_spans
    )


def _compute_max_duration_steps(span: Span) -> float:
    """Return the longest that one playback of the span's track can take."""
    return span.track_steps * (1 + MAX_SPEED_CHANGE) + _compute_tolerance_steps(span)


def _compute_tolerance_steps(span: Span) -> float:
    return min(EDGE_TOLERANCE_STEPS, span.track_steps / 4)


def _overlaps(first: Span, second: Span) -> bool:
    overlap_steps = measure_overlap(first.query_interval, second.query_interval)
    return overlap_steps > _compute_tolerance_steps(first)


def _is_continuation(before: Span, after: Span) -> bool:
    """Tell whether `after` resumes `before`: directly after an edit, or after a masked part."""
    gap_steps = after.query_start_step - before.query_end_step
    if min(gap_steps, after.start_step - before.end_step) < -_compute_tolerance_steps(before):
        return False
    return gap_steps <= MAX_GAP_STEPS or (
        gap_steps <= _MAX_MASKED_STEPS and is_on_same_diagonal(before, after)
    )


def _merge_group(group: Sequence[Span]) -> tuple[Span, list[Span]]:
    """Return the group's first playback, and the parts of its spans that come after that."""
    best = max(group, key=lambda span: span.rank)
    spans = [
        span
        for span in group
        if span.agreement >= MIN_AGREEMENT_RATIO * best.agreement or is_on_same_diagonal(best, span)
    ]
    cover = _select_cover(spans)
    count = 1
    while count < len(cover) and _is_one_playback(cover[count - 1], cover[count], spans):
        count += 1
    playback = _concatenate_spans(cover[:count])
    playback = playback._replace(
        gaps=tuple(gap for gap in playback.gaps if not _is_matched_elsewhere(gap, spans))
    )
    if count > 1 and any(itertools.starmap(_overlaps, itertools.combinations(spans, 2))):
        playback = _align_self_similar_playback(playback, spans)
    end_step = playback.query_end_step
    return playback, [
        _trim_start(span, end_step)
        for span in spans
        if span.query_end_step > end_step + _compute_tolerance_steps(span)
    ]


def _select_cover(spans: Sequence[Span]) -> list[Span]:
    """Select spans, best first, while they cover more of the query. Return them in query order."""
    cover, covered_steps = list[Span](), set[int]()
    for span in sorted(spans, key=_score_diagonal, reverse=True):
        steps = set(range(*map(round, span.query_interval)))
        if not cover or len(steps - covered_steps) > _compute_tolerance_steps(span):
            cover.append(span)
            covered_steps |= steps
    return sorted(cover, key=lambda span: span.query_start_step)


def _score_diagonal(span: Span) -> float:
    return span.rank * (1 + _FROM_START_BONUS * (span.start_step < EDGE_TOLERANCE_STEPS))


def _is_one_playback(before: Span, after: Span, spans: Sequence[Span]) -> bool:
    """A restart of the track is a new playback, unless a span matches across it, as in a loop."""
    return (
        _is_continuation(before, after)
        or _overlaps(before, after)
        or any(_overlaps(before, span) and _overlaps(span, after) for span in spans)
    )


def _concatenate_spans(spans: Sequence[Span]) -> Span:
    """Return one span from the first's start to the last's end, with gaps between them."""
    first = last = spans[0]
    gaps = [*first.gaps]
    for span in spans[1:]:
        end_step = last.query_end_step
        if _is_continuation(last, span):
            step_count = max(0, span.non_stationary_counts[0] - last.non_stationary_counts[1])
        else:
            step_count = max(0, round(span.query_start_step - end_step))
        if step_count:
            gaps.append(Gap(end_step, max(end_step, span.query_start_step), 0, step_count))
        gaps += (gap for gap in span.gaps if gap.query_start_step >= end_step)
        last = max(last, span, key=lambda span: span.query_end_step)
    return pool_scores(spans)._replace(
        end_step=last.end_step, query_end_step=last.query_end_step, gaps=tuple(gaps)
    )


def _is_matched_elsewhere(gap: Gap, spans: Sequence[Span]) -> bool:
    """A window reports only some of a loop's diagonals, which leaves gaps in the others."""
    return any(
        measure_covered_fraction(gap.query_interval, span.query_interval) > 0.9
        and all(
            measure_overlap(gap.query_interval, other.query_interval) <= 0 for other in span.gaps
        )
        for span in spans
    )


def _align_self_similar_playback(playback: Span, spans: Sequence[Span]) -> Span:
    """Put a playback on the likeliest diagonal of `spans`, and end it where the track does."""
    anchor = max(spans, key=_score_diagonal)
    speed_ratio = anchor.length_steps / (anchor.query_end_step - anchor.query_start_step)
    query_start_step, query_end_step = playback.query_interval
    if query_end_step - query_start_step > _compute_max_duration_steps(playback):
        query_end_step = query_start_step + playback.track_steps / speed_ratio
    length_steps = min(playback.track_steps, (query_end_step - query_start_step) * speed_ratio)
    start_step = max(
        0, min(anchor.map_query_step(query_start_step), playback.track_steps - length_steps)
    )
    return playback._replace(
        start_step=start_step,
        end_step=start_step + length_steps,
        query_end_step=query_end_step,
        gaps=tuple(
            # A jump in the track is only a change of diagonal here: it omits nothing.
            Gap(start, end, query_count, min(track_count, round(end - start)))
            for start, end, query_count, track_count in playback.gaps
            if end <= query_end_step
        ),
    )


def _trim_start(span: Span, query_step: float) -> Span:
    """Return the part of `span` from `query_step` on."""
    if span.query_start_step >= query_step:
        return span
    return span._replace(
        start_step=span.map_query_step(query_step),
        query_start_step=query_step,
        gaps=tuple(gap for gap in span.gaps if gap.query_start_step >= query_step),
    )
