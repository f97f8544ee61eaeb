"""Decides which process is a shard's writer.

A writer begins epoch N by creating the marker `epochs/N`, which only one can do. It is the writer
for as long as `epochs/N+1` is absent. A marker also has its writer's `Claim`, so that Ray can
restart a superseded shard without that shard taking the files back.
"""

import json
import math
import threading
import time
import uuid
from typing import NamedTuple

from earmark.api.errors import StorageError, UnavailableError
from earmark.shards.object_store import ObjectStore

LEASE_SECONDS = 2.5


class SupersededError(UnavailableError):
    """Another writer has taken over the shard."""

    @classmethod
    def of(cls, shard_store: ObjectStore) -> "SupersededError":
        """Return the error for the shard whose files are in `shard_store`."""
        return cls(f"another writer has taken over {shard_store}: restart to take it back")


class Claim(NamedTuple):
    """The right of a Ray cluster to write a shard. Each takeover increments `term`."""

    cluster_id: str
    term: int


def create_claim(shard_store: ObjectStore, cluster_id: str) -> Claim:
    """Return the cluster's current claim, or one that supersedes another cluster's."""
    _, latest = _read_latest_marker(shard_store)
    return latest if latest.cluster_id == cluster_id else Claim(cluster_id, latest.term + 1)


class Lease:
    """Construction begins an epoch, or raises `SupersededError` if `claim` is out of date."""

    def __init__(self, shard_store: ObjectStore, claim: Claim) -> None:
        self._shard_store, self._renewal_lock = shard_store, threading.Lock()
        self._marker = json.dumps({**claim._asdict(), "writer_id": uuid.uuid4().hex}).encode()
        self._renewed_at = -math.inf
        while True:
            latest_epoch, latest = _read_latest_marker(shard_store)
            if latest != claim and latest.term >= claim.term:
                raise SupersededError.of(shard_store)
            self.epoch = latest_epoch + 1
            if shard_store.create(f"epochs/{self.epoch}", self._marker):
                break
        self._acquired_at = time.monotonic()
        # The writer of epoch 0 built the shard, and answered no reads.
        self._has_predecessor = self.epoch > 1

    @property
    def age_seconds(self) -> float:
        """The time since this writer last saw that it has no successor."""
        return time.monotonic() - self._renewed_at

    def renew(self) -> None:
        """Raise `SupersededError` if another writer has begun the next epoch."""
        start_time = time.monotonic()
        if self._shard_store.read_if_exists(f"epochs/{self.epoch + 1}") not in (None, self._marker):
            raise SupersededError.of(self._shard_store)
        self._renewed_at = start_time

    def renew_if_expired(self) -> None:
        """Ensure, before a read, that no successor can have written yet."""
        if self.age_seconds > LEASE_SECONDS:
            with self._renewal_lock:  # Concurrent reads share one request.
                if self.age_seconds > LEASE_SECONDS:
                    self.renew()

    def begin_next_epoch(self) -> None:
        """Increment `epoch`, or raise `SupersededError`."""
        if not self._shard_store.create(f"epochs/{self.epoch + 1}", self._marker):
            raise SupersededError.of(self._shard_store)
        self.epoch += 1

    def wait_for_predecessor(self) -> None:
        """Sleep until the previous writer's lease has expired."""
        if self._has_predecessor:
            time.sleep(max(0, self._acquired_at + LEASE_SECONDS - time.monotonic()))


def _read_latest_marker(shard_store: ObjectStore) -> tuple[int, Claim]:
    """Return the latest epoch (-1 if there is none), and its writer's claim."""
    epochs = shard_store / "epochs"
    epoch = max(epochs.list_numbers(), default=-1)
    content = epochs.read(str(epoch)) if epoch >= 0 else b""
    if not content.startswith(b"{"):  # With log version 1, a marker was only its writer's id.
        return epoch, Claim("", 0)
    try:
        fields = json.loads(content)
        return epoch, Claim(fields["cluster_id"], int(fields["term"]))
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{epochs / str(epoch)} is corrupt: {error!r}") from error
