"""What the matcher returns: the spans that a window shares with tracks."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.index.features.grid import STEP_SECONDS
from earmark.index.kernels.intervals import Interval
from earmark.index.store.snapshot import Track

MAX_SPEED_CHANGE = 0.1
MAX_OCCURRENCE_LOGIT = 3.0
# Two spans match equally well if the ratio of their agreements is at least this.
MIN_AGREEMENT_RATIO = 0.75
# The part of a query that so confident a span matches is not searched for at other pitches.
MIN_EXPLAINING_CONFIDENCE = 0.8
_NO_SUMS = np.zeros(0, np.float32)


class Gap(NamedTuple):
    """A part of a span that didn't match, and each side's count of non-stationary steps in it."""

    query_start_step: float
    query_end_step: float
    query_step_count: int
    track_step_count: int

    @property
    def query_interval(self) -> Interval:
        """The start and the end in the query, in steps."""
        return self.query_start_step, self.query_end_step


class Span(NamedTuple):
    """A part of a track that matches a part of a query. Each side's steps count from its start."""

    track_index: int  # In the snapshot that was searched.
    track: Track
    start_step: float
    end_step: float
    query_start_step: float
    query_end_step: float
    confidence: float
    agreement: float  # Per matched step.
    mean_measures: NDArray[np.float32]
    sums: NDArray[np.float32]  # For the track and the query: a histogram, then MFCC moments.
    gaps: tuple[Gap, ...] = ()
    # Running counts of the track's non-stationary steps, at `start_step` and at `end_step`.
    non_stationary_counts: tuple[int, int] = 0, 0
    # The log-odds that it is an occurrence, and not a self-similar match in repetitive music.
    occurrence_logit: float = MAX_OCCURRENCE_LOGIT
    # See `spectral_errors.measure_spectral_errors`. Both are 0 for a clear copy.
    peak_error: float = 0
    trough_error: float = 0

    @property
    def track_interval(self) -> Interval:
        """The start and the end in the track, in steps."""
        return self.start_step, self.end_step

    @property
    def query_interval(self) -> Interval:
        """The start and the end in the query, in steps."""
        return self.query_start_step, self.query_end_step

    @property
    def length_steps(self) -> float:
        """The length on the track's side, gaps included."""
        return self.end_step - self.start_step

    @property
    def matched_steps(self) -> float:
        """The length on the query's side, gaps excluded."""
        gap_steps = sum(gap.query_end_step - gap.query_start_step for gap in self.gaps)
        return self.query_end_step - self.query_start_step - gap_steps

    @property
    def rank(self) -> float:
        """The sort key of spans: higher is better."""
        return self.agreement * self.matched_steps

    @property
    def track_steps(self) -> float:
        """The length of the whole track."""
        return self.track.duration_seconds / STEP_SECONDS

    def drop_sums(self) -> "Span":
        """Return a copy without `sums`, which take most of the memory. Only a `Match` uses them."""
        return self._replace(sums=_NO_SUMS)

    def shift_query(self, offset_steps: int, scale: float = 1) -> "Span":
        """Return a copy whose query steps are multiplied by `scale`, plus `offset_steps`."""
        if not offset_steps and scale == 1:
            return self
        return self._replace(
            query_start_step=self.query_start_step * scale + offset_steps,
            query_end_step=self.query_end_step * scale + offset_steps,
            gaps=tuple(
                Gap(start * scale + offset_steps, end * scale + offset_steps, *counts)
                for start, end, *counts in self.gaps
            ),
        )

    def map_query_step(self, query_step: float) -> float:
        """Return the track's step at `query_step`, interpolated between the span's two ends."""
        speed_ratio = self.length_steps / (self.query_end_step - self.query_start_step)
        return self.end_step + speed_ratio * (query_step - self.query_end_step)


def pool_scores(spans: Sequence[Span]) -> Span:
    """Return the first of `spans` with the scores of all, as means weighted by matched length."""
    lengths = [span.matched_steps for span in spans]

    def average(values: Iterable[float]) -> float:
        return math.sumprod(values, lengths) / sum(lengths)

    return spans[0]._replace(
        confidence=max(span.confidence for span in spans),
        agreement=average(span.agreement for span in spans),
        sums=sum((span.sums for span in spans[1:]), spans[0].sums),
        occurrence_logit=average(span.occurrence_logit for span in spans),
        peak_error=average(span.peak_error for span in spans),
        trough_error=average(span.trough_error for span in spans),
    )


class WindowResult(NamedTuple):
    """The spans of one window. Their query steps count from the window's start."""

    spans: list[Span]
    is_non_stationary: bytes  # 1 or 0 for each of the window's steps.
