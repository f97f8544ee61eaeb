"""Converts spans to the matches that callers get."""

from collections.abc import Sequence

import numpy as np
import torch

from earmark.api.results import Match
from earmark.index.features.frames import CEPSTRA
from earmark.index.features.grid import STEP_SECONDS
from earmark.index.kernels import divergence, zcr
from earmark.index.matching.spans import Span
from earmark.index.sources.match import create_match
from earmark.index.sources.readers import Origin


def to_matches(spans: Sequence[Span], origin: Origin, offset_seconds: float = 0) -> list[Match]:
    """Convert one query's spans. `offset_seconds` is added to the query's times."""
    return to_matches_with_origins([origin] * len(spans), spans, offset_seconds)


def to_matches_with_origins(
    origins: Sequence[Origin], spans: Sequence[Span], offset_seconds: float = 0
) -> list[Match]:
    """As `to_matches`, for the spans of several queries."""
    if not spans:
        return []
    sums = torch.from_numpy(np.stack([span.sums for span in spans]))
    moments = sums[..., zcr.BINS :].double().view(-1, 2, CEPSTRA, CEPSTRA)
    terms = divergence.compute_kl_terms(divergence.compute_gaussian(moments), standardised=True)
    distances = divergence.compute_kl_distance(terms, terms)[:, 0, 1].tolist()
    similarities = zcr.intersect_histograms(*sums[..., : zcr.BINS].unbind(1)).tolist()
    return [
        create_match(
            span.track,
            origin,
            _convert_to_seconds(span, offset_seconds),
            (span.confidence, *scores),
        )
        for origin, span, *scores in zip(origins, spans, similarities, distances, strict=True)
    ]


def _convert_to_seconds(span: Span, offset_seconds: float) -> list[float]:
    """Return the start and the end in the track, and then in the query."""
    return [
        *(step * STEP_SECONDS for step in span.track_interval),
        *(offset_seconds + step * STEP_SECONDS for step in span.query_interval),
    ]
