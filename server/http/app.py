"""The ASGI application: the API's routes, its OpenAPI document, health, and the page."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from grpc import StatusCode
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.staticfiles import StaticFiles

from earmark.api import __version__
from earmark.api.errors import InvalidInputError
from earmark.server.http import query_routes, recording_routes  # noqa: F401  # They add routes.
from earmark.server.http.browser_security import BrowserSecurityMiddleware
from earmark.server.http.errors import ErrorResponse, create_error_response, create_json_response
from earmark.server.http.exchange import Resources, current_exchange
from earmark.server.http.routing import router

_STATIC_DIRECTORY = Path(__file__).parent / "static"
# wavesurfer.js adds a style element, which needs the nonce.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'nonce-{nonce}'; img-src 'self';"
    " connect-src 'self'; media-src blob:; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'"
)
_ROUTING_CODES = {404: StatusCode.NOT_FOUND, 405: StatusCode.UNIMPLEMENTED}


def create_app(resources: Resources, allowed_hosts: Sequence[str]) -> FastAPI:
    """Create the application. Only the API's routes need a token."""
    app = FastAPI(
        title="Earmark",
        version=__version__,
        routes=[*router.routes],
        docs_url=None,  # Both would load scripts from a CDN.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={
            RequestValidationError: _raise_invalid_input,
            HTTPException: _handle_http_exception,
        },
    )
    app.state.resources = resources
    app.add_middleware(BrowserSecurityMiddleware, allowed_hosts, resources.guard)
    page_template = (_STATIC_DIRECTORY / "index.html").read_text("utf-8")

    @app.get("/healthz", operation_id="CheckHealth", responses={503: {"model": ErrorResponse}})
    async def check_health() -> Response:
        """Succeed while the server is ready for calls."""
        if resources.health.is_serving():
            return create_json_response({"status": "SERVING"})
        return create_error_response(StatusCode.UNAVAILABLE, "the server is starting or stopping")

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        nonce = secrets.token_urlsafe()
        headers = {"content-security-policy": _CONTENT_SECURITY_POLICY.format(nonce=nonce)}
        return HTMLResponse(page_template.replace("{nonce}", nonce), headers=headers)

    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))

    def create_openapi() -> dict[str, Any]:
        document = FastAPI.openapi(app)
        bearer = {"type": "http", "scheme": "bearer"}
        document["components"]["securitySchemes"] = {"token": bearer}
        return document | {"security": [{}, {"token": []}]}

    cast(Any, app).openapi = create_openapi
    return app


async def _raise_invalid_input(_: Request, error: RequestValidationError) -> NoReturn:
    causes = (
        f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:5]
    )
    message = "; ".join(causes)
    if any(detail["loc"] == ("body",) for detail in error.errors()):
        message += " (the body must be JSON, with Content-Type: application/json)"
    raise InvalidInputError(message)


async def _handle_http_exception(request: Request, error: HTTPException) -> Response:
    code = _ROUTING_CODES.get(error.status_code, StatusCode.INVALID_ARGUMENT)
    if code == StatusCode.INVALID_ARGUMENT and current_exchange.get(None) is not None:
        raise InvalidInputError(error.detail)
    response = create_error_response(code, f"{error.detail}: {request.scope['path']!r:.200}")
    response.headers.update(error.headers or {})
    return response
