"""The routes that search and group."""

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from earmark.api import limits, requests, results
from earmark.api.audio import LiveAudio
from earmark.api.errors import InvalidInputError
from earmark.api.json_encoding import get_present_fields
from earmark.api.requests import Progress
from earmark.server.http import bodies
from earmark.server.http import parameters as schemas
from earmark.server.http.exchange import current_exchange
from earmark.server.http.routing import COLLECTION_PATH, JsonLinesResponse, declare_route
from earmark.server.long_calls import run_to_completion, run_with_progress

# For this long, a live stream that can't be decoded still gets an error status.
_STATUS_DELAY_SECONDS = 3
_SEARCH_OPTIONS = "top_k", "method", "min_confidence", "filter", "allow_partial"
_AUDIT_OPTIONS = "min_coverage", "min_confidence", "filter", "within_seconds"
_MONITOR_OPTIONS = (
    *("stream_id", "start_time", "offset_seconds", "last_event_id"),
    *("finals_only", "min_seconds", "min_confidence", "filter"),
)


@dataclass(frozen=True)
class SearchLine:
    """The result for one clip. `error` is only in a batch."""

    matches: list[results.Match]
    truncated: bool
    damage: str = ""
    error: str | None = None
    missing_shards: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class SearchLines:
    results: list[SearchLine]


@dataclass(frozen=True)
class TotalsLine:
    totals: results.AuditTotals


@dataclass(frozen=True, kw_only=True)
class EventLine(results.Match):
    event_id: str
    stream_id: str
    kind: results.Kind
    played_fraction: float


@dataclass(frozen=True)
class DamageLine:
    damage: str


def _declare_query(
    rpc_name: str, name: str, model: object, *, takes_audio: bool = True, streams: bool = False
) -> Callable[[Callable[..., object]], object]:
    response_class = JsonLinesResponse if streams else None
    path = f"{COLLECTION_PATH}/{name}"
    return declare_route(
        rpc_name, "POST", path, model, takes_audio=takes_audio, response_class=response_class
    )


@_declare_query("Search", "search", SearchLine)
def search(collection: str, query: Annotated[schemas.SearchParameters, Query()]) -> object:
    """Find where a clip, or a part of it, occurs."""
    archive = current_exchange.get().call.get_collection(collection)
    return archive.search(*_read_queries(query, 1), **query.select_fields(*_SEARCH_OPTIONS))


@_declare_query("SearchBatch", "search-batch", SearchLines)
def search_batch(collection: str, query: Annotated[schemas.SearchParameters, Query()]) -> object:
    """Search for each file of a form, and then each `id`. One that can't be read fails alone."""
    archive = current_exchange.get().call.get_collection(collection)
    clips = _read_queries(query, limits.MAX_BATCH_CLIPS)
    return {"results": archive.search_batch(clips, **query.select_fields(*_SEARCH_OPTIONS))}


@_declare_query("SearchAll", "search-all", results.Finding, streams=True)
def search_all(collection: str, query: Annotated[schemas.SearchAllParameters, Query()]) -> object:
    """Stream every recording that contains a clip, or every one that lacks it."""
    archive = current_exchange.get().call.get_collection(collection)
    (clip,), options = _read_queries(query, 1), query.select_fields("lacking", *_AUDIT_OPTIONS)
    return _stream_results(lambda progress: archive.search_all(clip, progress=progress, **options))


@_declare_query("Audit", "audit", results.AuditRow | TotalsLine, streams=True)
def audit(collection: str, query: Annotated[schemas.AuditParameters, Query()]) -> object:
    """Stream a row for each recording, and then the totals. Each file or `id` is a version."""
    archive = current_exchange.get().call.get_collection(collection)
    options = requests.AuditOptions(**query.select_fields(*_AUDIT_OPTIONS))
    clips = _read_queries(query, limits.MAX_AUDIT_VERSIONS)

    def iter_lines(progress: Progress) -> Iterator[object]:
        totals = results.AuditTotals()
        for row in archive.iter_audit_rows(clips, options, progress):
            totals = totals.add_rows([row])
            yield row
        yield TotalsLine(totals)

    return _stream_results(iter_lines)


@_declare_query(
    "SearchCollection",
    "search-collection",
    results.RecordingMatches,
    takes_audio=False,
    streams=True,
)
def search_collection(
    collection: str,
    query: Annotated[schemas.SearchCollectionParameters, Query()],
    body: schemas.FilterBody | None = None,
) -> object:
    """Stream the matches of each recording of `source` that the body's filter selects."""
    archive = current_exchange.get().call.get_collection(collection)
    options = query.select_fields("source", "min_confidence", "filter")
    options["source_filter"] = requests.Filter(**vars(body or schemas.FilterBody()))
    return _stream_results(lambda progress: archive.search_collection(progress=progress, **options))


