"""Merges small segments and erases the features of deleted recordings, in the background."""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from earmark.api.errors import EarmarkError, NotFoundError, StorageError
from earmark.index.features.columns import CODES_COLUMN
from earmark.index.runtime.threads import lower_thread_priority
from earmark.index.store.directory import Store
from earmark.index.store.segment import Segment, SegmentWriter
from earmark.index.store.snapshot import View

logger = logging.getLogger(__name__)

MAX_SEGMENT_BYTES = 512 << 20
MAX_SEGMENT_RECORDINGS = 50_000
# A segment is rewritten this long after a delete, so that one rewrite serves many deletes.
ERASURE_DELAY_SECONDS = 300
_MIN_MERGE_COUNT = 4
# In a bulk add that nobody searches, waiting for many saves rewriting recordings again and again.
_MIN_BULK_MERGE_COUNT = 128
_SIZE_RATIO = 3
_MAX_DEAD_FRACTION = 0.25


class Compactor:
    """Compacts `store`. `prepare_segment` builds a segment's caches before searches can see it."""

    def __init__(self, store: Store, prepare_segment: Callable[[Segment], None]) -> None:
        self._store, self._prepare_segment = store, prepare_segment
        self._thread = ThreadPoolExecutor(1, "earmark-compaction", lower_thread_priority)
        self._lock = threading.Lock()
        self._is_closed = self._has_listed_collections = False
        self._changed_collections: set[str | None] = set()
        # Those that may hold the features of deleted recordings.
        self._unerased_collections: set[str] = set()
        self._erasure_timer: threading.Timer | None = None
        self._bulk_adds: set[object] = set()
        self._corrupt_segments = weakref.WeakSet[Segment]()

    def notify(self, collection: str | None = None) -> None:
        """Schedule a pass over a collection that was written, or over all of them.

        The first pass always covers them all: a killed writer may have left work undone.
        """
        with self._lock:
            if not self._changed_collections and not self._is_closed:
                self._thread.submit(self._compact_changed_collections)
            self._changed_collections.add(collection)

    @contextlib.contextmanager
    def bulk_mode(self) -> Iterator[None]:
        """Postpone most merges until a bulk add ends, unless the index is being searched."""
        self._bulk_adds.add(token := object())
        try:
            yield
        finally:
            self._bulk_adds.remove(token)
            self.notify()

    def close(self) -> None:
        """Finish the scheduled passes, and erase the features of every deleted recording."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            if self._erasure_timer:
                self._erasure_timer.cancel()
        self._thread.shutdown()
        self._erase_deleted_features()

    def _compact_changed_collections(self) -> None:
        with self._lock:
            changed, self._changed_collections = self._changed_collections, set()
        names = set(filter(None, changed))
        if None in changed or not self._has_listed_collections:
            with _log_errors():
                names.update(self._store.list_collection_names())
                self._has_listed_collections = True
        self._compact_collections(names, erase=False)

    def _erase_deleted_features(self) -> None:
        with self._lock:
            self._erasure_timer = None
        self._compact_collections(set(self._unerased_collections), erase=True)

    def _compact_collections(self, names: set[str], *, erase: bool) -> None:
        """After a failure a collection counts as unerased, so the timer retries it."""
        self._unerased_collections |= names
        with _log_errors():
            if names:
                self._store.drop_unused_segments()
            for name in names:
                with _log_errors():
                    self._compact_collection(name, erase)
        with self._lock:
            if self._unerased_collections and not (self._erasure_timer or self._is_closed):
                self._erasure_timer = threading.Timer(ERASURE_DELAY_SECONDS, self._submit_erasure)
                self._erasure_timer.daemon = True
                self._erasure_timer.start()

    def _compact_collection(self, name: str, erase: bool) -> None:
        try:
            views = self._merge_until_compact(name, erase)
        except NotFoundError:
            self._store.views.evict_collection(name)
            views = []
        if all(view.is_whole for view in views):
            self._unerased_collections.remove(name)
        if not self._is_bulk_only():
            for view in views:
                with self._exclude_if_corrupt(view.segment):
                    self._prepare_segment(view.segment)

    def _submit_erasure(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._thread.submit(self._erase_deleted_features)

    def _merge_until_compact(self, name: str, erase: bool) -> list[View]:
        """Return the collection's usable views afterwards."""
        views = self._list_usable_views(name)
        # Fixed at the start: under continuous deletes, this pass must still end.
        segments_to_erase = {view.segment for view in views if erase and not view.is_whole}
        while True:
            min_count = _MIN_BULK_MERGE_COUNT if self._is_bulk_only() else _MIN_MERGE_COUNT
            selected_views = (
                plan_compaction(views, min_count)
                or [view for view in views if view.segment in segments_to_erase][:1]
            )
            if not selected_views:
                return views
            for view in selected_views:  # Corruption must not be copied under a new checksum.
                with self._exclude_if_corrupt(view.segment):
                    view.segment.verify()
            if not any(view.segment in self._corrupt_segments for view in selected_views):
                sources = [(view.segment, view.slots.tolist()) for view in selected_views]
                merge_segments(self._store, name, sources, self._prepare_segment)
            views = self._list_usable_views(name)

    def _is_bulk_only(self) -> bool:
        return bool(self._bulk_adds) and not self._store.is_searched

    def _list_usable_views(self, name: str) -> list[View]:
        usable_views = []
        for view in self._store.views.list_readable_views(name):
            if view.segment not in self._corrupt_segments:
                with self._exclude_if_corrupt(view.segment):
                    view.segment.get_row_starts(CODES_COLUMN)  # Planning reads these.
                    usable_views.append(view)
        return usable_views

    @contextlib.contextmanager
    def _exclude_if_corrupt(self, segment: Segment) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            logger.error("%s", error)
            self._corrupt_segments.add(segment)


