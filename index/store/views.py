"""Keeps each collection's snapshot consistent with the catalogue, and applies filters to it."""

import contextlib
import dataclasses
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np
import torch

from earmark.api.errors import StorageError
from earmark.api.requests import Filter
from earmark.index.store import collections, recordings
from earmark.index.store.catalogue import Catalogue
from earmark.index.store.segment import Segment, SegmentFile
from earmark.index.store.snapshot import TRACK_METADATA_DTYPE, Snapshot, View

USED_SEGMENTS_SQL = "EXISTS (SELECT 1 FROM tracks WHERE segment = name)"
_TRACKS = "tracks JOIN recordings ON number = recording"
_METADATA_FIELDS = """samples, channel, recorded_at IS NOT NULL, ifnull(recorded_at, 0),
    ifnull(utc_offset_seconds, 0)"""
_MAX_CACHED_FILTERS, _MAX_CACHED_FILTER_IDS = 16, 1000
# In fewer slots than this, checking each against a filter is faster than any index.
_MAX_SCANNED_SLOTS = 2000


class _CachedCollection(NamedTuple):
    generation: int
    row: collections.CollectionRow
    snapshot: Snapshot  # Of the segments that could be opened.
    errors: list[StorageError]  # One for each of the others.


class SnapshotCache:
    """The latest snapshot of each collection, which keeps its segments open."""

    def __init__(self, catalogue: Catalogue, directory: Path, device: torch.device) -> None:
        self._catalogue, self._directory, self._device = catalogue, directory, device
        self._lock = threading.Lock()
        self._latest: dict[str, _CachedCollection] = {}
        self._registered_segments: dict[str, Segment] = {}

    def get_snapshot(self, name: str, filter: Filter) -> Snapshot:
        """Return a snapshot that holds every write committed so far, by any process."""

        def read_snapshot(database: Connection) -> Snapshot:
            _, collection, snapshot, errors = self._refresh(database, name)
            if errors:
                raise errors[0]
            if filter:
                return self._apply_filter(database, collection, snapshot, filter)
            return snapshot

        return self._catalogue.read_with_files(read_snapshot)

    def list_readable_views(self, name: str) -> Sequence[View]:
        """Return a collection's views, without those whose segment file can't be opened."""
        with self._catalogue.read() as database:
            return self._refresh(database, name).snapshot.views

    def register_segment(self, segment: Segment) -> None:
        """Have the next refresh use this open segment, with its caches."""
        self._registered_segments[segment.file.name] = segment

    def unregister_segment(self, name: str) -> None:
        """Undo `register_segment`."""
        self._registered_segments.pop(name, None)

    def evict_collection(self, collection: str) -> None:
        """Drop a deleted collection's snapshot, which closes its segments."""
        self._latest.pop(collection, None)

    def _refresh(self, database: Connection, name: str) -> _CachedCollection:
        with self._lock:  # The transaction starts in here, so none is older than the cache.
            (generation,) = database.execute("SELECT generation FROM state").fetchone()
            cached = self._latest.get(name)
            cached_views = cached.snapshot.views if cached else ()
            intact_views = [view for view in cached_views if not view.segment.is_modified()]
            if (
                not cached
                or cached.generation != generation
                or cached.errors
                or len(intact_views) < len(cached_views)
            ):
                cached = self._load_collection(database, name, generation, intact_views)
                self._latest[name] = cached
            return cached

    def _load_collection(
        self, database: Connection, name: str, generation: int, open_views: Sequence[View]
    ) -> _CachedCollection:
        collection, views, errors = collections.get_collection(database, name), [], []
        views_by_name = {view.segment.file.name: view for view in open_views}
        query = f"""SELECT name, size, checksum,
            (SELECT ifnull(max(generation), 0) FROM changes WHERE segment = name)
            FROM segments WHERE collection = ? AND {USED_SEGMENTS_SQL} ORDER BY rowid"""
        for *fields, view_generation in database.execute(query, (collection.row_id,)).fetchall():
            file = SegmentFile(*fields)
            try:
                view = views_by_name.get(file.name) or _read_view(
                    database, self._open_segment(file), view_generation
                )
            except (OSError, StorageError) as error:
                errors.append(_create_segment_error(database, file, error))
                continue
            if view.generation != view_generation:
                view = _update_view(database, view, view_generation)
            views.append(view)
        return _CachedCollection(generation, collection, Snapshot(views), errors)

    def _open_segment(self, file: SegmentFile) -> Segment:
        segment = self._registered_segments.pop(file.name, None)
        if segment and not segment.is_modified():
            return segment
        return Segment(self._directory, file, self._device)

    def _apply_filter(
        self,
        database: Connection,
        collection: collections.CollectionRow,
        unfiltered: Snapshot,
        filter: Filter,
    ) -> Snapshot:
        """A view caches its last few filters, since any change to it creates a new view."""
        filtered_views = {}
        for view in unfiltered.views:
            with contextlib.suppress(KeyError):
                view.get_derived(_create_filter_cache).move_to_end(filter)
                filtered_views[view] = view.get_derived(_create_filter_cache)[filter]
        if (
            uncached_views := [view for view in unfiltered.views if view not in filtered_views]
        ) or not unfiltered.views:
            slots = _find_matching_slots(database, collection, uncached_views, filter)
            for view in uncached_views:
                is_selected = np.zeros_like(view.is_selected)
                is_selected[slots[view.segment.file.name]] = True
                filtered_views[view] = dataclasses.replace(
                    view, is_selected=is_selected, period=(filter.since, filter.until)
                )
                if len(filter.ids or ()) > _MAX_CACHED_FILTER_IDS:
                    continue
                with self._lock:
                    (cache := view.get_derived(_create_filter_cache))[filter] = filtered_views[view]
                    if len(cache) > _MAX_CACHED_FILTERS:
                        cache.popitem(last=False)
        return Snapshot(
            [filtered_views[view] for view in unfiltered.views if len(filtered_views[view].slots)]
        )


