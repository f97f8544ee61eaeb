"""Draws a clustering: its PCA scatter, and a timeline of its segments. Needs the `plot` extra."""

from collections import Counter
from pathlib import Path, PurePath

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from earmark.api.output_files import replace_file
from earmark.api.results import ClusterResult
from earmark.clients.export import build_titles
from earmark.clients.output import format_cell

_LEGEND_CLUSTERS = 12
_TIMELINE_RECORDINGS = 25
# In bandwidths. Confident members of one audio class coincide, and would hide each other.
_JITTER_BANDWIDTHS = 0.06

type Colour = tuple[float, float, float, float]


def plot_clusters(result: ClusterResult, output_path: Path, *, timeline: bool) -> None:
    """Save the plot in the format of the suffix of `output_path`."""
    figure = Figure(figsize=(10, 9 if timeline else 6), layout="constrained")
    scatter, *timeline_axes = figure.subplots(1 + timeline, squeeze=False)[:, 0]
    colours = [
        colormaps["gray"](0.7) if cluster.singletons else colormaps["tab10"](n % 10)
        for n, cluster in enumerate(result.clusters)
    ]
    rng = np.random.default_rng(0)
    for n, (cluster, title) in enumerate(zip(result.clusters, build_titles(result), strict=True)):
        coordinates = rng.normal(
            [(p.x, p.y) for p in cluster.points], _JITTER_BANDWIDTHS * result.bandwidth
        )
        label = f"{title} ({cluster.size})" if n < _LEGEND_CLUSTERS else None
        scatter.scatter(
            *coordinates.T, s=18, color=colours[n], alpha=0.7, linewidths=0, label=label
        )
    scatter.set(xlabel="first principal axis", ylabel="second principal axis")
    scatter.set_title(f"{len(colours)} clusters at bandwidth {result.bandwidth:.3g}", loc="left")
    if colours:
        figure.legend(loc="outside right upper", frameon=False)
    for axes in timeline_axes:
        _draw_timeline(axes, result, colours)
    with replace_file(output_path) as temporary:
        figure.savefig(temporary)


def _draw_timeline(axes: Axes, result: ClusterResult, colours: list[Colour]) -> None:
    segment_counts = Counter(id for cluster in result.clusters for id in cluster.members)
    rows = {
        id: n
        for n, id in enumerate(
            sorted(id for id, _ in segment_counts.most_common(_TIMELINE_RECORDINGS))
        )
    }
    for cluster, colour in zip(result.clusters, colours, strict=True):
        segments = [segment for segment in cluster.segments if segment.id in rows]
        length_minutes = [
            (segment.end_seconds - segment.start_seconds) / 60 for segment in segments
        ]
        start_minutes = [segment.start_seconds / 60 for segment in segments]
        axes.barh(
            [rows[segment.id] for segment in segments],
            length_minutes,
            left=start_minutes,
            color=colour,
        )
    axes.set_yticks(
        range(len(rows)), [format_cell(PurePath(id).name)[-30:] for id in rows], parse_math=False
    )
    axes.invert_yaxis()
    axes.set_xlabel("minutes")
    if len(rows) < len(segment_counts):
        axes.set_title(
            f"The {len(rows)} most varied of {len(segment_counts)} recordings", loc="left"
        )
