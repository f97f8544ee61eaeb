"""A shard: an ordinary index on a node's disk, restored from its published files."""

import contextlib
import functools
import logging
import pickle
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

import filelock

from earmark.api.cancellation import cancellation_scope
from earmark.api.errors import EarmarkError, StorageError, UnavailableError
from earmark.index import Index
from earmark.index.runtime import device
from earmark.index.store.directory import SEGMENTS_DIRECTORY
from earmark.shards import published, serialisation
from earmark.shards.epochs import Claim, SupersededError
from earmark.shards.object_store import ObjectStore

logger = logging.getLogger(__name__)

# Shorter than the lease, so that a busy shard's calls never wait for a renewal.
POLL_SECONDS = 2.0
# An idle shard lets its lease expire, and renews it only to notice that it was superseded.
IDLE_RENEWAL_SECONDS = 60.0
_MAX_CANCELLED_CALLS = 256


class StartingError(UnavailableError):
    """The shard is being placed or restored."""

    def __init__(self, message: str = "it is starting") -> None:
        super().__init__(message)


class Shard:
    """Runs in a Ray actor. While it is being restored, calls fail at once with `StartingError`.

    `owner_id` identifies the program that started it. It runs on a GPU if `gpu_memory_fraction`,
    the part of one that its features may occupy, is not 0.
    """

    def __init__(
        self, location: str, name: str, owner_id: str, claim: Claim, gpu_memory_fraction: float
    ) -> None:
        self._location, self._name, self._owner_id, self._claim = location, name, owner_id, claim
        self._device_name = "auto" if gpu_memory_fraction else "cpu"
        device.reserved_fraction = gpu_memory_fraction
        self._index: Index | None = None
        self._failure: EarmarkError | None = None
        self._is_active = False  # Whether a call has arrived since the last poll.
        self._cancelled_call_ids = deque[int](maxlen=_MAX_CANCELLED_CALLS)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_until_closed, daemon=True)
        self._thread.start()

    def call(self, call_id: int, *request_chunks: bytes) -> bytes:
        """Run a pickled `function(index)`, given in chunks. Return a pickled `(result, error)`."""
        function: Callable[[Index], object] = pickle.loads(b"".join(request_chunks))
        try:
            if not (index := self._index):
                raise UnavailableError(str(self._failure or StartingError()))
            self._check_lease()
            with cancellation_scope(lambda: call_id not in self._cancelled_call_ids):
                return serialisation.dumps((function(index), None))
        except EarmarkError as error:
            return serialisation.dumps((None, error))

    def cancel_call(self, call_id: int) -> None:
        """Make a call raise at its next cancellation check, even if it has not started yet."""
        self._cancelled_call_ids.append(call_id)

    def get_health_error(self, wait: bool) -> EarmarkError | None:
        """Return why it isn't ready. With `wait`, this is a long poll that fails if it dies."""
        self._closing.wait(POLL_SECONDS * wait)
        return None if self._index else self._failure or StartingError()

    def close(self, caller_id: str) -> bool:
        """Stop, if the caller is the program that started it. Tell whether it is."""
        if is_owner := caller_id == self._owner_id:
            self._closing.set()
            self._thread.join()
        return is_owner

    def _check_lease(self) -> None:
        self._is_active = True
        try:
            self._publisher.lease.renew_if_expired()
        except StorageError as error:
            raise UnavailableError(f"it may be stale: {error}") from error

    @functools.cached_property
    def _publisher(self) -> published.Publisher:
        return published.Publisher(ObjectStore(self._location), self._claim)

    def _run_until_closed(self) -> None:
        while not self._closing.is_set():
            try:
                self._serve_index(self._publisher)
            except SupersededError as error:
                self._index, self._failure = None, error
                return
            except Exception as error:
                logger.exception("the shard can't start")
                self._index, self._failure = None, StorageError(str(error))
                self._closing.wait(POLL_SECONDS)

    def _serve_index(self, publisher: published.Publisher) -> None:
        prefix = f"earmark-{self._name}-"
        with (
            tempfile.TemporaryDirectory(prefix=prefix) as scratch,
            filelock.FileLock(Path(scratch, "shard.lock")),
        ):
            directory = Path(scratch, "index")
            _reuse_abandoned_directory(directory, prefix)
            published.restore_shard(ObjectStore(self._location), directory)
            publisher.publish_directory(directory)
            with Index(directory, device=self._device_name, create=False) as index:
                index.set_mirror(publisher)
                index.acquire_writer_lock()
                index.warm_up()
                publisher.lease.wait_for_predecessor()
                self._index, self._failure = index, None
                while not self._closing.wait(POLL_SECONDS):
                    with contextlib.suppress(StorageError):  # Calls report an unreachable store.
                        self._run_maintenance(index, publisher)
                self._index = None
            if publisher.has_deleted_rows:
                publisher.publish_directory(directory)

    def _run_maintenance(self, index: Index, publisher: published.Publisher) -> None:
        was_active, self._is_active = self._is_active, False
        if was_active or publisher.lease.age_seconds > IDLE_RENEWAL_SECONDS:
            publisher.lease.renew()
        if publisher.is_new_epoch_due:
            with index._store.catalogue.write():  # An empty transaction begins the epoch.
                pass
        publisher.remove_garbage()


def _reuse_abandoned_directory(directory: Path, prefix: str) -> None:
    """Move the index that a dead process left on this node to `directory`, and remove any other."""
    scratch = directory.parent
    for lock_path in scratch.parent.glob(f"{prefix}*/shard.lock"):
        abandoned = lock_path.parent
        with contextlib.suppress(OSError):  # It is in use, or was just removed.
            if abandoned == scratch or abandoned.lstat().st_uid != scratch.stat().st_uid:
                continue
            with filelock.FileLock(lock_path, blocking=False):
                abandoned_index = abandoned / directory.name
                if not directory.exists() and (abandoned_index / SEGMENTS_DIRECTORY).is_dir():
                    abandoned_index.rename(directory)
                shutil.rmtree(abandoned)
