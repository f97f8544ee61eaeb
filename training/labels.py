"""Labels the paths that the real pipeline measures for a trial's queries."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d
from scipy.signal import correlate

from earmark.index.audio.decode import Samples
from earmark.index.features.columns import (
    STORED_FEATURE_COLUMNS,
)
from earmark.index.features.grid import FRAME_SAMPLES, STEP_FRAMES, STEP_SAMPLES
from earmark.index.features.recording import extract_columns_batch
from earmark.index.matching import pipeline
from earmark.index.matching.alignment import BAND_RADIUS
from earmark.index.matching.batch import Batch
from earmark.index.model.weights import Model
from earmark.index.sources.windows import WINDOW_STEPS, StoredFeatures, Window, split_windows
from earmark.index.store.snapshot import Snapshot
from training.config import STATIONARY
from training.trials import MAP_SAMPLES, Query, Trial, index_entries

_BATCH_SIZE = 12
_MAX_ROWS = WINDOW_STEPS + BAND_RADIUS + 1
# One batch in this many is searched from stored codes, and one query in this many as if absent.
_STORED_PERIOD, _ABSENT_PERIOD = 9, 4
# A row is positive within this many steps of its source, and negative beyond twice as many.
_TOLERANCE_STEPS = 1.2
# Waveforms that correlate this well are the same audio, used twice.
_SAME_AUDIO_CORRELATION = 0.6
# In another track, they are compared only if the path scores this much.
_MIN_SHARED_SCORE = 1.6
# A self-similar match is a negative, but it may differ from the positive only in its phases.
_SELF_SIMILAR_WEIGHT = 0.03
# An imitated second take is closer to its source than a real one, and stationary sound is a copy.
_NEAR_MISS_WEIGHTS = {"speech": 0.2, STATIONARY: 0.3}


class Examples(NamedTuple):
    measures: NDArray[np.float16]  # (paths, rows, measures)
    labels: NDArray[np.bool_]  # (paths, rows): whether the row is a copy.
    weights: NDArray[np.float16]  # (paths, rows): 0 where the label is ambiguous.
    query_indices: NDArray[np.int64]  # (paths,)


def batch_queries(
    trial: Trial, snapshot: Snapshot, model: Model
) -> Iterator[tuple[Sequence[int], Batch]]:
    """Yield the indices of queries of about one length, with their batch."""
    for batch_index, indices in enumerate(
        itertools.batched(range(len(trial.queries)), _BATCH_SIZE)
    ):
        queries = [trial.queries[index] for index in indices]
        windows = [next(split_windows([query.samples])) for query in queries]
        if batch_index % _STORED_PERIOD == 0:
            windows = _store_windows(windows, queries, model)
        windows = [
            window._replace(excluded_track=snapshot.get_track(query.entry_index))
            if is_absent(index)
            else window
            for index, query, window in zip(indices, queries, windows, strict=True)
        ]
        yield indices, Batch(windows, model)


def is_absent(query_index: int) -> bool:
    """Return whether the query's source is excluded from its search."""
    return query_index % _ABSENT_PERIOD == 0


def collect_examples(trial: Trial, model: Model) -> Examples:
    """Measure and label the paths of every query of `trial`."""
    snapshot, parts = index_entries(trial.entries, model), []
    for indices, batch in batch_queries(trial, snapshot, model):
        for paths, offsets, measures in pipeline.measure_windows(
            snapshot, batch, pipeline.CANDIDATE_LIMIT
        ):
            labels, weights = np.zeros((2, len(measures), _MAX_ROWS), np.float16)
            for path, (window, track, first_row, row_count) in enumerate(
                zip(*paths[:4], strict=True)
            ):
                row_samples = (first_row + np.arange(row_count) + 0.5) * STEP_SAMPLES
                query_samples = row_samples - offsets[path, :row_count] * FRAME_SAMPLES
                is_similar = bool(paths.scores[path] > _MIN_SHARED_SCORE)
                row_labels = _label_rows(
                    trial,
                    trial.queries[indices[window]],
                    track,
                    row_samples,
                    query_samples,
                    is_similar,
                )
                labels[path, :row_count], weights[path, :row_count] = row_labels
            padded = np.pad(
                measures.astype(np.float16), [(0, 0), (0, _MAX_ROWS - measures.shape[1]), (0, 0)]
            )
            parts.append(Examples(padded, labels > 0, weights, np.take(indices, paths.windows)))
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def _store_windows(
    windows: Sequence[Window], queries: Sequence[Query], model: Model
) -> list[Window]:
    stored = []
    for window, columns in zip(
        windows, extract_columns_batch(model, [query.samples for query in queries]), strict=True
    ):
        steps = window.step_count
        codes, cepstra, rows = (columns[name].numpy() for name in STORED_FEATURE_COLUMNS)
        content = StoredFeatures(
            codes[: steps * STEP_FRAMES].reshape(steps, STEP_FRAMES),
            cepstra[: steps * STEP_FRAMES].reshape(steps, STEP_FRAMES, -1),
            rows.take(np.arange(-1, steps + 2), 0, mode="clip"),
        )
        stored.append(window._replace(content=content, is_stored=True))
    return stored


