"""The one shape of an HTTP error, and its status."""

from dataclasses import dataclass

from grpc import StatusCode
from starlette.responses import Response

from earmark.api.json_encoding import encode_json

_HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.UNIMPLEMENTED: 405,
    StatusCode.CANCELLED: 408,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
    StatusCode.FAILED_PRECONDITION: 507,
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}}


@dataclass(frozen=True)
class Error:
    """`code` is the name of the gRPC status, and `message` names the cause."""

    code: str
    message: str


@dataclass(frozen=True)
class ErrorResponse:
    """The body of a failed request, or the last line of a stream that failed."""

    error: Error


def create_json_response(value: object, status: int = 200) -> Response:
    """Create a response with a result as its body."""
    return Response(encode_json(value), status, _HEADERS.get(status), "application/json")


def create_error_response(code: StatusCode, message: str) -> Response:
    """Create the response for a gRPC status."""
    body = ErrorResponse(Error(code.name, message))
    return create_json_response(body, _HTTP_STATUSES.get(code, 500))
