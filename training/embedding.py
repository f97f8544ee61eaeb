"""Trains the embedding network to map degraded audio near the code of the clean audio."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.features.embeddings import CLARITY, COMMONNESS, STATIONARITY
from earmark.index.kernels import embedding
from training import filter_banks, pairs, synthesis
from training.config import STATIONARY, Config, Schedule, SyntheticAudio
from training.degradation import AudioPool
from training.optimise import Weights, create_weights, minimise_loss
from training.recordings import Recording
from training.workers import parallel_map

# A decision sums the similarities of a run of steps, so runs are contrasted too.
_RUN_STEPS = pairs.STEP_COUNT // 2
_EXCLUDED_LOGIT = -30


class _Examples(NamedTuple):
    # (excerpts, frames, bins): `count` stored excerpts, their queries, then stationary sounds.
    magnitudes: Tensor
    is_audible: Tensor  # (count, steps)
    is_in_query: Tensor  # (count, steps)
    is_shifted: Tensor  # (count, 1): whether the query's pitch differs.


def train_embedding(
    recordings: Sequence[Recording],
    device: torch.device,
    config: Config,
    checkpoint_path: Path,
    seed: int,
) -> Weights:
    """Return the network's float16 weights. Training resumes from `checkpoint_path`."""
    schedule = config.schedules[device.type]
    pool, stationary_sounds = _build_pool(recordings, config.synthetic_audio, device, seed)
    torch.manual_seed(seed)
    fixed_tensors = {
        name: value.to(device) for name, value in filter_banks.compute_embedding_tensors().items()
    }
    weights = create_weights(embedding.LAYERS)
    # It starts as a random rotation of the whitened spectrum, smoothed over time.
    torch.nn.init.orthogonal_(weights["embedding.frame.weight"], 0.7)
    weights["embedding.output.weight"] *= 0.2
    weights["embedding.gate.weight"] *= 0.2
    smoothing = torch.tensor([0, 0, 0.3, 0.6, 0.6, 0.3, 0, 0])[:, None]
    weights["embedding.filter"] = smoothing + 0.1 * torch.randn(len(smoothing), embedding.SIZE)
    weights["scales"] = torch.ones(3)
    weights = {name: weight.to(device) for name, weight in weights.items()}
    batches = _generate_batches(pool, stationary_sounds, fixed_tensors, schedule)

    def compute_loss() -> Tensor:
        examples = next(batches)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            vectors, auxiliary_logits = embedding.embed_spectra(
                examples.magnitudes.float(), weights | fixed_tensors, phases=1
            )
            return _compute_loss(vectors, auxiliary_logits, examples, weights["scales"].abs())

    trained = minimise_loss(
        compute_loss, weights, steps=schedule.steps, rate=4e-3, checkpoint_path=checkpoint_path
    )
    return {name: weight.half() for name, weight in trained.items() if name != "scales"}


def _synthesise_recording(task: tuple[str, int, float]) -> Recording:
    return Recording(task[0], "synthetic", synthesis.synthesise_audio(*task))


def _build_pool(
    recordings: Sequence[Recording],
    synthetic_audio: Sequence[SyntheticAudio],
    device: torch.device,
    seed: int,
) -> tuple[AudioPool, Tensor]:
    """Return the audio of each class, and `(count, samples)` stationary sounds."""
    tasks = [
        (audio_class, (seed + 1 << 20) + index, seconds)
        for audio_class, count, seconds in synthetic_audio
        for index in range(count)
    ]
    all_recordings = [*recordings, *parallel_map(_synthesise_recording, tasks)]
    pool = {
        audio_class: torch.from_numpy(
            np.concatenate(
                [
                    recording.samples
                    for recording in all_recordings
                    if recording.audio_class == audio_class
                ],
                dtype=np.float16,
            )
        ).to(device)
        for audio_class, *_ in synthetic_audio
    }
    stationary_count = sum(recording.audio_class == STATIONARY for recording in all_recordings)
    return pool, pool.pop(STATIONARY).view(stationary_count, -1)


