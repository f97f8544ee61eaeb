"""Framing, filtering and power spectra over `(..., time)`."""

import torch
import torch.nn.functional as F
from torch import Tensor

# A sparse filter bank. For each group of bands: the first row with a non-zero weight, and the
# `(rows, bands)` weights from that row on. A bin has two rows, for its real and imaginary parts.
type Bank = list[tuple[int, Tensor]]

_GROUP_BANDS = 16


def split_bank(bank: Tensor) -> Bank:
    """Convert a dense `(bins, bands)` filter bank, which is mostly zeros, to its sparse form."""
    groups = []
    for bands in torch.split(bank.repeat_interleave(2, 0), _GROUP_BANDS, 1):
        first_row, last_row = bands.any(1).nonzero()[[0, -1], 0].tolist()
        groups.append((first_row, bands[first_row : last_row + 1].contiguous()))
    return groups


def compute_band_powers(samples: Tensor, *, window: Tensor, hop_samples: int, bank: Bank) -> Tensor:
    """Return the `(..., frames, bands)` powers of the whole frames of `(..., samples)`."""
    frames = samples.unfold(-1, len(window), hop_samples) * window
    squares = _compute_squared_parts(frames).view(-1, len(window) + 2)
    groups = [
        squares[:, first_row : first_row + len(weights)] @ weights for first_row, weights in bank
    ]
    return torch.cat(groups, 1).view(*frames.shape[:-1], -1)


def compute_power_spectra(frames: Tensor) -> Tensor:
    """Return `(..., samples / 2 + 1)` squared magnitudes of `(..., samples)` frames."""
    squares = _compute_squared_parts(frames)
    return squares[..., 0] + squares[..., 1]


def filter_blocks(samples: Tensor, *, matrix: Tensor, hop_samples: int) -> Tensor:
    """Apply FIR filters as one matrix product, which is far faster than a one-channel convolution.

    `samples` is `(..., samples)`, and `matrix` is `(hop_samples + overlap, outputs)`.
    The result is `(..., blocks, outputs)`.
    """
    return samples.unfold(-1, len(matrix), hop_samples).contiguous() @ matrix


def _compute_squared_parts(frames: Tensor) -> Tensor:
    """Return the `(..., bins, 2)` squared real and imaginary parts of each frame's spectrum."""
    if frames.is_cuda:
        # cuFFT caches a plan for each batch size. With powers of two the cache never evicts one,
        # which a captured graph might still use.
        rows = frames.reshape(-1, frames.shape[-1])
        padding = (1 << (len(rows) - 1).bit_length()) - len(rows)
        spectra = torch.fft.rfft(F.pad(rows, (0, 0, 0, padding)))[: len(rows)]
        spectra = spectra.view(*frames.shape[:-1], -1)
    else:
        spectra = torch.fft.rfft(frames)
    return torch.view_as_real(spectra).square_()
