"""Sounds-like retrieval: whole recordings, ranked by their histograms and MFCC Gaussians."""

from collections.abc import Mapping

import torch
from torch import Tensor

from earmark.api import limits
from earmark.api.results import Neighbour
from earmark.index.features.columns import GAUSSIAN_COLUMNS, HISTOGRAM_COLUMN
from earmark.index.kernels import divergence, zcr
from earmark.index.kernels.budget import select_work_device, split_by_budget
from earmark.index.model.weights import Model
from earmark.index.store.segment import Segment
from earmark.index.store.snapshot import Snapshot

# The K-L distance at which the similarity is halved.
_HALVING_DISTANCE = 4
# With fewer tracks, the host is faster than a GPU.
_MIN_DEVICE_TRACKS = 20_000

# Per track: the `(tracks, BINS)` normalised histograms, the `(tracks,)` mask of those that aren't
# silent, and the K-L terms.
type _Profiles = tuple[Tensor, Tensor, divergence.KlTerms]


def find_similar_tracks(
    snapshot: Snapshot, profile: Mapping[str, Tensor], top_k: int, excluded_id: str, model: Model
) -> list[Neighbour]:
    """Return the tracks most similar to `profile`, best first, except those of `excluded_id`.

    `profile` holds one row of the histogram and Gaussian columns. The result may have more than
    `top_k` tracks.
    """
    if not snapshot.views:
        return []
    device = select_work_device(model.device, snapshot.size, min_size=_MIN_DEVICE_TRACKS)
    snapshot = snapshot.to_device(device)
    query_fractions = zcr.normalise_histograms(profile[HISTOGRAM_COLUMN]).to(device)
    query_terms = divergence.KlTerms(*(term.to(device) for term in _compute_kl_terms(profile)))
    scores = torch.cat(
        [
            compute_scores(
                query_fractions,
                query_terms,
                view.segment.get_derived_on_device(_load_profiles),
                view.selected_mask,
            )
            for view in snapshot.views
        ]
    )
    track_indices = scores[:, 0].topk(min(top_k + limits.MAX_CHANNELS, len(scores))).indices
    tracks = map(snapshot.get_track, track_indices.tolist())
    return [
        Neighbour(track.id, similarity, intersection, distance, track.channel)
        for track, (similarity, intersection, distance) in zip(
            tracks, scores[track_indices].tolist(), strict=True
        )
        if similarity >= 0 and track.id != excluded_id
    ]


def compute_scores(
    query_fractions: Tensor,
    query_terms: divergence.KlTerms,
    profiles: _Profiles,
    is_selected: Tensor,
) -> Tensor:
    """Score each track against a `(1, BINS)` normalised histogram and its Gaussian's K-L terms.

    Returns `(tracks, 3)`: the similarity, the histogram intersection and the K-L distance. The
    similarity is -1 for a track that is silent, or outside the `(tracks,)` mask `is_selected`.
    """
    fractions, is_non_silent, terms = profiles
    chunks = split_by_budget(len(fractions), item_bytes=32 * zcr.BINS, device=fractions.device)
    intersections = torch.cat(
        [torch.minimum(query_fractions, fractions[chunk]).sum(-1) for chunk in chunks]
    )
    distances = divergence.compute_kl_distance(query_terms, terms)[0].float()
    similarities = intersections**0.25 / (1 + distances / _HALVING_DISTANCE)
    similarities = similarities.where(is_selected & is_non_silent, -1)
    return torch.stack([similarities, intersections, distances], -1)


def _compute_kl_terms(columns: Mapping[str, Tensor]) -> divergence.KlTerms:
    """Return the K-L terms, in float64, of each row of the Gaussian columns."""
    gaussian = divergence.Gaussian(*(columns[name].double() for name in GAUSSIAN_COLUMNS))
    return divergence.compute_kl_terms(gaussian, standardised=False)


def _load_profiles(segment: Segment) -> _Profiles:
    histograms = segment.get_tensor(HISTOGRAM_COLUMN)
    terms = _compute_kl_terms({name: segment.get_tensor(name) for name in GAUSSIAN_COLUMNS})
    return zcr.normalise_histograms(histograms), histograms.any(-1), terms
