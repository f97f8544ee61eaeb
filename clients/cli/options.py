"""The options that commands share."""

import functools
import gc
import importlib.util
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from earmark.api import checks, limits, requests
from earmark.api.archive import Archive
from earmark.api.audio import is_url
from earmark.api.errors import InvalidInputError
from earmark.api.requests import Filter
from earmark.clients.times import parse_time

if TYPE_CHECKING:
    from earmark.index import Index
    from earmark.index.engine import Engine

type Command = Callable[..., None]
type Decorator = Callable[[Command], Command]


class _Path(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":  # An unset shell variable must not stand for the current directory.
            self.fail("the path is empty", param, ctx)
        return super().convert(value, param, ctx)


class _Location(_Path):
    """A path, or as text the URL of an object store."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if is_url(value) else super().convert(value, param, ctx)


class _Time(click.types.StringParamType):
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return value if isinstance(value, datetime) else parse_time(value)
        except InvalidInputError as error:
            self.fail(str(error), param, ctx)


PATH, TIME = _Path(readable=False, path_type=Path), _Time()
LOCATION = _Location(readable=False, path_type=Path)
SHARDS = click.IntRange(1, limits.MAX_SHARDS)


def create_env_option(flag: str, *names: str, **options: Any) -> Decorator:
    """Make an option that an `EARMARK_*` variable can set as well."""
    variable = "EARMARK_" + flag.lstrip("-").upper().replace("-", "_")
    return click.option(flag, *names, envvar=variable, show_envvar=True, **options)


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, as if they were stacked in this order."""
    return lambda command: functools.reduce(
        lambda wrapped, decorate: decorate(wrapped), reversed(decorators), command
    )


def _parse_labels(_: click.Context, __: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    try:
        return checks.parse_labels(pairs)
    except InvalidInputError as error:
        raise click.BadParameter(str(error)) from None


def _check_plotting(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path and not importlib.util.find_spec("matplotlib"):
        raise click.BadParameter("it needs matplotlib: install Earmark with its `plot` extra")
    return path


def create_labels_option(flag: str = "--label", name: str = "labels", *, help: str) -> Decorator:
    """Make a repeatable KEY=VALUE option, whose value is a dictionary."""
    return click.option(
        flag, name, multiple=True, metavar="KEY=VALUE", callback=_parse_labels, help=help
    )


def create_plot_option(help: str) -> Decorator:
    """Make the `--plot` option, which requires matplotlib."""
    return click.option("--plot", type=PATH, metavar="PNG", callback=_check_plotting, help=help)


device = create_env_option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
ray_options = combine_decorators(
    create_env_option(
        "--ray", metavar="ADDRESS", help="Work on this Ray cluster. `local` starts one."
    ),
    create_env_option("--shards", type=SHARDS, metavar="N", help="With --ray: the index's shards."),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")
csv = click.option("--csv", type=PATH, metavar="FILE", help="Also write the result as CSV.")
top_k = click.option(
    "--top-k", default=requests.DEFAULT_TOP_K, help="The maximum number of results."
)
min_confidence = click.option("--min-confidence", default=requests.DEFAULT_MIN_CONFIDENCE)
within_seconds = click.option(
    "--within-seconds",
    type=float,
    metavar="N",
    help="Count the clip only if it begins in a recording's first N seconds.",
)
_CONNECTION = {
    "token": create_env_option(
        "--token", help="A bearer token. Prefer the variable: others can see flags."
    ),
    "tls": create_env_option(
        "--tls", is_flag=True, help="Use TLS, trusting the usual authorities."
    ),
    "tls_ca": create_env_option(
        "--tls-ca", type=PATH, metavar="PEM", help="Use TLS, trusting these."
    ),
    "tls_cert": create_env_option("--client-cert", "tls_cert", type=PATH, metavar="PEM"),
    "tls_key": create_env_option("--client-key", "tls_key", type=PATH, metavar="PEM"),
    "allow_insecure": create_env_option(
        "--allow-insecure", is_flag=True, help="Send a token without TLS."
    ),
    "timeout": create_env_option("--timeout", type=click.FloatRange(0, 1e6), metavar="SECONDS"),
}


def open_index(
    location: Path | str,
    ray: str | None,
    shards: int | None,
    *,
    create: bool = True,
    serving: bool = False,
    **options: Any,
) -> "AbstractContextManager[Engine]":
    """Open a local index, or with `ray` a sharded one."""
    if ray is not None:
        from earmark.shards.opening import open_on_ray

        return open_on_ray(location, ray, shards=shards, serving=serving, **options)
    if shards:
        raise click.UsageError("--shards needs --ray")
    return _import_index_class()(location, create=create, **options)


@functools.cache
def _import_index_class() -> "type[Index]":
    """Import the engine, and exempt its modules from garbage collection, which traverses them."""
    gc.disable()
    try:
        from earmark.index import Index
    finally:
        gc.freeze()
        gc.enable()
    return Index


def pass_archive(*, create: bool = False) -> Decorator:
    """Give a command `--index` or `--server`, as its first argument, and `--json`."""

    def decorate(command: Command) -> Command:
        @create_env_option("--index", type=LOCATION, metavar="DIR", help="An index directory.")
        @create_env_option("--server", metavar="HOST:PORT", help="A running server.")
        @create_env_option("--collection", default=requests.DEFAULT_COLLECTION)
        @combine_decorators(as_json, device, *_CONNECTION.values())
        @functools.wraps(command)
        def run_command(
            index: Path | None, server: str | None, collection: str, device: str, **options: Any
        ) -> None:
            connection = {name: options.pop(name) for name in _CONNECTION}
            source = click.get_current_context().get_parameter_source
            if source("index") != source("server") and index and server:  # A flag takes precedence.
                is_remote = source("server") == ParameterSource.COMMANDLINE
                index, server = (None, server) if is_remote else (index, None)
            ray, shards = options.pop("ray", None), options.pop("shards", None)
            opened: AbstractContextManager[Archive]
            if server and index is None:
                if ParameterSource.COMMANDLINE in (source("ray"), source("shards")):
                    raise click.UsageError("--ray and --shards go with --index, not --server")
                from earmark.clients.remote import Client

                opened = Client(server, collection=collection, **connection)
            elif index and server is None:
                settings: dict[str, Any] = {"collection": collection, "device": device}
                if create and options.get("dry_run") and _is_missing_directory(index):
                    # A dry run must not create the index, and an empty one gives the same plan.
                    context = click.get_current_context()
                    index = Path(context.with_resource(tempfile.TemporaryDirectory()))
                opened = open_index(index, ray, shards, create=create, **settings)
            else:
                raise click.UsageError("give either --index DIR or --server HOST:PORT")
            with opened as archive:
                command(archive, **options)

        return run_command

    return decorate


def _is_missing_directory(location: Path | str) -> bool:
    return isinstance(location, Path) and not location.exists()


def add_filter_options(name: str = "filter") -> Decorator:
    """Give a command the flags of a `Filter`. Those of `source_filter` start with `--source-`."""
    stem = name.removesuffix("filter")
    flag = "--" + stem.replace("_", "-")

    def decorate(command: Command) -> Command:
        @click.option(f"{flag}only", multiple=True, metavar="ID", help="Filter: this id or path.")
        @click.option(
            f"{flag}prefix", metavar="TEXT", help="Filter: ids or paths that start with this."
        )
        @create_labels_option(
            f"{flag}label", f"{stem}labels_filter", help="Filter: with this label."
        )
        @click.option(f"{flag}since", type=TIME, help="Filter: with audio from this time on.")
        @click.option(f"{flag}until", type=TIME, help="Filter: with audio before this time.")
        @click.option(f"{flag}channel", type=int, help="Filter: this channel, from 1.")
        @functools.wraps(command)
        def run_command(archive: Archive, **options: Any) -> None:
            names = "only", "prefix", "labels_filter", "since", "until", "channel"
            only, prefix, *rest = (options.pop(stem + suffix) for suffix in names)
            if prefix == "":  # An unset shell variable must not widen a delete.
                raise click.UsageError(f"{flag}prefix is empty")
            target = archive.collection(options["source"]) if stem else archive
            ids = resolve_stored_ids(target, only) or None
            prefix = _resolve_id_prefix(target, prefix) if prefix else ""
            command(archive, **options, **{name: Filter(ids, prefix, *rest)})

        return run_command

    return decorate


def _decode_argument(text: str) -> str:
    """Return an argument as an id. Unlike `format_path`, this leaves its backslashes unchanged."""
    return os.fsencode(text).decode("utf-8", "backslashreplace")


def _resolve_id_prefix(archive: Archive, text: str) -> str:
    """Take `text` as the prefix of an id if an id has it, and otherwise as that of a path."""

    def has_prefix(prefix: str) -> bool:
        return bool(archive.list_page(filter=Filter(id_prefix=prefix), page_size=1).recordings)

    if has_prefix(id_prefix := _decode_argument(text)) or is_url(text):
        return id_prefix
    path_prefix = requests.get_path_id(text)
    if text.rpartition("/")[2] in ("", ".", ".."):
        path_prefix = path_prefix.rstrip("/") + "/"
    elif "/" not in text and has_prefix(path_prefix):  # A repeated delete must not widen.
        raise InvalidInputError(
            f"no id starts with {text!r}: for the ids that start with {path_prefix!r},"
            f" give the prefix as {'./' + text!r}"
        )
    return path_prefix


def resolve_stored_ids(archive: Archive, ids_or_paths: Sequence[str]) -> list[str]:
    """Take each text as an id if there is one like it, and otherwise as a path."""
    texts = [_decode_argument(text) for text in ids_or_paths]
    if "" in texts:
        raise InvalidInputError("the id is empty")
    existing_ids = {item.id for item in archive.list(filter=Filter(texts))} if texts else set()
    pairs = zip(texts, ids_or_paths, strict=True)
    return [text if text in existing_ids else requests.get_path_id(path) for text, path in pairs]
