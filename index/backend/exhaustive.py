"""Exhaustive search: a clip is compared with every recording, with no candidate limit."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from earmark.api.cancellation import raise_if_cancelled
from earmark.api.requests import AuditOptions
from earmark.api.results import Finding, Match
from earmark.index.features.grid import STEP_SAMPLES
from earmark.index.matching import pipeline
from earmark.index.matching.matches import to_matches
from earmark.index.matching.occurrences import Occurrences
from earmark.index.matching.spans import MIN_EXPLAINING_CONFIDENCE, Span, WindowResult
from earmark.index.model.runner import ModelRunner
from earmark.index.sources.readers import Origin
from earmark.index.sources.windows import Window
from earmark.index.store.snapshot import Snapshot, View

_BATCH_STEPS = 1 << 16
# An interrupted playback may resume this far back in the clip, and is otherwise a new one.
_MAX_REPEATED_SECONDS = 1.5
# A track that has this much of a window at its own pitch is not scanned for it at others.
_MIN_EXPLAINED_FRACTION = 0.8


def iter_findings(
    snapshot: Snapshot,
    model_runner: ModelRunner,
    windows: Sequence[Window],
    origin: Origin,
    options: AuditOptions,
) -> Iterator[tuple[list[Finding], int]]:
    """For each part of the snapshot, yield a finding for every recording, and its track count.

    Each window may be followed by stretched variants of it.
    """
    # A call that runs into a time range doesn't lack what it played before that.
    snapshot = Snapshot([dataclasses.replace(view, period=(None, None)) for view in snapshot.views])
    for view, slots in partition_snapshot(snapshot):
        occurrences = Occurrences(options.min_confidence)
        for _, (window, *variants) in itertools.groupby(windows, lambda item: item.first_step):
            result = scan_slots(view, slots, window, options.min_confidence, model_runner)
            remaining_slots = np.setdiff1d(slots, _list_explained_slots(result))
            for variant in variants if len(remaining_slots) else ():
                arguments = view, remaining_slots, variant, options.min_confidence, model_runner
                result.spans.extend(scan_slots(*arguments).spans)
            occurrences.add(window, result)
        spans = occurrences.finish()
        pairs_by_id = defaultdict[str, list[tuple[Span, Match]]](list)
        for span, match in zip(spans, to_matches(spans, origin), strict=True):
            pairs_by_id[match.id].append((span, match))
        findings = []
        for id in dict.fromkeys(view.ids[slot] for slot in slots.tolist()):
            pairs = pairs_by_id.get(id, [])
            playbacks = _iter_playbacks(pairs, options)
            coverage = max(
                (_compute_coverage(group, occurrences) for group in playbacks), default=0.0
            )
            findings.append(Finding(id, coverage, [match for _, match in pairs]))
        yield findings, len(slots)


def partition_snapshot(snapshot: Snapshot) -> Iterator[tuple[View, NDArray[np.intp]]]:
    """Yield runs of slots of a few hours each. A recording's channels stay together."""
    for view in snapshot.views:
        step_counts = np.diff(view.sample_bounds[:, view.slots], axis=0)[0] // STEP_SAMPLES + 1
        part_indices = (step_counts.cumsum() - step_counts) // _BATCH_STEPS
        channels = view.track_metadata["channel"][view.slots]
        recording_starts = np.flatnonzero(np.diff(channels, prepend=channels[:1]) <= 0)
        split_indices = recording_starts[1:][np.diff(part_indices[recording_starts]) > 0]
        yield from ((view, slots) for slots in np.split(view.slots, split_indices))


def scan_slots(
    view: View,
    slots: NDArray[np.intp],
    window: Window,
    min_confidence: float,
    model_runner: ModelRunner,
) -> WindowResult:
    """Return the spans that `window` shares with some `slots` of `view`, by an exact scan."""
    raise_if_cancelled()
    arguments = Snapshot([view]), slots, window, min_confidence
    return model_runner.run(functools.partial(pipeline.scan_window, *arguments))


def _list_explained_slots(result: WindowResult) -> list[int]:
    """Return the slots of `scan_slots` in which one confident span matches most of the window."""
    min_steps = _MIN_EXPLAINED_FRACTION * sum(result.is_non_stationary)
    return [
        span.track_index
        for span in result.spans
        if span.confidence >= MIN_EXPLAINING_CONFIDENCE and span.matched_steps >= min_steps
    ]


def _iter_playbacks(
    pairs: Sequence[tuple[Span, Match]], options: AuditOptions
) -> Iterator[list[Span]]:
    """Yield each early span with those that resume the clip after it, or else all spans."""
    if not options.requires_single_playback:
        yield [span for span, _ in pairs]
        return
    pairs = sorted(pairs, key=lambda pair: pair[1].start_seconds)
    for index, (first_span, previous) in enumerate(pairs):
        if options.within_seconds is not None and previous.start_seconds > options.within_seconds:
            return
        playback = [first_span]
        for span, match in pairs[index + 1 :]:
            repeated_seconds = previous.query_end_seconds - match.query_start_seconds
            if match.channel == previous.channel and repeated_seconds <= _MAX_REPEATED_SECONDS:
                playback.append(span)
                previous = match
        yield playback


def _compute_coverage(spans: Sequence[Span], occurrences: Occurrences) -> float:
    """Return the fraction of the query's non-stationary steps that some span matches."""
    intervals = list[tuple[float, ...]]()
    for span in spans:
        edges = [
            span.query_start_step,
            *(step for gap in span.gaps for step in gap.query_interval),
            span.query_end_step,
        ]
        intervals += itertools.batched(edges, 2)
    covered_count, next_step = 0, 0
    for start_step, end_step in sorted(intervals):
        covered_count += occurrences.count_non_stationary_steps(
            max(next_step, start_step + 0.25), end_step + 0.75
        )
        next_step = max(next_step, int(end_step + 0.75))
    return covered_count / occurrences.count_non_stationary_steps() if covered_count else 0.0
