"""Dynamic batching of concurrent callers' requests. It never delays a job to fill a batch."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass, field

from earmark.api import cancellation

_CANCELLATION_CHECK_SECONDS = 0.5


@dataclass(eq=False)
class _Job[Key: Hashable, Item, Result]:
    key: Key
    items: Sequence[Item]
    is_active: Callable[[], bool]  # False once the caller has cancelled.
    results: Future[list[Result]] = field(default_factory=Future)


class DynamicBatcher[Key: Hashable, Item, Result]:
    """Calls `process(key, items)` on batches of up to `get_batch_size(key)` items.

    Batches run only on `executors`, each a single thread, because torch caches FFT plans and
    buffers per thread. A request is never split, so it may exceed the batch size.
    """

    def __init__(
        self,
        process: Callable[[Key, Sequence[Item]], list[Result]],
        get_batch_size: Callable[[Key], int],
        executors: Sequence[Executor],
    ) -> None:
        self._process, self._get_batch_size = process, get_batch_size
        # A stack, so that a single caller always gets the same thread, whose caches are warm.
        self._idle_executors = [*executors]
        self._lock = threading.Lock()
        self._pending: list[_Job[Key, Item, Result]] = []  # Oldest first.

    def run(self, requests: Sequence[tuple[Key, Sequence[Item]]]) -> list[list[Result]]:
        """Return `process(key, items)` for each request, batched with others of the same key."""
        is_active = cancellation.get_active_check()
        jobs = [_Job[Key, Item, Result](key, items, is_active) for key, items in requests]
        with self._lock:
            self._pending += jobs
            for _ in range(min(len(jobs), len(self._idle_executors))):
                executor = self._idle_executors.pop()
                executor.submit(self._run_pending, executor)
        while wait([job.results for job in jobs], _CANCELLATION_CHECK_SECONDS).not_done:
            cancellation.raise_if_cancelled()
        return [job.results.result() for job in jobs]

    def _run_pending(self, executor: Executor) -> None:
        while batch := self._take_batch(executor):
            self._run_batch(batch)

    def _take_batch(self, executor: Executor) -> list[_Job[Key, Item, Result]]:
        """Dequeue the oldest job and others of its key that fit, or else mark `executor` idle."""
        with self._lock:
            if not self._pending:
                self._idle_executors.append(executor)
                return []
            batch, remaining_jobs = self._pending[:1], []
            capacity = self._get_batch_size(batch[0].key) - len(batch[0].items)
            for job in self._pending[1:]:
                if len(job.items) <= capacity and job.key == batch[0].key:
                    batch.append(job)
                    capacity -= len(job.items)
                else:
                    remaining_jobs.append(job)
            self._pending = remaining_jobs
            return batch

    def _run_batch(self, batch: Sequence[_Job[Key, Item, Result]]) -> None:
        """Resolve each job. A failed batch is retried job by job, which isolates the error."""
        try:
            with cancellation.cancellation_scope(lambda: any(job.is_active() for job in batch)):
                cancellation.raise_if_cancelled()
                items = [item for job in batch for item in job.items]
                results = iter(self._process(batch[0].key, items))
        except BaseException as error:
            if len(batch) == 1:
                batch[0].results.set_exception(error)
            else:
                for job in batch:
                    self._run_batch([job])
        else:
            for job in batch:
                job.results.set_result([next(results) for _ in job.items])
