"""Starts each station's threads, and stops them all on a signal or a fatal error."""

import contextlib
import functools
import hashlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

from earmark.api.archive import Archive
from earmark.api.errors import OverloadedError, UnavailableError
from earmark.clients.monitoring.capture import Capture
from earmark.clients.monitoring.decoding import DecoderPool
from earmark.clients.monitoring.event_log import EventLog
from earmark.clients.monitoring.matcher import Matcher
from earmark.clients.monitoring.outages import MAX_PART_SECONDS
from earmark.clients.monitoring.records import create_outage_record, get_record_span
from earmark.clients.monitoring.spool import Spool
from earmark.clients.monitoring.station_list import Station
from earmark.clients.monitoring.threads import start_thread

_POLL_SECONDS = 0.25
_STOP_TIMEOUT_SECONDS = 5
_RETENTION_REFRESH_SECONDS = 600


class Supervisor:
    """Monitors stations into one log. `options` go to `Archive.monitor`."""

    def __init__(
        self,
        archive: Archive,
        log: EventLog,
        options: Mapping[str, Any],
        on_warning: Callable[[str, str], None],
    ) -> None:
        self._archive, self._log, self._options = archive, log, options
        self._on_warning = on_warning
        self._stop_event = threading.Event()
        self._retention_seconds = math.inf

    def run(
        self,
        stations: Sequence[Station],
        should_stop: Callable[[], bool],
        *,
        ends_with_file: bool = False,
        last_event_id: str = "",
    ) -> None:
        """Monitor until `should_stop()`. See `Capture` for `ends_with_file`."""
        self._refresh_retention()
        with contextlib.closing(DecoderPool(len(stations))) as decoders:
            workers = [
                self._create_workers(station, decoders, ends_with_file, last_event_id)
                for station in stations
            ]
            self._run_workers(workers, should_stop)

    def _run_workers(
        self, workers: Sequence[tuple[Capture, Matcher]], should_stop: Callable[[], bool]
    ) -> None:
        refresh_time = time.monotonic()
        captures = [start_thread(capture.run) for capture, _ in workers]
        matchers = [start_thread(matcher.run) for _, matcher in workers]
        any_thread_ended = threading.Event()
        for future in *captures, *matchers:
            future.add_done_callback(lambda _: any_thread_ended.set())
        try:
            while not (any_thread_ended.wait(_POLL_SECONDS) or should_stop()):
                if time.monotonic() > refresh_time + _RETENTION_REFRESH_SECONDS:
                    with contextlib.suppress(UnavailableError, OverloadedError):
                        self._refresh_retention()
                    refresh_time = time.monotonic()
        finally:
            self._stop_event.set()
            stop_time = time.time()
            for capture, _ in workers:
                capture.interrupt()
            # A thread that is still connecting has no audio to flush.
            ended_captures = futures.wait(captures, _STOP_TIMEOUT_SECONDS).done
            for capture, matcher in workers:
                capture.close(stop_time)
                matcher.finish()
            futures.wait(matchers)
        for future in *matchers, *ended_captures:
            future.result()

    def _refresh_retention(self) -> None:
        """Size the spools for an occurrence, one that overlaps it, and a server's buffers."""
        recordings = self._archive.list(filter=self._options["filter"])
        longest_seconds = max((recording.duration_seconds for recording in recordings), default=0)
        self._retention_seconds = 2 * longest_seconds + MAX_PART_SECONDS + 30

    def _create_workers(
        self, station: Station, decoders: DecoderPool, ends_with_file: bool, last_event_id: str
    ) -> tuple[Capture, Matcher]:
        directory_name = hashlib.sha256(station.id.encode()).hexdigest()[:16]
        spool = Spool(self._log.state_directory / "spools" / directory_name, time.time())
        on_warning = functools.partial(self._on_warning, station.id)
        matcher = Matcher(
            self._archive,
            station.id,
            spool,
            self._log,
            options=self._options,
            last_event_id=last_event_id,
            get_retention_seconds=lambda: self._retention_seconds,
            on_warning=on_warning,
        )
        last_outage = self._log.get_last_record(station.id, "outage")
        capture = Capture(
            station.url,
            spool,
            decoders,
            ends_with_file=ends_with_file,
            reported_time=get_record_span(last_outage)[1] if last_outage else None,
            stop_event=self._stop_event,
            get_read_position=lambda: matcher.read_position,
            on_outage=lambda outage: self._log.append(create_outage_record(station.id, outage)),
            on_warning=on_warning,
        )
        return capture, matcher
