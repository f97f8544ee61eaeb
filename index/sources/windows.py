"""Splits a query into overlapping windows, the unit that the default method searches."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.index.audio.decode import Samples
from earmark.index.features.chunking import SampleBuffer
from earmark.index.features.grid import MARGIN_SAMPLES, STEP_SAMPLES
from earmark.index.model.architecture import PITCH_BASE_LENGTH
from earmark.index.store.snapshot import Track

WINDOW_STEPS = 64
HOP_STEPS = 48
_WINDOW_SAMPLES = WINDOW_STEPS * STEP_SAMPLES


class StoredFeatures(NamedTuple):
    """A window's rows of a stored track's columns."""

    codes: NDArray[np.uint8]  # (steps, STEP_FRAMES)
    cepstra: NDArray[np.int8]  # (steps, STEP_FRAMES, CEPSTRA)
    embeddings: NDArray[np.uint8]  # (1 + steps + 2, bytes): the extra rows are for interpolation.


class WindowFeatures(NamedTuple):
    """A window's extracted features, which let it be searched again without a new analysis."""

    codes: NDArray[np.uint8]  # (steps, STEP_FRAMES)
    cepstra: NDArray[np.int8]  # (steps, STEP_FRAMES, CEPSTRA)
    embeddings: NDArray[np.float32]  # (steps, positions per step, CODE_BITS + 3)


class Window(NamedTuple):
    """Up to `WINDOW_STEPS` steps of a query, and the settings with which they are searched."""

    # Samples start with a margin, and end with as much of one as the query has.
    content: Samples | StoredFeatures | WindowFeatures
    first_step: int  # From the start of the query.
    sample_count: int  # Excludes the margins.
    is_stored: bool = False  # Whether its embeddings come from stored codes.
    skipped_steps: NDArray[np.bool_] | None = None  # (steps,) True where retrieval is skipped.
    excluded_track: Track | None = None
    retries_retrieval: bool = True  # Whether retrieval may be repeated with more lists.
    stretch_ratio: float = 1  # The factor by which `stretch_window` lengthened it.

    @property
    def step_count(self) -> int:
        """The window's length, rounded up to whole steps."""
        return -(-self.sample_count // STEP_SAMPLES)


def stretch_window(window: Window, ratio: float) -> Window:
    """Resample a window's samples, margins included, which undoes a rise in pitch by `ratio`.

    `PITCH_BASE_LENGTH / ratio` must be an integer.
    """
    padded = np.concatenate([np.zeros(STEP_SAMPLES, np.float32), window.content])
    # The transforms' sizes are multiples of the ratio's denominator and numerator.
    block_size = 256 * round(PITCH_BASE_LENGTH / ratio)
    size = block_size * -(-(STEP_SAMPLES + window.sample_count + 2 * MARGIN_SAMPLES) // block_size)
    stretched = np.fft.irfft(np.fft.rfft(padded, size), round(size * ratio))
    first_sample = int((STEP_SAMPLES + MARGIN_SAMPLES) * ratio) - MARGIN_SAMPLES
    sample_count = int(window.sample_count * ratio)
    content = stretched[first_sample:][: sample_count + 2 * MARGIN_SAMPLES]
    return Window(
        content, window.first_step, sample_count, retries_retrieval=False, stretch_ratio=ratio
    )


def iter_window_extents(
    first_step: int, end_sample: int, *, skipped_count: int = 0
) -> Iterator[tuple[int, int]]:
    """Yield the first step and the sample count of each window up to `end_sample`.

    Windows start every `HOP_STEPS` from `first_step`, and a final one ends at `end_sample`.
    The first `skipped_count` of the regular windows are omitted.
    """
    last_step = max(first_step, -(-end_sample // STEP_SAMPLES) - WINDOW_STEPS)
    for step in range(first_step, last_step, HOP_STEPS)[skipped_count:]:
        yield step, _WINDOW_SAMPLES
    yield last_step, end_sample - last_step * STEP_SAMPLES


class WindowSplitter:
    """Splits samples, as they arrive, into windows of 8 s that overlap by at least 2 s."""

    def __init__(self) -> None:
        self._buffer, self._window_count = SampleBuffer(), 0

    @property
    def sample_count(self) -> int:
        """The number of samples pushed so far."""
        return self._buffer.sample_count

    def push(self, samples: Samples) -> Iterator[Window]:
        """Append `samples`, and yield the windows that they complete."""
        self._buffer.append(samples)
        first_step = self._window_count * HOP_STEPS
        while self._buffer.has_margin_after(first_step * STEP_SAMPLES + _WINDOW_SAMPLES):
            yield self._cut_window(first_step, _WINDOW_SAMPLES)
            # The final window may start anywhere after this one's start.
            self._buffer.discard_before(first_step * STEP_SAMPLES)
            self._window_count += 1
            first_step += HOP_STEPS

    def finish(self) -> Iterator[Window]:
        """Yield the remaining windows at the end of the stream."""
        if self.sample_count:
            for extent in iter_window_extents(
                0, self.sample_count, skipped_count=self._window_count
            ):
                yield self._cut_window(*extent)

    def cut_latest(self, step_count: int) -> Window:
        """Return a window of the last `step_count` steps, as if the stream ended here."""
        first_step = max(0, -(-self.sample_count // STEP_SAMPLES) - step_count)
        return self._cut_window(first_step, self.sample_count - first_step * STEP_SAMPLES)

    def _cut_window(self, first_step: int, sample_count: int) -> Window:
        samples = self._buffer.read_padded(first_step * STEP_SAMPLES, sample_count)
        return Window(samples, first_step, sample_count)


def split_windows(chunks: Iterable[Samples]) -> Iterator[Window]:
    """Yield the windows of a whole stream of samples."""
    splitter = WindowSplitter()
    for chunk in chunks:
        yield from splitter.push(chunk)
    yield from splitter.finish()
