"""What the command line prints: tables for people, JSON lines for programs."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

import click

from earmark.api.json_encoding import encode_json, format_time
from earmark.api.output_files import replace_file, translate_write_errors
from earmark.api.requests import Progress

type RowWriter = Callable[[Iterable[object]], None]


def print_json(value: object) -> None:
    """Print one line of JSON."""
    click.echo(encode_json(value))


@contextlib.contextmanager
def show_progress_bar() -> Iterator[Progress]:
    """Yield a progress callback, which draws a bar if standard error is a terminal."""
    from tqdm import tqdm

    def advance_bar(fraction: float) -> None:
        bar.update(max(0, fraction - bar.n))

    with tqdm(total=1.0, disable=None, leave=False, bar_format="{l_bar}{bar}| {elapsed}") as bar:
        yield advance_bar


def create_csv_writer(file: TextIO, header: Sequence[str] | None) -> RowWriter:
    """Start a CSV file. A spreadsheet would run text that starts like a formula, so it gets a '."""
    writer, format_text = csv.writer(file), format_cell if file.isatty() else str

    def write_row(row: Iterable[object]) -> None:
        writer.writerow(
            re.sub(r"^(?=\s*[=+\-@]|[\t\r'])", "'", format_text(value))
            if isinstance(value, str)
            else _format_value(value, 3)
            for value in row
        )
        file.flush()

    if header:
        write_row(header)
    return write_row


@contextlib.contextmanager
def open_csv_file(path: Path | None, header: Sequence[str] | None) -> Iterator[RowWriter]:
    """Replace `path`, if given, once the block succeeds. Without `header`, the block writes it."""
    if path is None:
        yield lambda _: None
        return
    rows = io.StringIO()
    with translate_write_errors(path):
        path.absolute().parent.stat()
    yield create_csv_writer(rows, header)
    text = rows.getvalue()
    with replace_file(path) as temporary:  # The BOM tells a spreadsheet that the text is UTF-8.
        temporary.write_text(text, "utf-8" if text.isascii() else "utf-8-sig", newline="")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, without the columns whose cells are all None."""
    from tabulate import tabulate

    table = [list(row) for row in rows]
    # Such columns as the channel and the clock time apply to some archives only.
    is_used = [any(cell is not None for cell in column) for column in zip(*table, strict=True)]
    is_used = is_used or [True] * len(headers)
    cells = [[*map(format_cell, itertools.compress(row, is_used))] for row in table]
    click.echo(tabulate(cells, [*itertools.compress(headers, is_used)], disable_numparse=True))


def print_error(subject: str, message: object) -> None:
    """Print a line about `subject` on standard error."""
    click.echo(format_cell(f"{subject}: {message}"), err=True)


def format_labels(labels: Mapping[str, str]) -> str | None:
    """Format labels as one table cell, or return None if there are none."""
    return " ".join(map("=".join, sorted(labels.items()))) or None


def format_cell(value: object) -> str:
    """Format a value, escaping control characters, so that an id can't control the terminal."""
    text = _format_value(value, 2)
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def _format_value(value: object, decimals: int) -> str:
    if isinstance(value, datetime):
        return format_time(value)
    if isinstance(value, float):
        return f"{value:.{decimals}f}"
    return "" if value is None else str(value)


def print_row(row: dict[str, Any], as_json: bool) -> None:
    """Print one record, as JSON or as a table."""
    if as_json:
        print_json(row)
    else:
        print_table([*row], [[*row.values()]])
