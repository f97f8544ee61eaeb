"""Exhaustive search: every recording that contains a clip, or every one that lacks it."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from earmark.api import limits
from earmark.api.audio import Audio
from earmark.api.errors import InvalidInputError
from earmark.api.requests import AuditOptions, Progress, Query
from earmark.api.results import Finding
from earmark.index.audio.decode import Decoder
from earmark.index.backend.protocol import Backend
from earmark.index.features.grid import SAMPLE_RATE, STEP_SECONDS
from earmark.index.matching import pipeline
from earmark.index.matching.searcher import WindowSearcher
from earmark.index.model.architecture import PITCH_RATIOS
from earmark.index.queries.scope import ScopeEntry
from earmark.index.sources.readers import Origin, Source
from earmark.index.sources.windows import Window, stretch_window
from earmark.index.store.snapshot import Snapshot

_MIN_NON_STATIONARY_STEPS = 4
# A complete scan tolerates about 3% of pitch change, so with these two it covers 10%.
_PITCH_RATIOS = PITCH_RATIOS[0], PITCH_RATIOS[-2]
_FULL_BAND_SAMPLE_RATE = 48_000
# Below this fraction of a clip's power, the analysed band holds only the resampler's leakage.
_MIN_IN_BAND_POWER_FRACTION = 1e-4
_SILENCE_POWER = 1e-8  # -80 dB relative to full scale.


class Clip(NamedTuple):
    """A validated query, with its features."""

    windows: Sequence[Window]  # Each may be followed by its variants at other pitches.
    origin: Origin


def read_clip(query: Query, sources: Sequence[Source], searcher: WindowSearcher) -> Clip:
    """Analyse a query. Refuse one that every recording would appear to lack."""
    source, *other_channels = sources
    if other_channels:
        raise InvalidInputError("the stored recording has several channels: name one")
    windows = []
    for window in source.iter_windows():
        windows.append(window)
        step_count = window.first_step + window.step_count - source.first_step
        if (step_count - 1) * STEP_SECONDS > limits.MAX_SEARCH_ALL_SECONDS:
            raise InvalidInputError(
                f"a complete search takes clips of up to {limits.MAX_SEARCH_ALL_SECONDS} s"
            )
    if source.decode_errors:
        raise InvalidInputError(f"the clip is damaged: {'; '.join(source.decode_errors)}")
    if isinstance(query, Audio):
        _check_in_band_power(query)
        if not searcher.model_runner.primary_model.is_pitch_invariant:
            windows = [variant for window in windows for variant in _iter_pitch_variants(window)]
    windows = searcher.extract_features(windows)
    originals = [window for window in windows if window.stretch_ratio == 1]
    results = searcher.search_windows(Snapshot([]), originals, pipeline.CANDIDATE_LIMIT, 1)
    if sum(sum(result.is_non_stationary) for result in results) < _MIN_NON_STATIONARY_STEPS:
        raise InvalidInputError(
            "the clip can't be searched: it has under 0.5 s of sound that changes, and a steady"
            " tone, steady noise or silence matches nothing"
        )
    return Clip(windows, source.origin)


def scan_recordings(
    backend: Backend, clip: Clip, options: AuditOptions, progress: Progress
) -> Iterator[Finding]:
    """Yield a finding for each recording of the backend, whether or not it has a match."""
    (track_count, _), scanned_count = backend.count_tracks_and_samples(), 0
    for findings, batch_track_count in backend.iter_findings(clip.windows, clip.origin, options):
        yield from findings
        scanned_count += batch_track_count
        progress(scanned_count / max(track_count, scanned_count, 1))


def contains_clip(finding: Finding, min_coverage: float) -> bool:
    """Tell whether a recording has a match that counts, and at least `min_coverage`."""
    return finding.coverage > 0 and finding.coverage >= min_coverage


def select_lacking(
    findings: Iterator[Finding], scope: Iterator[ScopeEntry], min_coverage: float
) -> Iterator[Finding]:
    """Yield the recordings that lack the clip, and with a reason those that may lack it."""
    reasons = {entry.recording.id: entry.unchecked for entry in scope if entry.unchecked}
    for finding in findings:
        reason = reasons.pop(finding.id, "")
        if not contains_clip(finding, min_coverage):
            yield dataclasses.replace(finding, unchecked=reason)
    yield from (Finding(id, 0.0, [], reason) for id, reason in reasons.items())


def _iter_pitch_variants(window: Window) -> Iterator[Window]:
    yield window
    yield from (stretch_window(window, ratio) for ratio in _PITCH_RATIOS)


def _check_in_band_power(audio: Audio) -> None:
    in_band, full_band = (
        _measure_power(audio, rate) for rate in (SAMPLE_RATE, _FULL_BAND_SAMPLE_RATE)
    )
    if full_band < _SILENCE_POWER and not in_band > 0:
        raise InvalidInputError("the clip can't be searched: it is silence")
    if in_band < _MIN_IN_BAND_POWER_FRACTION * full_band:
        raise InvalidInputError(
            "the clip can't be searched: all its sound is above 4 kHz, which isn't indexed"
        )


def _measure_power(audio: Audio, sample_rate: int) -> float:
    """Return the variance of the audio, resampled to `sample_rate`."""
    decoder = Decoder(audio, sample_rate)
    energy = sum(float(np.var(chunk, dtype=np.float64)) * len(chunk) for chunk in decoder)
    return energy / decoder.sample_count
