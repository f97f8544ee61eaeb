"""Embeddings of audio, and their stored rows: a binary code, then three auxiliary outputs."""

from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from earmark.index.features.grid import MARGIN_SAMPLES
from earmark.index.kernels import embedding, mel_embedding
from earmark.index.kernels.spectra import compute_band_powers
from earmark.index.model.weights import Model

CODE_BYTES = 32
CODE_BITS = 8 * CODE_BYTES
# The auxiliary outputs of an embedding: its predicted similarity to the embedding of the undegraded
# audio; that to the nearest unrelated embedding; and the probability that the sound is stationary
# (silence, noise, hum or a tone).
CLARITY, COMMONNESS, STATIONARITY = range(3)
MAX_NON_STATIONARY_SCORE = 0.5
# Steps above this score have near-identical embeddings, so they aren't retrieved or classified.
MAX_SEARCHABLE_STATIONARITY = 0.97


class Embeddings(NamedTuple):
    """The outputs of the embedding network, with equal leading axes."""

    vectors: Tensor  # (..., size), of unit length.
    auxiliary_outputs: Tensor  # (..., 3), each in [0, 1].


def compute_mel_levels(padded: Tensor, model: Model, *, phases: int = 1) -> Tensor:
    """Return the `(..., mel frames, bands)` log levels of `(..., samples)` with margins.

    A mel frame is 32 ms. The result includes the context that a network needs for `phases`
    positions per step.
    """
    hop_samples = mel_embedding.HOP_SAMPLES
    unused_samples = _count_unused_samples(mel_embedding)
    powers = compute_band_powers(
        padded[..., unused_samples : (phases - 1) * 2 * hop_samples - unused_samples],
        window=model["sketch.window"],
        hop_samples=hop_samples,
        bank=model.banks["sketch"],
    )
    return mel_embedding.compute_relative_levels(powers)


def compute_embeddings(padded: Tensor, model: Model, *, phases: int) -> Embeddings:
    """Embed `(n, samples)` with margins, into fields of shape `(n, steps * phases, ...)`.

    `phases` is 1 or 2. The first position of each step is centred on the step.
    """
    if model.settings.architecture > 1:
        return _embed_spectra(padded, model.tensors, phases)
    levels = compute_mel_levels(padded, model, phases=phases)
    vectors, logits = mel_embedding.embed_levels(levels, model.tensors, phases=phases)
    return Embeddings(vectors, logits.sigmoid())


def compute_shifted_embeddings(padded: Tensor, model: Model) -> Embeddings:
    """Embed `(n, samples)` with each of `PITCH_RATIOS` undone: `(n * ratios, steps, ...)`."""
    return _embed_spectra(padded, model.shifted_tensors, 1)


def _embed_spectra(padded: Tensor, weights: Mapping[str, Tensor], phases: int) -> Embeddings:
    hop_samples, unused_samples = embedding.HOP_SAMPLES, _count_unused_samples(embedding)
    samples = padded[..., unused_samples : (phases - 1) * hop_samples - unused_samples]
    frames = samples.unfold(-1, embedding.WINDOW_SAMPLES, hop_samples)
    magnitudes = embedding.compute_magnitudes(frames, weights)
    vectors, logits = embedding.embed_spectra(magnitudes, weights, phases=phases)
    return Embeddings(vectors, logits.sigmoid())


def interpolate_half_steps(stored: Embeddings) -> Embeddings:
    """Upsample `(n, 1 + steps + 2, ...)` fields to `(n, 2 * steps, ...)` by cubic interpolation."""
    vectors, auxiliary_outputs = (
        9 / 16 * (field[:, 1:-2] + field[:, 2:-1]) - (field[:, :-3] + field[:, 3:]) / 16
        for field in stored
    )
    interpolated = F.normalize(vectors, dim=-1), auxiliary_outputs.clamp(0, 1)
    return Embeddings(
        *(
            torch.stack([on_steps[:, 1:-2], half_steps], 2).flatten(1, 2)
            for on_steps, half_steps in zip(stored, interpolated, strict=True)
        )
    )


def pack_rows(embeddings: Embeddings, model: Model) -> Tensor:
    """Quantise `embeddings` into `(..., CODE_BYTES + 3)` uint8 rows."""
    auxiliary_outputs = (embeddings.auxiliary_outputs * 255).round_().to(torch.uint8)
    return torch.cat([_get_network(model).pack_codes(embeddings.vectors), auxiliary_outputs], -1)


def unpack_rows(stored: Tensor, model: Model) -> Embeddings:
    """Dequantise `(..., CODE_BYTES + 3)` uint8 rows. It inverts `pack_rows`, with its error."""
    return Embeddings(
        _get_network(model).unpack_codes(stored[..., :CODE_BYTES]), stored[..., CODE_BYTES:] / 255
    )


def compute_bit_weights(vectors: Tensor, model: Model) -> Tensor:
    """Return the `(..., 256)` weight of each bit's sign in a code's dot product with `vectors`."""
    weights: Tensor = _get_network(model).compute_bit_weights(vectors)
    return weights


def is_searchable(
    stored: NDArray[np.uint8], rows: NDArray[np.int64] | slice = slice(None)
) -> NDArray[np.bool_]:
    """Return, for `rows` of `(steps, CODE_BYTES + 3)` stored rows, which may be retrieved."""
    return stored[rows, CODE_BYTES + STATIONARITY] <= int(255 * MAX_SEARCHABLE_STATIONARITY)


def is_non_stationary(stored: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return the `(steps,)` mask of non-stationary sound in `(steps, CODE_BYTES + 3)` rows."""
    return stored[:, CODE_BYTES + STATIONARITY] <= int(255 * MAX_NON_STATIONARY_SCORE)


def _count_unused_samples(network: ModuleType) -> int:
    """Return how many samples of a margin are outside the receptive field of `network`."""
    overhang_samples = (network.WINDOW_SAMPLES - network.HOP_SAMPLES) // 2
    return int(MARGIN_SAMPLES - network.CONTEXT_FRAMES * network.HOP_SAMPLES - overhang_samples)


def _get_network(model: Model) -> ModuleType:
    return mel_embedding if model.settings.architecture == 1 else embedding
