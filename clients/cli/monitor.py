"""`earmark monitor`."""

import contextlib
import functools
import hashlib
import io
import os
import secrets
import select
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from earmark.api import requests
from earmark.api.archive import Archive
from earmark.api.audio import Audio, LiveAudio, PcmEncoding, PcmFormat, format_path
from earmark.api.errors import InvalidInputError
from earmark.clients.cli import options
from earmark.clients.monitoring import station_list
from earmark.clients.monitoring.records import Record, create_event_record
from earmark.clients.output import create_csv_writer, print_error, print_json

if TYPE_CHECKING:
    from earmark.clients.monitoring.event_log import EventLog

_READ_BYTES = 1 << 20
_COLUMNS = (
    *("event_id", "id", "query_start_time", "query_end_time"),
    *("query_start_seconds", "query_end_seconds", "start_seconds", "end_seconds"),
    *("played_fraction", "confidence", "channel"),
)
_STATION_COLUMNS = *_COLUMNS, "stream_id", "kind", "cause", "detail"


@click.command()
@click.argument("source", required=False, type=click.Path(readable=False))
@click.option("--stations", type=options.PATH, metavar="FILE", help="A CSV or TOML list of URLs.")
@click.option(
    "--log", type=options.PATH, metavar="FILE", help="Append JSON lines here, and resume from it."
)
@options.create_env_option("--webhook", metavar="URL", help="POST each record here, with retries.")
@click.option("--start-time", type=options.TIME, help="The clock time at the stream's 0 s.")
@click.option("--stream-id", default="", help="The prefix of event ids. The default is unique.")
@click.option("--offset-seconds", default=0.0, help="Where in the stream this audio starts.")
@click.option("--last-event-id", default="", help="Omit this occurrence and those before it.")
@click.option(
    "--min-seconds", default=requests.DEFAULT_MIN_PLAYED_SECONDS, help="How much must play."
)
@options.min_confidence
@click.option("--sample-rate", type=int, help="The source is raw PCM at this rate.")
@click.option("--channels", default=1, help="Of raw PCM.")
@click.option("--encoding", type=click.Choice(get_args(PcmEncoding)), default="s16le")
@options.pass_archive()
@options.add_filter_options()
def monitor(
    archive: Archive,
    source: str | None,
    stations: Path | None,
    log: Path | None,
    webhook: str | None,
    sample_rate: int | None,
    channels: int,
    encoding: PcmEncoding,
    as_json: bool,
    **monitor_options: Any,
) -> None:
    """Log each occurrence of the collection's recordings in SOURCE, as CSV.

    SOURCE is a file, the URL of an HTTP, Icecast or HLS stream, or by default standard input.
    """
    if webhook is not None:
        station_list.check_http_url("--webhook", webhook)
    requests.MonitorOptions(**monitor_options)  # Validates them before anything is opened.
    monitor_options |= _resolve_last_event_id(
        monitor_options["stream_id"], monitor_options["last_event_id"]
    )
    if stations or station_list.is_http_url(source or ""):
        if stations and (source or monitor_options["stream_id"]):
            raise click.UsageError("--stations excludes SOURCE, --stream-id and --last-event-id")
        start_time = monitor_options.pop("start_time")
        if monitor_options.pop("offset_seconds") or start_time or sample_rate is not None:
            raise click.UsageError(
                "--start-time, --offset-seconds and --sample-rate don't apply to a URL"
            )
        _monitor_stations(archive, source, stations, log, webhook, as_json, **monitor_options)
    else:
        pcm = None if sample_rate is None else PcmFormat(sample_rate, channels, encoding)
        source = "-" if source is None else source
        _monitor_file(archive, source, pcm, log, webhook, as_json, **monitor_options)


def _monitor_stations(
    archive: Archive,
    url: str | None,
    list_path: Path | None,
    log_path: Path | None,
    webhook: str | None,
    as_json: bool,
    stream_id: str,
    last_event_id: str,
    **monitor_options: Any,
) -> None:
    from earmark.clients.monitoring.supervisor import Supervisor  # It imports numpy and PyAV.

    stations = (
        station_list.read_station_list(list_path)
        if list_path
        else [station_list.create_station(url or "", stream_id)]
    )
    stop_event = _handle_stop_signals()
    with _open_log(log_path, webhook, _create_printer(as_json, _STATION_COLUMNS)) as log:
        Supervisor(archive, log, monitor_options, print_error).run(
            stations, stop_event.is_set, ends_with_file=not list_path, last_event_id=last_event_id
        )


