"""The default method, for a batch of windows: embed, retrieve, vote, align and verify."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.api.cancellation import raise_if_cancelled
from earmark.index.features.columns import CEPSTRA_COLUMN, EMBEDDINGS_COLUMN
from earmark.index.features.embeddings import CLARITY
from earmark.index.features.grid import STEP_SAMPLES
from earmark.index.matching import repeats, retrieval, runs, verifier, voting
from earmark.index.matching.alignment import PATH_MEASURE_COUNT, Paths, align_candidates
from earmark.index.matching.batch import PHASES, Batch
from earmark.index.matching.refinement import CONTOUR_COSINE, refine_paths
from earmark.index.matching.retrieval import Probes
from earmark.index.matching.similarity import Floats, Integers
from earmark.index.matching.spans import Span, WindowResult
from earmark.index.matching.spectral_errors import (
    MAX_MEASURED_CONTOUR_COSINE,
    measure_spectral_errors,
)
from earmark.index.matching.voting import Candidates
from earmark.index.model.weights import Model
from earmark.index.sources.windows import Window, WindowFeatures
from earmark.index.store.snapshot import Snapshot

# Candidates of a window in its first search. Half of them may reach the verifier.
CANDIDATE_LIMIT = 12
# A window is saturated once one in this many of its candidates is a copy.
SATURATION_RATIO = 4
# A window has about this many probes, and at least one in every few positions.
_PROBE_COUNT, _MAX_PROBE_STRIDE = 26, 3
# Each pass's effort (see `retrieval.Retriever`). A window proceeds to the next pass if no
# candidate explains it, unless its mean clarity is over this: a clear query is near its copies.
_PASSES = (1.0, 0.55), (4.0, 0.45), (30.0, 0.0)
_EXPLAINED_RATIO = 1.6
# A candidate is aligned if it scores this fraction of chance, over at most so many steps.
_MIN_CANDIDATE_RATIO, _MIN_PARTIAL_STEPS = 0.3, 24
# Lengths of a window in steps, and the score that a path then needs to reach the verifier.
_MIN_PATH_SCORES = (4, 40), (1.2, 1.5)
# A span with this confidence still extends a confident match from another window.
_JOINING_CONFIDENCE = 0.1
# The best of several other pitches is more often a chance match than the query's own pitch.
_STRETCHED_LOGIT = -0.9
_MAX_STORED_PATHS, _MAX_VERIFIED_PATHS = 4096, 512
_CONTOUR_COSINE_COLUMN = PATH_MEASURE_COUNT + CONTOUR_COSINE


class MeasuredPaths(NamedTuple):
    """Refined paths, and the verifier's input for them."""

    paths: Paths
    offsets: NDArray[np.float64]  # (paths, rows), in frames.
    measures: Floats  # (paths, rows, measures)


def search_windows(
    snapshot: Snapshot,
    candidate_limit: int,
    min_confidence: float,
    model: Model,
    windows: Sequence[Window],
) -> list[tuple[WindowResult, Window]]:
    """Return each window's spans, among its `candidate_limit` best candidates.

    Each result is paired with its window, which has its features attached if it may be saturated.
    """
    batch = Batch(windows, model)
    measured = measure_windows(snapshot, batch, candidate_limit) if snapshot.views else iter(())
    results, windows = decide_windows(snapshot, batch, measured, min_confidence), [*windows]
    if candidate_limit == CANDIDATE_LIMIT and not isinstance(windows[0].content, WindowFeatures):
        min_spans = CANDIDATE_LIMIT // SATURATION_RATIO
        if indices := [
            index for index, result in enumerate(results) if len(result.spans) >= min_spans
        ]:
            for index, window in zip(indices, batch.export_features(indices), strict=True):
                windows[index] = window
    return list(zip(results, windows, strict=True))


