"""Posts each line of the event log to a URL, in order and at least once."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from urllib.parse import quote

import requests
import tenacity

from earmark.api.errors import UnavailableError
from earmark.clients.monitoring.event_log import EventLog, write_state_file
from earmark.clients.monitoring.http_client import TIMEOUT_SECONDS, describe_request_error
from earmark.clients.monitoring.threads import start_thread

# These reject one record, so a retry would block all later ones.
_REJECTION_STATUSES = 400, 409, 413, 422
_POLL_SECONDS = 0.25
_DRAIN_SECONDS = 10


class _Sender:
    def __init__(self, url: str, log: EventLog, on_warning: Callable[[str], None]) -> None:
        self._url, self._log, self._on_warning = url, log, on_warning
        self._offset_path = log.state_directory / "webhook_offset"
        self.end_of_log, self.abort_event = threading.Event(), threading.Event()
        try:
            offset = int(self._offset_path.read_text() or 0)
        except FileNotFoundError:
            offset = log.size_bytes
        self._set_offset(offset if offset <= log.size_bytes else 0)

    def run(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            wait=tenacity.wait_exponential(0.5, max=30),
            stop=tenacity.stop_when_event_set(self.abort_event),
            sleep=self._wait,
            before_sleep=self._warn_of_retry,
            reraise=True,
        )
        with requests.Session() as session, self._log.path.open("rb") as file:
            while not self.abort_event.is_set():
                is_last_pass = self.end_of_log.is_set()
                if self._offset < self._log.size_bytes:
                    file.seek(self._offset)
                    retrying(self._post, session, line := file.readline())
                    self._set_offset(self._offset + len(line))
                elif is_last_pass:
                    return
                else:
                    self.end_of_log.wait(_POLL_SECONDS)

    def _wait(self, seconds: float) -> None:
        self.abort_event.wait(seconds)

    def _warn_of_retry(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            self._on_warning(f"{state.outcome.exception()}; retrying")

    def _set_offset(self, offset: int) -> None:
        self._offset = offset
        write_state_file(self._offset_path, str(offset))

    def _post(self, session: requests.Session, line: bytes) -> None:
        event_id = json.loads(line)["event_id"]
        headers = {"Content-Type": "application/json", "Idempotency-Key": quote(event_id, "@/:")}
        try:  # A redirect would turn the POST into a GET, which delivers nothing.
            status = session.post(
                self._url, line, headers=headers, timeout=TIMEOUT_SECONDS, allow_redirects=False
            ).status_code
        except requests.RequestException as error:
            raise UnavailableError(describe_request_error(error)) from None
        if status in _REJECTION_STATUSES:
            self._on_warning(f"HTTP {status}: {event_id} was rejected")
        elif status >= 300:
            raise UnavailableError(f"HTTP {status}")


@contextlib.contextmanager
def run_webhook(url: str, log: EventLog, on_warning: Callable[[str], None]) -> Iterator[None]:
    """Post the log's undelivered lines during the block, and for a short time after it."""
    sender = _Sender(url, log, on_warning)
    future = start_thread(sender.run)
    try:
        yield
        sender.end_of_log.set()
        if not futures.wait([future], _DRAIN_SECONDS).done:
            raise UnavailableError(
                "the webhook hasn't accepted every record. With --log, the next run sends the rest"
            )
        future.result()
    finally:
        sender.abort_event.set()
