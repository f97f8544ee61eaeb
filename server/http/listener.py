"""Runs uvicorn on a thread of the server's process."""

import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import uvicorn

from earmark.server.access import Certificates
from earmark.server.http.app import create_app
from earmark.server.http.exchange import Resources


class HttpServer:
    """Serves on `listener` until `close`. Each TLS handshake calls `get_certificates`."""

    def __init__(
        self,
        listener: socket.socket,
        resources: Resources,
        *,
        allowed_hosts: Sequence[str],
        get_certificates: Callable[[], Certificates | None],
        grace_seconds: float,
    ) -> None:
        def select_context(connection: Any, *_: object) -> None:
            connection.context = cast(Certificates, get_certificates()).http_context

        def create_context(*_: object) -> ssl.SSLContext:
            context = cast(Certificates, get_certificates()).http_context
            context.sni_callback = select_context
            return context

        config = uvicorn.Config(
            create_app(resources, allowed_hosts),
            ssl_context_factory=create_context if get_certificates() else None,
            timeout_graceful_shutdown=cast(int, grace_seconds),
            log_config=None,
            access_log=False,  # A query string holds ids and labels.
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="earmark-http"
        )
        self._thread.start()

    def close(self) -> None:
        """Refuse new requests, and give those in progress the grace period to end."""
        self._server.should_exit = True
        self._thread.join()
