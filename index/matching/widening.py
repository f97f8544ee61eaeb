"""Decides when a window has more matches than candidates, and searches it again with more."""

from collections.abc import Callable, Sequence

from earmark.index.matching.occurrences import deduplicate_spans
from earmark.index.matching.pipeline import CANDIDATE_LIMIT, SATURATION_RATIO
from earmark.index.matching.spans import MIN_AGREEMENT_RATIO, Span, WindowResult
from earmark.index.sources.windows import Window

WIDENING_FACTOR = 8
_CANDIDATES_PER_MATCH = 8
# Many windows at once are widened to this candidate limit at most, which suits this `top_k`.
MAX_BATCHED_LIMIT = CANDIDATE_LIMIT * WIDENING_FACTOR**2
MAX_BATCHED_TOP_K = MAX_BATCHED_LIMIT // _CANDIDATES_PER_MATCH
# Half of the candidates can become spans. With this many, the first search has hardly any room.
_MIN_FULL_COUNT = CANDIDATE_LIMIT // 2 - 1
# The first search has a loop's best periods, whose agreements are this close. Most music that
# repeats isn't so exact, and widening for it would only cost time.
_MIN_PERIOD_RATIO = 0.91
# Widening stops once there are this many times `top_k` confident matches.
_MAX_MATCHES_RATIO, _MIN_COUNTED_CONFIDENCE = 4, 0.9


def widen_saturated_windows(
    windows: Sequence[Window],
    results: Sequence[WindowResult],
    search: Callable[[list[Window], int], list[WindowResult]],
    should_widen: Callable[[Sequence[Span], int], bool],
) -> list[WindowResult]:
    """Repeat `search(windows, candidate_limit)`, with `WIDENING_FACTOR` times the limit each time.

    `results` are those at `CANDIDATE_LIMIT`. A window is searched again for as long as
    `should_widen(spans, candidate_limit)` holds for its latest result.
    """
    results, candidate_limit = [*results], CANDIDATE_LIMIT
    indices: Sequence[int] = range(len(windows))
    while indices := [
        index for index in indices if should_widen(results[index].spans, candidate_limit)
    ]:
        candidate_limit *= WIDENING_FACTOR
        widened = search([windows[index] for index in indices], candidate_limit)
        for index, result in zip(indices, widened, strict=True):
            results[index] = result
    return results


def _compute_max_candidate_limit(top_k: int) -> int:
    """Return the candidate limit at which a search for `top_k` matches stops widening."""
    candidate_limit = MAX_BATCHED_LIMIT
    while candidate_limit < _CANDIDATES_PER_MATCH * top_k:
        candidate_limit *= WIDENING_FACTOR
    return candidate_limit


def needs_widening(spans: Sequence[Span], candidate_limit: int, top_k: int) -> bool:
    """Tell whether more candidates than `candidate_limit` may change the best `top_k` matches."""
    if candidate_limit >= _compute_max_candidate_limit(top_k) or not (
        _is_full(spans, candidate_limit) or is_saturated(spans, candidate_limit)
    ):
        return False
    if candidate_limit == CANDIDATE_LIMIT:
        return True
    confident_spans = [
        span
        for span in spans
        if span.occurrence_logit >= 0 and span.confidence > _MIN_COUNTED_CONFIDENCE
    ]
    return len(deduplicate_spans(confident_spans)) < _MAX_MATCHES_RATIO * top_k


def is_incomplete(spans: Sequence[Span], top_k: int) -> bool:
    """Tell whether even the widest search for `top_k` matches ran out of candidates."""
    return _is_full(spans, _compute_max_candidate_limit(top_k))


def is_saturated(spans: Sequence[Span], candidate_limit: int) -> bool:
    """Tell whether so many candidates were occurrences that there may be more.

    Self-similar matches don't count. Nor do overlapping paths through one occurrence, unless they
    leave no room for another.
    """
    spans = [span for span in spans if span.occurrence_logit >= 0]
    min_count = candidate_limit // SATURATION_RATIO
    if candidate_limit == CANDIDATE_LIMIT and min_count <= len(spans) < _MIN_FULL_COUNT:
        spans = deduplicate_spans(spans)
    return len(spans) >= min_count


def _is_full(spans: Sequence[Span], candidate_limit: int) -> bool:
    """Tell whether equally good spans took most candidates, as the periods of a loop do."""
    if len(spans) < _MIN_FULL_COUNT:
        return False
    ratio = _MIN_PERIOD_RATIO if candidate_limit == CANDIDATE_LIMIT else MIN_AGREEMENT_RATIO
    min_agreement = ratio * max(span.agreement for span in spans)
    spans = [span for span in spans if span.agreement >= min_agreement]
    # The verifier rejects some periods of a loop, so each one that it accepts counts twice.
    count = len(spans) + sum(span.occurrence_logit < 0 for span in spans)
    return len(spans) >= _MIN_FULL_COUNT and count >= candidate_limit // SATURATION_RATIO