@_declare_query(
    "FindDuplicates", "duplicates", results.DuplicateGroup, takes_audio=False, streams=True
)
def find_duplicates(
    collection: str, query: Annotated[schemas.DuplicateParameters, Query()]
) -> object:
    """Stream the groups of spans that share audio, the most widespread first."""
    archive = current_exchange.get().call.get_collection(collection)
    options = query.select_fields("min_seconds", "min_confidence", "filter")
    return _stream_results(lambda progress: archive.duplicates(progress=progress, **options))


@_declare_query("Monitor", "monitor", EventLine | DamageLine, streams=True)
def monitor(collection: str, query: Annotated[schemas.MonitorParameters, Query()]) -> object:
    """Stream an event for each occurrence of a recording in the body, while that is being sent."""
    exchange, decode_errors = current_exchange.get(), deque[str]()
    archive = exchange.call.get_collection(collection)
    is_file = query.whole_file or exchange.headers.get("content-type", "").startswith("multipart/")
    events = archive.monitor(
        bodies.read_audio(exchange, query)
        if is_file
        else LiveAudio(_iter_live_body(), query.filename, query.get_pcm_format()),
        on_damage=decode_errors.append,
        **query.select_fields(*_MONITOR_OPTIONS),
    )

    def iter_batches() -> Iterator[Sequence[object]]:
        for event in itertools.chain(events, [None]):
            while decode_errors:
                yield [DamageLine(decode_errors.popleft())]
            if event:
                fields = {"kind": event.kind, "played_fraction": event.played_fraction}
                yield [
                    {
                        "event_id": event.id,
                        "stream_id": query.stream_id,
                        **fields,
                        **get_present_fields(event.match),
                    }
                ]

    return exchange.stream_lines(iter_batches())


@_declare_query("FindSimilar", "similar", results.SimilarResult)
def find_similar(collection: str, query: Annotated[schemas.SimilarParameters, Query()]) -> object:
    """Rank whole recordings by how much they sound like a clip or a recording."""
    archive = current_exchange.get().call.get_collection(collection)
    options = query.select_fields("top_k", "filter", "allow_partial")
    return archive.similar(*_read_queries(query, 1), **options)


@_declare_query("Cluster", "cluster", results.ClusterResult, takes_audio=False)
def cluster(collection: str, query: Annotated[schemas.ClusterParameters, Query()]) -> object:
    """Group recordings, or segments of them. The number of groups comes from the data."""
    archive = current_exchange.get().call.get_collection(collection)
    options = query.select_fields("features", "segments", "bandwidth", "detail", "points", "filter")
    return _run_long_call(functools.partial(archive.cluster, ids=query.id or None, **options))


@declare_route("ClusterVectors", "POST", "/v1/cluster-vectors", results.VectorClusters)
def cluster_vectors(
    body: schemas.VectorsBody, query: Annotated[schemas.ScaleParameters, Query()]
) -> object:
    """Group the caller's vectors by mean-shift."""
    archive = current_exchange.get().call.get_archive()
    return _run_long_call(functools.partial(archive.cluster_vectors, body.vectors, **vars(query)))


def _iter_live_body() -> Iterator[bytes]:
    """Return the body's chunks, and send the status early: there may be no event for hours."""
    exchange, status_time = current_exchange.get(), time.monotonic() + _STATUS_DELAY_SECONDS

    def iter_chunks() -> Iterator[bytes]:
        for chunk in exchange.iter_body():
            yield chunk
            if time.monotonic() > status_time:
                exchange.start_lines()

    return iter_chunks()


def _read_queries(query: schemas.QueryParameters, max_count: int) -> list[requests.Query]:
    stored = query.list_stored_queries()
    clips = bodies.iter_audio(current_exchange.get(), query, max_count)
    queries: list[requests.Query] = [*clips, *stored]
    if not 1 <= len(queries) <= max_count:
        expected = "one clip or id" if max_count == 1 else f"1 to {max_count} clips or ids"
        raise InvalidInputError(
            f"give {expected}, not {len(queries)}: a clip is the request's body"
        )
    return queries


def _stream_results(work: Callable[[Progress], Iterable[object]]) -> Response:
    return current_exchange.get().stream_lines(batch for _, batch in run_with_progress(work))


def _run_long_call(work: Callable[..., object]) -> object:
    return run_to_completion(lambda progress: work(progress=progress))
