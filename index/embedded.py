"""The index, used in-process."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Concatenate

import torch

from earmark.api import requests, results
from earmark.api.checks import check_collection
from earmark.api.errors import StorageError
from earmark.api.requests import Filter, NewRecording
from earmark.index.backend.local import LocalBackend, create_two_stage_batcher
from earmark.index.engine import Engine
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.ingest.ingester import Ingester
from earmark.index.ingest.worker import SerialisedBatch
from earmark.index.matching.lists import prepare_lists, warm_lists
from earmark.index.model.weights import ARCHITECTURE
from earmark.index.runtime.device import select_device
from earmark.index.store import backup, collections, maintenance, recordings
from earmark.index.store.catalogue import Mirror
from earmark.index.store.compaction import Compactor
from earmark.index.store.directory import Store, resolve_local_directory

# By the architecture of its embedding network.
_MODEL_NAME = "earmark-{}"


@dataclass
class _Successor:
    """The index that replaced an `Index`'s directory. All of its collections share this."""

    index: "Index | None" = None
    lock: threading.Lock = field(default_factory=threading.Lock)


def _follow_replacement[**Arguments, Result](
    read: Callable[Concatenate["Index", Arguments], Result],
) -> Callable[Concatenate["Index", Arguments], Result]:
    """Run a read on the latest index in the directory. One call never mixes two indexes' models."""

    @functools.wraps(read)
    def read_latest(
        index: "Index", /, *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Result:
        latest = index._get_latest()
        try:
            return read(latest, *arguments, **keywords)
        except StorageError:
            if (successor := latest._get_latest()) is latest:
                raise
            return read(successor, *arguments, **keywords)

    return read_latest


class Index(Engine):
    """An index directory, which is created if it is missing and `create` allows.

    Any number of processes may read it. The first write locks it for this one, until `close`.
    Until then, reads follow a restore or a reindex of the directory.
    `device` is `auto`, `cpu`, `cuda` or `cuda:N`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        collection: str = requests.DEFAULT_COLLECTION,
        device: str = "auto",
        create: bool = True,
    ) -> None:
        check_collection(collection)
        directory, selected_device = resolve_local_directory(path), select_device(device)
        _register_fork_handler()
        self._store = Store(directory, selected_device, create=create)
        super().__init__(collection, directory, self._store.model_bytes, selected_device)
        self._two_stage = create_two_stage_batcher(self._model_runner)
        prepare_segment = functools.partial(warm_lists, model=self._model_runner.primary_model)
        self._ingester = Ingester(self._store, self._model_runner, prepare_segment)
        prepare = functools.partial(prepare_lists, model=self._model_runner.primary_model)
        self._compactor = Compactor(self._store, prepare)
        self._successor = _Successor()

    _search = _follow_replacement(Engine._search)
    _search_all = _follow_replacement(Engine._search_all)
    _audit = _follow_replacement(Engine._audit)
    _search_collection = _follow_replacement(Engine._search_collection)
    _duplicates = _follow_replacement(Engine._duplicates)
    _monitor = _follow_replacement(Engine._monitor)
    _similar = _follow_replacement(Engine._similar)
    _cluster = _follow_replacement(Engine._cluster)

    def acquire_writer_lock(self) -> None:
        self._store.acquire_writer_lock()
        self._compactor.notify()

    def create_backend(
        self, filter: Filter, *, background: bool = False, allow_partial: bool = False
    ) -> LocalBackend:
        self._store.is_searched |= not background
        searcher = self._background_searcher if background else self._searcher
        snapshot = self._store.get_snapshot(self.collection_name, filter)
        return LocalBackend(snapshot, searcher, self._two_stage)

    def is_superseded(self) -> bool:
        self._store.catalogue.connections.detect_overwrite()
        return self._store.is_writer and self._store.catalogue.connections.is_replaced()

    @_follow_replacement
    def splits_channels(self) -> bool:
        return self._store.read(self.collection_name, lambda _, row: row.split_channels)

    def set_mirror(self, mirror: Mirror) -> None:
        """From now on, acknowledge no write until the mirror has it."""
        self._store.catalogue.mirror = mirror

    def add_analysed_batch(
        self, items: Sequence[NewRecording], batch: SerialisedBatch
    ) -> list[results.AddResult]:
        """Add recordings that were analysed elsewhere."""
        added = self._ingester.add_analysed_batch(self.collection_name, items, batch)
        self._compactor.notify(self.collection_name)
        return added

    @_follow_replacement
    def backup(self, target: str | os.PathLike[str]) -> None:
        """Copy the index, as it is at one moment, to a new directory. Writes may continue."""
        backup.back_up_store(self._store, resolve_local_directory(target))

    @staticmethod
    def restore(
        backup_path: str | os.PathLike[str], path: str | os.PathLike[str], *, replace: bool = False
    ) -> None:
        """Make the directory `path` a verified copy of a backup.

        An index that is already there is discarded only with `replace`, and must have no writer.
        """
        backup.restore_backup(
            resolve_local_directory(backup_path), resolve_local_directory(path), replace=replace
        )

    @_follow_replacement
    def verify(self) -> results.Verification:
        return maintenance.verify_store(self._store)

    @_follow_replacement
    def list_collections(self) -> list[results.Collection]:
        return self._store.list_collections()

    @_follow_replacement
    def stats(self) -> results.Stats:
        count, samples = 0, 0
        for view in self._store.get_snapshot(self.collection_name).views:
            sample_counts = view.track_metadata["samples"][
                view.is_selected & (view.track_metadata["channel"] <= 1)
            ]
            count, samples = count + len(sample_counts), samples + int(sample_counts.sum())
        format_version = self._store.catalogue.read_format_version()
        latest_model = _MODEL_NAME.format(ARCHITECTURE)
        return results.Stats(
            count,
            samples / SAMPLE_RATE,
            self._store.measure_disk_bytes(),
            self.device_name,
            format_version,
            model=_MODEL_NAME.format(format_version),
            better_model=latest_model if format_version < ARCHITECTURE else None,
        )

    def close(self) -> None:
        if self._store.catalogue.connections.is_inherited:
            return  # The threads, workers and locks are the parent process's.
        with self._successor.lock:
            if self._successor.index:
                self._successor.index.close()
            self._close_store()

    def _get_latest(self) -> "Index":
        """Return this index, or the one that replaced its directory while it was only a reader."""
        connections, successor = self._store.catalogue.connections, self._successor
        if self._store.is_writer or connections.is_inherited or not connections.is_replaced():
            return self
        with successor.lock:
            if not successor.index:
                if connections.is_closed:
                    return self
                successor.index = Index(self.path, device=str(self.device), create=False)
                self._close_store()
        return successor.index._get_latest().collection(self.collection_name)

    def _close_store(self) -> None:
        with contextlib.closing(self._store):
            self._ingester.close()
            self._compactor.close()

    def _create_collection(self, split_channels: bool) -> None:
        with self._store.prepare_write(), self._store.catalogue.write() as transaction:
            collections.create_collection(transaction, self.collection_name, split_channels)

    def _delete_collection(self, force: bool) -> None:
        with self._store.prepare_write(), self._store.catalogue.write() as transaction:
            collections.delete_collection(transaction, self.collection_name, force)
        self._store.views.evict_collection(self.collection_name)
        self._compactor.notify(self.collection_name)

    def _add(self, item: NewRecording) -> results.Recording:
        recording = self._ingester.add(self.collection_name, item).unwrap()
        self._compactor.notify(self.collection_name)
        return recording

    def _add_stream(self, items: Iterator[NewRecording]) -> Iterator[results.AddResult]:
        self._store.acquire_writer_lock()
        with self._compactor.bulk_mode():
            for batch in self._ingester.add_stream(self.collection_name, items):
                self._compactor.notify(self.collection_name)
                yield from batch

    @_follow_replacement
    def _get(self, id: str) -> results.Recording:
        return self._store.read(self.collection_name, recordings.get_recording, id)

    def _update(self, update: requests.Update) -> results.Recording:
        recording = self._store.write(self.collection_name, recordings.update_recording, update)
        self._compactor.notify(self.collection_name)
        return recording

    def _delete(self, id: str) -> None:
        if not self._delete_many(Filter(ids=[id])):
            raise recordings.create_not_found_error(id)

    def _delete_many(self, filter: Filter) -> int:
        count = self._store.write(self.collection_name, recordings.delete_recordings, filter)
        self._compactor.notify(self.collection_name)
        return count

    @_follow_replacement
    def _list_page(self, filter: Filter, page_size: int, page_token: str) -> results.RecordingPage:
        return self._store.read(
            self.collection_name, recordings.list_page, filter, page_size, page_token
        )


@functools.cache
def _register_fork_handler() -> None:
    """OpenMP's threads don't survive a fork: a parallel operation in the child would deadlock."""
    os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))
