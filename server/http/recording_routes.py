"""The routes that manage collections and recordings."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from earmark.api import checks, limits, results
from earmark.api.audio import Audio
from earmark.api.errors import InvalidInputError
from earmark.api.requests import Filter, NewRecording, Update
from earmark.index.audio.excerpt import encode_excerpt
from earmark.server.http import bodies
from earmark.server.http import parameters as schemas
from earmark.server.http.exchange import current_exchange
from earmark.server.http.routing import COLLECTION_PATH, WavResponse, declare_route
from earmark.server.long_calls import run_to_completion

# An id may hold any character, such as / or .., so it is a query parameter and not in the path.
_RECORDING_PATH = f"{COLLECTION_PATH}/recording"
_RECORDINGS_PATH = f"{COLLECTION_PATH}/recordings"


@dataclass(frozen=True)
class CollectionList:
    results: list[results.Collection]


@dataclass(frozen=True)
class AddLine:
    """The outcome for one file: either `recording` or `error`."""

    id: str
    recording: results.Recording | None = None
    error: str | None = None


@dataclass(frozen=True)
class AddLines:
    results: list[AddLine]


@dataclass(frozen=True)
class DeletedCount:
    deleted: int


@dataclass(frozen=True)
class Empty:
    """Success."""


@declare_route("ListCollections", "GET", "/v1/collections", CollectionList)
def list_collections() -> object:
    """List the collections."""
    return CollectionList(current_exchange.get().call.list_collections())


@declare_route("CreateCollection", "PUT", COLLECTION_PATH, Empty)
def create_collection(
    collection: str, query: Annotated[schemas.CreateCollectionParameters, Query()]
) -> object:
    """Make a collection, unless it exists with this setting."""
    current_exchange.get().call.create_collection(collection, query.split_channels)
    return Empty()


@declare_route("DeleteCollection", "DELETE", COLLECTION_PATH, Empty)
def delete_collection(
    collection: str, query: Annotated[schemas.DeleteCollectionParameters, Query()]
) -> object:
    """Delete a collection. The default one is emptied, but stays."""
    current_exchange.get().call.delete_collection(collection, query.force)
    return Empty()


@declare_route("GetStats", "GET", f"{COLLECTION_PATH}/stats", results.Stats)
def get_stats(collection: str) -> object:
    """Get a collection's size, and the device that serves it."""
    return current_exchange.get().call.get_stats(collection)


@declare_route("VerifyIndex", "POST", "/v1/verify", results.Verification)
def verify_index() -> object:
    """Check the catalogue, and every file's checksum, in all the collections."""
    return current_exchange.get().call.verify_index()


@declare_route("AddRecording", "POST", _RECORDINGS_PATH, results.Recording, takes_audio=True)
def add_recording(collection: str, query: Annotated[schemas.AddOneParameters, Query()]) -> object:
    """Index one recording. It is durable and searchable once this returns."""
    exchange = current_exchange.get()
    exchange.call.get_collection(collection)  # A refusal must not wait for the upload.
    audio = bodies.read_audio(exchange, query)
    item = _create_item(audio.filename if query.id is None else query.id, audio, query)
    item = dataclasses.replace(item, source_location=query.source_location)
    return exchange.call.add_recording(collection, item)


@declare_route("AddRecordings", "POST", f"{_RECORDINGS_PATH}/batch", AddLines, takes_audio=True)
def add_recordings(collection: str, query: Annotated[schemas.AddManyParameters, Query()]) -> object:
    """Index up to 1,024 files of a form, on every core. One that fails doesn't stop the others."""
    exchange = current_exchange.get()
    exchange.call.get_collection(collection)
    files = [*bodies.iter_audio(exchange, query, limits.MAX_BATCH_CLIPS)]
    items = [_create_item(query.id_prefix + audio.filename, audio, query) for audio in files]
    return {"results": [*exchange.call.add_recordings(collection, iter(items))]}


@declare_route("ListRecordings", "GET", _RECORDINGS_PATH, results.RecordingPage)
def list_recordings(collection: str, query: Annotated[schemas.ListParameters, Query()]) -> object:
    """List one page of recordings, in the order of their ids."""
    archive = current_exchange.get().call.get_collection(collection)
    return archive.list_page(**query.select_fields("filter", "page_size", "page_token"))


@declare_route("DeleteRecordings", "POST", f"{_RECORDINGS_PATH}/delete", DeletedCount)
def delete_recordings(collection: str, body: schemas.FilterBody) -> object:
    """Delete, in one step, every recording that the body's filter selects."""
    filter = Filter(**vars(body))
    return DeletedCount(current_exchange.get().call.delete_recordings(collection, filter))


@declare_route("GetRecording", "GET", _RECORDING_PATH, results.Recording)
def get_recording(collection: str, query: Annotated[schemas.IdParameters, Query()]) -> object:
    """Get a recording's description."""
    return current_exchange.get().call.get_collection(collection).get(query.id)


@declare_route("UpdateRecording", "PATCH", _RECORDING_PATH, results.Recording)
def update_recording(
    collection: str, body: schemas.UpdateBody, query: Annotated[schemas.IdParameters, Query()]
) -> object:
    """Change a recording's labels or time."""
    return current_exchange.get().call.update_recording(collection, Update(query.id, **vars(body)))


@declare_route("DeleteRecording", "DELETE", _RECORDING_PATH, Empty)
def delete_recording(collection: str, query: Annotated[schemas.IdParameters, Query()]) -> object:
    """Delete a recording."""
    current_exchange.get().call.delete_recording(collection, query.id)
    return Empty()


@declare_route("GetExcerpt", "GET", f"{COLLECTION_PATH}/excerpt", response_class=WavResponse)
def get_excerpt(collection: str, query: Annotated[schemas.ExcerptParameters, Query()]) -> Response:
    """Get up to 120 s of a recording's source file as WAV. The server needs `--audio-root`."""
    exchange, start, end = current_exchange.get(), query.start_seconds, query.end_seconds
    recording = exchange.call.get_collection(collection).get(query.id)
    checks.check_range("start_seconds", start, 0, recording.duration_seconds)
    checks.check_range("end_seconds", end, start, start + limits.MAX_EXCERPT_SECONDS)
    checks.check_channel(query.channel)
    if (query.channel or 0) > (recording.channels or limits.MAX_CHANNELS):
        raise InvalidInputError(f"{recording.id!r} has no channel {query.channel}")

    def read_source(_: object) -> bytes:
        with exchange.resources.audio_roots.open_source(recording) as audio:
            return encode_excerpt(audio, start, end, query.channel)

    return WavResponse(run_to_completion(read_source))


def _create_item(id: str, audio: Audio, query: schemas.AddParameters) -> NewRecording:
    fields = query.select_fields("replace", "source_version", "recorded_at", "keep_labels")
    return NewRecording(id, audio, checks.parse_labels(query.label), **fields)