def scan_window(
    snapshot: Snapshot, slots: NDArray[np.intp], window: Window, min_confidence: float, model: Model
) -> WindowResult:
    """Return every span that a window shares with some `slots` of a snapshot's one view."""
    batch, (view,) = Batch([window], model), snapshot.views
    rows = view.list_selected_rows(EMBEDDINGS_COLUMN, STEP_SAMPLES, slots)
    hits = retrieval.scan_rows(view, rows, batch.queries, _select_probes(batch))
    candidates = voting.vote_for_candidates(
        snapshot, batch.queries, hits, _find_excluded_tracks(snapshot, batch)
    )
    measured = _measure_candidates(snapshot, batch, candidates, len(candidates.windows))
    return decide_windows(snapshot, batch, measured, min_confidence)[0]


def measure_windows(
    snapshot: Snapshot, batch: Batch, candidate_limit: int
) -> Iterator[MeasuredPaths]:
    """Run every stage before the verifier."""
    candidates = _find_candidates(snapshot, batch, candidate_limit)
    return _measure_candidates(snapshot, batch, candidates, candidate_limit // 2)


def decide_windows(
    snapshot: Snapshot, batch: Batch, measured: Iterator[MeasuredPaths], min_confidence: float
) -> list[WindowResult]:
    """Verify paths, and return the spans of each window."""
    model, spans = batch.model, [list[Span]() for _ in batch.windows]
    prior_logits = (
        np.array([window.stretch_ratio != 1 for window in batch.windows]) * _STRETCHED_LOGIT
    )
    for paths, offsets, measures in measured:
        raise_if_cancelled()
        logits = model.run_stage(verifier.verify_rows, measures)
        bounds, evidence, means = runs.find_runs(measures, logits)
        confidences = compute_confidences(
            evidence, model, prior_logits[paths.windows[bounds[:, 0]]]
        )
        frames = batch.get_frames(())
        for run in np.flatnonzero(confidences >= min(_JOINING_CONFIDENCE, min_confidence)).tolist():
            run_fields = bounds[run].tolist(), means[run].copy(), float(confidences[run])
            span = runs.build_span(snapshot, frames, paths, offsets, measures, logits, *run_fields)
            if not _is_in_period(snapshot, span):
                continue
            path, first_row, end_row = bounds[run].tolist()
            window = paths.windows[path]
            if means[run, _CONTOUR_COSINE_COLUMN] <= MAX_MEASURED_CONTOUR_COSINE:
                view, slot = snapshot.locate_track(span.track_index)
                peak_error, trough_error = measure_spectral_errors(
                    view.segment.get_track_columns(slot, (CEPSTRA_COLUMN,))[CEPSTRA_COLUMN],
                    frames.cepstra[window, : frames.frame_counts[window]],
                    paths.first_rows[path] + first_row,
                    offsets[path, first_row:end_row],
                )
                span = span._replace(peak_error=peak_error, trough_error=trough_error)
            spans[window].append(span)
    spans = repeats.classify_repeats(snapshot, model, spans)
    return [
        WindowResult(
            [span.shift_query(0, 1 / window.stretch_ratio) for span in window_spans],
            is_non_stationary[: window.step_count].tobytes(),
        )
        for window_spans, is_non_stationary, window in zip(
            spans,
            batch.find_non_stationary_steps(),
            batch.windows,
            strict=True,
        )
    ]


def compute_confidences(
    evidence: Floats, model: Model, prior_logits: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return `(runs,)` probabilities for `(runs, EVIDENCE_COUNT)` evidence."""
    logits = evidence.astype(np.float64) @ model.confidence_weights + prior_logits
    confidences: NDArray[np.float64] = (1 + np.tanh(logits / 2)) / 2
    return confidences


def _select_probes(batch: Batch) -> Probes:
    is_probe = np.zeros(batch.queries.planes.shape[:2], bool)
    for mask, window, count in zip(
        is_probe, batch.windows, batch.queries.position_counts.tolist(), strict=True
    ):
        stride = min(_MAX_PROBE_STRIDE, max(1, round(count / _PROBE_COUNT)))
        mask[stride // 2 : count : stride] = True
        if window.skipped_steps is not None:
            mask[: PHASES * window.step_count] &= ~window.skipped_steps.repeat(PHASES)
    return retrieval.create_probes(is_probe)


def _find_excluded_tracks(snapshot: Snapshot, batch: Batch) -> Integers:
    tracks = (window.excluded_track for window in batch.windows)
    return np.array([snapshot.find_track_index(track) if track else -1 for track in tracks])


def _find_candidates(snapshot: Snapshot, batch: Batch, candidate_limit: int) -> Candidates:
    """Retrieve and vote. Only windows that no candidate explains are retrieved with more effort."""
    queries, probes, parts = batch.queries, _select_probes(batch), []
    retriever = retrieval.Retriever(snapshot, batch.model, queries, probes, batch.embeddings)
    remaining = np.arange(len(probes.windows))
    excluded_tracks = _find_excluded_tracks(snapshot, batch)
    clarities = queries.auxiliary_outputs[..., CLARITY].sum(1) / queries.position_counts
    min_scores = _EXPLAINED_RATIO * voting.compute_chance_scores(queries)
    is_single_pass = np.array([not window.retries_retrieval for window in batch.windows])
    for effort, max_clarity in _PASSES:
        hits = retriever.retrieve_hits(remaining, effort=effort, neighbour_count=candidate_limit)
        candidates = voting.vote_for_candidates(snapshot, queries, hits, excluded_tracks)
        is_final = (clarities >= max_clarity) | is_single_pass
        is_final[candidates.windows[candidates.scores >= min_scores[candidates.windows]]] = True
        best = voting.select_best(candidates.windows, candidates.scores, candidate_limit)
        parts.append(candidates.select(best[is_final[candidates.windows[best]]]))
        if not len(remaining := remaining[~is_final[probes.windows[remaining]]]):
            break
    return Candidates(*map(np.concatenate, zip(*parts, strict=True))) if parts[1:] else parts[0]


def _measure_candidates(
    snapshot: Snapshot, batch: Batch, candidates: Candidates, path_limit: int
) -> Iterator[MeasuredPaths]:
    """Align candidates, and refine each window's `path_limit` best paths that beat chance."""
    step_counts = batch.queries.position_counts / PHASES
    min_scores = _MIN_CANDIDATE_RATIO * voting.compute_chance_scores(batch.queries)
    min_scores *= np.minimum(1, _MIN_PARTIAL_STEPS / step_counts)
    order = np.lexsort((candidates.diagonals, candidates.tracks, candidates.windows))
    if not len(order := order[(candidates.scores >= min_scores[candidates.windows])[order]]):
        return
    candidates = candidates.select(order)

    def align(indices: Integers | slice) -> Paths:
        return align_candidates(snapshot, batch.queries, candidates.select(indices))

    # A path takes 5 kB. Where there are very many, the best are aligned again instead of stored.
    paths = align(slice(None)) if len(order) <= _MAX_STORED_PATHS else None
    scores = (
        paths.scores
        if paths
        else np.concatenate(
            [align(part).scores for part in _split_range(len(order), _MAX_STORED_PATHS)]
        )
    )
    best = voting.select_best(candidates.windows, scores, path_limit)
    best = best[scores[best] >= np.interp(step_counts, *_MIN_PATH_SCORES)[candidates.windows[best]]]
    for indices in (best[part] for part in _split_range(len(best), _MAX_VERIFIED_PATHS)):
        part = paths.select(indices) if paths else align(indices)
        refinement = refine_paths(snapshot, batch.get_frames(part.windows.tolist()), part)
        measures = verifier.join_measures(
            part, refinement, batch.model, is_stored_query=batch.windows[0].is_stored
        )
        yield MeasuredPaths(part, refinement.offsets, measures)


def _split_range(length: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def _is_in_period(snapshot: Snapshot, span: Span) -> bool:
    view, slot = snapshot.locate_track(span.track_index)
    if not any(view.period):
        return True
    start_step, end_step = (view.sample_bounds[:, slot] / STEP_SAMPLES).tolist()
    return bool(span.end_step > start_step and span.start_step < end_step)
