"""`earmark tokens`."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import click

from earmark.api.security import Role
from earmark.clients.cli import options
from earmark.clients.output import print_json, print_row, print_table

_token_file = options.create_env_option(
    "--tokens", "path", type=options.PATH, metavar="FILE", required=True, help="The server's file."
)


@click.group()
def tokens() -> None:
    """Create, list and revoke tokens. Send the server SIGHUP to apply a change."""


@tokens.command("create")
@click.argument("name")
@click.option("--role", type=click.Choice(get_args(Role)), default="read")
@click.option("--collection", "collections", multiple=True, help="A collection that it permits.")
@click.option("--all-collections", is_flag=True, help="Permit every collection.")
@options.combine_decorators(_token_file, options.as_json)
def create_token(
    name: str,
    role: Role,
    collections: Sequence[str],
    all_collections: bool,
    path: Path,
    as_json: bool,
) -> None:
    """Print a new token. The file stores only its hash."""
    from earmark.server import tokens

    if bool(collections) == all_collections:
        raise click.UsageError("give either --collection NAME or --all-collections")
    secret = tokens.create_token(path, name, role, collections or None)
    if as_json:
        print_json({"name": name, "token": secret})
    else:
        click.echo(secret)


@tokens.command("list")
@options.combine_decorators(_token_file, options.as_json)
def list_tokens(path: Path, as_json: bool) -> None:
    """List the tokens' names, roles and collections."""
    from earmark.server.tokens import read_hashed_tokens

    rows = []
    for token in read_hashed_tokens(path):
        collections = "(all)" if token.collections is None else " ".join(token.collections)
        rows.append([token.name, token.role, collections])
        if as_json:
            print_json({"name": token.name, "role": token.role, "collections": token.collections})
    if not as_json:
        print_table(["name", "role", "collections"], rows)


@tokens.command("revoke")
@click.argument("name")
@options.combine_decorators(_token_file, options.as_json)
def revoke_token(name: str, path: Path, as_json: bool) -> None:
    """Remove a token."""
    from earmark.server import tokens

    tokens.revoke_token(path, name)
    print_row({"name": name, "status": "revoked"}, as_json)
