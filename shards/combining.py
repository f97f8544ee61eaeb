"""Builds a new index, sharded or not, from the recordings of others. It needs no Ray."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from earmark.api import checks, limits
from earmark.api.audio import is_url
from earmark.api.errors import InvalidInputError
from earmark.index import Index
from earmark.index.model.weights import Model, read_default_model
from earmark.index.store import maintenance, transfer
from earmark.index.store.directory import Store, resolve_local_directory
from earmark.shards import layout, published
from earmark.shards.epochs import Claim
from earmark.shards.object_store import ObjectStore

type Location = str | os.PathLike[str]

_CPU = torch.device("cpu")
# Its content is unique, so of several programs that write to one target, only one creates it.
_CREATOR_FILENAME = "creator"


def combine_indexes(
    sources: Sequence[Location], target: Location, *, shards: int | None = None
) -> int:
    """Return the number of recordings. The sources don't change, and a failure leaves no target."""
    model = _load_common_model(sources)
    if shards is not None:
        checks.check_count("shards", shards, limits.MAX_SHARDS)
        # An empty index is created in place, since a shared directory is often a mount point.
        if is_url(target) or not sources:
            return _write_sharded_index(sources, ObjectStore(target), shards, model)
    source_directories = [Path(source) for source in sources if not is_url(source)]
    with maintenance.create_directory_atomically(
        resolve_local_directory(target), source_directories
    ) as directory:
        if shards is None:
            return _write_single_index(sources, directory, model)
        return _write_sharded_index(sources, ObjectStore(directory), shards, model)


def _write_single_index(sources: Sequence[Location], directory: Path, model: bytes) -> int:
    with contextlib.closing(Store(directory, _CPU, create=True, model=model)) as store:
        for source in _iter_source_stores(sources):
            list(transfer.copy_recordings(source, [store], lambda _: 0))
    with Index(directory, device="cpu") as index:
        index.acquire_writer_lock()  # Closing then merges its segments and builds their caches.
        return sum(collection.recordings for collection in index.list_collections())


def _write_sharded_index(
    sources: Sequence[Location], root: ObjectStore, shard_count: int, model: bytes
) -> int:
    new_layout = layout.create_layout(shard_count, Model.from_bytes(model).settings.architecture)
    if root.list_names() or not root.create(_CREATOR_FILENAME, new_layout.id.encode()):
        raise InvalidInputError(f"{root} already exists, and isn't an empty directory")
    try:
        root.create(layout.MODEL_FILENAME, model)
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="earmark-")))
            publishers: dict[Store, published.Publisher] = {}
            for shard_index in range(shard_count):
                store = Store(scratch / str(shard_index), _CPU, create=True, model=model)
                stack.callback(store.close)
                shard_store = layout.get_shard_store(root, shard_index)
                publishers[store] = published.Publisher(shard_store, Claim(new_layout.id, 1))
            for source in _iter_source_stores(sources):
                for store, file in transfer.copy_recordings(
                    source, [*publishers], new_layout.get_shard_index
                ):
                    publishers[store].add_file(store.get_segment_path(file.name))
                    store.remove_files(file.name)
            recording_count = 0
            for store, publisher in publishers.items():
                recording_count += sum(entry.recordings for entry in store.list_collections())
                publisher.publish_directory(store.path)
        layout.write_layout(root, new_layout)
    except BaseException:
        root.remove_all()
        raise
    return recording_count


def _load_common_model(sources: Sequence[Location]) -> bytes:
    models = [_load_model(source) for source in sources] or [read_default_model()]
    for source, model in zip(sources[1:], models[1:], strict=True):
        if difference := Model.from_bytes(models[0]).find_difference(Model.from_bytes(model)):
            raise InvalidInputError(
                f"{sources[0]} and {source} have different feature settings ({difference}), so"
                " their features can't be compared: add the audio of one to the other"
            )
    return models[0]


def _load_model(source: Location) -> bytes:
    if layout.read_layout(root := ObjectStore(source)):
        return root.read(layout.MODEL_FILENAME)
    with _open_store(source) as store:
        return store.model_bytes


def _iter_source_stores(sources: Sequence[Location]) -> Iterator[Store]:
    """Yield each index, or a restored copy of each of its shards, one at a time."""
    for source in sources:
        if not (source_layout := layout.read_layout(root := ObjectStore(source))):
            with _open_store(source) as store:
                yield store
            continue
        for shard_index in range(source_layout.shards):
            with tempfile.TemporaryDirectory(prefix="earmark-") as scratch:
                published.restore_shard(layout.get_shard_store(root, shard_index), Path(scratch))
                with _open_store(scratch) as store:
                    yield store


def _open_store(location: Location) -> contextlib.closing[Store]:
    return contextlib.closing(Store(resolve_local_directory(location), _CPU, create=False))
