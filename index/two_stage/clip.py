"""A query of the two-stage method: its frames, and the histograms that stage one searches for."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.api import limits
from earmark.api.errors import InvalidInputError
from earmark.index.features import frames
from earmark.index.features.grid import FRAME_SAMPLES, SAMPLE_RATE
from earmark.index.kernels import alignment, zcr
from earmark.index.model.weights import Model
from earmark.index.sources.readers import Origin, Source

# With fewer frames than this, the 12 x 12 matrix of eq. 5 is singular.
_MIN_SOUND_FRAMES = 13
# A clip's frame grid is offset from a recording's, and a shift of a few samples changes codes.
# So a histogram is the mean over this many offsets of the frame grid.
_PHASE_COUNT = 4
_STATIONARITY_RADIUS_FRAMES = 6
# The deviation of the MFCCs within that radius, in stored units. Noise stays under 17 on the
# training voices, and a syllable peaks over 25.
_MAX_STATIONARY_DEVIATION = 20
# Features are relative to the peak within this radius, so within it of either end of a clip they
# depend on audio outside the clip.
_EDGE_FRAMES = 31
_EDGE_ISOLATION_RADIUS_FRAMES = 10
# The histogram threshold tolerates this fraction of noise frames, with no second probe.
_MAX_NOISE_FRACTION = 0.05
_ANCHOR_RADIUS_FRAMES = 16


class Probe(NamedTuple):
    """The histogram of a span of the clip, and the frame that maps a window to a track offset."""

    histogram: Tensor  # (BINS,) frames
    anchor_frame: int  # In the clip.
    anchor_index: int  # Among the span's non-silent frames.


class Clip(NamedTuple):
    """The features of a `two-stage` query."""

    cepstra: Tensor  # (frames, CEPSTRA) int8
    is_signal: Tensor  # (frames,) False in the pauses that `detect_noisy_pauses` finds
    is_sound: Tensor  # (frames,) neither silent nor in such a pause
    probes: list[Probe]  # Empty if the clip has too little sound to search for.
    sample_count: int
    origin: Origin
    first_step: int  # Of the clip in its source track, or 0 for decoded audio.

    def to_device(self, device: torch.device) -> "Clip":
        """Return a copy whose tensors are on `device`."""
        return self._replace(
            cepstra=self.cepstra.to(device),
            is_signal=self.is_signal.to(device),
            is_sound=self.is_sound.to(device),
            probes=[probe._replace(histogram=probe.histogram.to(device)) for probe in self.probes],
        )


def read_clip(source: Source, model: Model) -> Clip:
    """Extract a clip's features. Its first probe is the paper's: the whole clip.

    If it has noisy pauses, the second is the span between them that has the most sound frames.
    """
    chunks, sample_count = [], 0
    for codes, cepstra, chunk_samples in source.iter_frames(model, phases=_PHASE_COUNT):
        sample_count += chunk_samples
        if sample_count > limits.MAX_TWO_STAGE_SECONDS * SAMPLE_RATE:
            raise InvalidInputError(
                f"the two-stage method takes clips of up to {limits.MAX_TWO_STAGE_SECONDS} s;"
                " the default method takes any length"
            )
        chunks.append((codes.view(-1, _PHASE_COUNT), cepstra))
    frame_count = -(-sample_count // FRAME_SAMPLES)
    codes, cepstra = (torch.cat(column)[:frame_count] for column in zip(*chunks, strict=True))
    is_non_silent = frames.is_non_silent_code(codes[:, 0])
    is_signal = ~detect_noisy_pauses(cepstra, is_non_silent)
    is_sound = is_non_silent & is_signal
    masks = [is_non_silent]
    if is_sound.sum() < (1 - _MAX_NOISE_FRACTION) * is_non_silent.sum():
        span_indices = (~is_signal).cumsum(0)
        masks.append(is_sound & (span_indices == span_indices[is_sound].bincount().argmax()))
    probes = [_build_probe(codes, mask) for mask in masks if mask.sum() >= _MIN_SOUND_FRAMES]
    return Clip(
        cepstra, is_signal, is_sound, probes, sample_count, source.origin, source.first_step
    )


def detect_noisy_pauses(cepstra: Tensor, is_non_silent: Tensor) -> Tensor:
    """Return the `(frames,)` mask of pauses in which background noise escaped silence removal.

    `cepstra` is `(frames, CEPSTRA)`, and `is_non_silent` is `(frames,)`.

    Silence is relative to the peak of the surrounding second, so in a longer pause any noise counts
    as sound, and differs from what the recording has there. Such noise is a stationary region
    with silence on both sides. An isolated region at either end is always masked: louder
    audio just outside the clip may have silenced it in the recording.
    """
    radius_frames = _STATIONARITY_RADIUS_FRAMES
    mfccs = alignment.compute_moving_average(frames.get_mfccs(cepstra), radius_frames=1)
    means = alignment.compute_moving_average(
        torch.cat([mfccs, mfccs.square()], -1), radius_frames=radius_frames
    )
    mean, mean_square = means.chunk(2, -1)
    is_varying = (mean_square - mean.square()).sum(-1) > _MAX_STATIONARY_DEVIATION**2
    is_interior = torch.zeros_like(is_varying)
    is_interior[_EDGE_FRAMES:-_EDGE_FRAMES] = True
    is_noise = torch.zeros_like(is_varying)
    criteria = (
        (is_varying, radius_frames),
        (is_interior & is_non_silent, _EDGE_ISOLATION_RADIUS_FRAMES),
    )
    for is_required, region_radius_frames in criteria:
        extended = is_noise | _find_regions_without(
            is_required, is_non_silent, region_radius_frames
        )
        is_noise = extended.where((is_non_silent & ~extended).sum() >= _MIN_SOUND_FRAMES, is_noise)
    return is_noise


def _find_regions_without(is_required: Tensor, is_non_silent: Tensor, radius_frames: int) -> Tensor:
    """Return the `(frames,)` mask of the regions that hold no `is_required` frame.

    A region is a run of frames that are within `radius_frames` of a non-silent one.
    """
    is_in_region = (
        F.max_pool1d(is_non_silent[None].float(), 2 * radius_frames + 1, 1, radius_frames)[0] > 0
    )
    region_indices = (~is_in_region).cumsum(0)
    required_counts = region_indices.new_zeros(len(is_in_region) + 1)
    required_counts.index_add_(0, region_indices, (is_required & is_in_region).long())
    return is_in_region & (required_counts[region_indices] == 0)


def _build_probe(codes: Tensor, mask: Tensor) -> Probe:
    """Count the `(frames, _PHASE_COUNT)` codes where the `(frames,)` `mask` is set.

    The anchor is the most central frame among those with the least silence around them, since a
    window that is off by a few frames would put a frame beside a pause on its other side.
    """
    histogram = zcr.downscale_histograms(
        zcr.compute_histograms(codes.flatten(), mask.repeat_interleave(_PHASE_COUNT)), _PHASE_COUNT
    )
    selected_frames = mask.nonzero()[:, 0]
    padded = F.pad(mask.float(), (_ANCHOR_RADIUS_FRAMES, _ANCHOR_RADIUS_FRAMES))
    neighbour_counts = padded.unfold(0, 2 * _ANCHOR_RADIUS_FRAMES + 1, 1).sum(-1)[selected_frames]
    eccentricity = torch.linspace(-0.5, 0.5, len(selected_frames), device=mask.device).abs()
    anchor_index = int((neighbour_counts - eccentricity).argmax())
    return Probe(histogram, int(selected_frames[anchor_index]), anchor_index)
