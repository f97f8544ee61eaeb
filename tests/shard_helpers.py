"""Audio and helpers that the tests of shards share."""

import json

from click.testing import CliRunner

from earmark.clients.cli import main
from tests.conftest import build_library, cut_excerpt

VOICE, MUSIC = (
    cut_excerpt(build_library()["low/0"], 0, 6),
    cut_excerpt(build_library()["music/0"], 0, 6),
)


def list_contents(index):
    return [
        (entry, list(index.collection(entry.name).list())) for entry in index.list_collections()
    ]


def list_ids(index):
    return [recording.id for recording in index.list()]


def run_cli(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"])
    return (
        result.exit_code,
        [json.loads(line) for line in result.stdout.splitlines()],
        result.stderr,
    )
