"""Searches windows again at other speeds: an embedding tolerates only a small change of pitch."""

from collections.abc import Callable, Sequence

import numpy as np

from earmark.index.audio.decode import Samples
from earmark.index.backend.protocol import Backend
from earmark.index.features.grid import MARGIN_SAMPLES, STEP_SAMPLES
from earmark.index.matching.pitch_scan import EXCERPT_STEPS
from earmark.index.matching.similarity import Floats
from earmark.index.matching.spans import MIN_EXPLAINING_CONFIDENCE, WindowResult
from earmark.index.model.architecture import PITCH_RATIOS
from earmark.index.sources.windows import Window, stretch_window

# Unexplained non-stationary steps that a window needs: with no confident span, and with one.
_MIN_NON_STATIONARY_STEPS, _MIN_PARTIAL_STEPS = 6, 12
# Most unexplained windows are in no recording. So one is searched again only at the pitches
# where an excerpt has its best candidates, and only if those score this much.
_MIN_PITCH_SCORE = 1.1
_MAX_RETRIES, _MIN_FRACTION_OF_BEST = 2, 0.7


def search_at_any_pitch(
    backend: Backend,
    windows: Sequence[Window],
    search: Callable[[Sequence[Window]], list[WindowResult]],
) -> list[WindowResult]:
    """Return `search(windows)`, with the spans of unexplained windows at other speeds added."""
    results = search(windows)
    if backend.searcher.model_runner.primary_model.is_pitch_invariant:
        return results
    unexplained = [
        (window, result, _cut_excerpt(window.content, window.sample_count, steps))
        for window, result in zip(windows, results, strict=True)
        if isinstance(window.content, np.ndarray) and (steps := _find_unexplained_steps(result))
    ]
    if not unexplained:
        return results
    pitch_scores = backend.score_pitches([excerpt for *_, excerpt in unexplained])
    retries = [
        (result, stretch_window(window, ratio))
        for (window, result, _), scores in zip(unexplained, pitch_scores, strict=True)
        for ratio in _select_ratios(scores)
    ]
    if retries:
        retried_results = search([window for _, window in retries])
        for (result, _), retried in zip(retries, retried_results, strict=True):
            result.spans.extend(retried.spans)
    return results


def _select_ratios(scores: Floats) -> list[float]:
    """Return the best few of `PITCH_RATIOS`, if they score enough, and nearly as the best."""
    min_score = max(_MIN_PITCH_SCORE, _MIN_FRACTION_OF_BEST * scores.max())
    best = np.argsort(-scores)[:_MAX_RETRIES].tolist()
    return [PITCH_RATIOS[index] for index in best if scores[index] >= min_score]


def _find_unexplained_steps(result: WindowResult) -> bytes:
    """Return 1 for each non-stationary step outside confident spans, or no bytes if few."""
    steps, min_count = bytearray(result.is_non_stationary), _MIN_NON_STATIONARY_STEPS
    for span in result.spans:
        if span.confidence >= MIN_EXPLAINING_CONFIDENCE:
            covered = slice(max(0, int(span.query_start_step)), int(span.query_end_step) + 1)
            steps[covered], min_count = bytes(len(steps[covered])), _MIN_PARTIAL_STEPS
    return bytes(steps) if sum(steps) >= min_count else b""


def _cut_excerpt(samples: Samples, sample_count: int, is_unexplained: bytes) -> Window:
    """Return the part with the most unexplained sound."""
    step_count = sample_count // STEP_SAMPLES
    if sample_count <= EXCERPT_STEPS * STEP_SAMPLES:
        return Window(samples, 0, sample_count)
    steps = samples[MARGIN_SAMPLES:][: step_count * STEP_SAMPLES].reshape(step_count, -1)
    levels = np.sqrt(np.linalg.vector_norm(steps, axis=1)) * np.frombuffer(
        is_unexplained, np.uint8, step_count
    )
    first_sample = STEP_SAMPLES * int(np.convolve(levels, np.ones(EXCERPT_STEPS), "valid").argmax())
    sample_count = EXCERPT_STEPS * STEP_SAMPLES
    return Window(samples[first_sample:][: sample_count + 2 * MARGIN_SAMPLES], 0, sample_count)
