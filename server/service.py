"""The RPCs of `earmark.v1.Earmark`, each a call to the index."""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from numpy.typing import NDArray

from earmark.api import limits, requests
from earmark.api.archive import Archive
from earmark.api.audio import Audio, LiveAudio
from earmark.api.errors import InvalidInputError
from earmark.api.requests import Filter, NewRecording, Progress, Query, Stored
from earmark.api.results import AuditTotals, ClusterResult
from earmark.api.vectors import check_size
from earmark.server.call import current_call
from earmark.server.interceptor import read_first_message
from earmark.server.long_calls import run_to_completion, run_with_progress
from earmark.server.uploads import Uploads
from earmark.v1 import convert, parts
from earmark.v1 import earmark_pb2 as pb
from earmark.v1.convert import from_message, to_message
from earmark.v1.earmark_pb2_grpc import EarmarkServicer

type Context = grpc.ServicerContext


class Service(EarmarkServicer):
    """The .proto files document each method."""

    def __init__(self, upload_directory: Path) -> None:
        self._upload_directory = upload_directory

    def CreateCollection(self, request: pb.CreateCollectionRequest, context: Context) -> Empty:
        current_call.get().create_collection(request.name, request.split_channels)
        return Empty()

    def ListCollections(
        self, request: pb.ListCollectionsRequest, context: Context
    ) -> pb.ListCollectionsResponse:
        results = current_call.get().list_collections()
        return to_message(pb.ListCollectionsResponse, None, results=results)

    def DeleteCollection(self, request: pb.DeleteCollectionRequest, context: Context) -> Empty:
        current_call.get().delete_collection(request.name, request.force)
        return Empty()

    def AddRecording(self, request: pb.AddRecordingRequest, context: Context) -> pb.Recording:
        item = _read_new_recording(request, _read_complete_audio(request.audio))
        return to_message(pb.Recording, current_call.get().add_recording(request.collection, item))

    def AddRecordings(
        self, request_iterator: Iterator[pb.AddRecordingRequest], context: Context
    ) -> Iterator[pb.AddRecordingsResponse]:
        if (first_request := next(request_iterator, None)) is None:
            return
        collection = first_request.collection or requests.DEFAULT_COLLECTION
        received = deque[Audio]()

        def iter_items() -> Iterator[NewRecording]:
            for request in itertools.chain([first_request], request_iterator):
                if request.collection not in ("", collection):
                    raise InvalidInputError(
                        "a stream adds to one collection: that of its first message"
                    )
                received.append(audio := uploads.receive(request.audio, request_iterator))
                yield _read_new_recording(request, audio)

        with Uploads(self._upload_directory) as uploads:
            for result in current_call.get().add_recordings(collection, iter_items()):
                uploads.release(received.popleft())
                yield to_message(pb.AddRecordingsResponse, result)

    def GetRecording(self, request: pb.GetRecordingRequest, context: Context) -> pb.Recording:
        return to_message(pb.Recording, self._get_collection(request).get(request.id))

    def ListRecordings(
        self, request: pb.ListRecordingsRequest, context: Context
    ) -> pb.ListRecordingsResponse:
        page = self._get_collection(request).list_page(
            filter=from_message(Filter, request.filter),
            page_size=request.page_size or limits.MAX_PAGE_SIZE,
            page_token=request.page_token,
        )
        return to_message(pb.ListRecordingsResponse, page)

    def UpdateRecording(self, request: pb.UpdateRecordingRequest, context: Context) -> pb.Recording:
        update = from_message(requests.Update, request)
        updated = current_call.get().update_recording(request.collection, update)
        return to_message(pb.Recording, updated)

    def DeleteRecording(self, request: pb.DeleteRecordingRequest, context: Context) -> Empty:
        current_call.get().delete_recording(request.collection, request.id)
        return Empty()

    def DeleteRecordings(
        self, request: pb.DeleteRecordingsRequest, context: Context
    ) -> pb.DeleteRecordingsResponse:
        filter = from_message(Filter, request.filter)
        if filter.ids and not request.filter.only_ids and dataclasses.replace(filter, ids=None):
            raise InvalidInputError(
                "a delete that combines filter.ids with another condition must set"
                " filter.only_ids: without it, an empty list of ids would widen the delete"
            )
        count = current_call.get().delete_recordings(request.collection, filter)
        return pb.DeleteRecordingsResponse(count=count)

    def Search(self, request: pb.SearchRequest, context: Context) -> pb.SearchResponse:
        return self._search_clip(request, lambda: _read_complete_audio(request.audio))

    def SearchUpload(
        self, request_iterator: Iterator[pb.SearchRequest], context: Context
    ) -> pb.SearchResponse:
        request = read_first_message(request_iterator)
        with Uploads(self._upload_directory) as uploads:
            return self._search_clip(
                request, lambda: uploads.receive(request.audio, request_iterator)
            )

    def SearchBatch(
        self, request: pb.SearchBatchRequest, context: Context
    ) -> pb.SearchBatchResponse:
        if len(request.clips) + len(request.stored) > limits.MAX_BATCH_CLIPS:
            raise InvalidInputError(f"a batch holds at most {limits.MAX_BATCH_CLIPS} clips")
        stored = (from_message(Stored, item) for item in request.stored)
        queries: list[Query] = [*map(_read_complete_audio, request.clips), *stored]
        results = self._get_collection(request).search_batch(
            queries, **_read_options(requests.SearchOptions, request)
        )
        return to_message(pb.SearchBatchResponse, None, results=results)

    def SearchAll(
        self, request_iterator: Iterator[pb.SearchAllRequest], context: Context
    ) -> Iterator[pb.SearchAllResponse]:
        request = read_first_message(request_iterator)
        archive, options = (
            self._get_collection(request),
            _read_options(requests.SearchAllOptions, request),
        )
        with Uploads(self._upload_directory) as uploads:
            query = _read_stored_query(request) or uploads.receive(request.audio, request_iterator)
            for progress_fraction, results in run_with_progress(
                lambda progress: archive.search_all(query, progress=progress, **options)
            ):
                yield from parts.pack_results(pb.SearchAllResponse, progress_fraction, results)

    def Audit(
        self, request_iterator: Iterator[pb.AuditRequest], context: Context
    ) -> Iterator[pb.AuditResponse]:
        first = read_first_message(request_iterator)
        archive, options = self._get_collection(first), from_message(requests.AuditOptions, first)
        messages, totals = itertools.chain([first], request_iterator), AuditTotals()
        with Uploads(self._upload_directory) as uploads:
            clips = [
                _read_stored_query(request) or uploads.receive(request.audio, request_iterator)
                for request in itertools.islice(messages, limits.MAX_AUDIT_VERSIONS + 1)
            ]
            for progress_fraction, rows in run_with_progress(
                functools.partial(archive.iter_audit_rows, clips, options)
            ):
                totals = totals.add_rows(rows)
                yield from parts.pack_results(pb.AuditResponse, progress_fraction, rows)
        yield to_message(pb.AuditResponse, None, progress=1, totals=totals)

    def SearchCollection(
        self, request: pb.SearchCollectionRequest, context: Context
    ) -> Iterator[pb.SearchCollectionResponse]:
        archive, options = (
            self._get_collection(request),
            _read_options(requests.SearchCollectionOptions, request),
        )
        for progress_fraction, results in run_with_progress(
            lambda progress: archive.search_collection(progress=progress, **options)
        ):
            yield from parts.pack_results(pb.SearchCollectionResponse, progress_fraction, results)

    def FindDuplicates(
        self, request: pb.FindDuplicatesRequest, context: Context
    ) -> Iterator[pb.FindDuplicatesResponse]:
        archive, options = (
            self._get_collection(request),
            _read_options(requests.DuplicateOptions, request),
        )
        return _stream_result(
            pb.FindDuplicatesResponse,
            lambda progress: archive.duplicates(progress=progress, **options),
            parts.split_duplicates,
        )

    def Monitor(
        self, request_iterator: Iterator[pb.MonitorRequest], context: Context
    ) -> Iterator[pb.MonitorResponse]:
        request, decode_errors = read_first_message(request_iterator), deque[str]()
        archive, options = (
            self._get_collection(request),
            _read_options(requests.MonitorOptions, request),
        )
        with Uploads(self._upload_directory) as uploads:
            audio: Audio | LiveAudio
            if request.whole_file:
                audio = uploads.receive(request.audio, request_iterator)
            else:
                chunks = (
                    part.audio.content for part in itertools.chain([request], request_iterator)
                )
                audio = LiveAudio(
                    chunks, request.audio.filename, convert.message_to_audio(request.audio).pcm
                )
            events = archive.monitor(audio, on_damage=decode_errors.append, **options)
            for event in itertools.chain(events, [None]):
                while decode_errors:
                    yield pb.MonitorResponse(damage=decode_errors.popleft())
                if event:
                    yield to_message(pb.MonitorResponse, None, event=event)

    def FindSimilar(
        self, request: pb.FindSimilarRequest, context: Context
    ) -> pb.FindSimilarResponse:
        return self._find_similar(request, _read_complete_audio(request.audio))

    def FindSimilarUpload(
        self, request_iterator: Iterator[pb.FindSimilarRequest], context: Context
    ) -> pb.FindSimilarResponse:
        request = read_first_message(request_iterator)
        with Uploads(self._upload_directory) as uploads:
            return self._find_similar(request, uploads.receive(request.audio, request_iterator))

    def Cluster(self, request: pb.ClusterRequest, context: Context) -> pb.ClusterResponse:
        return to_message(pb.ClusterResponse, run_to_completion(self._prepare_clustering(request)))

    def StreamClusters(
        self, request: pb.ClusterRequest, context: Context
    ) -> Iterator[pb.StreamClustersResponse]:
        return _stream_result(
            pb.StreamClustersResponse, self._prepare_clustering(request), parts.split_clusters
        )

    def ClusterVectors(
        self, request_iterator: Iterator[pb.ClusterVectorsRequest], context: Context
    ) -> Iterator[pb.ClusterVectorsResponse]:
        request = read_first_message(request_iterator)
        archive, scale = current_call.get().get_archive(), _read_options(requests.Scale, request)
        vectors = _receive_vectors(itertools.chain([request], request_iterator), request.dimensions)
        return _stream_result(
            pb.ClusterVectorsResponse,
            lambda progress: archive.cluster_vectors(vectors, progress=progress, **scale),
            parts.split_vectors,
        )

    def GetStats(self, request: pb.GetStatsRequest, context: Context) -> pb.Stats:
        return to_message(pb.Stats, current_call.get().get_stats(request.collection))

    def VerifyIndex(self, request: pb.VerifyIndexRequest, context: Context) -> pb.Verification:
        return to_message(pb.Verification, current_call.get().verify_index())

    def _get_collection(self, request: Any) -> Archive:
        return current_call.get().get_collection(request.collection)

    def _search_clip(
        self, request: pb.SearchRequest, audio: Callable[[], Audio]
    ) -> pb.SearchResponse:
        archive, options = (
            self._get_collection(request),
            _read_options(requests.SearchOptions, request),
        )
        return to_message(
            pb.SearchResponse, archive.search(_read_stored_query(request) or audio(), **options)
        )

    def _prepare_clustering(
        self, request: pb.ClusterRequest
    ) -> Callable[[Progress], ClusterResult]:
        archive, options = (
            self._get_collection(request),
            _read_options(requests.ClusterOptions, request),
        )
        return lambda progress: archive.cluster(progress=progress, **options)

    def _find_similar(self, request: pb.FindSimilarRequest, audio: Audio) -> pb.FindSimilarResponse:
        result = self._get_collection(request).similar(
            audio if request.HasField("audio") else _read_stored_query(request),
            id=request.id if request.HasField("id") else None,
            **_read_options(requests.SimilarOptions, request),
        )
        return to_message(pb.FindSimilarResponse, result)


