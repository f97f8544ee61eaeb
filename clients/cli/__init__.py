"""The `earmark` command. It imports the engine only when a command opens an index."""

import errno
import io
import sys
from typing import Any

import click

from earmark.api import __version__
from earmark.api.errors import EarmarkError
from earmark.clients.cli import (
    add,
    audit,
    backup,
    cluster,
    combine,
    duplicates,
    monitor,
    recordings,
    reindex,
    search,
    serve,
    tokens,
)
from earmark.clients.output import format_cell

# The packages that the `earmark-client` distribution omits, except for the decoder.
_ENGINE_PACKAGES = "earmark.index", "earmark.server", "earmark.shards"
_ENGINE_MISSING_MESSAGE = (
    "this needs the Earmark engine, and only the client is installed. To install the engine, run"
    " `pip uninstall earmark-client`, then `pip install .` at the root of the Earmark repository."
    " Commands that take --server HOST:PORT work without it, except for `search --plot`."
)


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EarmarkError as error:
            raise click.ClickException(format_cell(error)) from None
        except ImportError as error:
            if not (error.name or "").startswith(_ENGINE_PACKAGES):
                raise
            raise click.ClickException(_ENGINE_MISSING_MESSAGE) from None
        except OSError as error:
            if error.errno == errno.EPIPE:  # Click ends quietly.
                raise
            raise click.ClickException(format_cell(error)) from None


@click.group(
    cls=_Group,
    commands=[
        *(serve.serve, add.add, cluster.cluster, monitor.monitor),
        *(search.search, search.search_all, search.search_collection),
        *(audit.audit, duplicates.duplicates, search.similar),
        *(recordings.list_recordings, recordings.update, recordings.delete),
        *(
            recordings.collections,
            recordings.stats,
            recordings.verify,
            backup.backup,
            backup.restore,
        ),
        *(combine.merge, combine.reshard, reindex.reindex, tokens.tokens),
    ],
    context_settings={"show_default": True},
)
@click.version_option(__version__)
def main() -> None:
    """Find where a clip occurs in an audio archive, what sounds like it, and how it groups."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # An id may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
