"""Answers a batch of queries by either method. A query that can't be read fails alone."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from earmark.api import limits
from earmark.api.errors import EarmarkError, InvalidInputError
from earmark.api.requests import Progress, SearchOptions
from earmark.api.results import Match, RecordingMatches, SearchResult
from earmark.index.backend.local import TWO_STAGE_BATCH_CLIPS
from earmark.index.backend.protocol import Backend
from earmark.index.matching import widening
from earmark.index.matching.matches import to_matches_with_origins
from earmark.index.matching.occurrences import Occurrences
from earmark.index.matching.spans import Span, WindowResult
from earmark.index.queries.pitch import search_at_any_pitch
from earmark.index.sources.readers import Source
from earmark.index.sources.windows import Window
from earmark.index.two_stage.clip import Clip, read_clip


class _SourceResult(NamedTuple):
    """The matches of one channel of a query."""

    scored_matches: list[tuple[float, Match]]  # A higher score ranks first.
    is_incomplete: bool = False  # Whether a candidate limit may have excluded matches.


def search_queries(
    backend: Backend, queries: Sequence[Sequence[Source] | EarmarkError], options: SearchOptions
) -> list[SearchResult]:
    """Return a result for each query: its channels' matches, ranked together, or its error."""
    search = _search_two_stage if options.method == "two-stage" else _search_auto
    sources = [source for query in queries if not isinstance(query, Exception) for source in query]
    source_results = search(backend, sources, options)
    return [
        SearchResult(error=query)
        if isinstance(query, Exception)
        else _build_result(backend, query, source_results, options.top_k)
        for query in queries
    ]


def search_collection(
    backend: Backend, query_backend: Backend, min_confidence: float, progress: Progress
) -> Iterator[RecordingMatches]:
    """Search `backend` for each recording of `query_backend`."""
    options = SearchOptions(limits.MAX_TOP_K, "auto", min_confidence)
    track_count, _ = query_backend.count_tracks_and_samples()
    backend.count_tracks_and_samples()  # An unknown collection fails even with no queries.
    searched_sources, reported_sources = itertools.tee(query_backend.iter_tracks())
    source_results, done_count = _search_auto(backend, searched_sources, options), 0
    for id, group in itertools.groupby(reported_sources, lambda source: source.track.id):
        channels = list(group)
        result = _build_result(backend, channels, source_results, options.top_k)
        done_count += len(channels)
        progress(done_count / max(track_count, done_count))
        yield RecordingMatches(id, result.matches, result.truncated)


def _search_auto(
    backend: Backend, sources: Iterable[Source], options: SearchOptions
) -> Iterator[_SourceResult | InvalidInputError]:
    """Yield a result for each source. Batches of windows span the sources' boundaries."""
    # One more than `top_k` tells that a result is truncated.
    create_occurrences = functools.partial(
        Occurrences, options.min_confidence, max_count=options.top_k + 1
    )
    occurrences, is_incomplete = create_occurrences(), False
    for batch in itertools.batched(_iter_windows(sources), 4 * backend.searcher.batch_size):
        windows = [item for item in batch if isinstance(item, Window)]
        window_results = _search_windows(backend, windows, options)
        finished = list[tuple[Source | InvalidInputError, list[Span], bool]]()
        for item in batch:
            if isinstance(item, Window):
                result = next(window_results)
                is_incomplete |= widening.is_incomplete(result.spans, options.top_k)
                occurrences.add(item, result)
            else:
                finished.append((item, occurrences.finish(), is_incomplete))
                occurrences, is_incomplete = create_occurrences(), False
        yield from _build_source_results(finished)


def _iter_windows(sources: Iterable[Source]) -> Iterator[Window | Source | InvalidInputError]:
    """Yield each source's windows, and then the source itself or its error."""
    for source in sources:
        try:
            yield from source.iter_windows()
            yield source
        except InvalidInputError as error:
            yield error


def _search_windows(
    backend: Backend, windows: Sequence[Window], options: SearchOptions
) -> Iterator[WindowResult]:
    """Yield each window's result. Those with very many spans are searched one at a time."""

    def search(windows: Sequence[Window], top_k: int) -> list[WindowResult]:
        search_at_one_pitch = functools.partial(
            backend.search_with_widening, min_confidence=options.min_confidence, top_k=top_k
        )
        return search_at_any_pitch(backend, windows, search_at_one_pitch)

    results = search(windows, min(options.top_k, widening.MAX_BATCHED_TOP_K))
    for window, result in zip(windows, results, strict=True):
        if widening.needs_widening(result.spans, widening.MAX_BATCHED_LIMIT, options.top_k):
            yield from search([window], options.top_k)
        else:
            yield result


def _build_source_results(
    finished: Sequence[tuple[Source | InvalidInputError, list[Span], bool]],
) -> Iterator[_SourceResult | InvalidInputError]:
    """Convert each source's spans to matches, with one batch of tensor operations for all."""
    pairs = [
        (source.origin, span)
        for source, spans, _ in finished
        if not isinstance(source, Exception)
        for span in spans
    ]
    matches = iter(to_matches_with_origins([pair[0] for pair in pairs], [p[1] for p in pairs]))
    for source, spans, is_incomplete in finished:
        if isinstance(source, Exception):
            yield source
        else:
            yield _SourceResult([(span.rank, next(matches)) for span in spans], is_incomplete)


def _search_two_stage(
    backend: Backend, sources: Iterable[Source], options: SearchOptions
) -> Iterator[_SourceResult | InvalidInputError]:
    def read_source(source: Source) -> Clip | InvalidInputError:
        try:
            return backend.searcher.model_runner.run(functools.partial(read_clip, source))
        except InvalidInputError as error:
            return error

    for batch in itertools.batched(map(read_source, sources), TWO_STAGE_BATCH_CLIPS):
        clips = [clip for clip in batch if not isinstance(clip, Exception)]
        match_lists = iter(backend.search_two_stage(clips, options))
        for clip in batch:
            if isinstance(clip, Exception):
                yield clip
            else:
                yield _SourceResult([(-match.kl_distance, match) for match in next(match_lists)])


def _build_result(
    backend: Backend,
    sources: Sequence[Source],
    source_results: Iterator[_SourceResult | InvalidInputError],
    top_k: int,
) -> SearchResult:
    """Take one of `source_results` for each of `sources`, and merge them."""
    scored_matches, is_incomplete = list[tuple[float, Match]](), False
    for result in [next(source_results) for _ in sources]:
        if isinstance(result, InvalidInputError):
            return SearchResult(error=result)
        scored_matches += result.scored_matches
        is_incomplete |= result.is_incomplete
    scored_matches.sort(key=lambda pair: (-pair[0], pair[1].id))
    return SearchResult(
        [match for _, match in scored_matches[:top_k]],
        is_incomplete or len(scored_matches) > top_k,
        "; ".join(sources[0].decode_errors),
        None,
        sorted(backend.missing_shards),
    )
