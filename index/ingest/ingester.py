"""Schedules batches on threads or worker processes, and commits them in order."""

import contextlib
import functools
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from pathlib import Path

from earmark.api.audio import Audio
from earmark.api.cancellation import cancellation_scope, raise_if_cancelled
from earmark.api.errors import EarmarkError, NotFoundError, StorageError
from earmark.api.requests import NewRecording
from earmark.api.results import AddResult
from earmark.index.ingest import worker
from earmark.index.ingest.batch_queue import (
    CANCELLATION_POLL_SECONDS,
    BatchQueue,
    Job,
    PendingItem,
    run_jobs_in_order,
    validate_item,
)
from earmark.index.ingest.worker import Batch, SerialisedBatch, write_batch
from earmark.index.model.runner import ModelRunner
from earmark.index.runtime.threads import lower_thread_priority
from earmark.index.store import recordings
from earmark.index.store.catalogue import translate_storage_errors
from earmark.index.store.collections import CollectionRow
from earmark.index.store.directory import Store
from earmark.index.store.recordings import WrittenRecording
from earmark.index.store.segment import Segment, remove_segment_files, write_file

# Less work than this is done before worker processes would have started.
_POOL_ITEMS = 200
_POOL_BYTES = 24 << 20
_POOL_IDLE_SECONDS = 300


