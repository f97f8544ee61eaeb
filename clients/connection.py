"""A channel to a server: its credentials, its retries, and calls that raise typed errors."""

import contextlib
import json
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

import grpc

from earmark.api import limits
from earmark.api.errors import EarmarkError, InvalidInputError, UnavailableError
from earmark.api.security import File, check_token, is_loopback, read_pem
from earmark.v1 import convert
from earmark.v1.earmark_pb2_grpc import EarmarkStub

# A callback that receives each call as it starts, so that another thread can cancel it.
on_call: ContextVar[Callable[[Any], None] | None] = ContextVar("on_call", default=None)

# gRPC sends a call again only until its first response, and not once it has requests over 4 MiB.
_SERVICE_CONFIG = {
    "methodConfig": [
        {
            "name": [
                {"service": convert.SERVICE.full_name, "method": method}
                for method in sorted(convert.READ_ONLY_METHODS - {"Monitor"})
            ],
            "retryPolicy": {
                "maxAttempts": 4,
                "initialBackoff": "0.1s",
                "maxBackoff": "1s",
                "backoffMultiplier": 2,
                "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
            },
        }
    ]
}
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.service_config", json.dumps(_SERVICE_CONFIG)),
    ("grpc.per_rpc_retry_buffer_size", 4 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]
# gRPC sends even loopback calls through a proxy that the environment names.
_NO_PROXY_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.address_http_proxy_enabled_addresses", ""),
]


class Connection:
    """A gRPC channel. Its calls raise `EarmarkError`, never `grpc.RpcError`."""

    def __init__(
        self,
        address: str,
        token: str | None,
        tls: bool,
        files: tuple[File | None, File | None, File | None],
        allow_insecure: bool,
    ) -> None:
        """`files` are the authorities to trust, and this client's key and certificate."""
        labels = "CERTIFICATE", "PRIVATE KEY", "CERTIFICATE"
        roots, key, chain = map(read_pem, files, labels)
        if bool(key) != bool(chain):
            raise InvalidInputError("mutual TLS needs both tls_cert and tls_key")
        tls = tls or bool(roots or key)
        is_local = is_loopback(address.rpartition(":")[0])
        options = [*_OPTIONS, *(_NO_PROXY_OPTIONS if is_local else ())]
        if token is not None:
            check_token(token, "the token")
            if not (tls or allow_insecure or is_local):
                raise InvalidInputError(
                    f"the token would travel to {address} unencrypted: use TLS, or allow_insecure"
                )
        if tls:
            credentials = grpc.ssl_channel_credentials(roots, key, chain)
            self._channel = grpc.secure_channel(address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._metadata = [("authorization", f"Bearer {token}")] if token else None
        self._address, self._closed = address, False
        self.stub = EarmarkStub(self._channel)

    def call(self, rpc: Any, request: Any, timeout: float | None) -> Any:
        """`request` is a message, or an iterator of them."""
        with self._translate_errors(request) as requests:
            if (register := on_call.get()) is None:
                return rpc(requests, timeout, self._metadata)
            register(future := rpc.future(requests, timeout, self._metadata))
            return future.result()

    def stream(
        self, rpc: Any, request: Any, timeout: float | None, *, abort: bool = False
    ) -> Generator[Any, None, None]:
        """Like `call`, for many responses. Closing the iterator cancels the call.

        If the requests raise, they end there; with `abort` the server doesn't take that for an end.
        """
        started = Future[Any]()
        with self._translate_errors(
            request, lambda: abort and started.result().cancel()
        ) as requests:
            started.set_result(call := rpc(requests, timeout, self._metadata))
            try:
                if register := on_call.get():
                    register(call)
                yield from call
            finally:
                call.cancel()

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    @contextlib.contextmanager
    def _translate_errors(
        self, request: Any, on_failure: Callable[[], object] = lambda: None
    ) -> Iterator[Any]:
        """gRPC reads requests on its own thread and hides their errors: this raises them."""
        failures: list[Exception] = []

        def iter_requests() -> Iterator[Any]:
            try:
                yield from request
            except Exception as error:
                failures.append(error)
                on_failure()

        if self._closed:
            raise UnavailableError("the client is closed")
        is_stream = isinstance(request, Iterator)
        try:
            yield iter_requests() if is_stream else request
        except grpc.RpcError as error:
            # ByteSize serialises the request again, so only a failed call pays for it.
            if not is_stream and request.ByteSize() > limits.MAX_MESSAGE_BYTES:
                message = f"the request is over {limits.MAX_MESSAGE_BYTES} bytes"
                raise InvalidInputError(message) from None
            failures.append(self._convert_error(error))
        if failures:
            raise failures[0] from None

    def _convert_error(self, error: grpc.RpcError) -> EarmarkError:
        code, message = error.code(), error.details() or ""
        if code == grpc.StatusCode.CANCELLED:
            code = grpc.StatusCode.UNAVAILABLE
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            message = f"no response from {self._address}: {message}"
        return convert.status_to_error(code.value[0], message)
