"""The metadata of a sharded index, and the assignment of recordings to shards."""

import hashlib
import json
import os
import uuid
from typing import NamedTuple

from earmark.api.errors import StorageError
from earmark.index.store.catalogue import FORMAT_VERSION, check_version
from earmark.index.store.directory import SHARDS_FILENAME
from earmark.shards.object_store import ObjectStore

MODEL_FILENAME = "model.npz"


class Layout(NamedTuple):
    """The content of `shards.json`. The field names are stored."""

    shards: int
    id: str
    format: int = FORMAT_VERSION

    def get_shard_index(self, id: str) -> int:
        """Return the index of the shard that stores the recording `id`."""
        digest = hashlib.sha256(id.encode(errors="surrogatepass")).digest()
        return int.from_bytes(digest[:8], "big") % self.shards


def get_instance_name(root: ObjectStore, layout: Layout) -> str:
    """Return a name for the index at `root`. A copy at another location has another name."""
    return hashlib.sha256(os.fsencode(f"{layout.id} {root}")).hexdigest()[:32]


def read_layout(root: ObjectStore) -> Layout | None:
    """Return the layout, or None if there is no sharded index at `root`."""
    if not root.exists(SHARDS_FILENAME):
        return None
    try:
        fields = json.loads(root.read(SHARDS_FILENAME))
        check_version(root, "index format", fields["format"], FORMAT_VERSION)
        return Layout(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{root / SHARDS_FILENAME} is corrupt: {error}") from error


def create_layout(shards: int, format_version: int) -> Layout:
    """Return the layout of a new index, with a random id."""
    return Layout(shards, uuid.uuid4().hex, format_version)


def write_layout(root: ObjectStore, layout: Layout) -> None:
    """Make `root` a sharded index. Call this after writing every other file."""
    root.create(SHARDS_FILENAME, json.dumps(layout._asdict()).encode())


def get_shard_store(root: ObjectStore, shard_index: int) -> ObjectStore:
    """Return the location of one shard's files."""
    return root / f"shard-{shard_index}"