def list_segment_ids(database: Connection, file: SegmentFile) -> list[str]:
    """Return the ids of the recordings in a segment, sorted."""
    query = f"SELECT DISTINCT id FROM {_TRACKS} WHERE segment = ? ORDER BY id"
    return [id for (id,) in database.execute(query, (file.name,))]


def _create_segment_error(
    database: Connection, file: SegmentFile, cause: Exception
) -> StorageError:
    ids = list_segment_ids(database, file)
    return StorageError(
        f"{cause}. Restore that file, or delete or replace the {len(ids)} recordings"
        f" in it: {', '.join(map(repr, ids[:10]))}{', ...' * (len(ids) > 10)}"
    )


def _create_filter_cache(_: View) -> OrderedDict[Filter, View]:
    return OrderedDict()


def _find_matching_slots(
    database: Connection,
    collection: collections.CollectionRow,
    views: Sequence[View],
    filter: Filter,
) -> dict[str, list[int]]:
    where, values = recordings.build_filter_sql(database, collection, filter)
    # A cross join is evaluated in the order written.
    tables = "recordings CROSS JOIN tracks"
    if sum(view.segment.slot_count for view in views) < _MAX_SCANNED_SLOTS:
        tables = "tracks CROSS JOIN recordings"
        where += f" AND segment IN ({', '.join('?' * len(views))})"
        values += [view.segment.file.name for view in views]
    query = f"""SELECT segment, group_concat(slot) FROM {tables} ON number = recording
        WHERE {where} AND ? IN (0, channel) GROUP BY +segment"""
    rows = database.execute(query, (*values, filter.channel or 0))
    return defaultdict(list, {name: list(map(int, slots.split(","))) for name, slots in rows})


def _read_view(database: Connection, segment: Segment, generation: int) -> View:
    ids, metadata = [""] * segment.slot_count, np.zeros(segment.slot_count, TRACK_METADATA_DTYPE)
    query = f"SELECT slot, id, {_METADATA_FIELDS} FROM {_TRACKS} WHERE segment = ?"
    rows = database.execute(query, (segment.file.name,)).fetchall()
    for row in rows:
        if not 0 <= row[0] < segment.slot_count:
            raise StorageError(f"{segment.path} is corrupt: it has no slot {row[0]}")
        ids[row[0]] = row[1]
    metadata[[row[0] for row in rows]] = [row[2:] for row in rows]
    return View(segment, generation, ids, metadata, metadata["samples"] > 0)


def _update_view(database: Connection, view: View, generation: int) -> View:
    ids, metadata = list(view.ids), view.track_metadata.copy()
    query = f"""SELECT slot, id, {_METADATA_FIELDS} FROM changes INDEXED BY by_generation
        LEFT JOIN tracks USING (segment, slot) LEFT JOIN recordings ON number = recording
        WHERE segment = ? AND generation > ?"""
    for slot, id, *fields in database.execute(query, (view.segment.file.name, view.generation)):
        ids[slot], metadata[slot] = id or "", tuple(fields) if id else 0
    return View(view.segment, generation, ids, metadata, metadata["samples"] > 0)
