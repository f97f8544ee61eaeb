"""Top-k selection within groups."""

import torch.nn.functional as F
from torch import Tensor


def select_top_k_per_group(groups: Tensor, scores: Tensor, top_k: int) -> Tensor:
    """Return the indices of the `top_k` highest of `(n,)` scores for each of `(n,)` group labels.

    The indices are sorted by label, and then by decreasing score.
    """
    score_order = scores.argsort(descending=True, stable=True)
    sorted_groups, group_order = groups[score_order].sort(stable=True)
    is_excess = F.pad(sorted_groups[top_k:] == sorted_groups[:-top_k], (top_k, 0))[: len(scores)]
    return score_order[group_order[~is_excess]]
