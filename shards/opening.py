"""Opens an index for work on Ray."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from earmark.api.errors import InvalidInputError, StorageError
from earmark.api.requests import DEFAULT_COLLECTION
from earmark.index.engine import Engine
from earmark.index.store import catalogue
from earmark.index.store.directory import resolve_local_directory
from earmark.shards import runtime
from earmark.shards.combining import combine_indexes
from earmark.shards.layout import Layout, get_instance_name, read_layout
from earmark.shards.object_store import ObjectStore

_RETRY_TIMEOUT_SECONDS = 600


@contextlib.contextmanager
def open_on_ray(
    location: str | Path,
    address: str,
    *,
    shards: int | None = None,
    collection: str = DEFAULT_COLLECTION,
    device: str = "auto",
    serving: bool = False,
) -> Iterator[Engine]:
    """Open the sharded index at `location`, or create one with `shards` shards.

    Without `shards` and `serving`, any other `location` is an ordinary index directory to add to.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise InvalidInputError(f"on Ray, device must be auto, cpu or cuda, not {device!r}")
    runtime.import_ray(address)  # Fail before anything is created.
    from earmark.shards.building import RayIndex
    from earmark.shards.sharded import ShardedIndex

    root = ObjectStore(location)
    layout = read_layout(root)
    if (shards is not None or serving) and not layout:
        _check_creatable(root, shards)
        combine_indexes([], location, shards=shards)
        layout = read_layout(root)
    elif layout and shards not in (None, layout.shards):
        raise InvalidInputError(
            f"{root} has {layout.shards} shards, not {shards}: see `earmark reshard`"
        )
    with contextlib.ExitStack() as stack:
        if layout and address == runtime.LOCAL:
            stack.enter_context(_acquire_machine_lock(root, layout))
        stack.enter_context(runtime.connect_to_ray(address))
        if layout:
            index: Engine = ShardedIndex(
                root,
                layout,
                collection=collection,
                device=device,
                retry_timeout_seconds=0 if serving else _RETRY_TIMEOUT_SECONDS,
            )
        else:
            index = RayIndex(
                resolve_local_directory(location), collection=collection, device=device
            )
        yield stack.enter_context(index)


def _acquire_machine_lock(
    root: ObjectStore, layout: Layout
) -> contextlib.AbstractContextManager[object]:
    """Each `local` is a separate cluster, so a second would take the shards from the first."""
    path = Path(tempfile.gettempdir(), f"earmark-{get_instance_name(root, layout)}.lock")
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise StorageError(
            f"{root} is open in another process on this machine: write through that process"
            " (--server), or stop it"
        ) from None


def _check_creatable(root: ObjectStore, shards: int | None) -> None:
    if root.exists(catalogue.FILENAME):
        raise InvalidInputError(f"{root} isn't sharded: `earmark reshard` makes a copy that is")
    if shards is None:
        raise InvalidInputError(f"there is no sharded index at {root}: --shards N makes one")
