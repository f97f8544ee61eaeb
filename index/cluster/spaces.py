"""The three feature spaces in which items are clustered."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.api.requests import Features
from earmark.index.cluster import bandwidth
from earmark.index.cluster.items import Items, compute_prefix_sums
from earmark.index.features import audio_class, frames, wavelet
from earmark.index.features.columns import (
    AUDIO_CLASS_COLUMN,
    CEPSTRA_COLUMN,
    CODES_COLUMN,
    GAUSSIAN_COLUMNS,
    HISTOGRAM_COLUMN,
    WAVELET_COLUMN,
)
from earmark.index.features.grid import BLOCK_SAMPLES, BLOCK_STEPS, STEP_FRAMES
from earmark.index.features.recording import Profile
from earmark.index.kernels.budget import split_by_budget
from earmark.index.kernels.pca import compute_pca

# The audio classes are vertices √2 apart, so this one bandwidth suits any mixture of them.
_BROADCAST_BANDWIDTH = 0.3
_BROADCAST_RADIUS_BLOCKS, _TIMBRE_RADIUS_BLOCKS = 4, 1
_SHARPENING_EXPONENT = 3
_MIN_NAMED_FRACTION = 0.25

_TIMBRE_AXIS_COUNT = 15
# A microphone or a line shifts the means, and leaves the other parameters.
_MEAN_WEIGHT = 0.6
# Below this, differences in timbre are those between any two minutes of one voice.
_MIN_TIMBRE_BANDWIDTH = 0.3
# Above the first, different voices merge. Short items are noisier, and may use up to this fraction
# of the distance between nearest neighbours.
_MAX_SPEECH_BANDWIDTH, _MAX_SPACING_FRACTION = 0.55, 0.6
_NON_SPEECH_OFFSET = 4.0
# An item is speech from the first fraction on. Under the second, its other sound is excluded.
_MIN_SPEECH_FRACTION, _MAX_MIXED_FRACTION = 0.5, 0.92
_BLOCK_FRAMES = BLOCK_STEPS * STEP_FRAMES

# The linear discriminants of the audio classes, which `python -m training.discriminants` prints.
# Each has the weights of the low-energy ratio, the pitch change rate and the 12 MFCCs.
_WAVELET_DISCRIMINANTS = (
    (8.94, 3.11, 0.01, 0.01, 0.01, -0.02, -0.1, 0.09, 0.06, -0.13, -0.25, 0.06, -0.25, -0.47),
    (3.87, 0.14, 0.05, 0.13, 0.05, -0.17, 0.08, -0.32, 0.09, 0.19, -0.03, 0.17, 0.45, 0.71),
    (-5.47, 7.14, -0.01, 0.12, -0.11, -0.16, 0.12, -0.15, -0.18, 0.25, 0.01, -0.04, -0.07, 0.29),
)
# The projected means of male speech, female speech, field speech and music, from the same command.
_WAVELET_CLASS_MEANS = (
    (5.98, 2.47, 4.29),
    (7.06, -0.27, 3.89),
    (3.7, 0.48, 5.68),
    (2.06, 0.78, 3.41),
)
_WAVELET_SHRINKAGE = 0.5
# Below this, differences are those between two excerpts of one recording.
_MIN_WAVELET_BANDWIDTH = 0.2


class FeatureSpace(NamedTuple):
    """How items become points, and how their clusters are sized and named."""

    # Returns `(items, features)`, and the `(items,)` mask of those with enough audio to have any.
    extract_features: Callable[[Items], tuple[Tensor, Tensor]]
    project_features: Callable[[Tensor], Tensor]  # From all the items' features to points.
    estimate_bandwidth: Callable[[Tensor], float]
    name_cluster: Callable[[Tensor], str] = lambda _: ""  # From a cluster's mean features.


def _classify_blocks(items: Items, radius_blocks: int) -> tuple[Tensor, Tensor]:
    """Classify each block of each item, with `radius_blocks` of context on each side.

    Returns the `(blocks, classes)` and the `(items, classes)` audible steps of each class.
    """
    blocks = items.segment.get_tensor(AUDIO_CLASS_COLUMN)
    block_counts, prefix_sums = items.end_block - items.start_block, compute_prefix_sums(blocks)
    item_indices = torch.repeat_interleave(block_counts)
    start_blocks, end_blocks = items.start_block[item_indices], items.end_block[item_indices]
    positions = torch.arange(len(item_indices), device=item_indices.device)
    block_indices = positions + end_blocks - block_counts.cumsum(0)[item_indices]
    context_sums = (
        prefix_sums[(block_indices + radius_blocks + 1).minimum(end_blocks)]
        - prefix_sums[(block_indices - radius_blocks).maximum(start_blocks)]
    )
    class_steps = audio_class.compute_class_probabilities(context_sums) * blocks[block_indices, :1]
    sums = class_steps.new_zeros((len(block_counts), len(audio_class.AUDIO_CLASSES)))
    return class_steps, sums.index_add_(0, item_indices, class_steps)


def extract_class_fractions(items: Items) -> tuple[Tensor, Tensor]:
    """Return the `(items, classes)` fractions of each item's time, and the audible items' mask."""
    _, sums = _classify_blocks(items, _BROADCAST_RADIUS_BLOCKS)
    return F.normalize(sums, p=1), sums.sum(1) >= BLOCK_STEPS / 2


def sharpen_fractions(fractions: Tensor) -> Tensor:
    """Move `(items, classes)` fractions with one dominant class to its vertex, unlike mixtures."""
    return F.normalize(fractions**_SHARPENING_EXPONENT, p=1)


def format_class_name(fractions: Tensor) -> str:
    """Return the names of the largest of `(classes,)` fractions."""
    ranked = sorted(zip(fractions.tolist(), audio_class.AUDIO_CLASSES, strict=True), reverse=True)
    return " and ".join(name for fraction, name in ranked if fraction >= _MIN_NAMED_FRACTION)


def extract_timbre_features(items: Items) -> tuple[Tensor, Tensor]:
    """Return each item's flattened MFCC Gaussian and fraction of speech, and the audible mask."""
    segment, block_ranges = items.segment, items.get_block_ranges()
    columns = {
        name: segment.get_tensor(name)[items.slots]
        for name in (HISTOGRAM_COLUMN, *GAUSSIAN_COLUMNS)
    }
    block_steps, item_steps = _classify_blocks(items, _TIMBRE_RADIUS_BLOCKS)
    block_fractions, speech_fractions = (
        F.normalize(steps, p=1)[:, : audio_class.SPEECH_CLASS_COUNT].sum(1)
        for steps in (block_steps, item_steps)
    )
    block_counts = items.end_block - items.start_block
    is_speech_block = torch.split(block_fractions > _MIN_SPEECH_FRACTION, block_counts.tolist())
    is_mixed = (speech_fractions > _MIN_SPEECH_FRACTION) & (speech_fractions < _MAX_MIXED_FRACTION)
    # A whole track's Gaussian is stored. That of a part is computed from its frames.
    is_partial = block_counts < segment.get_tensor(f"{WAVELET_COLUMN}.starts").diff()[items.slots]
    start_frames = segment.get_tensor(f"{CODES_COLUMN}.starts")
    frame_ranges = start_frames[items.slots, None] + block_ranges * _BLOCK_FRAMES
    frame_ranges = frame_ranges.minimum(start_frames[items.slots + 1, None])
    for item_index in (is_partial | is_mixed).nonzero()[:, 0].tolist():
        item_frames = slice(*frame_ranges[item_index].tolist())
        codes, cepstra = (
            segment.get_tensor(name)[item_frames] for name in (CODES_COLUMN, CEPSTRA_COLUMN)
        )
        if is_mixed[item_index]:  # Tones and hold music are no part of a voice's timbre.
            is_speech = is_speech_block[item_index].repeat_interleave(_BLOCK_FRAMES)
            codes = codes.where(is_speech[: len(codes)], frames.SILENT)
        profile = Profile(segment.device)
        for part in split_by_budget(
            len(codes), item_bytes=32 * frames.CEPSTRA, device=segment.device
        ):
            profile.add(codes[part], cepstra[part])
        for name, value in profile.compute_columns().items():
            columns[name][item_index] = value[0]
    parts = [columns[name].flatten(1).double() for name in GAUSSIAN_COLUMNS]
    features = torch.cat([*parts, speech_fractions[:, None]], 1)
    return features, columns[HISTOGRAM_COLUMN].sum(1) >= _BLOCK_FRAMES / 4


