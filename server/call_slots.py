"""Limits the concurrent calls of one load class, and evicts those whose clients have stalled."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from earmark.api.errors import OverloadedError

STALL_SECONDS = 20.0
# A client that transfers less than this accumulates stall time, so a trickle doesn't hold a slot.
_MIN_BYTES_PER_SECOND = 256


class StallTimer:
    """Measures how long a call has waited for its client, in one direction."""

    def __init__(self) -> None:
        self._stalled_seconds = 0.0
        self._wait_start: float | None = None

    def start_wait(self) -> None:
        """Record that the call is now blocked on its client."""
        self._wait_start = time.monotonic()

    def end_wait(self, byte_count: int) -> None:
        """Record that the wait ended with the transfer of `byte_count` bytes."""
        credit_seconds = byte_count / _MIN_BYTES_PER_SECOND
        self._stalled_seconds = max(0.0, self.get_stalled_seconds() - credit_seconds)
        self._wait_start = None

    def get_stalled_seconds(self) -> float:
        """Return the accumulated stall time, or 0 if the call isn't waiting for its client."""
        start = self._wait_start
        return 0.0 if start is None else self._stalled_seconds + time.monotonic() - start


class SlotHolder:
    """A call that holds a slot. Its requests and responses may be transferred concurrently."""

    def __init__(self, cancel: Callable[[], object]) -> None:
        self.cancel = cancel
        self.request_timer, self.response_timer = StallTimer(), StallTimer()

    def get_stalled_seconds(self) -> float:
        """Return the longer stall of the two directions."""
        timers = self.request_timer, self.response_timer
        return max(timer.get_stalled_seconds() for timer in timers)


class CallSlots[Holder: SlotHolder]:
    """A stalled call is cancelled only when another call needs its slot."""

    def __init__(self, load_class: str, max_calls: int) -> None:
        self._load_class, self._max_calls = load_class, max_calls
        self._calls, self._lock = set[Holder](), threading.Lock()

    @contextlib.contextmanager
    def hold_slot(self, call: Holder) -> Iterator[None]:
        """Hold a slot during the block, or raise `OverloadedError`."""
        with self._lock:
            if len(self._calls) >= self._max_calls:
                self._evict_stalled_call()
            self._calls.add(call)
        try:
            yield
        finally:
            with self._lock:
                self._calls.discard(call)

    def list_holders(self) -> list[Holder]:
        """List the calls in progress."""
        with self._lock:
            return [*self._calls]

    def _evict_stalled_call(self) -> None:
        stalled_call = max(self._calls, key=SlotHolder.get_stalled_seconds)
        if stalled_call.get_stalled_seconds() < STALL_SECONDS:
            raise OverloadedError(
                f"the server is at its limit of {self._max_calls} {self._load_class} at once:"
                " try again"
            )
        self._calls.remove(stalled_call)
        stalled_call.cancel()
