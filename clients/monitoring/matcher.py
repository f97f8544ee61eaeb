"""Sends a station's spool to `Archive.monitor`, and logs the final events."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import tenacity

from earmark.api.archive import Archive
from earmark.api.audio import LiveAudio, PcmFormat
from earmark.api.errors import OverloadedError, StorageError, UnavailableError
from earmark.api.results import Event
from earmark.clients.monitoring.blocks import SAMPLE_RATE
from earmark.clients.monitoring.event_log import EventLog
from earmark.clients.monitoring.records import create_event_record, get_record_span
from earmark.clients.monitoring.spool import SAMPLE_BYTES, Spool

# A shorter gap is filled with silence, so that an occurrence continues across it. A longer one ends
# the call, which makes the events before it final.
_MAX_GAP_SECONDS = 30
# The engine searches a window every 6 s, so more frequent messages would only cost CPU time.
_POLL_SECONDS = 3.0
# A replay starts this long before the last logged occurrence, so that it is recognised again.
_REPLAY_MARGIN_SECONDS = 10
_TRANSIENT_ERRORS = UnavailableError, OverloadedError, StorageError


class Matcher:
    """Runs on a station's second thread. A failed call is retried from the start of the spool."""

    def __init__(
        self,
        archive: Archive,
        stream_id: str,
        spool: Spool,
        log: EventLog,
        *,
        options: Mapping[str, Any],
        last_event_id: str,
        get_retention_seconds: Callable[[], float],
        on_warning: Callable[[str], None],
    ) -> None:
        """`options` go to `Archive.monitor`. `last_event_id` applies until an event is logged."""
        self._archive, self._stream_id, self._spool, self._log = archive, stream_id, spool, log
        self._options, self._last_event_id = options, last_event_id
        self._get_retention_seconds, self._on_warning = get_retention_seconds, on_warning
        self._end_of_input = threading.Event()
        self._completed_position = 0  # Every event before it has been logged.
        self.read_position = 0

    def run(self) -> None:
        """Match until `finish` has been called and the spool has been read."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TRANSIENT_ERRORS),
            wait=tenacity.wait_exponential(0.5, max=8) + tenacity.wait_random(0, 1),
            stop=tenacity.stop_when_event_set(self._end_of_input),
            sleep=self._wait,
            before_sleep=self._warn_of_retry,
            reraise=True,
        )
        while True:
            is_last_pass = self._end_of_input.is_set()
            if self._spool.read(self._completed_position)[1]:
                retrying(self._run_call)
            elif is_last_pass:
                return
            else:
                self._wait(_POLL_SECONDS)

    def finish(self) -> None:
        """Signal that nothing more will be written to the spool."""
        self._end_of_input.set()

    def _wait(self, seconds: float) -> None:
        self._end_of_input.wait(seconds)

    def _warn_of_retry(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            self._on_warning(f"{state.outcome.exception()}; retrying")

    def _run_call(self) -> None:
        start_position, _ = self._spool.read(self._completed_position)
        call_start_time = self._spool.get_time(start_position)
        last_record = self._log.get_last_record(self._stream_id, "final")
        call_ended = threading.Event()
        events = self._archive.monitor(
            LiveAudio(self._iter_pcm(start_position, call_ended), pcm=PcmFormat(SAMPLE_RATE)),
            stream_id=self._stream_id,
            start_time=datetime.fromtimestamp(start_position / SAMPLE_RATE, UTC),
            last_event_id=last_record["event_id"] if last_record else self._last_event_id,
            finals_only=True,
            on_damage=self._on_warning,
            **self._options,
        )
        try:
            for event in events:
                position = start_position + event.match.query_start_seconds * SAMPLE_RATE
                event = _set_start_time(event, self._spool.get_time(position))
                if not self._is_repeat(event, call_start_time):
                    self._log.append(create_event_record(self._stream_id, event))
                    self._spool.discard_before(position - _REPLAY_MARGIN_SECONDS * SAMPLE_RATE)
        finally:
            call_ended.set()
        self._completed_position = self.read_position
        self._spool.discard_before(self._completed_position + 1)

    def _is_repeat(self, event: Event, call_start_time: float) -> bool:
        """Whether the last logged event covers `event`.

        A call that starts inside that occurrence may attribute its remainder to another version.
        """
        if not (last_record := self._log.get_last_record(self._stream_id, "final")):
            return False
        logged_start, logged_end = get_record_span(last_record)
        start, end = get_record_span(vars(event.match))
        is_covered = logged_start < start + (end - start) / 2 < logged_end
        is_truncated = call_start_time > logged_start.timestamp()
        return is_covered and (is_truncated or last_record["id"] == event.match.id)

    def _iter_pcm(self, position: int, call_ended: threading.Event) -> Iterator[bytes]:
        """Yield the spool from `position` until a long gap. gRPC may read on after a failure."""
        idle_deadline = time.monotonic() + _MAX_GAP_SECONDS
        while not call_ended.is_set():
            is_last_pass = self._end_of_input.is_set()
            audio_position, pcm = self._spool.read(position)
            if audio_position - position > _MAX_GAP_SECONDS * SAMPLE_RATE:
                return
            if pcm:
                yield bytes((audio_position - position) * SAMPLE_BYTES) + pcm
                if call_ended.is_set():
                    return
                position = self.read_position = audio_position + len(pcm) // SAMPLE_BYTES
                self._spool.discard_before(position - self._get_retention_seconds() * SAMPLE_RATE)
                idle_deadline = time.monotonic() + _MAX_GAP_SECONDS
            elif is_last_pass or time.monotonic() > idle_deadline:
                return
            if position >= self._spool.end_position:
                # All stations wake together, so that the engine batches their windows.
                self._wait(-time.monotonic() % _POLL_SECONDS)


def _set_start_time(event: Event, start_time: float) -> Event:
    duration_seconds = event.match.query_end_seconds - event.match.query_start_seconds
    match = dataclasses.replace(
        event.match,
        query_start_time=datetime.fromtimestamp(start_time, UTC),
        query_end_time=datetime.fromtimestamp(start_time + duration_seconds, UTC),
    )
    return dataclasses.replace(event, match=match)