def _generate_batches(
    pool: AudioPool, stationary_sounds: Tensor, fixed_tensors: Weights, schedule: Schedule
) -> Iterator[_Examples]:
    """Yield each new batch, and then `uses_per_batch - 1` earlier ones."""
    history = []
    while True:
        stored, queries, is_audible, is_in_query, pitch_ratios = pairs.generate_pairs(
            pool, schedule.group_count
        )
        frames = (
            stored,
            queries,
            pairs.generate_stationary_frames(stationary_sounds, schedule.group_count // 3),
        )
        magnitudes = torch.cat(
            [embedding.compute_magnitudes(part, fixed_tensors) for part in frames]
        )
        examples = _Examples(
            magnitudes.bfloat16(), is_audible, is_in_query, (pitch_ratios - 1).abs() > 0.002
        )
        yield examples
        if schedule.uses_per_batch > 1:
            history.append(examples)
            yield from (
                history[index]
                for index in torch.randint(len(history), (schedule.uses_per_batch - 1,))
            )


def _compute_loss(
    vectors: Tensor, auxiliary_logits: Tensor, examples: _Examples, scales: Tensor
) -> Tensor:
    """Return the scalar sum of the step, run and auxiliary losses.

    `vectors` is `(excerpts, steps, SIZE)`, `auxiliary_logits` `(excerpts, steps, 3)`, and `scales`
    the `(3,)` learned factors of the inverse temperatures.
    """
    _, is_audible, is_in_query, is_shifted = examples
    count = len(is_audible)
    stored, queries, _ = vectors.tensor_split([count, 2 * count])
    stored_logits, query_logits, stationary_logits = auxiliary_logits.tensor_split(
        [count, 2 * count]
    )
    # The gradient of the sign is that of a tanh: a straight-through estimator.
    soft_signs = (stored * 1.2 * embedding.SIZE**0.5).tanh()
    codes = (soft_signs + (stored.sign() - soft_signs).detach()) / embedding.SIZE**0.5
    clarity, is_used = query_logits[..., CLARITY].detach().sigmoid(), is_audible & is_in_query

    # A query of higher clarity has a lower temperature.
    inverse_temperatures = (10 * scales[0] + 25 * scales[1] * clarity).view(-1, 1)
    logits = (queries.flatten(0, 1) * inverse_temperatures) @ codes.flatten(0, 1).T
    targets = torch.arange(len(logits), device=logits.device)
    with torch.no_grad():
        group_steps = pairs.GROUP_SIZE * pairs.STEP_COUNT
        group_similarities = (
            logits.view(len(logits), -1, group_steps).amax(2) / inverse_temperatures
        )
        group_similarities.scatter_(1, targets[:, None] // group_steps, -1)
        # About the same quantile of the negatives for any batch size.
        commonness = (
            group_similarities.topk(max(1, group_similarities.shape[1] // 12))[0]
            .mean(1)
            .view_as(clarity)
        )
        similarity = torch.linalg.vecdot(codes, queries).float()
    for offset in -1, 1:  # A neighbouring step is neither a positive nor a negative.
        logits.diagonal(offset).fill_(_EXCLUDED_LOGIT)
    step_loss = _compute_masked_mean(
        F.cross_entropy(logits, targets, reduction="none"), is_used.flatten()
    )
    run_loss = _contrast_runs(
        queries * 12 * scales[2], codes, (clarity + 0.05) * is_in_query, is_used
    )

    stationarity_logits = torch.cat([stored_logits, query_logits, stationary_logits])[
        ..., STATIONARITY
    ]
    has_label = F.pad(
        torch.cat([is_audible, is_in_query & (similarity > 0.5)]),
        (0, 0, 0, len(stationary_logits)),
        value=1,
    )
    is_stationary = (
        torch.arange(len(stationarity_logits), device=stationarity_logits.device) >= 2 * count
    )[:, None]
    auxiliary_loss = (
        _compute_auxiliary_loss(
            query_logits[..., CLARITY], 1.2 * similarity, is_in_query & ~is_shifted
        )
        + _compute_auxiliary_loss(query_logits[..., COMMONNESS], commonness, is_in_query)
        + 2
        * _compute_auxiliary_loss(
            stationarity_logits, is_stationary.expand_as(stationarity_logits), has_label
        )
    )
    return 0.6 * step_loss + run_loss + auxiliary_loss


def _contrast_runs(queries: Tensor, codes: Tensor, step_weights: Tensor, is_used: Tensor) -> Tensor:
    """Return the scalar contrastive loss of each half of a query against every run of codes.

    `queries` and `codes` are `(count, steps, SIZE)`, and the other two `(count, steps)`.
    """
    step_weights = F.normalize(step_weights.view(-1, _RUN_STEPS, 1), dim=1, eps=0.01)
    runs = (queries.reshape(-1, _RUN_STEPS, embedding.SIZE) * step_weights).flatten(1)
    logits = runs @ codes.unfold(1, _RUN_STEPS, 1).mT.reshape(-1, runs.shape[1]).T
    indices = torch.arange(len(runs), device=runs.device)
    targets = indices // 2 * (_RUN_STEPS + 1) + indices % 2 * _RUN_STEPS
    logits = logits.scatter(1, (targets + 1 - 2 * (indices % 2))[:, None], _EXCLUDED_LOGIT)
    losses = F.cross_entropy(logits, targets, reduction="none")
    return _compute_masked_mean(losses, is_used.view(-1, _RUN_STEPS).float().mean(1) > 0.3)


def _compute_auxiliary_loss(logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Return the mean cross-entropy where `mask` is set. All three are `(excerpts, steps)`."""
    return _compute_masked_mean(
        F.binary_cross_entropy_with_logits(logits, targets.float().clamp(0, 1), reduction="none"),
        mask,
    )


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the scalar mean of `values` where `mask`, of the same shape, is set."""
    return (values * mask).sum() / mask.sum().clamp(min=1)