def project_timbre_features(features: Tensor) -> Tensor:
    """Map `(items, features)` to `(items, axes + 1)` points, whose last coordinate is 0 for speech.

    Music varies far more than voices do, and would dominate the axes and the bandwidth. So other
    sound gets its own axes, and a scale at which it has the bandwidth of the speech.
    """
    is_speech = features[:, -1] > _MIN_SPEECH_FRACTION
    points = features.new_zeros((len(features), _TIMBRE_AXIS_COUNT + 1))
    for mask in is_speech, ~is_speech:
        if mask.any():
            points[mask, :-1] = _project_gaussians(features[mask, :-1])
    points[~is_speech, -1] = _NON_SPEECH_OFFSET
    if is_speech.any() and not is_speech.all():
        speech_bandwidth, other_bandwidth = (
            estimate_timbre_bandwidth(points[mask]) for mask in (is_speech, ~is_speech)
        )
        points[~is_speech, :-1] *= speech_bandwidth / other_bandwidth
    return points


def estimate_timbre_bandwidth(points: Tensor) -> float:
    """Return the bandwidth for the result of `project_timbre_features`: that of its speech."""
    if len(speech := points[points[:, -1] == 0]):
        spacing = bandwidth.measure_spacing(speech, rank=1)
        max_bandwidth = max(_MAX_SPEECH_BANDWIDTH, _MAX_SPACING_FRACTION * spacing)
        estimate = min(bandwidth.estimate_by_persistence(speech), max_bandwidth)
    else:
        estimate = bandwidth.estimate_by_persistence(points)
    return max(estimate, _MIN_TIMBRE_BANDWIDTH)


