"""Cooperative cancellation: work polls the conditions that its caller set."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from earmark.api.errors import UnavailableError

_conditions: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("conditions", default=())


@contextlib.contextmanager
def cancellation_scope(is_active: Callable[[], bool]) -> Iterator[None]:
    """In this thread, make `raise_if_cancelled` raise once `is_active()` is false."""
    token = _conditions.set((*_conditions.get(), is_active))
    try:
        yield
    finally:
        _conditions.reset(token)


def get_active_check() -> Callable[[], bool]:
    """Return a function by which any thread can tell whether this one's work is still active."""
    conditions = _conditions.get()
    return lambda: all(is_active() for is_active in conditions)


def raise_if_cancelled() -> None:
    """Raise `UnavailableError` if a condition of this thread is false."""
    if not get_active_check()():
        raise UnavailableError("the call was cancelled")
