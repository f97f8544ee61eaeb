"""Declares routes: each is an RPC's counterpart, with a blocking handler and an OpenAPI entry."""

import functools
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter
from fastapi.routing import APIRoute
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from earmark.api import limits
from earmark.api.errors import InvalidInputError
from earmark.server.http.errors import ErrorResponse, create_json_response
from earmark.server.http.exchange import JSON_LINES_TYPE, Exchange, current_exchange

type Handler = Callable[..., object]

COLLECTION_PATH = "/v1/collections/{collection}"
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"file": _BINARY_SCHEMA}}
_AUDIO_BODY = {
    "description": "An audio file, or a form whose parts are files.",
    "content": {
        "application/octet-stream": {"schema": _BINARY_SCHEMA},
        "multipart/form-data": {"schema": _FORM_SCHEMA},
    },
}


class JsonLinesResponse(Response):
    """Documents a stream. The route's model is that of one line."""

    media_type = JSON_LINES_TYPE


class WavResponse(Response):
    media_type = "audio/wav"


class _GuardedRoute(APIRoute):
    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if {"HEAD": "GET"}.get(scope["method"], scope["method"]) not in (self.methods or ()):
            await super().handle(scope, receive, send)  # It raises "405 Method Not Allowed".
            return
        exchange = Exchange(scope["app"].state.resources, scope, receive, send)
        await exchange.serve(self.name, super().handle)


router = APIRouter(route_class=_GuardedRoute)


def _check_all_input_is_used(
    exchange: Exchange, arguments: dict[str, Any], takes_audio: bool
) -> None:
    """FastAPI ignores all but the last of repeated values, and whatever a route doesn't declare."""
    values = vars(arguments["query"]) if "query" in arguments else {}
    for name in exchange.query:
        if name not in values:
            raise InvalidInputError(f"this route has no query parameter {name!r}")
        if len(exchange.query.getlist(name)) > 1 and not isinstance(values[name], list):
            raise InvalidInputError(f"the query parameter {name!r} takes one value")
    if not (takes_audio or "body" in arguments) and any(exchange.iter_body()):
        raise InvalidInputError("this route takes no body: its options go in the query string")


def declare_route(
    rpc_name: str,
    http_method: str,
    path: str,
    model: Any = None,
    *,
    takes_audio: bool = False,
    response_class: type[Response] | None = None,
) -> Callable[[Handler], Handler]:
    """Register a handler, which returns a `model` to be sent as JSON, or a `Response`."""

    def register(handler: Handler) -> Handler:
        def create_response(arguments: dict[str, Any]) -> Response:
            _check_all_input_is_used(current_exchange.get(), arguments, takes_audio)
            result = handler(**arguments)
            return result if isinstance(result, Response) else create_json_response(result)

        @functools.wraps(handler)
        async def run_handler(**arguments: Any) -> Response:
            return await current_exchange.get().run_handler(lambda: create_response(arguments))

        error = {"$ref": f"#/components/schemas/{ErrorResponse.__name__}"}
        settings: dict[str, Any] = {"response_class": response_class} if response_class else {}
        router.add_api_route(
            path,
            run_handler,
            methods=[http_method],
            name=rpc_name,
            operation_id=rpc_name,
            summary=rpc_name,
            response_model=None,
            responses={
                200: {"model": model},
                "default": {
                    "description": "An error",
                    "content": {"application/json": {"schema": error}},
                },
            },
            openapi_extra={"requestBody": _AUDIO_BODY} if takes_audio else None,
            max_body_size=None if takes_audio else limits.MAX_MESSAGE_BYTES,
            **settings,
        )
        return handler

    return register
