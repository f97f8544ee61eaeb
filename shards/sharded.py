"""An index whose recordings are spread over shards, each in a Ray actor."""

import contextlib
import dataclasses
import functools
import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from earmark.api import requests, results
from earmark.api.errors import EarmarkError, NotFoundError, UnavailableError
from earmark.api.requests import Filter, NewRecording
from earmark.api.results import AddResult
from earmark.index import Index
from earmark.index.engine import Engine
from earmark.index.runtime.device import select_device
from earmark.index.store import collections, recordings
from earmark.shards.actors import ShardActors, unwrap_results
from earmark.shards.backend import ShardedBackend, select_target_shards
from earmark.shards.building import Builder, ShardBatches
from earmark.shards.calls import bind_arguments
from earmark.shards.layout import MODEL_FILENAME, Layout
from earmark.shards.object_store import ObjectStore
from earmark.shards.renaming import rename_across_shards

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class ShardedIndex(Engine):
    """The index at `root`. A replacing add waits `retry_timeout_seconds` for a failed shard."""

    def __init__(
        self,
        root: ObjectStore,
        layout: Layout,
        *,
        collection: str,
        device: str,
        retry_timeout_seconds: float,
    ) -> None:
        model, self._retry_timeout_seconds = root.read(MODEL_FILENAME), retry_timeout_seconds
        self._shard_indices = range(layout.shards)
        self._down_since: dict[int, float] = {}
        with contextlib.ExitStack() as stack:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="earmark-")))
            self._actors = ShardActors(root, layout, device)
            stack.callback(self._actors.close)
            # Queries are analysed on this process's CPU, since Ray gives the GPUs to the shards.
            super().__init__(collection, path, model, select_device("cpu"))
            gpu_fraction = self._actors.gpu_plan.task_fraction
            self._builder = Builder(model, gpu_fraction, layout.get_shard_index)
            self._actors.wait_until_ready()
            self.device_name = self.collection(requests.DEFAULT_COLLECTION).stats().device
            self._resources = stack.pop_all()

    def acquire_writer_lock(self) -> None:
        """Do nothing: each shard is already the writer of its files."""

    def is_superseded(self) -> bool:
        return self._actors.is_superseded

    def create_backend(
        self, filter: Filter, *, background: bool = False, allow_partial: bool = False
    ) -> ShardedBackend:
        searcher = self._background_searcher if background else self._searcher
        return ShardedBackend(
            self._actors, self.collection_name, filter, searcher, background, allow_partial
        )

    def splits_channels(self) -> bool:
        """Ask every shard, so that any one that is up suffices."""
        return self._call_shards(self._shard_indices, Index.splits_channels, UnavailableError)[0]

    def list_collections(self) -> list[results.Collection]:
        parts_by_name = defaultdict(list)
        for part in chain(*self._call_shards(self._shard_indices, Index.list_collections)):
            parts_by_name[part.name].append(part)
        return [_sum_totals(parts_by_name[name]) for name in sorted(parts_by_name)]

    def stats(self) -> results.Stats:
        shard_stats = self._call_shards(self._shard_indices, Index.stats)
        devices = ", ".join(sorted({stats.device for stats in shard_stats}))
        return dataclasses.replace(
            _sum_totals(shard_stats),
            disk_bytes=sum(stats.disk_bytes for stats in shard_stats),
            device=f"{len(shard_stats)} shards on {devices}",
        )

    def verify(self) -> results.Verification:
        reports = self._call_shards(self._shard_indices, Index.verify)
        faults = [fault for report in reports for fault in report.faults]
        return results.Verification(sum(report.files for report in reports), faults)

    def close(self) -> None:
        self._resources.close()

    def _create_collection(self, split_channels: bool) -> None:
        if existing := self._find_non_empty_collection():
            collections.check_change(existing.name, existing.split_channels, split_channels)
        operation = bind_arguments(Index._create_collection, split_channels)
        self._call_shards(self._shard_indices, operation)

    def _delete_collection(self, force: bool) -> None:
        """Shards that have already deleted it are ignored, so a failed call can be repeated."""
        if existing := self._find_non_empty_collection():
            collections.check_removal(existing.name, force)
        operation = bind_arguments(Index._delete_collection, force)
        self._call_shards(self._shard_indices, operation, NotFoundError)

    def _add(self, item: NewRecording) -> results.Recording:
        (result,) = self._add_stream(iter([item]))
        return result.unwrap()

    def _add_stream(self, items: Iterator[NewRecording]) -> Iterator[AddResult]:
        return self._builder.add_stream(self, items, self._commit_batches)

    def _get(self, id: str) -> results.Recording:
        return self._call_shard_of(id, bind_arguments(Index.get, id))

    def _update(self, update: requests.Update) -> results.Recording:
        get_shard_index = self._actors.layout.get_shard_index
        if get_shard_index(update.new_id or update.id) != get_shard_index(update.id):
            return rename_across_shards(self._call_shard_of, update)
        return self._call_shard_of(update.id, bind_arguments(Index._update, update))

    def _delete(self, id: str) -> None:
        self._call_shard_of(id, bind_arguments(Index.delete, id))

    def _delete_many(self, filter: Filter) -> int:
        operation = bind_arguments(Index.delete_many, filter)
        return sum(self._call_shards(select_target_shards(self._actors, filter), operation))

    def _list_page(self, filter: Filter, page_size: int, page_token: str) -> results.RecordingPage:
        shard_indices = select_target_shards(self._actors, filter)
        # Ids are spread evenly, so twice a shard's part of the limit nearly always fills the page.
        max_bytes = 2 * recordings.MAX_PAGE_BYTES // max(2, len(shard_indices))
        operation = bind_arguments(_list_shard_page, filter, page_size, page_token, max_bytes)
        return recordings.merge_pages(self._call_shards(shard_indices, operation), page_size)

    def _commit_batches(self, batches: ShardBatches) -> dict[int, list[AddResult]]:
        committed: dict[int, list[AddResult]] = {}
        while batches:
            calls = {
                index: self._bind_collection(bind_arguments(Index.add_analysed_batch, *batch))
                for index, batch in batches.items()
            }
            for shard_index, response in self._actors.call_each(calls).items():
                items, _ = batches[shard_index]
                if isinstance(response, NotFoundError):
                    raise response
                if not isinstance(response, EarmarkError):
                    committed[shard_index] = response
                    self._down_since.pop(shard_index, None)
                elif not self._may_retry(shard_index, items, response):
                    committed[shard_index] = [AddResult(item.id, error=response) for item in items]
            if batches := {index: batches[index] for index in batches.keys() - committed.keys()}:
                time.sleep(_RETRY_SECONDS)
        return committed

    def _may_retry(
        self, shard_index: int, items: Sequence[NewRecording], error: EarmarkError
    ) -> bool:
        """The shard may have died after it committed, so only a replacement is safe to repeat."""
        if not (self._retry_timeout_seconds and isinstance(error, UnavailableError)):
            return False
        if shard_index not in self._down_since:
            logger.warning("waiting: %s", error)
        down_seconds = time.monotonic() - self._down_since.setdefault(shard_index, time.monotonic())
        may_recover = down_seconds < self._retry_timeout_seconds and not self.is_superseded()
        return may_recover and all(item.replace for item in items)

    def _find_non_empty_collection(self) -> results.Collection | None:
        """Return the collection if any shard has recordings in it: then no shard may change it."""
        for collection in self.list_collections():
            if collection.name == self.collection_name and collection.recordings:
                return collection
        return None

    def _bind_collection[Result](
        self, operation: Callable[[Index], Result]
    ) -> Callable[[Index], Result]:
        return functools.partial(_run_on_collection, self.collection_name, operation)

    def _call_shards[Result](
        self,
        shard_indices: Iterable[int],
        operation: Callable[[Index], Result],
        ignored_error: type[EarmarkError] | None = None,
    ) -> list[Result]:
        responses = self._actors.call(shard_indices, self._bind_collection(operation))
        return unwrap_results(responses, ignored_error)

    def _call_shard_of[Result](self, id: str, operation: Callable[[Index], Result]) -> Result:
        return self._call_shards([self._actors.layout.get_shard_index(id)], operation)[0]


def _run_on_collection[Result](
    collection: str, operation: Callable[[Index], Result], index: Index
) -> Result:
    return operation(index.collection(collection))


def _list_shard_page(
    index: Index, filter: Filter, page_size: int, page_token: str, max_bytes: int
) -> results.RecordingPage:
    return index._store.read(
        index.collection_name, recordings.list_page, filter, page_size, page_token, max_bytes
    )


def _sum_totals[Totals: (results.Collection, results.Stats)](parts: Sequence[Totals]) -> Totals:
    return dataclasses.replace(
        parts[0],
        recordings=sum(part.recordings for part in parts),
        duration_seconds=sum(part.duration_seconds for part in parts),
    )
