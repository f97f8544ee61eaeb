"""Builds groups of duplicates from links. All times are in steps.

A group starts from one link, and grows by breadth-first search over the links that cover its
interval. Sharing isn't transitive, since a mix shares audio with each of its unrelated parts. So a
candidate is also compared directly with the members that the group already has.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from earmark.api.cancellation import raise_if_cancelled
from earmark.api.results import DuplicateGroup, Segment
from earmark.index.features.grid import STEP_SECONDS
from earmark.index.kernels.intervals import Interval, measure_covered_fraction
from earmark.index.queries.duplicate_embeddings import (
    EmbeddingSequence,
    EmbeddingTable,
    count_sampled_steps,
)
from earmark.index.queries.duplicate_links import Excerpt, Link, is_loop
from earmark.index.store.snapshot import Track

# Ends that differ by no more than this belong to one group.
_END_TOLERANCE_STEPS = 10
# A link of this similarity has ends that are exact to within so many steps.
_MIN_EXACT_SIMILARITY, _EXACT_END_STEPS = 0.6, 3
# Overlapping excerpts of one source, such as hold music, would give a group for each pair of ends.
# So a link starts no group once it is in this many, if one of them has half of it.
_MAX_GROUPS_PER_LINK = 3
# A candidate is compared with this many members: the first two, and the most degraded.
_REFERENCE_COUNT = 4
# Two degraded copies have at least the product of their similarities to their source. They are
# unrelated if they are under this fraction of it, and under it by this over the root of the steps.
_MIN_EXPECTED_FRACTION, _SIMILARITY_NOISE = 0.55, 0.3
_MAX_EXPECTED_SIMILARITY = 0.25


@dataclass(slots=True)
class _LinkState:
    """What the groups built so far contain of one link."""

    group_count: int = 0
    max_covered_fraction: float = 0
    is_covered: bool = False

    @property
    def needs_group(self) -> bool:
        is_redundant = self.group_count >= _MAX_GROUPS_PER_LINK and self.max_covered_fraction > 0.5
        return not (self.is_covered or is_redundant)


class _Reference(NamedTuple):
    similarity: float  # To the member that linked it.
    sequence: EmbeddingSequence


class _LinkGraph:
    """Each track's links, in both directions. The two directions share a state."""

    def __init__(self, links: Iterable[Link]) -> None:
        self.edges = defaultdict[Track, list[tuple[Link, _LinkState]]](list)
        for link in links:
            state = _LinkState()
            self.edges[link.source.track].append((link, state))
            self.edges[link.target.track].append((link.reverse_direction(), state))
        self._intervals = {
            track: np.array([link.source.interval for link, _ in edges])
            for track, edges in self.edges.items()
        }

    def find_overlapping_edges(self, excerpt: Excerpt) -> list[tuple[Link, _LinkState]]:
        starts, ends = self._intervals[excerpt.track].T
        indices = np.flatnonzero((starts < excerpt.interval[1]) & (ends > excerpt.interval[0]))
        return [self.edges[excerpt.track][index] for index in indices.tolist()]

    def iter_seeds(self) -> Iterator[Link]:
        """Yield the links that no group has yet, with the commonest intervals first."""

        def quantise_source(link: Link) -> tuple[Track, int, int]:
            start_step, end_step = link.source.interval
            return link.source.track, round(start_step / 4), round(end_step / 4)

        edges = [edge for edges in self.edges.values() for edge in edges]
        counts = Counter(quantise_source(link) for link, _ in edges)
        edges.sort(
            key=lambda edge: (-counts[quantise_source(edge[0])], edge[0].source.length_steps)
        )
        for link, state in edges:
            if state.needs_group:
                state.is_covered = True
                yield link

    def compute_median_interval(self, excerpt: Excerpt) -> Interval:
        """Return the median ends of the links whose source is about `excerpt`."""
        intervals = self._intervals[excerpt.track]
        is_near = np.abs(intervals - excerpt.interval).max(1) <= _get_tolerance_steps(excerpt)
        start_step, end_step = np.median(intervals[is_near], 0).tolist()
        return start_step, end_step


