"""The audio class of each block, as sums of logits that add over any span."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.kernels.layers import convolve
from earmark.index.model.weights import Model

AUDIO_CLASSES = ("male speech", "female speech", "field speech", "music", "other sound")
SPEECH_CLASS_COUNT = 3
# The network's outputs: the logits of three sources, and for speech that of a female voice.
STUDIO, FIELD, MUSIC, FEMALE = range(4)
# A fourth source is the softmax's reference class: it has this constant logit, and no output. The
# logits of a model that was trained without it are centred on 0, so such a model never selects it.
OTHER, OTHER_LOGIT = 3, -16.0


def compute_step_scores(levels: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """Map `(batch, frames, bands)` mel levels to `(batch, steps, 4)` outputs.

    Their means over steps are logits.
    """
    hidden = F.gelu(convolve(levels, weights, "character.frame", stride=2))
    hidden = F.gelu(convolve(hidden, weights, "character.syllable", stride=2))
    hidden = F.gelu(convolve(hidden, weights, "character.word"))
    return convolve(hidden, weights, "character.output")


def compute_block_sums(levels: Tensor, is_audible: Tensor, model: Model) -> Tensor:
    """Sum the outputs for `(1, frames, bands)` levels over the `(blocks, steps)` that are audible.

    Returns `(blocks, 5)`: the count of audible steps, then the sum of each output.
    """
    scores = F.pad(compute_step_scores(levels, model.tensors), (1, 0), value=1)
    return (scores.view(*is_audible.shape, -1) * is_audible[..., None]).sum(1).half()


def get_source_logits(logits: Tensor) -> Tensor:
    """Map the network's `(..., 4)` logits to those of `STUDIO`, `FIELD`, `MUSIC` and `OTHER`."""
    return F.pad(logits[..., :FEMALE], (0, 1), value=OTHER_LOGIT)


def compute_class_probabilities(sums: Tensor) -> Tensor:
    """Map `(..., 5)` block sums to the `(..., classes)` probabilities of `AUDIO_CLASSES`."""
    logits = sums[..., 1:] / sums[..., :1].clamp(min=1)
    studio, field, music, other = get_source_logits(logits).softmax(-1).unbind(-1)
    female = logits[..., FEMALE].sigmoid()
    return torch.stack([studio * (1 - female), studio * female, field, music, other], -1)
