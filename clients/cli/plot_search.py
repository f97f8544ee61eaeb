"""Draws a clip over its match. Needs the `plot` extra."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from earmark.api.audio import Audio, as_audio, format_path
from earmark.api.output_files import replace_file
from earmark.api.results import Match
from earmark.clients.output import format_cell
from earmark.index.audio.excerpt import read_excerpt
from earmark.index.features.grid import SAMPLE_RATE

_CONTEXT_SECONDS = 2
_MAX_SECONDS = 60


def plot_search(
    clip: Path, matches: Sequence[Match], output_path: Path, *, source: Audio | None
) -> None:
    """Draw two spectrograms on one time axis. `source` is the best match's file, if it is here."""
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    top, bottom = figure.subplots(2)
    best_match = matches[0] if matches else None
    clip_start = (best_match.query_start_seconds if best_match else 0) - _CONTEXT_SECONDS
    duration_seconds = (
        min(best_match.end_seconds - best_match.start_seconds, _MAX_SECONDS)
        if best_match
        else _MAX_SECONDS
    )
    duration_seconds += 2 * _CONTEXT_SECONDS
    _draw_spectrogram(
        top, as_audio(clip), clip_start, duration_seconds, f"Clip: {format_path(clip)}"
    )
    if best_match:
        start = best_match.start_seconds - _CONTEXT_SECONDS
        _draw_spectrogram(
            bottom,
            source,
            start,
            duration_seconds,
            f"Match, confidence {best_match.confidence:.2f}: {best_match.id}",
        )
        spans = (
            (best_match.query_start_seconds, best_match.query_end_seconds),
            (best_match.start_seconds, best_match.end_seconds),
        )
        for axes, span, left in zip((top, bottom), spans, (clip_start, start), strict=True):
            axes.axvspan(*span, fill=False, edgecolor="deepskyblue", linewidth=3)
            axes.set_xlim(left, left + duration_seconds)
    else:
        bottom.set_axis_off()
        bottom.set_title("No match")
    with replace_file(output_path) as temporary:
        figure.savefig(temporary, format=output_path.suffix[1:] or "png")


def _draw_spectrogram(
    axes: Axes, audio: Audio | None, start: float, seconds: float, title: str
) -> None:
    axes.set_title(format_cell(title), loc="left", parse_math=False)
    axes.set(xlabel="seconds", ylabel="Hz", ylim=(0, SAMPLE_RATE / 2))
    if audio is None:
        note = "The index keeps no audio, and this recording's file isn't here."
        axes.text(0.5, 0.5, note, ha="center", transform=axes.transAxes)
        return
    clip_start = max(0, start)
    samples = read_excerpt(audio, clip_start, start + seconds, SAMPLE_RATE)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, 128), 256)[::64]
    levels = 20 * np.log10(np.abs(np.fft.rfft(frames * np.hanning(256))).T + 1e-9)
    extent = clip_start, clip_start + len(samples) / SAMPLE_RATE, 0, SAMPLE_RATE / 2
    axes.imshow(
        levels, "magma", aspect="auto", origin="lower", extent=extent, vmin=levels.max() - 65
    )
