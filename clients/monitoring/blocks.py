"""Decoded audio with its wall-clock time, and the interruptions between blocks of it."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The engine's analysis rate, so that it resamples nothing.
SAMPLE_RATE = 8000

type Samples = NDArray[np.float32]
type OutageCause = Literal["disconnected", "stalled", "silent", "undecodable"]


class Interruption(NamedTuple):
    """Why a station's audio is missing."""

    cause: OutageCause
    detail: str


class StreamError(Exception):
    """A failure of a station, after which the monitor reconnects."""

    def __init__(self, cause: OutageCause, detail: str) -> None:
        super().__init__(detail)
        self.interruption = Interruption(cause, detail)


class Block(NamedTuple):
    """Mono samples of shape `(sample_count,)`. `start_time` is in seconds since the epoch.

    A continuous block directly follows the previous one, even if `start_time` has been corrected.
    """

    samples: Samples
    start_time: float
    is_continuous: bool

    @property
    def end_time(self) -> float:
        """The time just after the last sample."""
        return self.start_time + len(self.samples) / SAMPLE_RATE
