"""Progress callbacks for long computations.

A callback receives the completed fraction, from 0 to 1. It cancels the computation by raising.
"""

from collections.abc import Callable


def scale_progress(
    progress: Callable[[float], None], start: float, end: float
) -> Callable[[float], None]:
    """Return a callback for one part of the work, from fraction `start` to `end` of the whole."""
    return lambda fraction: progress(start + (end - start) * fraction)
