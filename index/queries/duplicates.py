"""Finds audio that recordings share, by searching the collection for each of them.

Audio that a search has matched is not searched for again. So a greeting in every call costs one
scan, and makes one group.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from earmark.api.requests import DEFAULT_MIN_SHARED_SECONDS, DuplicateOptions, Progress
from earmark.api.results import DuplicateGroup
from earmark.index.backend.protocol import Backend
from earmark.index.features.grid import SAMPLE_RATE, STEP_SECONDS
from earmark.index.matching import widening
from earmark.index.matching.occurrences import Occurrences
from earmark.index.matching.pipeline import CANDIDATE_LIMIT
from earmark.index.matching.spans import Span, WindowResult
from earmark.index.queries.duplicate_embeddings import EmbeddingTable
from earmark.index.queries.duplicate_groups import build_groups
from earmark.index.queries.duplicate_links import (
    Excerpt,
    Link,
    compute_linked_intervals,
    refine_links,
)
from earmark.index.sources.windows import Window
from earmark.index.store.snapshot import Track

# A window is searched if it has this many unmatched steps, and a span is new if it has this many.
_MIN_UNMATCHED_WINDOW_STEPS, _MIN_UNMATCHED_SPAN_STEPS = 4, 8
# A window that is still saturated at this candidate limit is scanned exhaustively.
_MAX_CANDIDATE_LIMIT = CANDIDATE_LIMIT * widening.WIDENING_FACTOR**2


def find_duplicates(
    backend: Backend, options: DuplicateOptions, progress: Progress
) -> list[DuplicateGroup]:
    """Return a group for each stretch of audio that several recordings share."""
    # A short link may be a fragment of one that reaches `min_seconds` once it is extended.
    min_fragment_steps = min(options.min_seconds, DEFAULT_MIN_SHARED_SECONDS) / STEP_SECONDS
    search = _LinkSearch(backend, options.min_confidence)
    links = [
        link
        for link in search.iter_links(progress)
        if link.target.length_steps >= min_fragment_steps
    ]
    if not links:
        return []
    model = backend.searcher.model_runner.primary_model
    table = EmbeddingTable(backend.iter_tracks(), compute_linked_intervals(links), model)
    min_steps = options.min_seconds / STEP_SECONDS
    refined = (link for link in refine_links(links, table) if link.target.length_steps >= min_steps)
    return build_groups(refined, table)


class _LinkSearch:
    """Searches for every track's windows, except for the steps that are already matched."""

    def __init__(self, backend: Backend, min_confidence: float) -> None:
        self._backend, self._min_confidence = backend, min_confidence
        self._matched_masks: dict[Track, NDArray[np.bool_]] = {}

    def iter_links(self, progress: Progress) -> Iterator[Link]:
        total_samples, searched_samples = max(1, self._backend.count_tracks_and_samples()[1]), 0.0
        occurrences = Occurrences(self._min_confidence)
        for batch in itertools.batched(self._iter_items(), 4 * self._backend.searcher.batch_size):
            windows = [item for item in batch if isinstance(item, Window) and _needs_search(item)]
            results = dict(
                zip(map(id, windows), self._search_windows(windows, CANDIDATE_LIMIT), strict=True)
            )
            for item in batch:
                if isinstance(item, Window):
                    result = results.get(id(item), WindowResult([], b"\1" * item.step_count))
                    occurrences.add(item, self._complete_result(item, result))
                    continue
                for span in occurrences.finish():
                    if span.track.id != item.id:
                        target = Excerpt(span.track, span.track_interval)
                        yield Link(Excerpt(item, span.query_interval), target)
                occurrences = Occurrences(self._min_confidence)
                searched_samples += item.duration_seconds * SAMPLE_RATE
            progress(min(1, round(searched_samples) / total_samples))

    def _iter_items(self) -> Iterator[Window | Track]:
        """Yield each track's windows, and then the track."""
        for source in self._backend.iter_tracks():
            mask = self._get_matched_mask(source.track)
            for window in source.iter_windows():
                yield window._replace(
                    skipped_steps=mask[window.first_step :][: window.step_count],
                    excluded_track=source.track,
                    retries_retrieval=False,
                )
            yield source.track

    def _search_windows(
        self, windows: Sequence[Window], candidate_limit: int
    ) -> list[WindowResult]:
        return self._backend.search_windows(windows, candidate_limit, self._min_confidence)

    def _complete_result(self, window: Window, first_result: WindowResult) -> WindowResult:
        """Widen the search while new copies saturate the window, and mark them as matched."""

        def search_wider(windows: list[Window], candidate_limit: int) -> list[WindowResult]:
            if candidate_limit <= _MAX_CANDIDATE_LIMIT:
                return self._search_windows(windows, candidate_limit)
            spans = self._backend.scan_window(window, self._min_confidence)
            return [first_result._replace(spans=spans)]

        (result,) = widening.widen_saturated_windows(
            [window], [first_result], search_wider, self._needs_widening
        )
        for span in result.spans:
            if span.confidence >= self._min_confidence and span.occurrence_logit >= 0:
                self._get_span_mask(span)[:] = True
        return result._replace(spans=[span.drop_sums() for span in result.spans])

    def _needs_widening(self, spans: Sequence[Span], candidate_limit: int) -> bool:
        return candidate_limit <= _MAX_CANDIDATE_LIMIT and widening.is_saturated(
            [
                span
                for span in spans
                if np.count_nonzero(~self._get_span_mask(span)) >= _MIN_UNMATCHED_SPAN_STEPS
            ],
            candidate_limit,
        )

    def _get_span_mask(self, span: Span) -> NDArray[np.bool_]:
        return self._get_matched_mask(span.track)[round(span.start_step) : round(span.end_step)]

    def _get_matched_mask(self, track: Track) -> NDArray[np.bool_]:
        """Return the `(steps,)` mask, which is updated in place, of a track's matched steps."""
        if track not in self._matched_masks:
            step_count = int(track.duration_seconds / STEP_SECONDS) + 2
            self._matched_masks[track] = np.zeros(step_count, bool)
        return self._matched_masks[track]


def _needs_search(window: Window) -> bool:
    if window.skipped_steps is None:
        return True
    unmatched_count = np.count_nonzero(~window.skipped_steps)
    return bool(unmatched_count >= min(_MIN_UNMATCHED_WINDOW_STEPS, window.step_count))
