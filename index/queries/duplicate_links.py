"""Links: pairs of intervals that hold the same audio, with exact ends and no self-similar matches.

A search skips audio that an earlier search matched, and a faint copy matches only in parts. So
each link is extended along its diagonal, by comparing stored embeddings. All times are in steps.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from earmark.api.cancellation import raise_if_cancelled
from earmark.index.kernels.intervals import Interval, measure_covered_fraction, measure_overlap
from earmark.index.queries.duplicate_embeddings import EmbeddingTable
from earmark.index.store.snapshot import Track

# An end is re-estimated from this far inside the link, and the similarity there from twice as far.
_INNER_STEPS = 24
_CHUNK_STEPS = 64
# Under this similarity, the diagonal through an end is unreliable, and the end is left as it is.
_MIN_INNER_SIMILARITY = 0.18
# Unrelated audio is under this mean similarity.
_MIN_SIMILARITY = 0.12
# A step extends a link if it has this fraction of the upper quartile similarity inside the link.
_EXTENSION_FRACTION = 0.4
# Extension stops when the score is under its maximum by that of this many unrelated steps.
_MAX_DROP_STEPS = 12
# Links of two tracks are the same alignment if their offsets differ by less than this.
_MAX_OFFSET_STEPS = 1.5
# Intervals that overlap by no more than this are only adjacent.
_MAX_ADJACENT_STEPS = 8


class Excerpt(NamedTuple):
    """An interval of a track."""

    track: Track
    interval: Interval

    @property
    def length_steps(self) -> float:
        """The length of `interval`."""
        return self.interval[1] - self.interval[0]


class Link(NamedTuple):
    """Two excerpts that are aligned linearly, and their mean similarity once it is measured."""

    source: Excerpt
    target: Excerpt
    similarity: float = 0

    def reverse_direction(self) -> "Link":
        """Return the link from `target` to `source`."""
        return Link(self.target, self.source, self.similarity)

    def map_interval(self, interval: Interval) -> Interval:
        """Map an interval of the source's track to the target's."""
        speed_ratio = self.target.length_steps / self.source.length_steps
        offset_steps = self.target.interval[0] - speed_ratio * self.source.interval[0]
        return offset_steps + speed_ratio * interval[0], offset_steps + speed_ratio * interval[1]


def compute_linked_intervals(links: Iterable[Link]) -> dict[Track, Interval]:
    """Return the smallest interval of each track that contains all of its excerpts."""
    intervals = dict[Track, Interval]()
    for track, (start_step, end_step) in (excerpt for link in links for excerpt in link[:2]):
        low, high = intervals.get(track, (start_step, end_step))
        intervals[track] = min(low, start_step), max(high, end_step)
    return intervals


def refine_links(links: Iterable[Link], table: EmbeddingTable) -> Iterator[Link]:
    """Yield one extended link for each occurrence that two tracks share."""
    by_tracks = defaultdict[tuple[Track, Track], list[Link]](list)
    for link in links:
        # A shard may have deleted a track since it was searched.
        if link.source.track in table and link.target.track in table:
            is_reversed = (link.target.track, link.source.track) in by_tracks
            oriented = link.reverse_direction() if is_reversed else link
            by_tracks[oriented.source.track, oriented.target.track].append(oriented)
    for pair_links in by_tracks.values():
        raise_if_cancelled()
        extended = list[Link]()
        for link in sorted(pair_links, key=lambda link: -link.source.length_steps):
            if not any(_contains_link(longer, link) for longer in extended):
                extended.append(_extend_link(link, table))
        yield from _select_occurrences(extended, table)


def is_loop(table: EmbeddingTable, first: Excerpt, second: Excerpt) -> bool:
    """Return whether two copies in one track overlap, or the audio between them repeats too."""
    (start_step, gap_start), (gap_end, _) = sorted((first.interval, second.interval))
    if gap_end - gap_start <= _MAX_ADJACENT_STEPS:
        return gap_start - gap_end > _MAX_ADJACENT_STEPS
    period_steps, track = gap_end - start_step, first.track
    gap_similarity = max(
        table.compare_intervals(
            (track, (gap_start, gap_end)), (track, (gap_start + shift, gap_end + shift))
        )
        for shift in (-period_steps, period_steps)
    )
    return gap_similarity > max(_MIN_SIMILARITY, 0.7 * table.compare_intervals(first, second))


def _contains_link(outer: Link, inner: Link) -> bool:
    offset_steps = outer.map_interval(inner.source.interval)[0] - inner.target.interval[0]
    covered = measure_covered_fraction(inner.source.interval, outer.source.interval)
    return covered > 0.9 and abs(offset_steps) < _MAX_OFFSET_STEPS


def _extend_link(link: Link, table: EmbeddingTable) -> Link:
    starts, ends = (_locate_end(link, table, direction) for direction in (-1, 1))
    source = Excerpt(link.source.track, (starts[0], ends[0]))
    target = Excerpt(link.target.track, (starts[1], ends[1]))
    return Link(source, target, table.compare_intervals(source, target))


def _locate_end(link: Link, table: EmbeddingTable, direction: int) -> tuple[float, float]:
    """Return the link's start (`direction` -1) or end (1) in its source and in its target.

    This is X-drop extension: the end maximises the sum of similarities less a threshold.
    """
    source_step, target_step = (side.interval[direction > 0] for side in link[:2])
    target_direction = direction * link.target.length_steps / link.source.length_steps
    inner_steps = int(min(_INNER_STEPS, link.source.length_steps * 0.4))
    first_distance = -int(min(2 * _INNER_STEPS, link.source.length_steps))
    threshold, score, best_score, best_distance = 0.0, 0.0, 0.0, -inner_steps
    for chunk_start in itertools.count(first_distance, _CHUNK_STEPS):
        distances = np.arange(chunk_start, chunk_start + _CHUNK_STEPS) + 0.5
        source = table.interpolate_steps(link.source.track, source_step + direction * distances)
        target = table.interpolate_steps(
            link.target.track, target_step + target_direction * distances
        )
        similarities = np.vecdot(source.vectors, target.vectors)
        is_scored = source.is_non_stationary | target.is_non_stationary
        if not threshold:
            inner = similarities[is_scored & (distances < 0)]
            if (
                not len(inner)
                or (similarity := float(np.sort(inner)[len(inner) * 3 // 4]))
                < _MIN_INNER_SIMILARITY
            ):
                return source_step, target_step
            threshold = _EXTENSION_FRACTION * similarity
        # Stationary steps only break ties, in favour of the end that the matcher reported.
        gains = np.where(is_scored, similarities - threshold, -0.002 * np.sign(distances))
        gains[~(source.is_present & target.is_present)] = -np.inf
        for distance, gain in enumerate(gains.tolist(), chunk_start + 1):
            if distance > -inner_steps and (score := score + gain) > best_score:
                best_score, best_distance = score, distance
            if distance > 0 and score < best_score - _MAX_DROP_STEPS * threshold:
                return (
                    source_step + direction * best_distance,
                    target_step + target_direction * best_distance,
                )
    raise AssertionError("the loop ends past the last loaded row")


def _select_occurrences(links: Sequence[Link], table: EmbeddingTable) -> list[Link]:
    """Of the links between two tracks, drop the self-similar matches of repetitive music."""
    selected = list[Link]()
    for link in sorted(links, key=lambda link: -link.similarity * link.source.length_steps):
        pairs = [(link, better) for better in selected]
        pairs += [(link.reverse_direction(), better.reverse_direction()) for better in selected]
        pairs = [pair for pair in pairs if _shares_source(*pair)]
        nearest = max(pairs, key=lambda pair: _measure_target_overlap(*pair), default=None)
        if not (nearest and _is_self_similar(*nearest, links, table)):
            selected.append(link)
    return selected


def _shares_source(link: Link, other: Link) -> bool:
    return measure_covered_fraction(link.source.interval, other.source.interval) >= 0.5


def _measure_target_overlap(link: Link, other: Link) -> float:
    return measure_overlap(link.target.interval, other.target.interval)


def _is_self_similar(
    link: Link, better: Link, links: Sequence[Link], table: EmbeddingTable
) -> bool:
    """Return whether `link`, which shares its source with `better`, is no second occurrence."""
    if _measure_target_overlap(link, better) > _MAX_ADJACENT_STEPS:
        return True
    first_copy = Excerpt(better.target.track, better.map_interval(link.source.interval))
    if link.source.length_steps > 0.9 * better.source.length_steps:
        is_back_to_back = any(
            abs(measure_overlap(side.interval, link.target.interval)) <= _MAX_ADJACENT_STEPS
            and abs(side.length_steps - link.target.length_steps) <= _MAX_ADJACENT_STEPS
            for other in links
            for side in (other.source, other.target)
            if side.track == link.target.track
        )
        return not is_back_to_back and is_loop(table, first_copy, link.target)
    if is_loop(table, first_copy, link.target):
        return True
    # A part is an occurrence only if it is as exact as the whole, and its context is unrelated.
    start_step, end_step = link.source.interval
    context_similarity = max(
        table.compare_intervals(
            (link.source.track, context), (link.target.track, link.map_interval(context))
        )
        for context in ((start_step - 32, start_step), (end_step, end_step + 32))
    )
    return link.similarity < 0.75 * better.similarity or context_similarity > _MIN_SIMILARITY
