"""Fits the centroids of the inverted lists."""

from collections.abc import Sequence

import torch
from torch import Tensor

from earmark.index.features import embeddings
from earmark.index.features.chunking import split_padded_chunks
from earmark.index.kernels import embedding
from earmark.index.model.architecture import CENTROID_COUNTS
from earmark.index.model.weights import Model
from training.optimise import Weights
from training.recordings import Recording

_ITERATIONS = 15


def fit_centroids(recordings: Sequence[Recording], model: Model, seed: int) -> Weights:
    """Return each `(2, 128, count)` codebook: spherical k-means of each half of the codes."""
    parts = []
    for recording in recordings:
        padded, _ = next(split_padded_chunks([recording.samples], model.device))
        rows = embeddings.pack_rows(
            embeddings.compute_embeddings(padded[None], model, phases=1), model
        )[0]
        parts.append(rows[torch.from_numpy(embeddings.is_searchable(rows.numpy()))])
    rows = torch.cat(parts)
    signs = embedding.unpack_codes(rows[:, : embeddings.CODE_BYTES]).sign()
    bit_weights = embeddings.compute_bit_weights(embeddings.unpack_rows(rows, model).vectors, model)
    halves = [*zip(signs.chunk(2, 1), bit_weights.chunk(2, 1), strict=True)]
    torch.manual_seed(seed)
    return {
        f"lists.centroids{count}": torch.stack(
            [_run_k_means(*half, count).T for half in halves]
        ).half()
        for count in CENTROID_COUNTS
    }


def _run_k_means(signs: Tensor, bit_weights: Tensor, count: int) -> Tensor:
    """Return `(count, bits)` centroids of `(points, bits)` signs and their bit weights.

    A centroid is the sum of its points' signs, scaled so that it decodes to a unit vector.
    """
    seed_indices = torch.randperm(len(signs))[:count]
    centroids = signs[seed_indices]
    for _ in range(_ITERATIONS):
        assignments = (bit_weights @ centroids.T).argmax(1)
        sums, weights = (
            part[seed_indices].index_add(0, assignments, part) for part in (signs, bit_weights)
        )
        centroids = sums * (sums * weights).sum(1, keepdim=True).rsqrt()
    return centroids
