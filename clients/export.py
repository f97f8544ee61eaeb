"""Presents a clustering: as tables, JSON, CSV or RTTM."""

import re
import urllib.parse
from typing import Any, TextIO

import click

from earmark.api.results import Cluster, ClusterResult, Segment
from earmark.clients.output import RowWriter, print_table

CSV_HEADER = "id", "start_seconds", "end_seconds", "cluster", "name", "channel"


def build_titles(result: ClusterResult) -> list[str]:
    """Return a unique title for each cluster."""
    return [
        "singletons" if cluster.singletons else f"{cluster_number} {cluster.name}".strip()
        for cluster_number, cluster in enumerate(result.clusters, 1)
    ]


def print_tables(result: ClusterResult) -> None:
    """Print a table of the members, and then one of the clusters."""
    names = build_titles(result)
    members = (
        [title, *vars(segment).values()]
        for title, cluster in zip(names, result.clusters, strict=True)
        for segment in cluster.segments
    )
    print_table(["cluster", "recording", "from", "to", "channel"], members)
    click.echo(f"\n{len(names)} clusters at bandwidth {result.bandwidth:.3g}:\n")
    rows = (
        [
            title,
            cluster.size,
            cluster.duration_seconds,
            cluster.typical.id,
            cluster.typical.start_seconds,
        ]
        for title, cluster in zip(names, result.clusters, strict=True)
    )
    print_table(["cluster", "size", "seconds", "most typical", "from"], rows)


def convert_to_json(result: ClusterResult, *, segments: bool) -> dict[str, Any]:
    """A member is an id, or for an audio segment or a channel an object that identifies it."""

    def convert_member(segment: Segment) -> object:
        return segment if segments or segment.channel else segment.id

    clusters = [
        {
            "members": [convert_member(segment) for segment in cluster.segments],
            "name": cluster.name,
            "size": cluster.size,
            "duration_seconds": cluster.duration_seconds,
            "typical": convert_member(cluster.typical),
            "singletons": cluster.singletons,
        }
        for cluster in result.clusters
    ]
    return {"clusters": clusters, "bandwidth": result.bandwidth}


def write_csv(result: ClusterResult, write_row: RowWriter) -> None:
    """Write a row of `CSV_HEADER` for each member."""
    for segment, cluster_number, cluster in _sort_members(result):
        name = "singletons" if cluster.singletons else cluster.name
        write_row(
            [
                segment.id,
                segment.start_seconds,
                segment.end_seconds,
                cluster_number,
                name,
                segment.channel,
            ]
        )


def write_rttm(result: ClusterResult, file: TextIO) -> None:
    """Fields are separated by spaces, so an id's white space, and its %, are percent-encoded."""
    names = [title.replace(" ", "_") for title in build_titles(result)]
    for segment, cluster_number, _ in _sort_members(result):
        id = re.sub(r"[\s%\x00-\x1f]", lambda match: urllib.parse.quote(match[0]), segment.id)
        times = f"{segment.start_seconds:.3f} {segment.end_seconds - segment.start_seconds:.3f}"
        name, channel = names[cluster_number - 1], segment.channel or 1
        file.write(f"SPEAKER {id} {channel} {times} <NA> <NA> {name} <NA> <NA>\n")


def _sort_members(result: ClusterResult) -> list[tuple[Segment, int, Cluster]]:
    rows = (
        (segment, cluster_number, cluster)
        for cluster_number, cluster in enumerate(result.clusters, 1)
        for segment in cluster.segments
    )
    return sorted(rows, key=lambda row: (row[0].id, row[0].channel, row[0].start_seconds))
