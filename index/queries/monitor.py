"""Monitors a stream: short windows give provisional events, and full windows give final ones."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from earmark.api.audio import Audio, LiveAudio
from earmark.api.requests import DEFAULT_TOP_K, MonitorOptions
from earmark.api.results import Event
from earmark.index.audio.decode import Decoder
from earmark.index.backend.protocol import Backend
from earmark.index.features.grid import SAMPLE_RATE, STEP_SAMPLES
from earmark.index.queries.event_tracker import EventTracker
from earmark.index.queries.pitch import search_at_any_pitch
from earmark.index.sources.windows import Window, WindowSplitter

# A low-latency window matches 1 s of an occurrence, so two of them overlap its first 3 s enough.
_LOW_LATENCY_STEPS, _LOW_LATENCY_CANDIDATE_LIMIT = 14, 6
_LOW_LATENCY_HOP_SAMPLES = 7 * STEP_SAMPLES
# It retrieves only a few of the steps that the previous one didn't have.
_SKIPPED_STEPS = ~np.isin(np.arange(_LOW_LATENCY_STEPS), [7, 9, 11, 12])
_MAX_BATCH_WINDOWS = 128


class _StreamWindow(NamedTuple):
    window: Window
    is_low_latency: bool


def monitor_stream(
    create_backend: Callable[[], Backend],
    audio: Audio | LiveAudio,
    options: MonitorOptions,
    on_damage: Callable[[str], None],
) -> Iterator[Event]:
    """Yield a stream's events. Each batch gets a new backend, so it sees the index's changes."""
    decoder = Decoder(audio, SAMPLE_RATE, live_samples=_LOW_LATENCY_HOP_SAMPLES)
    tracker, reported_error_count = EventTracker(options), 0
    # An invalid collection or filter fails before any audio is read.
    create_backend().count_tracks_and_samples()
    for batch in _iter_batches(decoder, with_low_latency=not options.finals_only):
        yield from _search_batch(create_backend(), batch, tracker, options.min_confidence)
        for error in decoder.decode_errors[reported_error_count:]:
            on_damage(error)
            reported_error_count += 1
    yield from tracker.finish()


def _search_batch(
    backend: Backend, batch: Sequence[_StreamWindow], tracker: EventTracker, min_confidence: float
) -> Iterator[Event]:
    batch = [
        item
        for item in batch
        if not item.is_low_latency or tracker.needs_low_latency_search(item.window)
    ]
    search_low_latency = functools.partial(
        backend.search_windows,
        candidate_limit=_LOW_LATENCY_CANDIDATE_LIMIT,
        min_confidence=min_confidence,
    )
    search_full = functools.partial(
        backend.search_with_widening, min_confidence=min_confidence, top_k=DEFAULT_TOP_K
    )
    low_latency_windows = [item.window for item in batch if item.is_low_latency]
    full_windows = [item.window for item in batch if not item.is_low_latency]
    low_latency_results = iter(
        search_at_any_pitch(backend, low_latency_windows, search_low_latency)
    )
    full_results = iter(search_at_any_pitch(backend, full_windows, search_full))
    for window, is_low_latency in batch:
        if is_low_latency:
            yield from tracker.add_low_latency_result(window, next(low_latency_results))
        else:
            yield from tracker.add_window_result(window, next(full_results))


def _iter_batches(decoder: Decoder, *, with_low_latency: bool) -> Iterator[list[_StreamWindow]]:
    """Yield windows in stream order. A batch has all that can be read without blocking."""
    splitter, batch = WindowSplitter(), list[_StreamWindow]()
    for samples in decoder:
        while len(samples):
            samples_to_hop = (
                _LOW_LATENCY_HOP_SAMPLES - splitter.sample_count % _LOW_LATENCY_HOP_SAMPLES
            )
            chunk, samples = np.split(
                samples, [samples_to_hop if with_low_latency else len(samples)]
            )
            batch += [_StreamWindow(window, False) for window in splitter.push(chunk)]
            if with_low_latency and len(chunk) == samples_to_hop:
                window = splitter.cut_latest(_LOW_LATENCY_STEPS)
                skipped_steps = _SKIPPED_STEPS[-window.step_count :]
                window = window._replace(skipped_steps=skipped_steps, retries_retrieval=False)
                batch.append(_StreamWindow(window, True))
        if batch and (decoder.may_block or len(batch) >= _MAX_BATCH_WINDOWS):
            yield batch
            batch = []
    yield [*batch, *(_StreamWindow(window, False) for window in splitter.finish())]
