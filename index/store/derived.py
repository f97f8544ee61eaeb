"""Caches that live as long as the immutable object that they come from."""

import threading
from collections.abc import Callable
from typing import Any


class Derivable:
    """An immutable object that memoises functions of itself."""

    def __init__(self) -> None:
        self._values: dict[object, Any] = {}
        self._locks: dict[object, threading.Lock] = {}

    def get_derived[Value](self, compute: Callable[..., Value], *arguments: object) -> Value:
        """Return `compute(self, *arguments)`, which only the first thread to ask computes."""
        key = compute, *arguments
        if key not in self._values:
            with self._locks.setdefault(key, threading.Lock()):
                if key not in self._values:
                    self._values[key] = compute(self, *arguments)
        value: Value = self._values[key]
        return value
