"""Runs every gRPC call, but those of the health service, under the `Guard`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from earmark.api import limits
from earmark.api.cancellation import cancellation_scope, raise_if_cancelled
from earmark.api.errors import InvalidInputError, OverloadedError
from earmark.server.call import Call, current_call
from earmark.server.guard import CallError, Guard

type _Handler = Callable[[Any, grpc.ServicerContext], Any]


class CallInterceptor(grpc.ServerInterceptor):
    """Every handler takes a stream here, so that a refused call's message is never read."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        handler = continuation(details)
        service, _, method = details.method.lstrip("/").partition("/")
        if handler is None or service.startswith("grpc.health."):
            return handler
        behaviour: _Handler = (
            handler.unary_unary
            or handler.unary_stream
            or handler.stream_unary
            or handler.stream_stream
        )

        def start_call(messages: Iterator[bytes], context: grpc.ServicerContext, call: Call) -> Any:
            current_call.set(call)
            requests = map(handler.request_deserializer, _receive_messages(messages, call))
            request = requests if handler.request_streaming else read_first_message(requests)
            raise_if_cancelled()
            return behaviour(request, context)

        def handle_unary(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            with self._guard_call(method, context) as (call, variables):
                return variables.run(start_call, messages, context, call)

        def handle_stream(
            messages: Iterator[bytes], context: grpc.ServicerContext
        ) -> Iterator[bytes]:
            with self._guard_call(method, context) as (call, variables):
                responses = variables.run(start_call, messages, context, call)
                try:
                    while (response := variables.run(next, responses, None)) is not None:
                        message = handler.response_serializer(response)
                        call.response_timer.start_wait()
                        yield message
                        call.response_timer.end_wait(len(message))
                finally:
                    variables.run(responses.close)

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(handle_stream)
        return grpc.stream_unary_rpc_method_handler(handle_unary, None, handler.response_serializer)

    @contextlib.contextmanager
    def _guard_call(
        self, method: str, context: grpc.ServicerContext
    ) -> Iterator[tuple[Call, contextvars.Context]]:
        """Yield the call, and context variables of its own: its thread serves other calls too."""

        def get_abort_code() -> grpc.StatusCode | None:
            if context.is_active():
                return None
            is_late = context.time_remaining() <= 0
            return grpc.StatusCode.DEADLINE_EXCEEDED if is_late else grpc.StatusCode.CANCELLED

        authorization = str(dict(context.invocation_metadata()).get("authorization", ""))
        with cancellation_scope(context.is_active):
            variables = contextvars.copy_context()
        try:
            with self._guard.guard_call(
                method, authorization, context.cancel, get_abort_code
            ) as call:
                try:
                    yield call, variables
                except DecodeError:
                    raise InvalidInputError("the request isn't a valid message") from None
                except grpc.RpcError:
                    raise CallError(grpc.StatusCode.CANCELLED, "the client disconnected") from None
        except CallError as error:
            # The message is sent in a header, and clients drop headers of over 8 KiB.
            message = error.message.encode(errors="replace")[:2000].decode(errors="ignore")
            context.abort(error.code, message)


def _receive_messages(messages: Iterator[bytes], call: Call) -> Iterator[bytes]:
    """Yield a call's messages, timing the waits and enforcing the size limit.

    The transport's limit is higher, because it reports a violation as a cancellation.
    """
    call.request_timer.start_wait()
    for message in messages:
        call.request_timer.end_wait(len(message))
        if len(message) > limits.MAX_MESSAGE_BYTES:
            raise OverloadedError(f"a message is over {limits.MAX_MESSAGE_BYTES} bytes")
        yield message
        call.request_timer.start_wait()
    call.request_timer.end_wait(0)


def read_first_message(stream: Iterator[Any]) -> Any:
    """Return the first request, or raise `InvalidInputError` if the stream is empty."""
    for request in stream:
        return request
    raise InvalidInputError("the call holds no message")
