"""`earmark backup` and `earmark restore`."""

from pathlib import Path

import click

from earmark.api.audio import format_path
from earmark.clients.cli import options
from earmark.clients.cli.termination import exit_on_termination
from earmark.clients.output import print_row

_index_option = options.create_env_option(
    "--index", type=options.LOCATION, metavar="DIR", required=True
)


@click.command()
@click.argument("target", type=options.LOCATION)
@options.combine_decorators(_index_option, options.as_json)
def backup(target: Path, index: Path, as_json: bool) -> None:
    """Copy an index to the new directory TARGET. Its server may keep running."""
    from earmark.index import Index

    with exit_on_termination(), Index(index, device="cpu", create=False) as source:
        source.backup(target)
    _print_summary("backup", target, as_json)


@click.command()
@click.argument("backup_path", metavar="BACKUP", type=options.LOCATION)
@click.option("--replace", is_flag=True, help="Discard the index that is in DIR.")
@options.combine_decorators(_index_option, options.as_json)
def restore(backup_path: Path, index: Path, replace: bool, as_json: bool) -> None:
    """Verify BACKUP, and make DIR a copy of it. Stop DIR's server first."""
    from earmark.index import Index

    with exit_on_termination():
        Index.restore(backup_path, index, replace=replace)
    _print_summary("index", index, as_json)


def _print_summary(heading: str, path: Path, as_json: bool) -> None:
    from earmark.index import Index

    with Index(path, device="cpu", create=False) as index:
        count = sum(collection.recordings for collection in index.list_collections())
        print_row({heading: format_path(index.path), "recordings": count}, as_json)
