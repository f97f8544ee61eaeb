"""Removes the audio that a station sends again after a reconnection."""

import numpy as np

from earmark.clients.monitoring.blocks import SAMPLE_RATE, Block, Samples

# The pattern is the tail's last second of sound.
TAIL_SAMPLES, _PATTERN_SAMPLES = 20 * SAMPLE_RATE, SAMPLE_RATE
_MIN_PATTERN_SAMPLES = 2000
# The tail's end isn't compared: it may hold a truncated frame. And if the block repeats only up to
# that end, its decoder still holds the last samples, which the second length allows for.
_IGNORED_SAMPLES = 2000, 8000
_MAX_TIME_ERROR_SAMPLES = 3 * SAMPLE_RATE
_MIN_CORRELATION = 0.85
_MIN_POWER, _MIN_AMPLITUDE = 1e-7, 0.01


def splice_block(tail: Block, block: Block, has_reliable_time: bool) -> Block:
    """Cut from `block` what precedes the end of `tail`, the last audio that was received.

    The result is continuous if `block` contains `tail` at about the expected time. A server whose
    source has stalled repeats it later. If `block` doesn't contain `tail`, it is cut by its time,
    unless that would discard audio which is evidently different, such as an advert on connect.
    """
    overlap_samples = round((tail.end_time - block.start_time) * SAMPLE_RATE)
    for pattern_end in (_find_sound_end(tail.samples[:-count]) for count in _IGNORED_SAMPLES):
        pattern = tail.samples[:pattern_end][-_PATTERN_SAMPLES:]
        if len(pattern) < _MIN_PATTERN_SAMPLES or np.mean(pattern**2) <= _MIN_POWER:
            break
        span_samples = len(pattern) + len(tail.samples) - pattern_end
        offset = _locate_pattern(pattern, block.samples, overlap_samples - span_samples)
        if offset is not None:
            repeated_samples = offset + span_samples
            if abs(repeated_samples - overlap_samples) <= _MAX_TIME_ERROR_SAMPLES:
                return _cut_start(block, repeated_samples)._replace(is_continuous=True)
            if not has_reliable_time:
                return _cut_start(block, repeated_samples)
    else:
        if overlap_samples > _MAX_TIME_ERROR_SAMPLES and not has_reliable_time:
            return block
    return _cut_start(block, max(0, overlap_samples))


def _find_sound_end(samples: Samples) -> int:
    """Return the index of the last audible sample, or 0."""
    return int(np.flatnonzero(np.abs(samples) > _MIN_AMPLITUDE).max(initial=0))


def _cut_start(block: Block, sample_count: int) -> Block:
    return Block(block.samples[sample_count:], block.start_time + sample_count / SAMPLE_RATE, False)


def _locate_pattern(pattern: Samples, samples: Samples, expected_offset: int) -> int | None:
    """Return the offset of `pattern` in `samples`, by normalised cross-correlation."""
    window = samples.astype(np.float64)
    if (offset_count := len(window) - len(pattern) + 1) <= 0:
        return None
    size = 1 << len(window).bit_length()
    spectrum = np.fft.rfft(window, size) * np.fft.rfft(pattern, size).conj()
    energies = np.cumulative_sum(window**2, include_initial=True)
    energies = energies[len(pattern) :] - energies[:offset_count] + _MIN_POWER
    correlations = np.fft.irfft(spectrum)[:offset_count] / np.sqrt(energies * np.sum(pattern**2))
    if correlations.max() < _MIN_CORRELATION:
        return None
    # A loop matches at several offsets.
    offsets = np.flatnonzero(correlations > correlations.max() - 0.005)
    return int(offsets[np.abs(offsets - expected_offset).argmin()])
