"""`earmark serve`."""

import contextlib
import gc
import logging
import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from earmark.api.cancellation import cancellation_scope
from earmark.api.errors import InvalidInputError
from earmark.api.limits import MAX_CALLS
from earmark.clients.cli import options
from earmark.clients.cli.options import PATH, create_env_option
from earmark.clients.output import print_json

if TYPE_CHECKING:
    from earmark.server.access import Access

logger = logging.getLogger(__name__)

_PORT = click.IntRange(0, 65535)
_SIGNALS = signal.SIGINT, signal.SIGTERM
_ACCESS_SETTINGS = (
    *("tokens", "read_tokens", "write_tokens"),
    *("tls_cert", "tls_key", "tls_client_ca", "allow_insecure"),
)


@click.command()
@create_env_option(
    "--index", type=options.LOCATION, metavar="DIR", required=True, help="Made if it is missing."
)
@create_env_option("--port", type=_PORT, default=50051, help="0 selects a free port.")
@create_env_option("--http-port", type=_PORT, help="Also serve the HTTP API and the page.")
@create_env_option(
    "--http-allowed-host",
    "http_allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A further host name that HTTP requests may use.",
)
@create_env_option(
    "--audio-root",
    "audio_roots",
    type=PATH,
    multiple=True,
    metavar="DIR",
    help="Play excerpts of the sources under this directory.",
)
@create_env_option("--host", default="127.0.0.1", help="The address to listen on.")
@options.device
@options.ray_options
@create_env_option("--tls-cert", type=PATH, metavar="PEM", help="The server's certificate chain.")
@create_env_option("--tls-key", type=PATH, metavar="PEM", help="Its private key.")
@create_env_option(
    "--tls-client-ca",
    type=PATH,
    metavar="PEM",
    help="Require client certificates that these signed.",
)
@create_env_option("--tokens", type=PATH, metavar="FILE", help="Made by `earmark tokens create`.")
@create_env_option(
    "--read-tokens", type=PATH, metavar="FILE", help="Read-only bearer tokens, one a line."
)
@create_env_option("--write-tokens", type=PATH, metavar="FILE", help="Read-write bearer tokens.")
@create_env_option(
    "--allow-insecure", is_flag=True, help="Beyond loopback, do without tokens or TLS."
)
@create_env_option("--audit-log", type=PATH, metavar="FILE", help="Log writes and refused calls.")
@create_env_option("--metrics-port", type=_PORT, help="Serve Prometheus metrics over HTTP.")
@create_env_option("--metrics-host", default="127.0.0.1")
@create_env_option(
    "--log-level", type=click.Choice(["debug", "info", "warning"], False), default="info"
)
@create_env_option(
    "--grace-seconds",
    type=click.FloatRange(0, 3600),
    default=10,
    help="The time for calls to end on a stop.",
)
@options.combine_decorators(
    *(
        create_env_option(
            f"--max-{load_class}",
            type=click.IntRange(1, 10_000),
            default=max_count,
            help="Concurrent calls.",
        )
        for load_class, max_count in MAX_CALLS.items()
    )
)
@click.option("--json", "as_json", is_flag=True, help="Print the address and device as JSON.")
def serve(
    index: Path | str,
    device: str,
    ray: str | None,
    shards: int | None,
    log_level: str,
    as_json: bool,
    **settings: Any,
) -> None:
    """Serve an index until SIGINT or SIGTERM. SIGHUP reloads its tokens and certificates."""
    stopped, reload_requested = threading.Event(), threading.Event()
    for signal_number in _SIGNALS:
        signal.signal(signal_number, lambda *_: stopped.set())
    signal.signal(signal.SIGHUP, lambda *_: reload_requested.set())

    from earmark.server.logs import start_logging

    start_logging(log_level)
    access_settings = {name: settings.pop(name) for name in _ACCESS_SETTINGS}
    access = _read_access(**access_settings)
    access.check(settings["host"])
    max_calls = {name: settings.pop(f"max_{name.replace('-', '_')}") for name in MAX_CALLS}

    from earmark.server.serving import Server

    with contextlib.ExitStack() as stack:
        with cancellation_scope(lambda: not stopped.is_set()):
            index_context = options.open_index(index, ray, shards, device=device, serving=True)
            engine = stack.enter_context(index_context)
        server = stack.enter_context(Server(engine, access=access, max_calls=max_calls, **settings))
        gc.collect()
        gc.freeze()  # A full collection of the start-up objects would stall every call.
        status = {"address": server.address, "device": engine.device_name}
        if as_json:
            print_json(
                status
                | {"metrics_address": server.metrics_address, "http_address": server.http_address}
            )
        else:
            click.echo(f"Serving {index} at {server.address} on {engine.device_name}")
            if server.http_address:
                scheme = "https" if access.tls_cert else "http"
                click.echo(f"The page is at {scheme}://{server.http_address}/")
        while not stopped.wait(0.2):  # A signal that lands on another thread wakes no wait.
            if engine.is_superseded():
                server.mark_not_serving()
            if reload_requested.is_set():
                reload_requested.clear()
                try:
                    server.reload_access(_read_access(**access_settings))
                except InvalidInputError as error:
                    logger.error("the previous tokens and certificates stay in use: %s", error)
        for signal_number in _SIGNALS:  # A second signal ends it at once.
            signal.signal(signal_number, signal.SIG_DFL)


def _read_access(
    tokens: Path | None, read_tokens: Path | None, write_tokens: Path | None, **settings: Any
) -> "Access":
    from earmark.server import tokens as token_files
    from earmark.server.access import Access

    return Access(
        tokens=token_files.read_hashed_tokens(tokens) if tokens else None,
        read_tokens=token_files.read_tokens(read_tokens),
        write_tokens=token_files.read_tokens(write_tokens),
        **settings,
    )
