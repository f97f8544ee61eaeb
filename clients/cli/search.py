"""The commands that search."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import click

from earmark.api import requests
from earmark.api.archive import Archive
from earmark.api.errors import InvalidInputError, NotFoundError
from earmark.api.results import Match, SearchResult
from earmark.clients.cli import options, queries
from earmark.clients.cli.clip_export import MARGIN_SECONDS, ClipExporter, open_source
from earmark.clients.output import (
    open_csv_file,
    print_error,
    print_json,
    print_table,
    show_progress_bar,
)

MATCH_FIELDS = [field.name for field in dataclasses.fields(Match)]
_BATCH_CLIP_COUNT = 128
_HEADERS = (
    *("query", "channel", "from", "to", "time", "recording", "channel", "from", "to", "time"),
    *("confidence", "histogram", "K-L"),
)
_allow_partial = click.option("--allow-partial", is_flag=True, help="Skip shards that are down.")


@click.command()
@options.top_k
@click.option(
    "--method", type=click.Choice(get_args(requests.Method)), default=requests.DEFAULT_METHOD
)
@options.min_confidence
@_allow_partial
@options.create_plot_option("Draw one clip over its best match.")
@click.option(
    "--export-clips",
    type=options.PATH,
    metavar="DIR",
    help=f"Write each match as a WAV file, with {MARGIN_SECONDS} s on either side.",
)
@options.pass_archive()
@options.add_filter_options()
@queries.add_query_options
def search(
    archive: Archive,
    named_queries: Sequence[queries.NamedQuery],
    plot: Path | None,
    export_clips: Path | None,
    as_json: bool,
    **search_options: Any,
) -> None:
    """Find where each clip occurs."""
    if plot and not isinstance(queries.get_single_query(named_queries)[1], str):
        raise click.UsageError("--plot needs a clip: the index keeps no audio")
    rows, has_failures = list[Sequence[object]](), False
    exporter = ClipExporter(archive, export_clips) if export_clips else None
    for batch in itertools.batched(named_queries, _BATCH_CLIP_COUNT):
        names, clips = zip(*batch, strict=True)
        for name, result in zip(names, archive.search_batch(clips, **search_options), strict=True):
            has_failures |= bool(result.error)
            if problem := result.error or result.damage:
                print_error(name, problem)
            _report_missing_shards(name, result.missing_shards)
            if exporter and not exporter.export_matches(result.matches):
                has_failures = True
            if as_json:
                print_json(_create_json_line(name, result))
            elif not result.error:
                rows += _iter_table_rows(name, result.matches, result.truncated)
    if rows:
        print_table(_HEADERS, rows)
    if plot and not has_failures:
        from earmark.clients.cli.plot_search import plot_search

        source = None
        with contextlib.suppress(InvalidInputError, NotFoundError):  # The plot says so.
            source = open_source(archive, result.matches[0].id) if result.matches else None
        plot_search(Path(clips[0]), result.matches, plot, source=source)
    sys.exit(has_failures)


def _report_missing_shards(query: str, shards: Sequence[int]) -> None:
    if shards:
        print_error(query, f"these shards weren't searched: {', '.join(map(str, shards))}")


def _create_json_line(query: str, result: SearchResult) -> dict[str, Any]:
    notes = {"damage": result.damage, "error": str(result.error or "")}
    missing = {"missing_shards": result.missing_shards}
    line = {"query": query, "matches": result.matches, "truncated": result.truncated}
    return line | {name: note for name, note in {**notes, **missing}.items() if note}


def _iter_table_rows(
    query: str, matches: Sequence[Match], truncated: bool
) -> Iterator[Sequence[object]]:
    for match in matches:
        yield (
            *(query, match.query_channel, match.query_start_seconds, match.query_end_seconds),
            *(
                match.query_start_time,
                match.id,
                match.channel,
                match.start_seconds,
                match.end_seconds,
                match.start_time,
            ),
            *(match.confidence, match.histogram_similarity, match.kl_distance),
        )
    if truncated or not matches:
        yield query, *[None] * 4, "(more: raise --top-k)" if matches else "(no match)", *[None] * 7


@click.command("search-all")
@click.option("--lacking", is_flag=True, help="List the recordings that don't hold it.")
@click.option(
    "--min-coverage",
    default=requests.DEFAULT_MIN_COVERAGE,
    help="The fraction of the clip that a recording must contain.",
)
@options.combine_decorators(
    options.within_seconds,
    options.min_confidence,
    options.csv,
    options.pass_archive(),
    options.add_filter_options(),
)
@queries.add_query_options
def search_all(
    archive: Archive,
    named_queries: Sequence[queries.NamedQuery],
    csv: Path | None,
    as_json: bool,
    **search_options: Any,
) -> None:
    """List every recording that holds a clip, or every one that lacks it."""
    match_columns = "channel", "start_seconds", "end_seconds", "start_time"
    header = "id", "coverage", "matches", *match_columns, "unchecked"
    (_, query), rows = queries.get_single_query(named_queries), []
    with open_csv_file(csv, header) as write_row, show_progress_bar() as progress:
        for finding in archive.search_all(query, progress=progress, **search_options):
            best_match = vars(finding.matches[0]) if finding.matches else {}
            row = [finding.id, finding.coverage, len(finding.matches)]
            row += [*map(best_match.get, match_columns), finding.unchecked or None]
            write_row(row)
            if as_json:
                print_json({name: value for name, value in vars(finding).items() if value != ""})
            else:
                rows.append(row)
    if not as_json:
        print_table(header, sorted(rows, key=lambda row: str(row[0])))


@click.command("search-collection")
@click.argument("source")
@options.combine_decorators(
    options.min_confidence, options.csv, options.pass_archive(), options.add_filter_options()
)
@options.add_filter_options("source_filter")
def search_collection(
    archive: Archive, csv: Path | None, as_json: bool, **search_options: Any
) -> None:
    """Search for each recording of the collection SOURCE."""
    rows: list[Sequence[object]] = []
    with open_csv_file(csv, ["query", *MATCH_FIELDS]) as write_row, show_progress_bar() as progress:
        for result in archive.search_collection(progress=progress, **search_options):
            for match in result.matches:
                write_row([result.id, *vars(match).values()])
            if as_json:
                print_json(
                    _create_json_line(result.id, SearchResult(result.matches, result.truncated))
                )
            else:
                rows += _iter_table_rows(result.id, result.matches, result.truncated)
    if not as_json:
        print_table(_HEADERS, rows)


@click.command()
@options.combine_decorators(
    options.top_k, _allow_partial, options.pass_archive(), options.add_filter_options()
)
@queries.add_query_options
def similar(
    archive: Archive,
    named_queries: Sequence[queries.NamedQuery],
    as_json: bool,
    **search_options: Any,
) -> None:
    """Rank recordings by how much they sound like a clip or a stored recording."""
    name, query = queries.get_single_query(named_queries)
    result = archive.similar(query, **search_options)
    _report_missing_shards(name, result.missing_shards)
    if as_json:
        print_json({"query": name, **vars(result)})
    else:
        rows = ([*vars(neighbour).values()] for neighbour in result.neighbours)
        print_table(["recording", "similarity", "histogram", "K-L", "channel"], rows)
