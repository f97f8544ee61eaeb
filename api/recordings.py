"""The half of the interface that manages collections and recordings."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Self

from earmark.api import checks, limits
from earmark.api.audio import AudioLike
from earmark.api.errors import PermissionDeniedError
from earmark.api.requests import EVERYTHING, Filter, NewRecording, Update
from earmark.api.results import (
    AddResult,
    Collection,
    Recording,
    RecordingPage,
    Stats,
    Verification,
)


class Recordings(ABC):
    """Works on one collection. Audio is a path, a file's bytes, or an array with `sample_rate`."""

    _permitted_collections: frozenset[str] | None = None

    def __init__(self, collection: str) -> None:
        checks.check_collection(collection)
        self.collection_name = collection

    def collection(self, name: str) -> Self:
        """Return this archive, working on another collection. Closing either closes both."""
        other = copy.copy(self)
        Recordings.__init__(other, name)
        if not self.is_permitted(name):
            raise PermissionDeniedError(f"the token doesn't permit the collection {name!r}")
        return other

    def restrict_collections(self, names: Iterable[str] | None) -> Self:
        """Return this archive, with `collection` limited to `names`."""
        if names is None:
            return self
        other = copy.copy(self)
        other._permitted_collections = frozenset(filter(self.is_permitted, names))
        return other

    def is_permitted(self, name: str) -> bool:
        """Tell whether `restrict_collections` has left this collection accessible."""
        return self._permitted_collections is None or name in self._permitted_collections

    def create_collection(self, name: str, *, split_channels: bool = False) -> Self:
        """Make a collection, unless it is there with this setting, and return `collection(name)`.

        The setting of a collection that is still empty is changed.
        """
        created = self.collection(name)
        created._create_collection(split_channels)
        return created

    def delete_collection(self, name: str, *, force: bool = False) -> None:
        """Delete an empty collection, or with `force` its recordings too."""
        self.collection(name)._delete_collection(force)

    @abstractmethod
    def list_collections(self) -> list[Collection]: ...

    def add(
        self,
        audio: AudioLike,
        *,
        id: str | None = None,
        labels: Mapping[str, str] | None = None,
        recorded_at: datetime | None = None,
        sample_rate: int | None = None,
        replace: bool = False,
        source_version: str = "",
        keep_labels: bool = False,
        source_location: str | None = None,
    ) -> Recording:
        """Index one recording, which is durable and searchable when this returns."""
        item = NewRecording.of(
            audio,
            id=id,
            labels=labels,
            recorded_at=recorded_at,
            sample_rate=sample_rate,
            replace=replace,
            source_version=source_version,
            keep_labels=keep_labels,
            source_location=source_location,
        )
        item.check()
        return self._add(item)

    def add_many(self, items: Iterable[NewRecording | str | os.PathLike[str]]) -> list[AddResult]:
        """Index recordings or paths on every core. One that fails doesn't stop the others."""
        return list(self.add_stream(items))

    def add_stream(
        self, items: Iterable[NewRecording | str | os.PathLike[str]]
    ) -> Iterator[AddResult]:
        """Like `add_many`, but yield each result, in order, as soon as it is durable."""
        checks.check_not_single("items", items)
        return self._add_stream(
            item if isinstance(item, NewRecording) else NewRecording.of(item) for item in items
        )

    def get(self, id: str) -> Recording:
        checks.check_id(id)
        return self._get(id)

    def update(
        self,
        id: str,
        *,
        labels: Mapping[str, str] | None = None,
        remove_labels: Iterable[str] = (),
        recorded_at: datetime | None = None,
        remove_recorded_at: bool = False,
        new_id: str | None = None,
        source_location: str | None = None,
        source_version: str | None = None,
    ) -> Recording:
        """Change labels, the time, the id or the source. What isn't named is unchanged."""
        checks.check_not_single("remove_labels", remove_labels)
        return self._update(
            Update(
                id,
                dict(labels or {}),
                tuple(remove_labels),
                recorded_at,
                remove_recorded_at,
                new_id,
                source_location,
                source_version,
            )
        )

    def delete(self, id: str) -> None:
        checks.check_id(id)
        self._delete(id)

    def delete_many(self, filter: Filter) -> int:
        """Delete, in one step, the recordings that `list` gives for the filter. Count them."""
        filter.check_deletable()
        return self._delete_many(filter)

    def list_page(
        self,
        *,
        filter: Filter = EVERYTHING,
        page_size: int = limits.MAX_PAGE_SIZE,
        page_token: str = "",
    ) -> RecordingPage:
        """Return one page of `list`."""
        page_size = min(page_size, limits.MAX_PAGE_SIZE)
        checks.check_count("page_size", page_size, limits.MAX_PAGE_SIZE)
        return self._list_page(filter, page_size, page_token)

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def verify(self) -> Verification:
        """Check the catalogue, and every file's checksum, in all the collections."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _create_collection(self, split_channels: bool) -> None: ...

    @abstractmethod
    def _delete_collection(self, force: bool) -> None: ...

    @abstractmethod
    def _add(self, item: NewRecording) -> Recording: ...

    @abstractmethod
    def _add_stream(self, items: Iterator[NewRecording]) -> Iterator[AddResult]: ...

    @abstractmethod
    def _get(self, id: str) -> Recording: ...

    @abstractmethod
    def _update(self, update: Update) -> Recording: ...

    @abstractmethod
    def _delete(self, id: str) -> None: ...

    @abstractmethod
    def _delete_many(self, filter: Filter) -> int: ...

    @abstractmethod
    def _list_page(self, filter: Filter, page_size: int, page_token: str) -> RecordingPage: ...

    # Last, because from here on its name shadows the built-in from annotations.
    def list(self, *, filter: Filter = EVERYTHING) -> Iterator[Recording]:
        """Yield the recordings in the order of their ids."""
        page = self.list_page(filter=filter)
        yield from page.recordings
        while page.next_page_token:
            page = self.list_page(filter=filter, page_token=page.next_page_token)
            yield from page.recordings
