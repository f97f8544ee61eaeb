"""A `Backend` over shards: each method calls every target shard and merges the results."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from earmark.api.errors import UnavailableError
from earmark.api.requests import AuditOptions, ClusterOptions, Filter, SearchOptions, Stored
from earmark.api.results import Finding, Match, Neighbour
from earmark.index import Index
from earmark.index.backend.local import LocalBackend
from earmark.index.cluster.recordings import ItemFeatures
from earmark.index.matching.searcher import WindowSearcher
from earmark.index.matching.similarity import Floats
from earmark.index.matching.spans import Span, WindowResult
from earmark.index.sources.readers import Origin, StoredSource
from earmark.index.sources.windows import StoredFeatures, Window, WindowFeatures
from earmark.index.two_stage.clip import Clip
from earmark.shards.actors import ShardActors, unwrap_results
from earmark.shards.calls import bind_arguments

# A long call processes a page of recordings at a time, which bounds its memory.
PAGE_SECONDS = 10 * 3600


@dataclasses.dataclass
class ShardedBackend:
    """The recordings of `collection` that pass `filter`. See `Backend` for the methods."""

    actors: ShardActors
    collection: str
    filter: Filter
    searcher: WindowSearcher
    background: bool
    allow_partial: bool
    missing_shards: set[int] = dataclasses.field(default_factory=set)

    def count_tracks_and_samples(self) -> tuple[int, int]:
        counts = self._call_shards(LocalBackend.count_tracks_and_samples)
        return sum(tracks for tracks, _ in counts), sum(samples for _, samples in counts)

    def iter_tracks(self) -> Iterator[StoredSource]:
        for shard_index in select_target_shards(self.actors, self.filter):
            yield from self._iter_pages([shard_index], LocalBackend.iter_tracks)

    def load_stored_sources(self, query: Stored) -> list[StoredSource]:
        return _flatten(self._call_shards(bind_arguments(LocalBackend.load_stored_sources, query)))

    def search_windows(
        self, windows: Sequence[Window], candidate_limit: int, min_confidence: float
    ) -> list[WindowResult]:
        return (
            self._merge_results(
                bind_arguments(
                    LocalBackend.search_windows,
                    self._attach_features(windows),
                    candidate_limit,
                    min_confidence,
                )
            )
            if windows
            else []
        )

    def search_with_widening(
        self, windows: Sequence[Window], min_confidence: float, top_k: int
    ) -> list[WindowResult]:
        return (
            self._merge_results(
                bind_arguments(
                    LocalBackend.search_with_widening,
                    self._attach_features(windows),
                    min_confidence,
                    top_k,
                )
            )
            if windows
            else []
        )

    def score_pitches(self, excerpts: Sequence[Window]) -> list[Floats]:
        responses = self._call_shards(bind_arguments(LocalBackend.score_pitches, excerpts))
        return list(np.max(responses, 0))

    def scan_window(self, window: Window, min_confidence: float) -> list[Span]:
        return _flatten(
            self._call_shards(bind_arguments(LocalBackend.scan_window, window, min_confidence))
        )

    def iter_findings(
        self, windows: Sequence[Window], origin: Origin, options: AuditOptions
    ) -> Iterator[tuple[list[Finding], int]]:
        operation = bind_arguments(LocalBackend.iter_findings, windows, origin, options)
        return self._iter_pages(select_target_shards(self.actors, self.filter), operation)

    def search_two_stage(self, clips: Sequence[Clip], options: SearchOptions) -> list[list[Match]]:
        responses = self._call_shards(bind_arguments(LocalBackend.search_two_stage, clips, options))
        return [_flatten(clip_matches) for clip_matches in zip(*responses, strict=True)]

    def find_similar_tracks(
        self, profile: Mapping[str, Tensor], top_k: int, excluded_id: str
    ) -> list[Neighbour]:
        return _flatten(
            self._call_shards(
                bind_arguments(LocalBackend.find_similar_tracks, profile, top_k, excluded_id)
            )
        )

    def extract_cluster_features(self, options: ClusterOptions) -> list[ItemFeatures]:
        return _flatten(
            self._call_shards(bind_arguments(LocalBackend.extract_cluster_features, options))
        )

    def _attach_features(self, windows: Sequence[Window]) -> list[Window]:
        """Extract features here, once, instead of in every shard."""
        raw_windows = [
            window
            for window in windows
            if not isinstance(window.content, StoredFeatures | WindowFeatures)
        ]
        extracted = dict(
            zip(map(id, raw_windows), self.searcher.extract_features(raw_windows), strict=True)
        )
        return [extracted.get(id(window), window) for window in windows]

    def _merge_results(
        self, search: Callable[[LocalBackend], list[WindowResult]]
    ) -> list[WindowResult]:
        responses = self._call_shards(search)
        return [
            WindowResult(
                _flatten([result.spans for result in results]), results[0].is_non_stationary
            )
            for results in zip(*responses, strict=True)
        ]

    def _call_shards[Result](self, operation: Callable[[LocalBackend], Result]) -> list[Result]:
        function = functools.partial(
            _run_on_backend, self.collection, self.filter, self.background, operation
        )
        responses = self.actors.call(select_target_shards(self.actors, self.filter), function)
        if not self.allow_partial:
            return unwrap_results(responses)
        self.missing_shards |= {
            index for index, response in responses.items() if isinstance(response, UnavailableError)
        }
        return unwrap_results(responses, UnavailableError)

    def _iter_pages[Item](
        self, shard_indices: Sequence[int], operation: Callable[[LocalBackend], Iterator[Item]]
    ) -> Iterator[Item]:
        run_on_page = functools.partial(_run_on_page, self.collection, self.filter, operation)
        tokens = dict.fromkeys(shard_indices, "")
        while tokens:
            calls = {
                shard_index: functools.partial(run_on_page, token)
                for shard_index, token in tokens.items()
            }
            responses = dict(zip(calls, unwrap_results(self.actors.call_each(calls)), strict=True))
            tokens = {shard_index: token for shard_index, (_, token) in responses.items() if token}
            yield from _flatten([items for items, _ in responses.values()])


def select_target_shards(actors: ShardActors, filter: Filter) -> Sequence[int]:
    """Return the indices of the shards that may have recordings that pass `filter`."""
    layout = actors.layout
    return (
        sorted(set(map(layout.get_shard_index, filter.ids))) if filter.ids else range(layout.shards)
    )


def _run_on_backend[Item](
    collection: str,
    filter: Filter,
    background: bool,
    operation: Callable[[LocalBackend], Item],
    index: Index,
) -> Item:
    return operation(index.collection(collection).create_backend(filter, background=background))


def _run_on_page[Item](
    collection: str,
    filter: Filter,
    operation: Callable[[LocalBackend], Iterator[Item]],
    token: str,
    index: Index,
) -> tuple[list[Item], str]:
    index = index.collection(collection)
    page = index.list_page(filter=filter, page_token=token)
    cumulative_seconds = itertools.accumulate(
        recording.duration_seconds for recording in page.recordings
    )
    if (size := 1 + sum(seconds < PAGE_SECONDS for seconds in cumulative_seconds)) < len(
        page.recordings
    ):
        page = index.list_page(filter=filter, page_size=size, page_token=token)
    page_filter = dataclasses.replace(filter, ids=[recording.id for recording in page.recordings])
    return list(operation(index.create_backend(page_filter, background=True))), page.next_page_token


def _flatten[Item](parts: Sequence[Sequence[Item]]) -> list[Item]:
    return list(itertools.chain.from_iterable(parts))
