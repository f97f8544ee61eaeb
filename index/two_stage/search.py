"""The paper's method: filter by ZCR histogram, verify, and rank the recordings by K-L distance."""

from collections.abc import Sequence

import torch
from torch import Tensor

from earmark.api.cancellation import raise_if_cancelled
from earmark.api.requests import SearchOptions
from earmark.api.results import Match
from earmark.index.features import frames
from earmark.index.features.columns import CEPSTRA_COLUMN
from earmark.index.features.grid import FRAME_SECONDS, SAMPLE_RATE, STEP_SECONDS
from earmark.index.kernels import alignment, divergence
from earmark.index.kernels.budget import split_by_budget
from earmark.index.kernels.ranking import select_top_k_per_group
from earmark.index.model.weights import Model
from earmark.index.sources.match import create_match
from earmark.index.store.snapshot import Snapshot
from earmark.index.two_stage.candidates import Candidates, find_candidates
from earmark.index.two_stage.clip import Clip

_ALIGNMENT_RADIUS_FRAMES = 4
# Sound frames beyond this count add no evidence.
_MAX_EVIDENCE_FRAMES = 400
# Noise lowers the correlation of all sections of a copy alike: on the training voices, the worst
# is within this deficit of the whole 99% of the time. A shared phrase leaves one far lower.
_SECTION_COUNT = 4
_MAX_SECTION_DEFICIT = 0.15


def search_clips(
    snapshot: Snapshot, options: SearchOptions, model: Model, clips: Sequence[Clip]
) -> list[list[Match]]:
    """Return each clip's matches, by increasing K-L distance: at most `top_k + 1`."""
    snapshot = snapshot.to_device(model.device)
    searchable = {
        index: clip.to_device(model.device) for index, clip in enumerate(clips) if clip.probes
    }
    matches: list[list[Match]] = [[] for _ in clips]
    if searchable and snapshot.views:
        clip_candidates = find_candidates(snapshot, model, list(searchable.values()))
        for (index, clip), candidates in zip(searchable.items(), clip_candidates, strict=True):
            if len(candidates.track_index):
                matches[index] = _select_matches(snapshot, options, model, clip, candidates)
    return matches


def verify_candidates(
    snapshot: Snapshot, clip: Clip, candidates: Candidates
) -> tuple[Tensor, Tensor]:
    """Align the clip frame by frame at `n` candidates, at least one.

    Returns the `(n,)` fractional first frames, and the `(n, 5)` evidence for a copy that the
    model's `two_stage.decision` weighs.
    """
    radius_frames, device = _ALIGNMENT_RADIUS_FRAMES, clip.cepstra.device
    query = alignment.compute_contours(clip.cepstra.float(), clip.is_signal)
    bank = alignment.build_lag_bank(query, clip.is_signal, max_lag=2 * radius_frames)
    row_count, parts = bank.mask.shape[1], []
    for chunk in split_by_budget(
        len(candidates.track_index), item_bytes=_estimate_candidate_bytes(clip), device=device
    ):
        raise_if_cancelled()
        track_indices, first_frames, _ = candidates.select(chunk)
        cepstra, is_present = snapshot.gather_rows(
            [CEPSTRA_COLUMN], track_indices, first_frames - radius_frames, row_count
        )
        references = alignment.compute_contours(cepstra.float(), is_present)
        correlations = alignment.correlate_lags(bank, references)
        overall, lags = alignment.find_peaks(correlations)
        shifted = references.unfold(1, len(query), 1).mT
        aligned = shifted[torch.arange(len(lags), device=device), correlations.argmax(1)]
        sections = alignment.correlate_sections(query, clip.is_signal, aligned, _SECTION_COUNT)
        parts.append((overall.minimum(sections.amin(1) + _MAX_SECTION_DEFICIT), lags))
    agreement, lags = map(torch.cat, zip(*parts, strict=True))
    log_size = clip.is_sound.sum().clamp(max=_MAX_EVIDENCE_FRAMES).log().expand_as(lags)
    evidence = [
        agreement,
        agreement * log_size,
        log_size,
        candidates.similarity,
        torch.ones_like(lags),
    ]
    return candidates.first_frame + lags.double() - radius_frames, torch.stack(evidence, -1)


def compute_distances(
    snapshot: Snapshot, clip: Clip, track_indices: Tensor, first_frames: Tensor
) -> Tensor:
    """Return the `(n,)` distances of eq. 6 to the spans that start at `(n,)` `first_frames`.

    Only the frames in the clip's `is_sound` mask count.
    """
    moments = [
        divergence.compute_moments(frames.get_mfccs(clip.cepstra[None]), clip.is_sound[None])
    ]
    for chunk in split_by_budget(
        len(first_frames), item_bytes=_estimate_candidate_bytes(clip), device=first_frames.device
    ):
        cepstra, is_present = snapshot.gather_rows(
            [CEPSTRA_COLUMN], track_indices[chunk], first_frames[chunk], len(clip.cepstra)
        )
        moments.append(
            divergence.compute_moments(frames.get_mfccs(cepstra), is_present & clip.is_sound)
        )
    gaussians = divergence.compute_gaussian(torch.cat(moments).double())
    terms = divergence.compute_kl_terms(gaussians, standardised=True)
    clip_terms = divergence.KlTerms(*(term[:1] for term in terms))
    return divergence.compute_kl_distance(clip_terms, terms)[0, 1:]


def _estimate_candidate_bytes(clip: Clip) -> int:
    """Return the working memory of one candidate: eight float32 copies of its frames."""
    return 32 * clip.cepstra.numel()


def _select_matches(
    snapshot: Snapshot, options: SearchOptions, model: Model, clip: Clip, candidates: Candidates
) -> list[Match]:
    """Select each track's best-aligned passing candidate, and rank the tracks by K-L distance."""
    first_frames, evidence = verify_candidates(snapshot, clip, candidates)
    confidences = (evidence @ model["two_stage.decision"]).sigmoid()
    passing = (confidences >= options.min_confidence).nonzero()[:, 0]
    if not len(passing):
        return []
    best_indices = passing[
        select_top_k_per_group(candidates.track_index[passing], evidence[passing, 0], 1)
    ]
    track_indices, first_frames = candidates.track_index[best_indices], first_frames[best_indices]
    distances = compute_distances(snapshot, clip, track_indices, first_frames.round().long())
    order = distances.argsort(stable=True)[: options.top_k + 1]
    fields = (
        track_indices,
        first_frames,
        confidences[best_indices],
        candidates.similarity[best_indices],
        distances,
    )
    matches = []
    for track_index, first_frame, *scores in zip(
        *(field[order].tolist() for field in fields), strict=True
    ):
        track, offset_seconds = snapshot.get_track(track_index), first_frame * FRAME_SECONDS
        start_seconds = max(0.0, offset_seconds)
        end_seconds = min(offset_seconds + clip.sample_count / SAMPLE_RATE, track.duration_seconds)
        shift_seconds = clip.first_step * STEP_SECONDS - offset_seconds
        seconds = (
            start_seconds,
            end_seconds,
            start_seconds + shift_seconds,
            end_seconds + shift_seconds,
        )
        matches.append(create_match(track, clip.origin, seconds, scores))
    return matches
