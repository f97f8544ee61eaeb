"""The clustering paper's 14 wavelet-domain features, as additive sums per block."""

import torch
from torch import Tensor

from earmark.index.features.grid import BLOCK_SAMPLES, MARGIN_SAMPLES
from earmark.index.features.packing import mask_present_rows
from earmark.index.kernels.spectra import compute_power_spectra, filter_blocks
from earmark.index.model.weights import Model

# A two-level transform of 64 samples gives 16 approximation, 16 and 32 detail coefficients.
TRANSFORM_BLOCK = 64
SUBBANDS = (16, 16, 32)
_HOP_SAMPLES = TRANSFORM_BLOCK // 2
FRAME_SAMPLES = 512
_BLOCK_FRAMES = BLOCK_SAMPLES // FRAME_SAMPLES
# Sums per block: audible frames, and those of low energy; frames whose pitch was tracked, and those
# where it changed; then 12 MFCCs, summed over the frames that aren't of low energy.
STATISTICS = 16

# A fraction of the block's mean power. Studio pauses are below it; noise and music rarely are.
_LOW_ENERGY_FRACTION = 0.05
_MEL_FLOOR = 10 ** (-60 / 10)
# Pitch bins are 2% apart. A larger change is a new note or a tracking error, not a glide.
_MAX_GLIDE_BINS = 8


def compute_block_sums(padded: Tensor, block_sample_counts: Tensor, model: Model) -> Tensor:
    """Return `(blocks, STATISTICS)` sums over each block's first `block_sample_counts` samples.

    `padded` has one axis: whole blocks between two margins.
    """
    matrix = _shorten_transform(model["wavelet.transform"])
    # Include one earlier frame, against which the first frame's pitch change is measured.
    samples = padded[MARGIN_SAMPLES - FRAME_SAMPLES : len(matrix) - _HOP_SAMPLES - MARGIN_SAMPLES]
    coefficients = filter_blocks(samples, matrix=matrix, hop_samples=_HOP_SAMPLES)
    by_frame = coefficients.view(-1, FRAME_SAMPLES // _HOP_SAMPLES, _HOP_SAMPLES)
    spectra = [
        _compute_subband_spectra(subband, model)
        for subband in torch.split(by_frame, [size // 2 for size in SUBBANDS], -1)
    ]
    bands = _group_by_block(torch.cat(spectra, -1)[1:] @ model["wavelet.bank"])
    glide_bins = _group_by_block(
        (spectra[0].sqrt() @ model["wavelet.lags"]).argmax(-1).diff().abs()
    )

    is_present = mask_present_rows(block_sample_counts, FRAME_SAMPLES).float()
    power = bands.sum(-1, keepdim=True)
    frame_powers = power[..., 0] * is_present
    mean_power = frame_powers.sum(-1, keepdim=True) / is_present.sum(-1, keepdim=True).clamp(min=1)
    is_audible = is_present * (mean_power > 10 ** (model.settings.quietest_db / 10))
    is_loud = is_audible * (frame_powers >= _LOW_ENERGY_FRACTION * mean_power)
    is_tracked = is_loud * is_loud.roll(1, -1) * (glide_bins <= _MAX_GLIDE_BINS)
    cepstra = bands.div_(power + 1e-20).add_(_MEL_FLOOR).log_() @ model["wavelet.dct"]
    counts = torch.stack(
        [is_audible, is_audible - is_loud, is_tracked, is_tracked * (glide_bins > 0)], -1
    )
    return torch.cat([counts, cepstra * is_loud[..., None]], -1).sum(1).half()


def compute_features(sums: Tensor) -> Tensor:
    """Map `(..., STATISTICS)` sums to `(..., 14)`: low-energy ratio, pitch change rate, MFCCs."""
    audible, low_energy, tracked, changed, cepstra = sums.tensor_split([1, 2, 3, 4], -1)
    ratios = (low_energy, audible), (changed, tracked), (cepstra, audible - low_energy)
    return torch.cat([total / count.clamp(min=1) for total, count in ratios], -1)


def _shorten_transform(matrix: Tensor) -> Tensor:
    """Return the same transform for blocks of `_HOP_SAMPLES`, whose matrix has fewer zeros."""
    subbands = torch.split(matrix[:-_HOP_SAMPLES], list(SUBBANDS), 1)
    return torch.cat([subband[:, : subband.shape[1] // 2] for subband in subbands], 1)


def _compute_subband_spectra(subband: Tensor, model: Model) -> Tensor:
    """Return the `(frames, bins)` power spectra of `(frames, transforms, coefficients)`."""
    window = model[f"wavelet.window{subband.shape[1:].numel()}"].view(subband.shape[1:])
    return compute_power_spectra((subband * window).flatten(1))


def _group_by_block(frames: Tensor) -> Tensor:
    """Reshape `(frames, ...)` to `(blocks, _BLOCK_FRAMES, ...)`."""
    return torch.unflatten(frames, 0, (-1, _BLOCK_FRAMES))
