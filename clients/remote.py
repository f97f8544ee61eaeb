"""The blocking gRPC client."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from google.protobuf.message import Message

from earmark.api import limits, requests, results
from earmark.api.archive import Archive
from earmark.api.audio import Audio, LiveAudio, convert_chunk_to_bytes
from earmark.api.errors import InvalidInputError
from earmark.api.requests import Filter, NewRecording, Progress, Query, Stored
from earmark.api.results import AddResult, SearchResult
from earmark.api.security import File
from earmark.clients.connection import Connection
from earmark.v1 import convert, parts
from earmark.v1 import earmark_pb2 as pb
from earmark.v1.convert import from_message, to_message

if TYPE_CHECKING:
    from earmark.api.vectors import Vectors

_PART_BYTES = 2 << 20
_BATCH_BYTES = 16 << 20


class Client(Archive):
    """A server at `host:port`. `timeout` bounds each call but a bulk add or a monitor, in seconds.

    `tls` trusts the usual authorities, and `tls_ca` those in a file. `tls_cert` and `tls_key`
    are for mutual TLS. A `token` goes unencrypted only to loopback, unless `allow_insecure`.
    """

    def __init__(
        self,
        address: str,
        *,
        collection: str = requests.DEFAULT_COLLECTION,
        timeout: float | None = None,
        token: str | None = None,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        allow_insecure: bool = False,
    ) -> None:
        super().__init__(collection)
        self.address, self._timeout = address, timeout
        files = tls_ca, tls_key, tls_cert
        self._connection = Connection(address, token, tls, files, allow_insecure)
        self._stub = self._connection.stub

    def list_collections(self) -> list[results.Collection]:
        response = self._call(self._stub.ListCollections, pb.ListCollectionsRequest())
        return [from_message(results.Collection, item) for item in response.results]

    def stats(self) -> results.Stats:
        response = self._call(self._stub.GetStats, self._create_request(pb.GetStatsRequest))
        return from_message(results.Stats, response)

    def verify(self) -> results.Verification:
        response = self._call(self._stub.VerifyIndex, pb.VerifyIndexRequest())
        return from_message(results.Verification, response)

    def close(self) -> None:
        self._connection.close()

    def _create_collection(self, split_channels: bool) -> None:
        request = pb.CreateCollectionRequest(
            name=self.collection_name, split_channels=split_channels
        )
        self._call(self._stub.CreateCollection, request)

    def _delete_collection(self, force: bool) -> None:
        request = pb.DeleteCollectionRequest(name=self.collection_name, force=force)
        self._call(self._stub.DeleteCollection, request)

    def _add(self, item: NewRecording) -> results.Recording:
        if item.audio.size() <= _PART_BYTES:
            (request,) = self._create_add_requests(item)
            return from_message(results.Recording, self._call(self._stub.AddRecording, request))
        (result,) = self._add_stream(iter([item]), self._timeout)
        return result.unwrap()

    def _add_stream(
        self, items: Iterator[NewRecording], timeout: float | None = None
    ) -> Iterator[AddResult]:
        # An entry for each item: its result if it failed here, or None if it was sent.
        pending_results = deque[AddResult | None]()

        def iter_messages() -> Iterator[pb.AddRecordingRequest]:
            for item in items:
                try:
                    item.check()
                    item_messages = self._create_add_requests(item)
                except InvalidInputError as error:
                    pending_results.append(AddResult(item.id, error=error))
                    continue
                pending_results.append(None)
                yield from item_messages

        for response in self._connection.stream(self._stub.AddRecordings, iter_messages(), timeout):
            yield from iter(pending_results.popleft, None)
            yield from_message(AddResult, response)
        yield from filter(None, pending_results)

    def _create_add_requests(self, item: NewRecording) -> Iterator[pb.AddRecordingRequest]:
        return _attach_query(
            self._create_request(pb.AddRecordingRequest, item, audio=None), item.audio
        )

    def _get(self, id: str) -> results.Recording:
        request = self._create_request(pb.GetRecordingRequest, id=id)
        return from_message(results.Recording, self._call(self._stub.GetRecording, request))

    def _update(self, update: requests.Update) -> results.Recording:
        request = self._create_request(pb.UpdateRecordingRequest, update)
        return from_message(results.Recording, self._call(self._stub.UpdateRecording, request))

    def _delete(self, id: str) -> None:
        self._call(
            self._stub.DeleteRecording, self._create_request(pb.DeleteRecordingRequest, id=id)
        )

    def _delete_many(self, filter: Filter) -> int:
        request = self._create_request(pb.DeleteRecordingsRequest, filter=filter)
        return int(self._call(self._stub.DeleteRecordings, request).count)

    def _list_page(self, filter: Filter, page_size: int, page_token: str) -> results.RecordingPage:
        request = self._create_request(
            pb.ListRecordingsRequest, filter=filter, page_size=page_size, page_token=page_token
        )
        return from_message(results.RecordingPage, self._call(self._stub.ListRecordings, request))

    def _search(
        self, clips: Sequence[Query], options: requests.SearchOptions
    ) -> list[SearchResult]:
        results_by_index: dict[int, SearchResult] = {}
        audio_fields, stored_queries, batch_bytes = (
            dict[int, dict[str, Any]](),
            dict[int, Stored](),
            0,
        )

        def send_batch() -> None:
            request = self._create_request(
                pb.SearchBatchRequest,
                options,
                clips=[*audio_fields.values()],
                stored=[*stored_queries.values()],
                filter=None if options.filter is requests.EVERYTHING else options.filter,
            )
            responses = self._call(self._stub.SearchBatch, request).results
            for index, response in zip([*audio_fields, *stored_queries], responses, strict=True):
                results_by_index[index] = from_message(SearchResult, response)
            audio_fields.clear()
            stored_queries.clear()

        for index, clip in enumerate(clips):
            try:
                if isinstance(clip, Stored):
                    stored_queries[index] = clip
                elif clip.size() > _PART_BYTES:
                    messages = _attach_query(self._create_request(pb.SearchRequest, options), clip)
                    response = self._call(self._stub.SearchUpload, messages)
                    results_by_index[index] = from_message(SearchResult, response)
                else:
                    with clip.open() as file:
                        audio_fields[index] = convert.build_audio_fields(
                            clip, content := file.read()
                        )
                    batch_bytes += len(content)
            except InvalidInputError as error:
                results_by_index[index] = SearchResult(error=error)
            if (
                batch_bytes > _BATCH_BYTES
                or len(audio_fields) + len(stored_queries) == limits.MAX_BATCH_CLIPS
            ):
                send_batch()
                batch_bytes = 0
        if audio_fields or stored_queries:
            send_batch()
        return [results_by_index[index] for index in range(len(clips))]

    def _search_all(
        self, clip: Query, options: requests.SearchAllOptions, progress: Progress
    ) -> Iterator[results.Finding]:
        messages = _attach_query(self._create_request(pb.SearchAllRequest, options), clip)
        for response in self._iter_responses(self._stub.SearchAll, messages, progress):
            yield from (from_message(results.Finding, item) for item in response.results)

    def _audit(
        self, clips: Sequence[Query], options: requests.AuditOptions, progress: Progress
    ) -> Iterator[results.AuditRow]:
        uploads = [
            _attach_query(self._create_request(pb.AuditRequest, None if index else options), clip)
            for index, clip in enumerate(clips)
        ]
        for response in self._iter_responses(self._stub.Audit, itertools.chain(*uploads), progress):
            yield from (from_message(results.AuditRow, item) for item in response.results)

    def _search_collection(
        self, options: requests.SearchCollectionOptions, progress: Progress
    ) -> Iterator[results.RecordingMatches]:
        request = self._create_request(pb.SearchCollectionRequest, options)
        for response in self._iter_responses(self._stub.SearchCollection, request, progress):
            yield from (from_message(results.RecordingMatches, item) for item in response.results)

    def _duplicates(
        self, options: requests.DuplicateOptions, progress: Progress
    ) -> list[results.DuplicateGroup]:
        request = self._create_request(pb.FindDuplicatesRequest, options)
        return parts.join_duplicates(
            self._iter_responses(self._stub.FindDuplicates, request, progress)
        )

    def _monitor(
        self,
        audio: Audio | LiveAudio,
        options: requests.MonitorOptions,
        on_damage: Callable[[str], None],
    ) -> Iterator[results.Event]:
        request = self._create_request(
            pb.MonitorRequest, options, whole_file=isinstance(audio, Audio)
        )
        messages = (
            _attach_query(request, audio)
            if isinstance(audio, Audio)
            else _iter_live_parts(request, audio)
        )
        for response in self._connection.stream(self._stub.Monitor, messages, None, abort=True):
            if response.damage:
                on_damage(response.damage)
            else:
                yield from_message(results.Event, response.event)

    def _similar(self, query: Query, options: requests.SimilarOptions) -> results.SimilarResult:
        messages = _attach_query(self._create_request(pb.FindSimilarRequest, options), query)
        response = self._call(self._stub.FindSimilarUpload, messages)
        return from_message(results.SimilarResult, response)

    def _cluster(
        self, options: requests.ClusterOptions, progress: Progress
    ) -> results.ClusterResult:
        request = self._create_request(pb.ClusterRequest, options)
        return parts.join_clusters(
            self._iter_responses(self._stub.StreamClusters, request, progress)
        )

    def _cluster_vectors(
        self, vectors: "Vectors", scale: requests.Scale, progress: Progress
    ) -> results.VectorClusters:
        values, dimensions = vectors.reshape(-1), vectors.shape[1]
        messages = (
            pb.ClusterVectorsRequest(
                values=values[start : start + parts.PART_VALUES].tolist(),
                dimensions=dimensions,
                **vars(scale),
            )
            for start in range(0, max(1, len(values)), parts.PART_VALUES)
        )
        responses = self._iter_responses(self._stub.ClusterVectors, messages, progress)
        return parts.join_vectors(responses, dimensions)

    def _create_request[AnyMessage: Message](
        self, message_type: type[AnyMessage], value: object = None, **extra_fields: object
    ) -> AnyMessage:
        return to_message(message_type, value, collection=self.collection_name, **extra_fields)

    def _call(self, rpc: Any, request: object) -> Any:
        return self._connection.call(rpc, request, self._timeout)

    def _iter_responses(self, rpc: Any, request: object, progress: Progress) -> Iterator[Any]:
        with contextlib.closing(self._connection.stream(rpc, request, self._timeout)) as responses:
            for response in responses:
                progress(response.progress)
                yield response


def _attach_query(request: Any, query: Query) -> Iterator[Any]:
    """Return the messages that carry a query: `request` first. Unreadable audio fails now."""
    if isinstance(query, Stored):
        request.stored.CopyFrom(to_message(pb.Stored, query))
        return iter([request])
    messages = _iter_upload_parts(request, query)
    return itertools.chain([next(messages)], messages)


def _iter_upload_parts(request: Any, audio: Audio) -> Iterator[Any]:
    if audio.size() > limits.MAX_UPLOAD_BYTES:
        raise InvalidInputError(f"an upload is over {limits.MAX_UPLOAD_BYTES} bytes")
    with audio.open() as file:
        request.audio.CopyFrom(convert.audio_to_message(audio, file.read(_PART_BYTES)))
        while next_content := file.read(_PART_BYTES):
            request.audio.continued = True
            yield request
            request = type(request)(audio=pb.Audio(content=next_content))
        yield request


def _iter_live_parts(request: pb.MonitorRequest, audio: LiveAudio) -> Iterator[pb.MonitorRequest]:
    if audio.pcm:
        audio.pcm.check()
    request.audio.CopyFrom(convert.audio_to_message(audio, b""))
    yield request
    for chunk in map(convert_chunk_to_bytes, audio.chunks):
        for start in range(0, len(chunk), _PART_BYTES):
            yield pb.MonitorRequest(audio=pb.Audio(content=chunk[start : start + _PART_BYTES]))
