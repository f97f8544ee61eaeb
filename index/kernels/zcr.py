"""Zero-crossing rates and their histograms (retrieval paper, section 2)."""

import torch
import torch.nn.functional as F
from torch import Tensor

# A rate is counted for the signal and its first two differences, quantised to `LEVELS`, and the
# three levels are combined into one of `BINS` codes.
ORDERS = 3
LEVELS = (8, 4, 4)
BINS = 128


def count_zero_crossings(samples: Tensor, *, hop_samples: int, frame_hops: int) -> Tensor:
    """Compute eq. 2 for a signal and its first two differences, in frames of `frame_hops` hops.

    `samples` is float32 `(..., ORDERS + hops * hop_samples)`: the first three are history for the
    differences. Returns `(..., frames, ORDERS)` counts.
    """
    length = samples.shape[-1] - ORDERS + 1
    # Only signs matter. bfloat16 keeps them, in half the memory.
    signals = samples.new_empty((ORDERS, *samples.shape[:-1], length), dtype=torch.bfloat16)
    for order, signal in enumerate(signals):
        samples = samples.diff() if order else samples
        signal.copy_(samples[..., -length:])
    # The XOR of two floats, as an integer, is negative if their signs differ: clamped, it is -1.
    bits = signals.view(torch.int16)
    crossings = (bits[..., 1:] ^ bits[..., :-1]).clamp_(-1, 0)
    by_hop = torch.unflatten(crossings, -1, (-1, hop_samples)).sum(-1, dtype=torch.int16)
    return by_hop.unfold(-1, frame_hops, 1).sum(-1, dtype=torch.int16).neg_().movedim(0, -1)


def quantise_rates(rates: Tensor, *, edges: Tensor) -> Tensor:
    """Quantise `(..., ORDERS)` rates to `(...)` uint8 codes, each one of the `BINS` joint bins.

    `edges` is `(ORDERS, 7)`, padded with infinity where an order has fewer than eight levels.
    """
    by_order = rates.movedim(-1, 0).reshape(ORDERS, -1).float().contiguous()
    first, second, third = torch.searchsorted(edges, by_order).byte()
    codes: Tensor = third.add(second.add(first, alpha=LEVELS[1]), alpha=LEVELS[2])
    return codes.view(rates.shape[:-1])


def compute_histograms(codes: Tensor, mask: Tensor) -> Tensor:
    """Return the `(..., BINS)` counts of the `(..., frames)` codes for which `mask` is set."""
    counts = torch.zeros((*codes.shape[:-1], BINS), dtype=torch.int32, device=codes.device)
    return counts.scatter_add_(-1, (codes & (BINS - 1)).long(), mask.int())


def downscale_histograms(counts: Tensor, factor: int) -> Tensor:
    """Divide `(..., BINS)` counts by `factor`, rounding so that their sum divides exactly."""
    totals = (counts.cumsum(-1, dtype=torch.int32) + factor // 2) // factor
    return F.pad(totals, (1, 0)).diff()


def normalise_histograms(counts: Tensor) -> Tensor:
    """Scale `(..., BINS)` histograms to sum to 1."""
    return counts / counts.sum(-1, keepdim=True).clamp(min=1)


def intersect_histograms(first: Tensor, second: Tensor) -> Tensor:
    """Return the `(...)` intersections of eq. 1, from 0 to 1, of `(..., BINS)` histograms."""
    return torch.minimum(normalise_histograms(first), normalise_histograms(second)).sum(-1)