def _label_rows(
    trial: Trial,
    query: Query,
    track: int,
    row_samples: NDArray[np.float64],
    query_samples: NDArray[np.float64],
    is_similar: bool,
) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Return the labels and weights of rows centred on `row_samples`, in samples of their track."""
    entry, source = trial.entries[track], trial.entries[query.entry_index]
    map_indices = (query_samples // MAP_SAMPLES).astype(int)
    source_times = query.source_times.take(map_indices, mode="clip")
    is_copied = query.is_copied.take(map_indices, mode="clip")
    errors = np.abs(row_samples - source_times) / STEP_SAMPLES
    if not query.is_copied.any() and (
        track == query.entry_index or source.audio_class == STATIONARY
    ):
        return is_copied, np.full(
            len(row_samples),
            0.0 if entry.is_degraded else _NEAR_MISS_WEIGHTS.get(source.audio_class, 1.0),
        )
    if track == query.entry_index and np.mean(errors < _TOLERANCE_STEPS) > 0.15:
        starts = row_samples.astype(int)[:, None] + np.arange(
            -STEP_SAMPLES // 2, STEP_SAMPLES // 2, 16
        )
        clean, indexed = (
            np.abs(x.take(starts, mode="clip")).mean(1) for x in (entry.samples, entry.indexed)
        )
        # Where the source is silent, muting it or replacing it with silence changes nothing.
        is_copied = is_copied & ((indexed > 0) | (clean == 0))
        is_positive = is_copied & (errors < _TOLERANCE_STEPS)
        return is_positive, np.where(
            is_copied, is_positive | (errors > 2 * _TOLERANCE_STEPS), clean > 0.002
        ) * 1.0
    if track != query.entry_index and (
        entry.is_degraded or entry.audio_class in ("advert", "show")
    ):
        return is_copied & False, np.zeros(
            len(row_samples)
        )  # It may share interference with the query.
    weights = np.full(len(row_samples), _SELF_SIMILAR_WEIGHT if track == query.entry_index else 1.0)
    if track == query.entry_index or is_similar:
        first, end = (
            int(source_times.min()) - STEP_SAMPLES // 2,
            int(source_times.max()) + STEP_SAMPLES // 2,
        )
        excerpt = source.samples.take(np.arange(first, end), mode="clip")
        aligned = align_waveforms(
            entry.samples, excerpt, first + float(np.median(row_samples - source_times))
        )
        cross_power, left, right = uniform_filter1d(
            np.array([aligned[0] * aligned[1], *np.square(aligned)])[:, ::3], 1300
        )
        correlations = (cross_power / np.sqrt(np.abs(left * right) + 1e-24))[
            (source_times.astype(int) - first) // 3
        ]
        weights *= correlations < _SAME_AUDIO_CORRELATION
    return is_copied & False, weights


def align_waveforms(samples: Samples, excerpt: Samples, start: float) -> tuple[Samples, Samples]:
    """Return the first differences of `samples` near `start`, aligned with those of `excerpt`."""
    around = samples.take(
        np.arange(len(excerpt) + 2 * STEP_SAMPLES) + int(start) - STEP_SAMPLES, mode="clip"
    )
    around, excerpt = np.diff(around, prepend=around[0]), np.diff(excerpt, prepend=excerpt[0])
    return around[correlate(around, excerpt, "valid", "fft").argmax() :][: len(excerpt)], excerpt
