"""`earmark duplicates`."""

from pathlib import Path
from typing import Any

import click

from earmark.api import requests
from earmark.api.archive import Archive
from earmark.clients import cut_lists
from earmark.clients.cli import options
from earmark.clients.output import open_csv_file, print_json, print_table, show_progress_bar


@click.command()
@click.option(
    "--min-seconds",
    default=requests.DEFAULT_MIN_SHARED_SECONDS,
    help="The shortest shared stretch that counts.",
)
@click.option(
    "--edl",
    "edl_directory",
    type=options.PATH,
    metavar="DIRECTORY",
    help="Also write each recording's shared spans as an edit decision list.",
)
@click.option(
    "--chapters",
    "chapters_directory",
    type=options.PATH,
    metavar="DIRECTORY",
    help="Also write each recording's shared spans as FFmpeg chapters.",
)
@options.combine_decorators(
    options.min_confidence, options.csv, options.pass_archive(), options.add_filter_options()
)
def duplicates(
    archive: Archive,
    csv: Path | None,
    edl_directory: Path | None,
    chapters_directory: Path | None,
    as_json: bool,
    **query_options: Any,
) -> None:
    """Group the recordings that share audio, with the spans."""
    header = "group", "id", "start_seconds", "end_seconds", "channel"
    with open_csv_file(csv, header) as write_row, show_progress_bar() as progress:
        groups = archive.duplicates(progress=progress, **query_options)
        rows = [
            [group_number, *vars(segment).values()]
            for group_number, group in enumerate(groups, 1)
            for segment in group.segments
        ]
        for row in rows:
            write_row(row)
    if as_json:
        for group in groups:
            print_json(group)
    else:
        print_table(header, rows)
    if edl_directory or chapters_directory:
        chapters = cut_lists.build_chapters(groups, lambda id: archive.get(id).duration_seconds)
        if edl_directory:
            cut_lists.write_edls(chapters, edl_directory)
        if chapters_directory:
            cut_lists.write_ffmetadata(chapters, chapters_directory)
