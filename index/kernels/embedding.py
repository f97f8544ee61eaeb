"""The embedding network: maps whitened spectra to one unit vector per step, stored as signs."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.kernels.layers import convolve
from earmark.index.kernels.spectra import compute_power_spectra

SIZE = 256
WINDOW_SAMPLES = 1024
HOP_SAMPLES = 512
# The bins from 94 to 3,836 Hz, and the bands over which they are whitened.
FIRST_BIN, BIN_COUNT, BAND_COUNT = 12, 480, 32
FILTER_TAPS = 8
_HIDDEN_WIDTH, _GATE_WIDTH = 128, 48
# Each layer's input count (taps times channels) and output count.
LAYERS = {
    "embedding.bands": (3 * BAND_COUNT, _GATE_WIDTH),
    "embedding.gate": (_GATE_WIDTH, BAND_COUNT),
    "embedding.frame": (BIN_COUNT + BAND_COUNT, SIZE),
    "embedding.note": (4 * SIZE, _HIDDEN_WIDTH),
    "embedding.phrase": (3 * _HIDDEN_WIDTH, _HIDDEN_WIDTH),
    "embedding.mix": (_HIDDEN_WIDTH, _HIDDEN_WIDTH),
    "embedding.output": (_HIDDEN_WIDTH, SIZE + 3),
}

_LEVEL_RADIUS_FRAMES = 3
# The number of frames of context that a step needs on each side of its two frames.
CONTEXT_FRAMES = FILTER_TAPS // 2 + _LEVEL_RADIUS_FRAMES
_BAND_FLOOR = 0.01
_SILENT_LEVEL = 1e-6


def compute_magnitudes(frames: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """Return the `(..., BIN_COUNT)` magnitudes of `(..., WINDOW_SAMPLES)` frames."""
    powers = compute_power_spectra(frames * weights["embedding.window"])
    return powers[..., FIRST_BIN : FIRST_BIN + BIN_COUNT].sqrt()


def embed_spectra(
    magnitudes: Tensor, weights: Mapping[str, Tensor], *, phases: int
) -> tuple[Tensor, Tensor]:
    """Return `(n, positions, SIZE)` unit vectors, and the logits of their auxiliary outputs.

    `magnitudes` is `(n, frames, BIN_COUNT)`. The logits are `(n, positions, 3)`. With two `phases`
    there is a position every half step, and the even positions are centred on the steps. With the
    weights of `stack_shifted_layers`, each of the `n` inputs has a result for each ratio.
    """
    frames = convolve(_whiten(magnitudes, weights), weights, "embedding.frame")
    if frames.shape[-1] > SIZE:
        frames = torch.unflatten(frames, -1, (-1, SIZE)).transpose(1, 2).flatten(0, 1)
    stride = 2 // phases
    # A skip connection: each dimension reaches the output through a depthwise temporal filter.
    filtered = (frames.unfold(1, FILTER_TAPS, stride).mT * weights["embedding.filter"]).sum(2)
    hidden = convolve(frames, weights, "embedding.note", stride=stride).relu_()
    hidden = convolve(hidden, weights, "embedding.phrase", dilation=phases).relu_()
    hidden = hidden + convolve(hidden, weights, "embedding.mix").relu_()
    output = convolve(hidden, weights, "embedding.output").float()
    return F.normalize(output[..., :SIZE] + filtered, dim=-1), output[..., SIZE:]


def stack_shifted_layers(
    weights: Mapping[str, Tensor], ratios: Sequence[float]
) -> dict[str, Tensor]:
    """Return `weights` with a first layer that undoes each of some pitch `ratios`, side by side.

    Undoing one interpolates along the frequency axis, which is linear, and so folds into the layer.
    """
    interpolation = weights["embedding.interpolation"]
    bin_weights, band_weights = weights["embedding.frame.weight"].T.tensor_split([BIN_COUNT])
    bins, matrices = torch.arange(BIN_COUNT, device=interpolation.device), []
    for ratio in ratios:
        sources = ((bins + FIRST_BIN) * ratio - FIRST_BIN).clamp(0, BIN_COUNT - 1)
        bin_shift = (1 - (bins[:, None] - sources).abs()).clamp(min=0)
        band_shift = (interpolation @ bin_shift).index_select(1, interpolation.argmax(1))
        matrices.append(torch.cat([bin_shift @ bin_weights, band_shift @ band_weights]))
    return {
        **weights,
        "embedding.frame.weight": torch.cat(matrices, 1).T,
        "embedding.frame.bias": weights["embedding.frame.bias"].repeat(len(ratios)),
    }


def _whiten(magnitudes: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """Map `(n, frames, BIN_COUNT)` magnitudes to `(n, frames - 8, BIN_COUNT + BAND_COUNT)` inputs.

    Each bin is divided by its band's level, which removes the channel's response. A gating layer
    reads the bands' levels, and attenuates the bands that are empty or hold only interference.
    """
    radius_frames, interpolation = _LEVEL_RADIUS_FRAMES, weights["embedding.interpolation"]
    bands = magnitudes @ weights["embedding.bank"]
    level = (
        bands.mean(-1).unfold(-1, 2 * radius_frames + 1, 1).mean(-1, keepdim=True) + _SILENT_LEVEL
    )
    bands = bands[:, radius_frames:-radius_frames] / level + _BAND_FLOOR
    levels = bands.log() * 0.7 + 0.5
    gates = convolve(
        convolve(levels, weights, "embedding.bands").relu_(), weights, "embedding.gate"
    )
    divisors, offsets, gates = (
        torch.stack(
            [(bands * level)[:, 1:-1], _BAND_FLOOR / bands[:, 1:-1] - 1, 2 * gates.sigmoid()]
        )
        @ interpolation
    )
    centred = offsets.addcdiv(magnitudes[:, radius_frames + 1 : -radius_frames - 1], divisors)
    return torch.cat([centred * gates, levels[:, 1:-1]], -1)


def pack_codes(vectors: Tensor) -> Tensor:
    """Pack the signs of `(..., SIZE)` vectors into `(..., 32)` bytes."""
    bit_values = 2.0 ** torch.arange(8, device=vectors.device)
    return (torch.unflatten(vectors.sign().clamp_(min=0), -1, (-1, 8)) @ bit_values).to(torch.uint8)


def unpack_codes(codes: Tensor) -> Tensor:
    """Unpack `(..., 32)` bytes into `(..., SIZE)` unit vectors."""
    values, shifts = torch.arange(256, device=codes.device), torch.arange(8, device=codes.device)
    table = ((values[:, None] >> shifts & 1) * 2 - 1) / SIZE**0.5
    return F.embedding(codes.int(), table).flatten(-2)


def compute_bit_weights(vectors: Tensor) -> Tensor:
    """Return the `(..., 256)` weight of each bit's sign in a code's dot product with `vectors`."""
    weights: Tensor = vectors / SIZE**0.5
    return weights