class Ingester:
    """Adds recordings to `store`. `prepare_segment` builds a new segment's search caches."""

    def __init__(
        self, store: Store, models: ModelRunner, prepare_segment: Callable[[Segment], None]
    ) -> None:
        import loky  # Here, so that the kernels load without it.

        self._store, self._models, self._loky = store, models, loky
        self._directory, self._prepare_segment = store.segment_directory, prepare_segment
        self._core_count: int = loky.cpu_count()
        # Only one process may use a GPU, so there the threads do all the work.
        self._threads = ThreadPoolExecutor(
            self._core_count, "earmark-ingest", lower_thread_priority
        )
        self._processes: Executor | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def add(self, collection_name: str, item: NewRecording) -> AddResult:
        """Add one recording on the calling thread."""
        collection = self._store.prepare_add(collection_name)
        audios = [self._validate_item(collection_name, item).audio]
        batch = write_batch(audios, self._directory, self._models, collection.split_channels)
        return self._commit_batch(collection, [item], batch)[0]

    def add_stream(
        self, collection_name: str, items: Iterator[NewRecording]
    ) -> Iterator[list[AddResult]]:
        """Yield each batch's results in order. A batch is the items that have arrived so far."""
        collection = self._store.prepare_add(collection_name)
        validate = functools.partial(self._validate_item, collection_name)
        batch_queue = BatchQueue(map(validate, items), self._core_count)

        def start_job(pending_items: list[PendingItem]) -> Job:
            min_items = 1 if batch_queue.total_bytes > _POOL_BYTES else _POOL_ITEMS
            cancel_path = self._directory / f"{uuid.uuid4().hex}.stop"
            audios = [pending.audio for pending in pending_items]
            is_large = batch_queue.total_items > min_items
            future = self._submit(audios, collection.split_channels, is_large, cancel_path)
            return Job(
                future,
                functools.partial(self._finish_job, collection, pending_items, future, cancel_path),
                functools.partial(self._abandon_job, future, cancel_path),
            )

        return run_jobs_in_order(batch_queue, start_job)

    def add_analysed_batch(
        self, collection_name: str, items: Sequence[NewRecording], batch: SerialisedBatch
    ) -> list[AddResult]:
        """Commit a batch that was analysed in another process."""
        collection = self._store.prepare_add(collection_name)
        if collection.split_channels != batch.split_channels:
            raise NotFoundError("the collection was deleted or changed during this call")
        with translate_storage_errors(self._directory):
            file = write_file(self._directory, lambda _: [batch.content]) if batch.content else None
        return self._commit_batch(collection, items, Batch(file, batch.outcomes))

    def close(self) -> None:
        """Cancel running batches, and stop the workers."""
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)
        if self._processes:
            _kill_workers(self._processes)

    def _validate_item(self, collection_name: str, item: NewRecording) -> PendingItem:
        def check_id(item: NewRecording) -> None:
            self._store.read(collection_name, recordings.check_id_available, item)

        return validate_item(item, check_id)

    def _submit(
        self,
        audios: Sequence[Audio | EarmarkError],
        split_channels: bool,
        is_large: bool,
        cancel_path: Path,
    ) -> Future[Batch]:
        is_cpu = self._models.primary_model.device.type == "cpu"
        if not (is_large and is_cpu and self._core_count > 1):
            scope = cancellation_scope(lambda: not (self._is_closed or cancel_path.exists()))
            return self._threads.submit(
                scope(write_batch), audios, self._directory, self._models, split_channels
            )
        arguments = audios, self._directory, split_channels, cancel_path
        with self._lock:
            if self._processes:
                with contextlib.suppress(BrokenExecutor):
                    return self._processes.submit(worker.run_worker_batch, *arguments)
            self._processes = self._start_workers(self._core_count)
            return self._processes.submit(worker.run_worker_batch, *arguments)

    def _start_workers(self, worker_count: int) -> Executor:
        pool: Executor = self._loky.ProcessPoolExecutor(
            worker_count,
            timeout=_POOL_IDLE_SECONDS,
            initializer=worker.initialise_worker,
            initargs=(self._store.model_bytes, os.getpid()),
            env=worker.WORKER_ENVIRONMENT,
        )
        return pool

    def _finish_job(
        self,
        collection: CollectionRow,
        pending_items: Sequence[PendingItem],
        future: Future[Batch],
        cancel_path: Path,
    ) -> list[AddResult]:
        if isinstance(future.exception(), BrokenExecutor) and not self._is_closed:
            return self._retry_in_isolation(collection, pending_items, cancel_path)
        return self._commit_future(collection, pending_items, future)

    def _retry_in_isolation(
        self, collection: CollectionRow, pending_items: Sequence[PendingItem], cancel_path: Path
    ) -> list[AddResult]:
        """A worker's death fails every running batch. Alone in a pool, a file fails only itself."""
        results, pool = [], None
        try:
            for pending in pending_items:
                pool = pool or self._start_workers(1)
                arguments = [pending.audio], self._directory, collection.split_channels, cancel_path
                future = pool.submit(worker.run_worker_batch, *arguments)
                while not wait([future], CANCELLATION_POLL_SECONDS).done:
                    raise_if_cancelled()
                results += self._commit_future(collection, [pending], future)
                if isinstance(future.exception(), BrokenExecutor):
                    pool = None
        finally:
            if pool:
                _kill_workers(pool)
        return results

    def _commit_future(
        self, collection: CollectionRow, pending_items: Sequence[PendingItem], future: Future[Batch]
    ) -> list[AddResult]:
        items = [pending.item for pending in pending_items]
        try:
            return self._commit_batch(collection, items, future.result())
        except BrokenExecutor:
            error = StorageError("the worker process died while it was analysing this file")
        except StorageError as storage_error:
            error = storage_error
        return [AddResult(item.id, error=error) for item in items]

    def _commit_batch(
        self, collection: CollectionRow, items: Sequence[NewRecording], batch: Batch
    ) -> list[AddResult]:
        pairs = list(zip(items, batch.outcomes, strict=True))
        written = [
            (item, outcome) for item, outcome in pairs if isinstance(outcome, WrittenRecording)
        ]
        try:
            if batch.file and self._store.is_searched:  # Otherwise the next search does this.
                with translate_storage_errors(self._directory):
                    segment = Segment(
                        self._directory, batch.file, self._models.primary_model.device
                    )
                    self._prepare_segment(segment)
                self._store.views.register_segment(segment)
            raise_if_cancelled()
            committed = iter(
                self._store.commit(collection, batch.file, written) if batch.file else ()
            )
        except BaseException as error:
            if batch.file:
                self._store.discard_segment(batch.file, error)
            raise
        return [
            next(committed)
            if isinstance(outcome, WrittenRecording)
            else AddResult(item.id, error=outcome)
            for item, outcome in pairs
        ]

    def _abandon_job(self, future: Future[Batch], cancel_path: Path) -> None:
        def remove_job_files(_: object) -> None:
            cancel_path.unlink(missing_ok=True)
            if not future.cancelled() and not future.exception() and (file := future.result().file):
                remove_segment_files(self._directory, file.name)

        future.cancel()
        with contextlib.suppress(OSError):
            cancel_path.touch()
        future.add_done_callback(remove_job_files)


def _kill_workers(pool: Executor) -> None:
    pool.shutdown(kill_workers=True)  # type: ignore[call-arg]
