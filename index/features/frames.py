"""The retrieval paper's front end: silence, a ZCR code and MFCCs for each 32 ms frame."""

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.features.grid import FRAME_SAMPLES, MARGIN_SAMPLES
from earmark.index.kernels import zcr
from earmark.index.kernels.spectra import compute_band_powers, filter_blocks
from earmark.index.model.weights import Model

# The top bit of a code marks a silent frame; the other bits are its histogram bin.
SILENT = 128
# Coefficients per frame: the level (the 0th), then the 12 MFCCs that K-L compares.
CEPSTRA = 13
LOW_PASS_BLOCK = 64
# The filter's matrix is Toeplitz: this corner of it is the same filter, with fewer zeros.
_FILTER_HOP_SAMPLES = 32
_PEAK_RADIUS_FRAMES = 31


def extract_frame_features(
    padded: Tensor, model: Model, *, phases: int = 1
) -> tuple[Tensor, Tensor]:
    """Return `(..., frames * phases)` uint8 codes and `(..., frames, CEPSTRA)` int8 MFCCs.

    `padded` is `(..., samples)` with margins. With `phases` above 1, each frame's code is followed
    by the codes of frames that start at equal intervals within the hop.
    """
    settings = model.settings
    unused_samples = MARGIN_SAMPLES - _PEAK_RADIUS_FRAMES * FRAME_SAMPLES - FRAME_SAMPLES // 2
    bands = compute_band_powers(
        padded[..., unused_samples:-unused_samples],
        window=model["mfcc.window"],
        hop_samples=FRAME_SAMPLES,
        bank=model.banks["mfcc"],
    )
    power = bands.sum(-1)
    peak = F.max_pool1d(power[None], 2 * _PEAK_RADIUS_FRAMES + 1, 1)[0]
    bands, power = (
        bands[..., _PEAK_RADIUS_FRAMES:-_PEAK_RADIUS_FRAMES, :],
        power[..., _PEAK_RADIUS_FRAMES:-_PEAK_RADIUS_FRAMES],
    )
    min_power = 10 ** (settings.quietest_db / 10)
    is_silent = power < (peak * 10 ** (-settings.silence_db / 10)).clamp_(min=min_power)
    floor = peak.clamp(min=min_power) * 10 ** (-settings.mel_floor_db / 10)
    cepstra = (bands / floor[..., None]).add_(1).log_() @ model["mfcc.dct"]
    codes = zcr.quantise_rates(
        compute_crossing_rates(padded, model, phases=phases), edges=model["zcr.edges"]
    )
    codes.view(*is_silent.shape, phases).add_(is_silent[..., None], alpha=SILENT)
    return codes, cepstra.round_().clamp_(-127, 127).to(torch.int8)


def compute_crossing_rates(padded: Tensor, model: Model, *, phases: int = 1) -> Tensor:
    """Return `(..., frames * phases, ORDERS)` zero crossings of `(..., samples)` with margins.

    The samples are low-pass filtered first, or else low-level noise would dominate the counts.
    """
    matrix, hop_samples = model["zcr.filter"], FRAME_SAMPLES // phases
    overlap_samples = len(matrix) - LOW_PASS_BLOCK
    unused_samples = MARGIN_SAMPLES - FRAME_SAMPLES // 2 - overlap_samples // 2
    filtered = filter_blocks(
        padded[..., unused_samples - _FILTER_HOP_SAMPLES : FRAME_SAMPLES - unused_samples],
        matrix=matrix[: overlap_samples + _FILTER_HOP_SAMPLES, :_FILTER_HOP_SAMPLES],
        hop_samples=_FILTER_HOP_SAMPLES,
    ).flatten(-2)
    return zcr.count_zero_crossings(
        filtered[..., _FILTER_HOP_SAMPLES - zcr.ORDERS : -hop_samples],
        hop_samples=hop_samples,
        frame_hops=2 * phases,
    )


def is_non_silent_code(codes: Tensor) -> Tensor:
    """Return the `(...)` mask of the `(...)` codes whose frames aren't silent."""
    return codes < SILENT


def get_mfccs(cepstra: Tensor) -> Tensor:
    """Drop the level from `(..., CEPSTRA)` cepstra, and return `(..., 12)` float32 MFCCs."""
    return cepstra[..., 1:].float()
