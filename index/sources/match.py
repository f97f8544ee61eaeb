"""Builds a `Match` from a track and the origin of its query, for either search method."""

from collections.abc import Sequence

from earmark.api.results import Match
from earmark.index.sources.readers import Origin
from earmark.index.store.snapshot import Track
from earmark.index.store.timestamps import add_seconds


def create_match(
    track: Track, origin: Origin, seconds: Sequence[float], scores: Sequence[float]
) -> Match:
    """Return a match whose times are clamped to the track and to the query's start.

    `seconds` holds the start and the end in the track, then the start and the end in the query.
    `scores` holds the confidence, the histogram similarity and the K-L distance.
    """
    start_seconds, end_seconds, query_start_seconds, query_end_seconds = seconds
    confidence, histogram_similarity, kl_distance = scores
    start_seconds, end_seconds = max(0.0, start_seconds), min(end_seconds, track.duration_seconds)
    return Match(
        id=track.id,
        start_seconds=start_seconds,
        end_seconds=end_seconds,
        query_start_seconds=max(0.0, query_start_seconds),
        query_end_seconds=query_end_seconds,
        confidence=confidence,
        histogram_similarity=histogram_similarity,
        kl_distance=kl_distance,
        channel=track.channel,
        query_channel=origin.channel,
        start_time=add_seconds(track.recorded_at, start_seconds),
        end_time=add_seconds(track.recorded_at, end_seconds),
        query_start_time=add_seconds(origin.time, query_start_seconds),
        query_end_time=add_seconds(origin.time, query_end_seconds),
    )
