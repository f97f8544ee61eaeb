"""`earmark audit`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from earmark.api import requests
from earmark.api.archive import Archive
from earmark.api.json_encoding import get_present_fields
from earmark.api.results import AuditRow
from earmark.clients.cli import options, queries
from earmark.clients.output import (
    format_labels,
    open_csv_file,
    print_json,
    print_row,
    print_table,
    show_progress_bar,
)

_COLUMNS = [field.name for field in dataclasses.fields(AuditRow) if field.name != "labels"]


@click.command()
@click.option(
    "--min-coverage",
    default=requests.DEFAULT_MIN_PLAYED_COVERAGE,
    help="The fraction of the clip that counts as played.",
)
@options.combine_decorators(
    options.within_seconds,
    options.min_confidence,
    options.csv,
    options.pass_archive(),
    options.add_filter_options(),
)
@queries.add_query_options
def audit(
    archive: Archive,
    named_queries: Sequence[queries.NamedQuery],
    csv: Path | None,
    as_json: bool,
    **audit_options: Any,
) -> None:
    """Report whether each recording played a clip. Several clips are its accepted versions."""
    names, clips = zip(*named_queries, strict=True)
    with open_csv_file(csv, None) as write_row, show_progress_bar() as progress:
        report = archive.audit(*clips, progress=progress, **audit_options)
        label_keys = sorted({key for row in report.rows for key in row.labels})
        write_row([*_COLUMNS, *(f"label:{key}" for key in label_keys)])
        for row in report.rows:
            write_row([*_get_cells(row), *(row.labels.get(key) for key in label_keys)])
    if as_json:
        for row in report.rows:
            clip = {"clip": names[row.version - 1]} if row.version else {}
            print_json(get_present_fields(row) | clip)
        print_json({"totals": report.totals})
    else:
        rows = ([*_get_cells(row), format_labels(row.labels)] for row in report.rows)
        print_table([*_COLUMNS, "labels"], rows)
        click.echo()
        print_row(vars(report.totals), as_json=False)


def _get_cells(row: AuditRow) -> list[object]:
    return [None if (value := getattr(row, name)) == "" else value for name in _COLUMNS]
