"""The catalogue's collections. Each function runs inside the caller's transaction."""

from sqlite3 import Connection
from typing import NamedTuple

from earmark.api.errors import AlreadyExistsError, InvalidInputError, NotFoundError
from earmark.api.requests import DEFAULT_COLLECTION
from earmark.api.results import Collection
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.store.operations import DeleteCollection, InsertCollection, Transaction


class CollectionRow(NamedTuple):
    """A row of the `collections` table."""

    row_id: int  # Never reused, so a write can't reach a later collection with the same name.
    split_channels: bool


def get_collection(database: Connection, name: str) -> CollectionRow:
    """Return the collection called `name`, or raise `NotFoundError`."""
    query = "SELECT number, split_channels FROM collections WHERE name = ?"
    if row := database.execute(query, (name,)).fetchone():
        return CollectionRow(row[0], bool(row[1]))
    raise NotFoundError(f"there is no collection named {name!r}")


def list_collections(database: Connection) -> list[Collection]:
    """Return every collection with its totals, ordered by name."""
    query = """SELECT name, split_channels, count(id), total(samples)
        FROM collections c LEFT JOIN recordings ON collection = c.number
        GROUP BY name ORDER BY name"""
    return [
        Collection(name, bool(split), count, samples / SAMPLE_RATE)
        for name, split, count, samples in database.execute(query)
    ]


def create_collection(transaction: Transaction, name: str, split_channels: bool) -> None:
    """Create the collection if it is missing, or change `split_channels` if it is empty."""
    try:
        existing = get_collection(transaction.database, name)
    except NotFoundError:
        pass
    else:
        if existing.split_channels == split_channels:
            return
        if _has_recordings(transaction.database, existing):
            check_change(name, existing.split_channels, split_channels)
        transaction.apply(DeleteCollection(name))
    transaction.apply(InsertCollection(name, split_channels))


def delete_collection(transaction: Transaction, name: str, force: bool) -> None:
    """Delete a collection and its recordings. The default collection is recreated empty."""
    if _has_recordings(transaction.database, get_collection(transaction.database, name)):
        check_removal(name, force)
    transaction.apply(DeleteCollection(name), erases_data=True)
    if name == DEFAULT_COLLECTION:
        transaction.apply(InsertCollection(name, False))


def check_change(name: str, split_channels: bool, requested: bool) -> None:
    """Refuse to change `split_channels` of a non-empty collection."""
    if split_channels != requested:
        layout = "apart" if split_channels else "mixed"
        raise AlreadyExistsError(f"the collection {name!r} already holds channels {layout}")


def check_removal(name: str, force: bool) -> None:
    """Refuse to delete a non-empty collection without `force`."""
    if not force:
        raise InvalidInputError(f"the collection {name!r} holds recordings: deleting takes `force`")


def _has_recordings(database: Connection, collection: CollectionRow) -> bool:
    query = "SELECT 1 FROM recordings WHERE collection = ? LIMIT 1"
    return bool(database.execute(query, (collection.row_id,)).fetchone())
