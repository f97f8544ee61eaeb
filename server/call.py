"""One authorised call, over either protocol: its view of the index, and what it changed."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from earmark.api import checks, requests, results
from earmark.api.archive import Archive
from earmark.api.errors import InvalidInputError, PermissionDeniedError
from earmark.server.call_slots import SlotHolder
from earmark.server.long_calls import run_to_completion
from earmark.server.metrics import Metrics
from earmark.server.tokens import Token

current_call = ContextVar["Call"]("current_call")


class Call(SlotHolder):
    """Handlers reach the index only through this, so a token's collections always apply."""

    def __init__(self, archive: Archive, metrics: Metrics, cancel: Callable[[], object]) -> None:
        super().__init__(cancel)
        self._archive, self._metrics = archive, metrics
        self.token: Token | None = None
        # For the audit log: the collection that the call named, and the recordings that it changed.
        self.collection_name: str | None = None
        self.changed_count = 0

    def get_collection(self, name: str) -> Archive:
        """Return a collection that the token permits. It can reach no other that it doesn't."""
        name = name or requests.DEFAULT_COLLECTION
        self.set_collection_name(name)
        return self.get_archive().collection(name)

    def set_collection_name(self, name: str) -> None:
        """Record the collection for the audit log. An invalid name, which is any text, is not."""
        with contextlib.suppress(InvalidInputError):
            checks.check_collection(name)
            self.collection_name = name

    def get_archive(self) -> Archive:
        """Return the index, for operations that read no collection."""
        return self._archive.restrict_collections(self.token.collections if self.token else None)

    def create_collection(self, name: str, split_channels: bool) -> None:
        """See `Archive.create_collection`."""
        checks.check_collection(name)
        self.get_collection(name).create_collection(name, split_channels=split_channels)

    def delete_collection(self, name: str, force: bool) -> None:
        """See `Archive.delete_collection`."""
        checks.check_collection(name)
        archive = self.get_collection(name)
        count = sum(entry.recordings for entry in self.list_collections() if entry.name == name)
        archive.delete_collection(name, force=force)
        self.changed_count = count

    def list_collections(self) -> list[results.Collection]:
        """List the collections that the token permits."""
        archive = self.get_archive()
        return [entry for entry in archive.list_collections() if archive.is_permitted(entry.name)]

    def get_stats(self, name: str) -> results.Stats:
        """Return a collection's stats. `disk_bytes` is of all collections, so it may be hidden."""
        stats = self.get_collection(name).stats()
        return dataclasses.replace(stats, disk_bytes=0) if self._is_scoped else stats

    def verify_index(self) -> results.Verification:
        """See `Archive.verify`. It names recordings of every collection."""
        if self._is_scoped:
            raise PermissionDeniedError("verifying the index needs a token for every collection")
        return run_to_completion(lambda _: self._archive.verify())

    def add_recording(self, name: str, item: requests.NewRecording) -> results.Recording:
        """See `Archive.add`."""
        recording = self.get_collection(name).add(**vars(item))
        self._count_added(recording)
        return recording

    def add_recordings(
        self, name: str, items: Iterator[requests.NewRecording]
    ) -> Iterator[results.AddResult]:
        """See `Archive.add_stream`."""
        for result in self.get_collection(name).add_stream(items):
            if result.recording:
                self._count_added(result.recording)
            else:
                self._metrics.failed_adds.inc()
            yield result

    def update_recording(self, name: str, update: requests.Update) -> results.Recording:
        """See `Archive.update`."""
        recording = self.get_collection(name).update(**vars(update))
        self.changed_count = 1
        return recording

    def delete_recording(self, name: str, id: str) -> None:
        """See `Archive.delete`."""
        self.get_collection(name).delete(id)
        self.changed_count = 1

    def delete_recordings(self, name: str, filter: requests.Filter) -> int:
        """See `Archive.delete_many`."""
        self.changed_count = self.get_collection(name).delete_many(filter)
        return self.changed_count

    @property
    def _is_scoped(self) -> bool:
        return self.token is not None and self.token.collections is not None

    def _count_added(self, recording: results.Recording) -> None:
        self.changed_count += 1
        self._metrics.added_seconds.inc(recording.duration_seconds)
