"""Verifies an index by its checksums, and reads a consistent copy of one that is in use."""

import contextlib
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from earmark.api.cancellation import raise_if_cancelled
from earmark.api.errors import InvalidInputError, StorageError
from earmark.api.results import Fault, Verification
from earmark.index.kernels.budget import HOST
from earmark.index.store import catalogue, collections, recordings, staging
from earmark.index.store.catalogue import translate_storage_errors
from earmark.index.store.directory import Store
from earmark.index.store.segment import Segment, SegmentFile, sync_path
from earmark.index.store.views import USED_SEGMENTS_SQL, list_segment_ids

_USED_FILES_SQL = f"SELECT name, size, checksum FROM segments WHERE {USED_SEGMENTS_SQL}"


def verify_store(store: Store) -> Verification:
    """Verify the catalogue and every segment, and name the recordings that are corrupt."""
    with store.catalogue.read() as database:
        faults = _find_catalogue_faults(database)
        if any(not fault.ids for fault in faults):
            return Verification(1, faults)
        files = [SegmentFile(*row) for row in database.execute(_USED_FILES_SQL)]
    for file in files:
        raise_if_cancelled()
        try:
            _open_segment(store, file).verify()
        except StorageError as error:
            with store.catalogue.read() as database:
                if ids := list_segment_ids(database, file):  # Otherwise it has just been merged.
                    faults.append(Fault(str(error), get_segment_collection(database, file), ids))
    return Verification(1 + len(files), faults)


@contextlib.contextmanager
def create_directory_atomically(target: Path, sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield a directory to fill, and then rename it to `target`, which must be absent or empty.

    It gets no permission that one of the index directories `sources`, or an existing `target`,
    denies.
    """
    with translate_storage_errors(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InvalidInputError(f"{target} already exists, and isn't an empty directory")
        target = target.resolve()
        if target.is_mount():
            raise InvalidInputError(f"{target} is a mount point: name a directory inside it")
        target.parent.mkdir(parents=True, exist_ok=True)
        with staging.create_staging_directory(target.parent, target.name) as directory:
            yield directory
            staging.restrict_permissions(directory, [*sources, *filter(Path.exists, [target])])
            sync_path(directory)
            directory.rename(target)
        sync_path(target.parent)


def get_segment_collection(database: sqlite3.Connection, file: SegmentFile) -> str:
    """Return the name of the collection that a segment belongs to."""
    query = (
        "SELECT c.name FROM segments s JOIN collections c ON number = collection WHERE s.name = ?"
    )
    return str(database.execute(query, (file.name,)).fetchone()[0])


@contextlib.contextmanager
def open_consistent_copy(store: Store) -> Iterator[tuple[sqlite3.Connection, list[Segment]]]:
    """Yield a verified copy of the catalogue, and its segments."""
    with tempfile.TemporaryDirectory(prefix="earmark-") as directory:
        segments = copy_catalogue(store, path := Path(directory, catalogue.FILENAME))
        with contextlib.closing(sqlite3.connect(path)) as database:
            yield database, segments


def _find_catalogue_faults(database: sqlite3.Connection) -> list[Fault]:
    try:
        reports = [report for (report,) in database.execute("PRAGMA main.integrity_check")]
        if reports == ["ok"]:
            return [
                Fault("rows of the catalogue are corrupt: their checksums are wrong", name, ids)
                for (name,) in database.execute("SELECT name FROM collections")
                if (
                    ids := recordings.find_corrupt_ids(
                        database, collections.get_collection(database, name)
                    )
                )
            ]
    except sqlite3.DatabaseError as error:
        reports = [str(error)]
    return [Fault(f"{catalogue.FILENAME} is corrupt: {'; '.join(reports[:5])}")]


def copy_catalogue(store: Store, path: Path) -> list[Segment]:
    """Copy the catalogue to `path`. Return its segments open, so that no merge affects them."""

    def copy_and_open(database: sqlite3.Connection) -> list[Segment]:
        segments = [
            _open_segment(store, SegmentFile(*row))
            for row in database.execute(_USED_FILES_SQL).fetchall()
        ]
        with translate_storage_errors(path), contextlib.closing(sqlite3.connect(path)) as copy:
            database.backup(copy)
            for fault in _find_catalogue_faults(copy):
                raise StorageError(f"{fault.message}: see `earmark verify`")
        return segments

    return store.catalogue.read_with_files(copy_and_open)


def _open_segment(store: Store, file: SegmentFile) -> Segment:
    with translate_storage_errors(store.segment_directory):
        return Segment(store.segment_directory, file, HOST)
