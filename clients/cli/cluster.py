"""`earmark cluster`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import click

from earmark.api import requests
from earmark.api.archive import Archive
from earmark.api.output_files import replace_file
from earmark.clients import export
from earmark.clients.cli import options
from earmark.clients.output import open_csv_file, print_json, show_progress_bar


@click.command()
@click.argument("ids", nargs=-1)
@click.option(
    "--features", type=click.Choice(get_args(requests.Features)), default=requests.DEFAULT_FEATURES
)
@click.option("--segments", is_flag=True, help="Cut recordings where their audio class changes.")
@click.option("--detail", default=1.0, help="More gives finer groups.")
@click.option("--bandwidth", type=float, help="Larger gives fewer groups. [default: estimated]")
@options.csv
@click.option("--rttm", type=options.PATH, metavar="FILE", help="Also write the result as RTTM.")
@options.combine_decorators(
    options.create_plot_option("Also draw the result."),
    options.pass_archive(),
    options.add_filter_options(),
)
def cluster(
    archive: Archive,
    ids: Sequence[str],
    csv: Path | None,
    rttm: Path | None,
    plot: Path | None,
    as_json: bool,
    **query_options: Any,
) -> None:
    """Group all the recordings, or those with the given ids or paths."""
    selected_ids = options.resolve_stored_ids(archive, ids) or None
    with open_csv_file(csv, export.CSV_HEADER) as write_row, show_progress_bar() as progress:
        result = archive.cluster(
            ids=selected_ids, points=bool(plot), progress=progress, **query_options
        )
        export.write_csv(result, write_row)
    if as_json:
        print_json(export.convert_to_json(result, segments=query_options["segments"]))
    else:
        export.print_tables(result)
    if rttm:
        with replace_file(rttm) as temporary, temporary.open("w", encoding="utf-8") as file:
            export.write_rttm(result, file)
    if plot:
        from earmark.clients.cli.plot_clusters import plot_clusters

        plot_clusters(result, plot, timeline=query_options["segments"])
