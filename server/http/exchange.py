"""One HTTP request under the `Guard`, as its blocking handler sees it from a worker thread."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future
from pathlib import Path
from typing import Any, NamedTuple

from grpc import StatusCode
from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from earmark.api.cancellation import cancellation_scope
from earmark.api.errors import UnavailableError
from earmark.api.json_encoding import encode_json
from earmark.server.audio_roots import AudioRoots
from earmark.server.call import Call
from earmark.server.guard import CallError, Guard
from earmark.server.health import HealthService
from earmark.server.http.errors import Error, ErrorResponse, create_error_response
from earmark.server.uploads import Uploads

JSON_LINES_TYPE = "application/jsonl"
_ABORT_MESSAGE = "the client disconnected or stalled, or its token was revoked"


class Resources(NamedTuple):
    """What the HTTP server shares with the gRPC server."""

    guard: Guard
    threads: Executor
    upload_directory: Path
    audio_roots: AudioRoots
    health: HealthService


class _SentResponse(Response):
    """Stands for a response that its handler has already streamed."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pass


current_exchange = contextvars.ContextVar["Exchange"]("current_exchange")


class Exchange:
    """Coroutines run on the event loop, and the other methods on the handler's threads."""

    call: Call

    def __init__(self, resources: Resources, scope: Scope, receive: Receive, send: Send) -> None:
        self.resources, self.headers = resources, Headers(scope=scope)
        self.query = QueryParams(scope["query_string"])
        self.uploads = Uploads(resources.upload_directory)
        self._scope, self._receive, self._send = scope, receive, send
        self._loop = asyncio.get_running_loop()
        self._is_active, self._has_body, self._has_responded = True, True, False
        self._is_evicted = False
        self._disconnect_watcher: asyncio.Task[None] | None = None
        self._waits, self._waits_lock = set[Future[Any]](), threading.Lock()

    async def serve(self, method: str, app: ASGIApp) -> None:
        """Run a route's `app` as a call of `method`, and report any failure to the client."""
        task = asyncio.current_task()
        assert task

        def cancel() -> None:
            self._is_evicted = True
            self._loop.call_soon_threadsafe(lambda: self._is_active and task.cancel())

        try:
            with self.resources.guard.guard_call(
                method,
                self.headers.get("authorization", ""),
                cancel,
                lambda: None if self._is_active else StatusCode.CANCELLED,
                self._scope["path_params"].get("collection", ""),
            ) as self.call:
                current_exchange.set(self)
                try:
                    await app(self._scope, self._receive_message, self._send_message)
                except asyncio.CancelledError:
                    task.uncancel()
                    if not self._is_evicted:  # uvicorn cancels at the end of the grace period.
                        raise UnavailableError("the server is stopping") from None
                    raise CallError(StatusCode.CANCELLED, _ABORT_MESSAGE) from None
        except CallError as error:
            self._close()
            await self._send_error(error)
        finally:
            self._close()

    async def run_handler(self, handler: Callable[[], Response]) -> Response:
        """Run a blocking handler on a worker thread."""

        @cancellation_scope(lambda: self._is_active)
        def run_with_uploads() -> Response:
            with self.uploads:
                return handler()

        variables = contextvars.copy_context()
        return await self._loop.run_in_executor(
            self.resources.threads, variables.run, run_with_uploads
        )

    def iter_body(self) -> Iterator[bytes]:
        """Yield the rest of the body. From its end on, a disconnection cancels the handler."""
        while self._has_body:
            message = self._wait_on_loop(self._receive_message())
            if message["type"] == "http.disconnect":
                raise CallError(StatusCode.CANCELLED, _ABORT_MESSAGE)
            if chunk := message.get("body"):
                yield chunk

    def start_lines(self) -> None:
        """Send the status of a stream now, if it hasn't been sent."""
        if not self._has_responded:
            self._wait_on_loop(self._send_lines(b"", more_body=True))

    def stream_lines(self, batches: Iterable[Sequence[object]]) -> Response:
        """Send JSON Lines. The status waits for the first line, so that it shows an early error."""
        for batch in filter(None, batches):
            self._wait_on_loop(self._send_lines(_encode_lines(batch), more_body=True))
        self._wait_on_loop(self._send_lines(b"", more_body=False))
        return _SentResponse()

    def _wait_on_loop[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        with self._waits_lock:
            if not self._is_active:
                coroutine.close()
                raise CallError(StatusCode.CANCELLED, _ABORT_MESSAGE)
            self._waits.add(future := asyncio.run_coroutine_threadsafe(coroutine, self._loop))
        try:
            return future.result()
        except CancelledError:
            raise CallError(StatusCode.CANCELLED, _ABORT_MESSAGE) from None
        finally:
            with self._waits_lock:
                self._waits.discard(future)

    async def _receive_message(self) -> Message:
        self.call.request_timer.start_wait()
        message = await self._receive()
        self.call.request_timer.end_wait(len(message.get("body", b"")))
        if message["type"] == "http.disconnect":
            self._is_active = False
        elif not message.get("more_body"):
            self._has_body = False
            self._disconnect_watcher = asyncio.create_task(self._await_disconnect())
        return message

    async def _await_disconnect(self) -> None:
        await self._receive()
        self._is_active = False

    async def _send_message(self, message: Message) -> None:
        self._has_responded = True
        self.call.response_timer.start_wait()
        await self._send(message)
        self.call.response_timer.end_wait(len(message.get("body", b"")))

    async def _send_lines(self, body: bytes, *, more_body: bool) -> None:
        if not self._has_responded:
            headers = [(b"content-type", JSON_LINES_TYPE.encode())]
            await self._send_message(
                {"type": "http.response.start", "status": 200, "headers": headers}
            )
        await self._send_message(
            {"type": "http.response.body", "body": body, "more_body": more_body}
        )

    async def _send_error(self, error: CallError) -> None:
        """After a stream's status, leave its body unterminated, so that every client fails."""
        if not self._has_responded:
            response = create_error_response(error.code, error.message)
            await response(self._scope, self._receive, self._send)
        elif error.code != StatusCode.CANCELLED:
            body = _encode_lines([ErrorResponse(Error(error.code.name, error.message))])
            with contextlib.suppress(RuntimeError):  # The response was already complete.
                await self._send({"type": "http.response.body", "body": body, "more_body": True})

    def _close(self) -> None:
        with self._waits_lock:
            self._is_active, waits = False, [*self._waits]
        for wait in *waits, self._disconnect_watcher:
            if wait:
                wait.cancel()


def _encode_lines(values: Iterable[object]) -> bytes:
    return "".join(f"{encode_json(value)}\n" for value in values).encode()
