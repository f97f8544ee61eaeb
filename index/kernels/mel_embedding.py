"""Mel levels, and the embedding network of format 1, which reads them: 64 values of 4 bits."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.kernels.layers import convolve

SIZE = 64
BAND_COUNT = 80
# Each layer's input count (taps times channels) and output count.
LAYERS = {
    "onset": (4 * BAND_COUNT, 192),
    "note": (4 * 192, 256),
    "phrase": (4 * 256, SIZE + 256),
    "mix": (256, 256),
    "output": (256, SIZE + 3),
}

WINDOW_SAMPLES = 512
HOP_SAMPLES = 256
STEP_FRAMES = 4
_LEVEL_RADIUS_FRAMES = 8
# The number of mel frames of context that a step needs on each side of its four frames.
CONTEXT_FRAMES = 9 + _LEVEL_RADIUS_FRAMES

_POWER_FLOOR = 10 ** (-38 / 10)
_SILENT_POWER = 1e-11
# The uniform quantiser with the least error for a unit Gaussian at 4 bits (Max, 1960).
_QUANTISER_STEP = 0.3352 / math.sqrt(SIZE)


def compute_relative_levels(powers: Tensor) -> Tensor:
    """Return the log of `(..., frames, bands)` powers, relative to the surrounding half second.

    The result has `_LEVEL_RADIUS_FRAMES` fewer frames at each end.
    """
    radius_frames = _LEVEL_RADIUS_FRAMES
    mean = powers.mean(-1).unfold(-1, 2 * radius_frames + 1, 1).mean(-1, keepdim=True)
    ratios = powers[..., radius_frames:-radius_frames, :] / (mean + _SILENT_POWER)
    return ratios.add_(_POWER_FLOOR).log_().mul_(0.3).add_(1.2)


def embed_levels(
    levels: Tensor, weights: Mapping[str, Tensor], *, phases: int
) -> tuple[Tensor, Tensor]:
    """Return `(..., positions, SIZE)` unit vectors, and the logits of their auxiliary outputs.

    `levels` is `(..., frames, BAND_COUNT)`. The logits are `(..., positions, 3)`. With two `phases`
    there is a position every half step, and the even positions are centred on the steps.
    """
    hidden = F.gelu(convolve(levels, weights, "onset", stride=2))
    hidden = F.gelu(convolve(hidden, weights, "note", stride=2 // phases))
    branches = convolve(hidden, weights, "phrase", dilation=phases)
    skip, hidden = branches[..., :SIZE], F.gelu(branches[..., SIZE:].contiguous())
    hidden = hidden + F.gelu(convolve(hidden, weights, "mix"))
    output = convolve(hidden, weights, "output")
    return F.normalize(output[..., :SIZE] + skip, dim=-1), output[..., SIZE:]


def pack_codes(vectors: Tensor) -> Tensor:
    """Quantise `(..., SIZE)` vectors to `(..., 32)` bytes."""
    nibbles = (vectors / _QUANTISER_STEP + 8).clamp_(0, 15).to(torch.uint8)
    return nibbles[..., : SIZE // 2] | nibbles[..., SIZE // 2 :] << 4


def unpack_codes(codes: Tensor) -> Tensor:
    """Dequantise `(..., 32)` bytes to `(..., SIZE)` vectors."""
    codes = codes.contiguous()
    return torch.cat([codes & 15, codes >> 4], -1).float().sub_(7.5).mul_(_QUANTISER_STEP)


def compute_bit_weights(vectors: Tensor) -> Tensor:
    """Return the `(..., 256)` weight of each bit's sign in a code's dot product with `vectors`."""
    by_byte = torch.unflatten(vectors, -1, (2, -1)).mT
    bit_values = _QUANTISER_STEP / 2 * 2 ** torch.arange(4, device=vectors.device)
    return (by_byte[..., None] * bit_values).flatten(-3)