def _monitor_file(
    archive: Archive,
    source: str,
    pcm: PcmFormat | None,
    log_path: Path | None,
    webhook: str | None,
    as_json: bool,
    stream_id: str,
    **monitor_options: Any,
) -> None:
    """Monitor a file, a named pipe or standard input."""
    path = Path(source)
    audio: Audio | LiveAudio = Audio(path.absolute(), path.name, pcm)
    if source == "-" or path.is_fifo():
        audio = LiveAudio(_open_pipe(source), path.name, pcm)
    if not stream_id and not monitor_options["last_event_id"]:
        stream_id = _create_stream_id(audio)
    events = archive.monitor(
        audio,
        stream_id=stream_id,
        finals_only=True,
        on_damage=functools.partial(print_error, format_path(source)),
        **monitor_options,
    )
    write_record = _create_printer(as_json, _COLUMNS)
    with contextlib.ExitStack() as stack:
        logged_keys = set[tuple[str, str]]()
        if log_path or webhook:
            log = stack.enter_context(_open_log(log_path, webhook, write_record))
            write_record = log.append
            # Without a start time, a pipe's ids may repeat for different audio.
            if isinstance(audio, Audio) or monitor_options["start_time"]:
                logged_keys = {(r["event_id"], r.get("id", "")) for r in log.read(stream_id)}
        for event in events:
            if (event.id, event.match.id) not in logged_keys:
                write_record(create_event_record(stream_id, event))


def _resolve_last_event_id(stream_id: str, last_event_id: str) -> dict[str, str]:
    """Remove the CSV's escaping `'` from `last_event_id`, and default `stream_id` to its prefix."""
    if not last_event_id.startswith(f"{stream_id}@"):
        last_event_id = last_event_id.removeprefix("'")
    return {
        "stream_id": stream_id or last_event_id.rpartition("@")[0],
        "last_event_id": last_event_id,
    }


def _create_stream_id(audio: Audio | LiveAudio) -> str:
    """Return a random id for a pipe. A file's id is the same for as long as the file is."""
    if isinstance(audio, LiveAudio) or not isinstance(path := audio.content, Path):
        return f"pipe-{secrets.token_hex(6)}"
    identity = audio.size(), path.stat().st_mtime_ns, os.fsencode(path.resolve())
    return f"file-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"


def _create_printer(as_json: bool, columns: Sequence[str]) -> Callable[[Record], None]:
    if as_json:
        return print_json
    write_row = create_csv_writer(sys.stdout, columns)
    return lambda record: write_row(map(record.get, columns))


@contextlib.contextmanager
def _open_log(
    path: Path | None, webhook: str | None, on_append: Callable[[Record], None]
) -> "Iterator[EventLog]":
    """Open the log, or a temporary one, and deliver it to the webhook, if any."""
    from earmark.clients.monitoring.event_log import open_event_log
    from earmark.clients.monitoring.webhook import run_webhook

    with contextlib.ExitStack() as stack:
        if path is None:
            directory = tempfile.TemporaryDirectory(prefix="earmark-", ignore_cleanup_errors=True)
            path = Path(stack.enter_context(directory), "events.jsonl")
        log = stack.enter_context(open_event_log(path, on_append))
        if webhook:
            warn = functools.partial(print_error, "webhook")
            stack.enter_context(run_webhook(webhook, log, warn))
        yield log


def _handle_stop_signals() -> threading.Event:
    """Return an event that the first SIGINT or SIGTERM sets. A second one kills the process."""

    def handle_signal(signal_number: int, _: object) -> None:
        stop_event.set()
        signal.signal(signal_number, signal.SIG_DFL)

    stop_event = threading.Event()
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, handle_signal)
    return stop_event


def _open_pipe(source: str) -> Iterator[bytes]:
    """Return an iterator of the bytes that have arrived, which ends on a stop signal."""

    def iter_chunks() -> Iterator[bytes]:
        try:
            with io.FileIO(0, closefd=False) if source == "-" else io.FileIO(source) as file:
                while not stop_event.is_set():
                    if select.select([file], [], [], 0.2)[0]:
                        if not (chunk := file.read(_READ_BYTES)):
                            return
                        yield chunk
        except OSError as error:
            raise InvalidInputError(f"can't read {source!r}: {error.strerror}") from None

    if source == "-" and sys.stdin is None:
        raise InvalidInputError("standard input is closed")
    stop_event = _handle_stop_signals()
    return iter_chunks()