def merge_segments(
    store: Store,
    collection: str,
    sources: Iterable[tuple[Segment, Iterable[int]]],
    prepare_segment: Callable[[Segment], object] = id,
) -> None:
    """Move the given slots of some segments into one new segment, and drop those left unused."""
    moved_slots = []
    with contextlib.closing(SegmentWriter(store.segment_directory)) as writer:
        for segment, slots in sources:
            for slot in slots:
                writer.add([segment.get_track_columns(slot)])
                moved_slots.append((segment.file.name, slot))
        file = writer.finish()
    try:
        prepare_segment(merged := Segment(store.segment_directory, file, store.device))
        store.commit_merge(collection, merged, moved_slots)
    except BaseException as error:
        store.discard_segment(file, error)
        raise
    store.drop_unused_segments()


@contextlib.contextmanager
def _log_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_unexpected = not isinstance(error, EarmarkError | OSError)
        logger.error("compaction failed, and will be retried: %s", error, exc_info=is_unexpected)


def plan_compaction(views: Sequence[View], min_merge_count: int) -> Sequence[View]:
    """Choose segments to rewrite as one: several of similar sizes, or one with much dead space."""
    group: list[View] = []
    group_bytes = track_count = 0
    for view in sorted(views, key=lambda view: view.live_bytes):
        is_full = (
            group_bytes + view.live_bytes > MAX_SEGMENT_BYTES
            or track_count + len(view.slots) > MAX_SEGMENT_RECORDINGS
        )
        if is_full or view.live_bytes > _SIZE_RATIO * group_bytes:
            if len(group) >= min_merge_count:
                break
            group, group_bytes, track_count = [], 0, 0
        group.append(view)
        group_bytes, track_count = group_bytes + view.live_bytes, track_count + len(view.slots)
    if len(group) >= min_merge_count:
        return group
    min_live_fraction = 1 - _MAX_DEAD_FRACTION
    for view in views:
        if view.live_bytes < min_live_fraction * view.segment.file.size:
            return [view]
    return []
