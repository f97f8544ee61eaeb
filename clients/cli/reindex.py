"""`earmark reindex`."""

from datetime import UTC
from pathlib import Path

import click

from earmark.api.audio import format_path
from earmark.api.errors import InvalidInputError
from earmark.api.requests import get_path_id
from earmark.api.results import Recording
from earmark.clients.cli import options
from earmark.clients.cli.termination import exit_on_termination
from earmark.clients.file_discovery import SkippedFile, get_source_path
from earmark.clients.manifest import read_manifest
from earmark.clients.output import print_error, print_json, print_row


@click.command()
@options.create_env_option("--index", type=options.LOCATION, metavar="DIR", required=True)
@click.option("--manifest", type=options.PATH, metavar="FILE", help="Gives sources: id and path.")
@click.option("--into", type=options.LOCATION, metavar="DIR", help="Leave the index as it is.")
@options.combine_decorators(options.device, options.as_json)
def reindex(
    index: Path | str, manifest: Path | None, into: Path | str | None, device: str, as_json: bool
) -> None:
    """Rebuild every recording from its source, with this release's model. A rerun resumes."""
    from tqdm import tqdm

    from earmark.shards import reindexing

    locations = _read_locations(manifest) if manifest else {}
    with exit_on_termination(), tqdm(unit="file", disable=None, leave=False) as progress_bar:

        def report_progress(finished_count: int, total_count: int) -> None:
            if finished_count == 1:
                progress_bar.reset(total_count)
            progress_bar.update()

        settings = reindexing.ReindexOptions(locations, _has_same_version, report_progress, device)
        result = reindexing.reindex(index, into, settings)
    for problem in result.problems:
        print_error(f"{problem.collection}: {problem.id}", problem.message)
        if as_json:
            print_json(
                {"collection": problem.collection, "id": problem.id, "error": problem.message}
            )
    if result.problems:
        raise click.ClickException(
            f"{len(result.problems)} sources are missing or have changed, so the index is"
            " unchanged. Name them with --manifest, or delete or add again their recordings."
            " Then run this again"
        )
    summary = {"recordings": result.recording_count, "analysed": result.analysed_count}
    print_row({"index": format_path(into or index), **summary}, as_json)


def _read_locations(manifest: Path) -> dict[str, str]:
    locations = {}
    for row in read_manifest(manifest, UTC, None):
        if isinstance(row, SkippedFile):
            raise InvalidInputError(f"{row.id}: {row.error}")
        locations[row.id] = get_path_id(row.file)
    return locations


def _has_same_version(recording: Recording) -> bool:
    return bool(recording.source_version and get_source_path(recording))
