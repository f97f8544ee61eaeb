"""Groups a stream of new recordings into batches, without ever waiting to fill one."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from earmark.api.audio import Audio
from earmark.api.cancellation import raise_if_cancelled
from earmark.api.errors import EarmarkError, InvalidInputError
from earmark.api.requests import NewRecording
from earmark.api.results import AddResult

logger = logging.getLogger(__name__)

_BATCH_ITEMS = 64
_BATCH_BYTES = 32 << 20
CANCELLATION_POLL_SECONDS = 0.25


class PendingItem(NamedTuple):
    """A recording that waits to be analysed."""

    item: NewRecording
    size_bytes: int
    audio: Audio | EarmarkError  # The error, if the item was rejected before decoding.


class Job(NamedTuple):
    """A running batch. Once its future is done, it is either finished or abandoned."""

    future: Future[Any]
    finish: Callable[[], list[AddResult]]
    abandon: Callable[[], object]


def validate_item(item: NewRecording, check: Callable[[NewRecording], object] = id) -> PendingItem:
    """Check an item's fields and call `check` on it. A failure becomes the item's error."""
    try:
        item.check()
        check(item)
        return PendingItem(item, item.audio.size(), item.audio)
    except Exception as error:
        return PendingItem(item, 0, convert_item_error(error))


def convert_item_error(error: Exception) -> EarmarkError:
    """Return the error to report for one recording. An unexpected exception is also logged."""
    if isinstance(error, EarmarkError):
        return error
    logger.error("a recording could not be processed", exc_info=error)
    return InvalidInputError(f"the recording could not be processed: {error!r}")


def run_jobs_in_order(
    batch_queue: "BatchQueue", start_job: Callable[[list[PendingItem]], Job]
) -> Iterator[list[AddResult]]:
    """Keep every core busy, and yield each batch's results in the order of submission."""
    running = deque[tuple[list[PendingItem], Job]]()
    try:
        while not batch_queue.is_exhausted or batch_queue.pending_items or running:
            batch_queue.wait()
            while (
                batch_queue.pending_items
                and sum(not job.future.done() for _, job in running) <= batch_queue.core_count
            ):
                running.append((batch := batch_queue.take_batch(), job := start_job(batch)))
                job.future.add_done_callback(batch_queue.notify)
            while running and running[0][1].future.done():
                batch, job = running.popleft()
                yield job.finish()
                batch_queue.release(batch)
        if batch_queue.source_error:
            raise batch_queue.source_error
    finally:
        batch_queue.close()
        for _, job in running:
            job.abandon()


class BatchQueue:
    """Reads `source` on a dedicated thread, a bounded number of items ahead of their results."""

    def __init__(self, source: Iterator[PendingItem], core_count: int) -> None:
        self.pending_items = deque[PendingItem]()
        self.total_items = self.total_bytes = 0
        self.is_exhausted = False
        self.source_error: BaseException | None = None
        self.core_count, self._is_closed = core_count, False
        # An item; True for the end of the source; False for a notification.
        self._events = queue.SimpleQueue[PendingItem | bool]()
        self._permits = threading.Semaphore(_BATCH_ITEMS * (2 * core_count + 2))
        threading.Thread(target=self._read_source, args=(source,), daemon=True).start()

    def wait(self) -> None:
        """Block until an item arrives, the source ends or `notify` is called."""
        while True:
            raise_if_cancelled()
            try:
                event = self._events.get(timeout=CANCELLATION_POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(event, bool):
                self.is_exhausted |= event
            else:
                self.pending_items.append(event)
                self.total_items += 1
                self.total_bytes += event.size_bytes
            if self._events.empty():
                return

    def notify(self, _: object) -> None:
        """Make `wait` return."""
        self._events.put(False)

    def take_batch(self) -> list[PendingItem]:
        """Take a batch, leaving enough items for the other cores."""
        max_items = min(_BATCH_ITEMS, -(-len(self.pending_items) // self.core_count))
        batch = [self.pending_items.popleft()]
        while len(batch) < max_items and sum(item.size_bytes for item in batch) < _BATCH_BYTES:
            batch.append(self.pending_items.popleft())
        return batch

    def release(self, batch: Sequence[PendingItem]) -> None:
        """Let the source be read further, now that `batch` is finished."""
        self._permits.release(sum(map(_count_permits, batch)))

    def close(self) -> None:
        """Stop reading the source."""
        self._is_closed = True
        self._permits.release(_BATCH_ITEMS)

    def _read_source(self, source: Iterator[PendingItem]) -> None:
        try:
            for pending in source:
                for _ in range(_count_permits(pending)):
                    self._permits.acquire()
                if self._is_closed:
                    return
                self._events.put(pending)
        except BaseException as error:
            self.source_error = error
        finally:
            self._events.put(True)


def _count_permits(pending: PendingItem) -> int:
    """A large item takes the permits of several, up to a whole batch's."""
    return min(_BATCH_ITEMS, 1 + pending.size_bytes * _BATCH_ITEMS // _BATCH_BYTES)
