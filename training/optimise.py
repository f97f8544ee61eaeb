"""The optimisation loop that every network shares, and logistic regression."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from earmark.index.model.architecture import Layers

type Weights = dict[str, Tensor]

_CHECKPOINT_SECONDS = 60
_WARM_UP_STEPS = 100


class _Muon(torch.optim.Optimizer):
    """Muon in float32. torch's own uses bfloat16, which takes seconds a step on most processors."""

    def __init__(self, matrices: list[Tensor]) -> None:
        super().__init__(matrices, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
            is_tall = len(update) > update.shape[1]
            update = (update.T if is_tall else update) / (update.norm() + 1e-7)
            for _ in range(5):  # Newton-Schulz steps bring its singular values near 1.
                gram = update @ update.T
                update = update.addmm(
                    gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445
                )
            weight.mul_(1 - 0.03 * group["lr"])
            weight.sub_(
                update.T if is_tall else update, alpha=0.2 * max(weight.shape) ** 0.5 * group["lr"]
            )


def create_weights(layers: Layers) -> Weights:
    """Return each layer's random `(outputs, inputs)` weight and zero `(outputs,)` bias."""
    weights = {}
    for name, (input_count, output_count) in layers.items():
        weights[f"{name}.weight"] = torch.randn(output_count, input_count) / input_count**0.5
        weights[f"{name}.bias"] = torch.zeros(output_count)
    return weights


def minimise_loss(
    compute_loss: Callable[[], Tensor],
    weights: Weights,
    *,
    steps: int,
    rate: float,
    checkpoint_path: Path | None = None,
) -> Weights:
    """Train `weights` in place, with a short warm-up and linear decay. Return copies on the CPU.

    Muon trains the layers' matrices, and AdamW the rest. With a `checkpoint_path`, the state is
    saved every minute, and a later call resumes from it.
    """
    for weight in weights.values():
        weight.requires_grad_()
    matrices = [weight for name, weight in weights.items() if name.endswith(".weight")]
    other_weights = [weight for name, weight in weights.items() if not name.endswith(".weight")]
    optimisers: list[torch.optim.Optimizer] = [
        _Muon(matrices),
        torch.optim.AdamW(other_weights, rate, weight_decay=0),
    ]
    first_step = _load_checkpoint(checkpoint_path, weights, optimisers) if checkpoint_path else 0
    warm_up_steps = min(_WARM_UP_STEPS, steps / 10)
    progress = tqdm(range(first_step, steps), mininterval=30)
    saved_time, mean_loss = time.monotonic(), matrices[0].new_zeros(())
    for step in progress:
        loss = compute_loss()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * min(
                (step + 1) / warm_up_steps, 1 - step / steps
            )
            optimiser.step()
            optimiser.zero_grad()
        mean_loss += (loss.detach() - mean_loss) / min(step - first_step + 1, 200)
        if step % 50 == 0:
            progress.set_postfix(loss=mean_loss.item(), refresh=False)
        if checkpoint_path and time.monotonic() - saved_time > _CHECKPOINT_SECONDS:
            state = step + 1, weights, [optimiser.state_dict() for optimiser in optimisers]
            torch.save(state, partial_path := checkpoint_path.with_suffix(".partial"))
            partial_path.replace(checkpoint_path)
            saved_time = time.monotonic()
    return {name: weight.detach().cpu() for name, weight in weights.items()}


def _load_checkpoint(path: Path, weights: Weights, optimisers: list[torch.optim.Optimizer]) -> int:
    """Restore the state, if it was saved, and return the next step."""
    if not path.exists():
        return 0
    step, saved_weights, states = torch.load(path, "cpu", weights_only=True)
    for name, weight in weights.items():
        weight.detach().copy_(saved_weights[name].detach())
    for optimiser, state in zip(optimisers, states, strict=True):
        optimiser.load_state_dict(state)
    torch.manual_seed(torch.initial_seed() + step)  # Otherwise the first examples would repeat.
    return int(step)


def fold_standardisation(weights: Weights, name: str, mean: Tensor, deviation: Tensor) -> Weights:
    """Return `weights` with the `(inputs,)` `mean` and `deviation` folded into layer `name`."""
    weight = weights[f"{name}.weight"] / deviation
    return weights | {
        f"{name}.weight": weight,
        f"{name}.bias": weights[f"{name}.bias"] - weight @ mean,
    }


def fit_logistic(evidence: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Fit a logistic regression with a small ridge penalty, by Newton's method.

    `evidence` is `(examples, features)`, and `labels` and `weights` are `(examples,)`. Returns
    `(features,)` coefficients.
    """
    evidence, weights = evidence.double(), weights.double()
    coefficients = evidence.new_zeros(evidence.shape[1])
    ridge = 0.01 * torch.eye(len(coefficients), dtype=coefficients.dtype)
    for _ in range(30):
        probabilities = (evidence @ coefficients).sigmoid()
        gradient = evidence.T @ (weights * (probabilities - labels.double())) + ridge @ coefficients
        hessian = (evidence.T * (weights * probabilities * (1 - probabilities))) @ evidence + ridge
        coefficients -= torch.linalg.solve(hessian, gradient)
    return coefficients.float()
