"""Keeps other web pages from reaching the index through a user's browser."""

import ipaddress
import urllib.parse
from collections.abc import Sequence

from grpc import StatusCode
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from earmark.server.guard import Guard
from earmark.server.http.errors import create_error_response

_RESPONSE_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class BrowserSecurityMiddleware:
    """Refuses requests from other origins, and host names that DNS rebinding could have made."""

    def __init__(self, app: ASGIApp, allowed_hosts: Sequence[str], guard: Guard) -> None:
        self._app, self._guard = app, guard
        self._allowed_hosts = {"localhost", *(host.lower() for host in allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_RESPONSE_HEADERS]
            await send(message)

        if refusal := self._find_refusal(scope):
            self._guard.log_refused_request()
        app = create_error_response(StatusCode.PERMISSION_DENIED, refusal) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _find_refusal(self, scope: Scope) -> str:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        # With TLS, the browser has checked the name against the certificate.
        if scope["scheme"] != "https" and not self._is_allowed_host(host):
            return f"the Host {host!r:.100} isn't allowed: see --http-allowed-host"
        origin = headers.get("origin")
        is_other_origin = origin is not None and origin.lower().partition("://")[2] != host
        is_other_site = headers.get("sec-fetch-site") in ("same-site", "cross-site")
        is_link_to_page = scope["path"] == "/" and headers.get("sec-fetch-mode") == "navigate"
        if is_other_origin or (is_other_site and not is_link_to_page):
            return "requests from another origin are refused"
        return ""

    def _is_allowed_host(self, host: str) -> bool:
        try:
            name = urllib.parse.urlsplit(f"//{host}").hostname or ""
            return name in self._allowed_hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False
