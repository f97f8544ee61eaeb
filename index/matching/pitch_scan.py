"""Scores excerpts at other pitches, by retrieval and voting alone. It verifies nothing."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from earmark.index.features import embeddings
from earmark.index.features.embeddings import CODE_BITS
from earmark.index.features.grid import MARGIN_SAMPLES, STEP_SAMPLES
from earmark.index.kernels.budget import split_by_budget
from earmark.index.matching import retrieval, voting
from earmark.index.matching.batch import PHASES, join_fields, stack_arrays
from earmark.index.matching.similarity import Floats, quantise_queries
from earmark.index.model.architecture import PITCH_RATIOS
from earmark.index.model.weights import Model
from earmark.index.sources.windows import Window
from earmark.index.store.snapshot import Snapshot

EXCERPT_STEPS = 14
_PADDED_SAMPLES = EXCERPT_STEPS * STEP_SAMPLES + 2 * MARGIN_SAMPLES
_EFFORT, _NEIGHBOUR_COUNT = 1.0, 1


def embed_at_pitches(padded: Tensor, model: Model) -> Tensor:
    """The stage from `(n, samples)` with margins to `(n, ratios, steps, CODE_BITS + 3)`."""
    fields = embeddings.compute_shifted_embeddings(padded, model)
    return torch.unflatten(join_fields(fields, model), 0, (len(padded), -1))


def score_pitches(snapshot: Snapshot, model: Model, excerpts: Sequence[Window]) -> list[Floats]:
    """Return each excerpt's best candidate score for each of `PITCH_RATIOS`, relative to chance.

    An excerpt has samples, of at most `EXCERPT_STEPS`.
    """
    scores = np.zeros(len(excerpts) * len(PITCH_RATIOS), np.float32)
    if snapshot.views:
        samples = stack_arrays([excerpt.content for excerpt in excerpts], _PADDED_SAMPLES)
        parts = split_by_budget(len(samples), item_bytes=1 << 20, device=model.device)
        by_step = np.concatenate([model.run_stage(embed_at_pitches, samples[p]) for p in parts])
        # Only the positions on steps are used, so they stand in for the half steps.
        values = by_step.reshape(len(scores), EXCERPT_STEPS, -1).repeat(PHASES, 1)
        step_counts = np.repeat([excerpt.step_count for excerpt in excerpts], len(PITCH_RATIOS))
        is_inside = np.arange(EXCERPT_STEPS * PHASES) < PHASES * step_counts[:, None]
        auxiliary_outputs = values[..., CODE_BITS:] * is_inside[..., None]
        queries = quantise_queries(values, auxiliary_outputs, PHASES * step_counts)
        is_inside[:, 1::PHASES] = False
        probes = retrieval.create_probes(is_inside)
        hits = retrieval.Retriever(snapshot, model, queries, probes, values).retrieve_hits(
            np.arange(len(probes.windows)), effort=_EFFORT, neighbour_count=_NEIGHBOUR_COUNT
        )
        candidates = voting.vote_for_candidates(snapshot, queries, hits, np.full(len(scores), -1))
        np.maximum.at(scores, candidates.windows, candidates.scores)
        scores /= voting.compute_chance_scores(queries)
    return list(scores.reshape(len(excerpts), -1))
