"""Starts, reloads and stops the server: gRPC with health and reflection, HTTP, and metrics."""

import contextlib
import errno
import logging
import os
import shutil
import socket
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from earmark.api import limits
from earmark.api.errors import InvalidInputError, UnavailableError
from earmark.index.engine import Engine
from earmark.index.runtime.threads import SEARCH_CORE_COUNT, set_thread_count
from earmark.server.access import Access
from earmark.server.audio_roots import AudioRoots
from earmark.server.guard import Guard
from earmark.server.health import HealthService
from earmark.server.interceptor import CallInterceptor
from earmark.server.logs import AuditLog
from earmark.server.metrics import Metrics
from earmark.server.service import Service
from earmark.v1 import earmark_pb2_grpc
from earmark.v1.convert import SERVICE

logger = logging.getLogger(__name__)

GRACE_SECONDS = 10
# For health checks, and for refusing calls.
_SPARE_THREAD_COUNT = 64
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
    ("grpc.max_receive_message_length", 2 * limits.MAX_MESSAGE_BYTES),  # See the interceptor.
    # A client that vanishes must not hold its slot for ever, and clients may ping as well.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


class Server:
    """Serves an index, as its writer, until `close`.

    Port 0 selects a free port: see `address`, `http_address` and `metrics_address`.
    """

    def __init__(
        self,
        index: Engine,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        access: Access | None = None,
        http_port: int | None = None,
        http_allowed_hosts: Sequence[str] = (),
        audio_roots: Sequence[Path] = (),
        audit_log: Path | None = None,
        metrics_host: str = "127.0.0.1",
        metrics_port: int | None = None,
        max_calls: Mapping[str, int] = limits.MAX_CALLS,
        grace_seconds: float = GRACE_SECONDS,
    ) -> None:
        self._access, self._host = access or Access(), host
        self._access.check(host)
        self._certificates, roots = self._access.load_certificates(), AudioRoots(audio_roots)
        max_calls, metrics = {**limits.MAX_CALLS, **max_calls}, Metrics(index)
        self._guard = Guard(index, metrics, max_calls, AuditLog(audit_log) if audit_log else None)
        self._guard.set_tokens(self._access.index_tokens())
        if os.access(index.path, os.W_OK):
            index.acquire_writer_lock()
        thread_count = sum(max_calls.values()) + _SPARE_THREAD_COUNT
        threads = ThreadPoolExecutor(
            thread_count, "earmark-rpc", set_thread_count, (SEARCH_CORE_COUNT,)
        )
        self._health = HealthService()
        server = grpc.server(threads, None, [CallInterceptor(self._guard)], _OPTIONS, thread_count)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        self.metrics_address: str | None = None
        self.http_address: str | None = None
        with contextlib.ExitStack() as stack:
            upload_directory = _create_upload_directory(index.path, stack)
            earmark_pb2_grpc.add_EarmarkServicer_to_server(Service(upload_directory), server)
            if metrics_port is not None:
                self.metrics_address = _serve_metrics(metrics, metrics_host, metrics_port, stack)
            self.address = _bind_port(server, host, port, self._create_credentials())
            server.start()
            stack.callback(threads.shutdown)
            stack.callback(lambda: server.stop(grace_seconds).wait())
            if http_port is not None:
                from earmark.server.http import HttpServer, Resources

                resources = Resources(self._guard, threads, upload_directory, roots, self._health)
                listener = stack.enter_context(_listen(host, http_port))
                http_server = HttpServer(
                    listener,
                    resources,
                    allowed_hosts=[host, *http_allowed_hosts],
                    get_certificates=lambda: self._certificates,
                    grace_seconds=grace_seconds,
                )
                stack.callback(http_server.close)
                self.http_address = _format_address(host, listener.getsockname()[1])
            # Callbacks run in reverse, so both protocols use the same grace period.
            stack.callback(self._health.end_watches)
            stack.callback(server.stop, grace_seconds)
            stack.callback(self._health.enter_graceful_shutdown)
            threads.submit(index.warm_up).result()
            self._health.set_serving(True)
            self._running = stack.pop_all()
        logger.info("serving", extra={"address": self.address, "index": str(index.path)})

    def reload_access(self, access: Access) -> None:
        """Use new tokens and certificates. If any of them is invalid, nothing changes."""
        access.check(self._host)
        certificates, tokens = access.load_certificates(), access.index_tokens()
        old_modes, new_modes = (
            (bool(settings.tls_cert), bool(settings.tls_client_ca))
            for settings in (self._access, access)
        )
        if new_modes != old_modes:
            raise InvalidInputError("turning TLS or mutual TLS on or off needs a restart")
        self._access, self._certificates = access, certificates
        self._guard.set_tokens(tokens)
        logger.info("reloaded the tokens and certificates")

    def mark_not_serving(self) -> None:
        """Report NOT_SERVING from now on, so that a load balancer sends calls elsewhere."""
        self._health.enter_graceful_shutdown()

    def close(self) -> None:
        """Refuse new calls, and give those in progress the grace period to end."""
        logger.info("stopping")
        self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_credentials(self) -> grpc.ServerCredentials | None:
        if not (applied := self._certificates):
            return None

        def fetch_new_configuration() -> Any:  # gRPC takes None for "unchanged".
            nonlocal applied
            previous, applied = applied, self._certificates
            return applied.grpc_configuration if applied and applied is not previous else None

        return grpc.dynamic_ssl_server_credentials(
            applied.grpc_configuration, fetch_new_configuration, bool(self._access.tls_client_ca)
        )


def _create_upload_directory(index_path: Path, stack: contextlib.ExitStack) -> Path:
    """Use the index's disk, unless it is read-only or full."""
    directory = index_path / ".earmark-uploads"
    shutil.rmtree(directory, ignore_errors=True)
    try:
        directory.mkdir(mode=0o700)
    except OSError:
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="earmark-")))
    return directory


def _format_address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def _bind_port(
    server: grpc.Server, host: str, port: int, credentials: grpc.ServerCredentials | None
) -> str:
    _listen(host, port).close()  # gRPC succeeds if it can bind any one address of the host.
    try:
        if credentials:
            bound_port = server.add_secure_port(_format_address(host, port), credentials)
        else:
            bound_port = server.add_insecure_port(_format_address(host, port))
    except RuntimeError as error:
        raise _create_bind_error(host, port) from error
    return _format_address(host, bound_port)


def _listen(host: str, port: int) -> socket.socket:
    """Listen on an address of `host`, IPv4 if possible. Fail if any has the port in use."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _create_bind_error(host, port) from error
    with contextlib.ExitStack() as stack:
        listeners = []
        for family, *_, address in sorted(set(addresses)):
            try:
                listeners.append(stack.enter_context(socket.create_server(address, family=family)))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise _create_bind_error(host, port) from error
        if not listeners:
            raise _create_bind_error(host, port)
        return listeners[0].dup()


def _serve_metrics(metrics: Metrics, host: str, port: int, stack: contextlib.ExitStack) -> str:
    try:
        http_server, _ = prometheus_client.start_http_server(port, host, metrics.registry)
    except OSError as error:
        raise _create_bind_error(host, port) from error
    stack.callback(http_server.server_close)
    stack.callback(http_server.shutdown)
    return _format_address(host, http_server.server_port)


def _create_bind_error(host: str, port: int) -> UnavailableError:
    return UnavailableError(
        f"can't listen on {host}:{port}: the port is in use, or the host isn't this machine"
    )