def _project_gaussians(gaussians: Tensor) -> Tensor:
    """Return points such that the squared distance between near ones is about their K-L."""
    size = frames.CEPSTRA - 1
    mean, deviation, matrix = gaussians.tensor_split([size, 2 * size], 1)
    mean = _MEAN_WEIGHT * mean / deviation.median(0).values
    parts = mean, deviation.log() * 2**0.5, matrix / 2**0.5
    return compute_pca(torch.cat(parts, 1))[0][:, :_TIMBRE_AXIS_COUNT]


def extract_wavelet_features(items: Items) -> tuple[Tensor, Tensor]:
    """Return the paper's `(items, 14)` features, and the mask of items with 0.5 s of audio."""
    sums = items.sum_column(WAVELET_COLUMN)
    return wavelet.compute_features(sums), sums[:, 0] >= BLOCK_SAMPLES / wavelet.FRAME_SAMPLES / 2


def project_wavelet_features(features: Tensor) -> Tensor:
    """Map `(items, 14)` features to `(items, 3)`, in units of an audio class's deviation.

    The classes overlap, so each point is moved towards its expected class mean.
    """
    points = features @ features.new_tensor(_WAVELET_DISCRIMINANTS).T
    means = features.new_tensor(_WAVELET_CLASS_MEANS)
    probabilities = (torch.cdist(points, means).square() / -2).softmax(1)
    return points.lerp(probabilities @ means, _WAVELET_SHRINKAGE)


SPACES: dict[Features, FeatureSpace] = {
    "broadcast": FeatureSpace(
        extract_class_fractions,
        sharpen_fractions,
        lambda _: _BROADCAST_BANDWIDTH,
        format_class_name,
    ),
    "timbre": FeatureSpace(
        extract_timbre_features, project_timbre_features, estimate_timbre_bandwidth
    ),
    # With every component kept, PCA only rotates the points.
    "wavelet": FeatureSpace(
        extract_wavelet_features,
        lambda features: compute_pca(project_wavelet_features(features))[0],
        lambda points: max(bandwidth.estimate_by_neighbours(points), _MIN_WAVELET_BANDWIDTH),
    ),
}