def _read_options(options_type: type[object], request: Any) -> dict[str, Any]:
    return vars(from_message(options_type, request))


def _stream_result[AnyMessage: Message, Result](
    message_type: type[AnyMessage],
    work: Callable[[Progress], Result],
    split: Callable[[Result], Iterator[AnyMessage]],
) -> Iterator[AnyMessage]:
    """Report the work's progress, and then send its result in parts."""
    for progress_fraction, results in run_with_progress(lambda progress: [work(progress)]):
        yield from (
            split(results[0])
            if results
            else [to_message(message_type, None, progress=progress_fraction)]
        )


def _read_stored_query(request: Any) -> Stored | None:
    return from_message(Stored, request.stored) if request.HasField("stored") else None


def _read_complete_audio(message: pb.Audio) -> Audio:
    if message.continued:
        raise InvalidInputError("`continued` is only for the RPCs that take a stream")
    return convert.message_to_audio(message)


def _read_new_recording(request: pb.AddRecordingRequest, audio: Audio) -> NewRecording:
    try:
        time: Any = (
            convert.message_to_time(request.recorded_at)
            if request.HasField("recorded_at")
            else None
        )
    except InvalidInputError as error:
        time = str(error)  # This fails `NewRecording.check`, so a stream's other items continue.
    return NewRecording(
        request.id,
        audio,
        dict(request.labels),
        request.replace,
        request.source_version,
        time,
        request.keep_labels,
        request.source_location,
    )


def _receive_vectors(
    stream: Iterator[pb.ClusterVectorsRequest], dimensions: int
) -> NDArray[np.float64]:
    chunks, count = [], 0
    for request in stream:
        count += len(request.values)
        check_size(count, dimensions)
        chunks.append(np.array(request.values, np.float64))
    if count % dimensions:
        raise InvalidInputError(f"{count} values aren't whole vectors of {dimensions} dimensions")
    return np.concatenate(chunks).reshape(-1, dimensions)
