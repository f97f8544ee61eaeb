"""Copies an index that is in use, and restores such a copy."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

from earmark.api.cancellation import raise_if_cancelled
from earmark.api.errors import InvalidInputError, StorageError
from earmark.index.kernels.budget import HOST
from earmark.index.store import catalogue, maintenance, staging, wal_session
from earmark.index.store.catalogue import Catalogue, translate_storage_errors
from earmark.index.store.compaction import merge_segments
from earmark.index.store.directory import (
    RESTORE_STAGING_NAME,
    SEGMENTS_DIRECTORY,
    SHARDS_FILENAME,
    Store,
)
from earmark.index.store.segment import sync_path
from earmark.index.store.writer_lock import WriterLock


def back_up_store(store: Store, target: Path) -> None:
    """Copy the index, as it is at one moment, to the new directory `target`."""
    with maintenance.create_directory_atomically(target, [store.path]) as directory:
        _copy_store(store, directory)


def restore_backup(backup_path: Path, target: Path, *, replace: bool) -> None:
    """Make `target` a verified copy of a backup. An index that is there needs `replace`.

    If this is interrupted, `target` holds either its previous index or the restored one.
    """
    with contextlib.closing(Store(backup_path, HOST, create=False)) as backup:
        if not target.exists():
            back_up_store(backup, target)
            return
        with translate_storage_errors(target):
            _check_restore_target(backup_path, target, replace)
            (writer_lock := WriterLock(target)).acquire()
            try:
                _check_restore_target(backup_path, target, replace)
                with staging.create_staging_directory(target, RESTORE_STAGING_NAME) as directory:
                    _copy_store(backup, directory)
                    staging.restrict_permissions(target, [backup_path, target])
                    install_index(directory, target)
            finally:
                writer_lock.release()


def _copy_store(store: Store, directory: Path) -> None:
    """Fill the empty `directory`, leaving out everything that belongs to deleted recordings."""
    (directory / SEGMENTS_DIRECTORY).mkdir()
    segments = maintenance.copy_catalogue(store, directory / catalogue.FILENAME)
    with contextlib.closing(Store(directory, HOST, create=False)) as copy:
        for segment in segments:
            raise_if_cancelled()
            with copy.catalogue.read() as database:
                query = "SELECT slot FROM tracks WHERE segment = ? ORDER BY slot"
                slots = [slot for (slot,) in database.execute(query, (segment.file.name,))]
                collection = maintenance.get_segment_collection(database, segment.file)
            if len(slots) == segment.slot_count:
                segment.copy_file(copy.segment_directory)
            else:
                segment.verify()
                merge_segments(copy, collection, [(segment, slots)])
        copy.drop_unused_segments()
        with copy.catalogue.connections.write() as database:
            wal_session.clear_session_id(database)
            database.execute("VACUUM")  # Earlier releases left deleted rows in free space.
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    sync_path(directory / catalogue.FILENAME)


def _check_restore_target(backup_path: Path, target: Path, replace: bool) -> None:
    if target.samefile(backup_path):
        raise InvalidInputError(f"{target} is the backup itself")
    if (target / SHARDS_FILENAME).exists():
        raise InvalidInputError(f"{target} is a sharded index: restore to another directory")
    has_segments = any((target / SEGMENTS_DIRECTORY).glob("*.segment"))
    if not replace and (has_segments or (target / catalogue.FILENAME).exists()):
        raise InvalidInputError(
            f"{target} already holds an index: --replace discards it in favour of the backup"
        )


def install_index(source: Path, target: Path) -> None:
    """Make the closed index `source` replace the one in `target`, whose writer lock is held.

    The rename of the catalogue is the commit point: until then, both indexes are intact.
    """
    if wal_session.has_wal_frames(source / catalogue.FILENAME):
        raise StorageError(f"{source} is open in another process")
    (segment_directory := target / SEGMENTS_DIRECTORY).mkdir(exist_ok=True)
    for path in (source / SEGMENTS_DIRECTORY).iterdir():
        partial_path = (segment_directory / path.name).with_suffix(".partial")
        partial_path.unlink(missing_ok=True)
        try:
            partial_path.hardlink_to(path)
        except OSError:  # `segments` is another file system, or one without hard links.
            shutil.copy(path, partial_path)
            sync_path(partial_path)
        # A file that the previous index has under this name has the same content.
        partial_path.replace(segment_directory / path.name)
    sync_path(segment_directory)
    catalogue_path = target / catalogue.FILENAME
    if wal_session.has_wal_frames(catalogue_path):
        # Until the rename, the previous index must be complete without its WAL. It may be corrupt.
        with (
            contextlib.suppress(StorageError, sqlite3.DatabaseError),
            contextlib.closing(Catalogue(target)) as previous,
            previous.connections.write() as database,
        ):
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    wal_session.remove_wal(catalogue_path)
    sync_path(target)
    (source / catalogue.FILENAME).replace(catalogue_path)
    sync_path(target)
    with contextlib.closing(Store(target, HOST, create=False)) as installed:
        installed.remove_orphaned_files()