class _GroupBuilder:
    """Collects the members of the group that one link starts."""

    def __init__(self, seed: Link, graph: _LinkGraph, table: EmbeddingTable) -> None:
        self._graph, self._table = graph, table
        source = Excerpt(seed.source.track, graph.compute_median_interval(seed.source))
        target = Excerpt(seed.target.track, seed.map_interval(source.interval))
        self._position_count = count_sampled_steps(source.interval)
        sequences = self._sample_excerpt(source), self._sample_excerpt(target)
        similarity = sequences[0].measure_similarity(sequences[1])
        self._references = [_Reference(similarity, sequence) for sequence in sequences]
        self._queue = [source, target]
        self._by_track = {source.track: [source], target.track: [target]}
        # For each track, the track whose link gave its first member.
        self._parent_tracks = {source.track: target.track, target.track: source.track}
        self._members = [source, _clip_to_link(target, seed)]

    def collect_members(self) -> list[Excerpt]:
        for member in self._queue:  # It grows during the loop.
            raise_if_cancelled()
            sequence = None
            for link, state in self._graph.find_overlapping_edges(member):
                candidate = Excerpt(link.target.track, link.map_interval(member.interval))
                if not self._has_member(candidate, member.track):
                    if not _contains_excerpt(link.source, member):
                        continue
                    sequence = sequence or self._sample_excerpt(member)
                    if not self._add_member(candidate, link, sequence):
                        continue
                state.is_covered |= _contains_excerpt(member, link.source)
                covered_fraction = measure_covered_fraction(link.source.interval, member.interval)
                state.max_covered_fraction = max(state.max_covered_fraction, covered_fraction)
                # Each direction is visited, so only one of them counts.
                state.group_count += link.source.track.id < link.target.track.id
        return self._members

    def _has_member(self, candidate: Excerpt, parent_track: Track) -> bool:
        """Return whether `candidate` is a member, or another period of a loop that has one."""
        if not (members := self._by_track.get(candidate.track)):
            return False
        nearest = min(members, key=lambda member: abs(member.interval[0] - candidate.interval[0]))
        if measure_covered_fraction(candidate.interval, nearest.interval) > 0.5:
            return True
        # The links of one pair of tracks are already distinct occurrences.
        is_same_pair = self._parent_tracks[candidate.track] == parent_track
        return not is_same_pair and is_loop(self._table, nearest, candidate)

    def _add_member(self, candidate: Excerpt, link: Link, parent: EmbeddingSequence) -> bool:
        """Add `candidate` unless it is unrelated to a reference. Return whether it was added."""
        sequence = self._sample_excerpt(candidate)
        similarity = sequence.measure_similarity(parent)
        noise = _SIMILARITY_NOISE / self._position_count**0.5
        for reference in self._references:
            expected = min(similarity * reference.similarity, _MAX_EXPECTED_SIMILARITY)
            threshold = min(_MIN_EXPECTED_FRACTION * expected, expected - noise)
            if threshold > 0 and sequence.measure_similarity(reference.sequence) < threshold:
                return False
        self._references.append(_Reference(similarity, sequence))
        self._references[2:] = sorted(self._references[2:], key=lambda item: item.similarity)
        del self._references[_REFERENCE_COUNT:]
        self._queue.append(candidate)
        self._by_track.setdefault(candidate.track, []).append(candidate)
        self._parent_tracks.setdefault(candidate.track, link.source.track)
        self._members.append(_clip_to_link(candidate, link))
        return True

    def _sample_excerpt(self, excerpt: Excerpt) -> EmbeddingSequence:
        return self._table.sample_interval(*excerpt, self._position_count)


def build_groups(links: Iterable[Link], table: EmbeddingTable) -> list[DuplicateGroup]:
    """Return the groups, with the most members first and then the longest."""
    graph = _LinkGraph(links)
    groups = [_GroupBuilder(seed, graph, table).collect_members() for seed in graph.iter_seeds()]
    results = [_convert_group(members) for members in _drop_contained_groups(groups)]
    return sorted(
        results,
        key=lambda group: (-len(group.segments), -group.duration_seconds, group.segments[0].id),
    )


def _get_tolerance_steps(excerpt: Excerpt) -> float:
    return min(_END_TOLERANCE_STEPS, excerpt.length_steps / 3)


def _contains_excerpt(outer: Excerpt, inner: Excerpt) -> bool:
    excess = max(outer.interval[0] - inner.interval[0], inner.interval[1] - outer.interval[1])
    return excess <= _get_tolerance_steps(inner)


def _clip_to_link(member: Excerpt, link: Link) -> Excerpt:
    """Keep the link's own end where it is exact and falls short: that copy was cut."""
    (start_step, end_step), (link_start, link_end) = member.interval, link.target.interval
    if link.similarity >= _MIN_EXACT_SIMILARITY:
        start_step = link_start if link_start - start_step > _EXACT_END_STEPS else start_step
        end_step = link_end if end_step - link_end > _EXACT_END_STEPS else end_step
    return Excerpt(member.track, (start_step, end_step))


def _drop_contained_groups(groups: Sequence[list[Excerpt]]) -> Iterator[list[Excerpt]]:
    """Yield the groups that aren't, member by member, inside one other group."""
    yielded = defaultdict[Track, list[tuple[int, Excerpt]]](list)
    ranked = sorted(groups, key=lambda members: -len(members) * members[0].length_steps)
    for group_index, members in enumerate(ranked):
        containing_groups = (
            {index for index, outer in yielded[member.track] if _contains_excerpt(outer, member)}
            for member in members
        )
        if not set.intersection(*containing_groups):
            for member in members:
                yielded[member.track].append((group_index, member))
            yield members


def _convert_group(members: Sequence[Excerpt]) -> DuplicateGroup:
    segments = []
    for track, (start_step, end_step) in members:
        start_seconds, end_seconds = start_step * STEP_SECONDS, end_step * STEP_SECONDS
        # An end within a step of the track's own end is that end.
        if start_seconds < STEP_SECONDS:
            start_seconds = 0.0
        if end_seconds > track.duration_seconds - STEP_SECONDS:
            end_seconds = track.duration_seconds
        segments.append(Segment(track.id, start_seconds, end_seconds, track.channel))
    segments.sort(key=lambda segment: (segment.id, segment.channel, segment.start_seconds))
    durations = (segment.end_seconds - segment.start_seconds for segment in segments)
    return DuplicateGroup(segments, median(durations))
