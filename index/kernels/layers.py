"""The 1-D convolution that every network is built from."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor


def convolve(
    inputs: Tensor, weights: Mapping[str, Tensor], name: str, *, stride: int = 1, dilation: int = 1
) -> Tensor:
    """Convolve `(..., time, channels)` with the `(outputs, taps * channels)` layer `name`.

    Returns `(..., output time, outputs)`, with no padding. It is a matrix product because
    `torch.conv1d` reorders the weights at each call, which takes as long as convolving a clip.
    """
    weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    if (tap_count := weight.shape[1] // inputs.shape[-1]) > 1:
        taps = inputs.unfold(-2, (tap_count - 1) * dilation + 1, stride)[..., ::dilation]
        inputs = taps.mT.flatten(-2).contiguous()
    return F.linear(inputs, weight, bias)
