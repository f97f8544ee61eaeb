"""The gRPC health service."""

import threading
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from earmark.v1.convert import SERVICE


class HealthService(health.HealthServicer):
    """Reports one status for the server and its service, and can end its `Watch` calls."""

    def __init__(self) -> None:
        super().__init__()
        self._senders, self._senders_lock = set[Callable[[Any], None]](), threading.Lock()
        self._is_stopping = False
        self.set_serving(False)

    def Watch(
        self, request: Any, context: grpc.ServicerContext, send_response_callback: Any = None
    ) -> Any:
        with self._senders_lock:
            self._senders.add(send_response_callback)
        context.add_callback(lambda: self._remove_sender(send_response_callback))
        return super().Watch(request, context, send_response_callback)

    def set_serving(self, is_serving: bool) -> None:
        """Report SERVING or NOT_SERVING."""
        self._is_serving = is_serving
        statuses = health_pb2.HealthCheckResponse
        for name in "", SERVICE.full_name:
            self.set(name, statuses.SERVING if is_serving else statuses.NOT_SERVING)

    def enter_graceful_shutdown(self) -> None:
        """Report NOT_SERVING from now on."""
        self._is_stopping = True
        super().enter_graceful_shutdown()

    def is_serving(self) -> bool:
        """Tell whether the status is SERVING."""
        return self._is_serving and not self._is_stopping

    def end_watches(self) -> None:
        """End each open `Watch`, which would otherwise last for the server's whole grace period."""
        with self._senders_lock:
            senders, self._senders = self._senders, set()
        for send_response in senders:
            send_response(None)

    def _remove_sender(self, sender: Callable[[Any], None]) -> None:
        with self._senders_lock:
            self._senders.discard(sender)
