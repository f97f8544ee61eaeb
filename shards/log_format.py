"""The entries of a shard's log: one transaction each, as gzipped JSON.

Version 2 is `{"version": 2, "operations": [{"type": NAME, FIELD: VALUE, ...}, ...]}`, with the
fields of the classes in `index/store/operations.py`. Version 1 is a list of SQL statements.
"""

import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection

from earmark.index.store import operations
from earmark.index.store.catalogue import check_version
from earmark.index.store.operations import Operation

LOG_VERSION = 2
OPERATION_TYPES: dict[str, type[Operation]] = {
    "insert_collection": operations.InsertCollection,
    "delete_collection": operations.DeleteCollection,
    "insert_segment": operations.InsertSegment,
    "move_tracks": operations.MoveTracks,
    "delete_segments": operations.DeleteSegments,
    "insert_recording": operations.InsertRecording,
    "update_recording": operations.UpdateRecording,
    "rename_recording": operations.RenameRecording,
    "delete_recordings": operations.DeleteRecordings,
}
_TYPE_NAMES = {operation_type: name for name, operation_type in OPERATION_TYPES.items()}


@dataclass(frozen=True)
class _Version1Statement:
    """A statement of a version 1 log. It uses the tables of schema 1, which schema 2 retains.

    It is only replayed: the shard then begins a new epoch, whose log has the current version.
    """

    sql: str
    parameter_rows: Sequence[Sequence[object]]

    def execute(self, database: Connection) -> None:
        database.execute("CREATE TEMP TABLE IF NOT EXISTS wanted (id TEXT)")  # A filter's ids.
        rows = (
            [bytes.fromhex(value["hex"]) if isinstance(value, dict) else value for value in row]
            for row in self.parameter_rows
        )
        database.executemany(self.sql, rows)


def encode_entry(entry_operations: Sequence[Operation]) -> bytes:
    """Serialise the operations of one transaction."""
    objects = [
        {"type": _TYPE_NAMES[type(operation)], **vars(operation)} for operation in entry_operations
    ]
    text = json.dumps({"version": LOG_VERSION, "operations": objects})
    return gzip.compress(text.encode(), compresslevel=1)


def decode_entry(content: bytes, location: object) -> list[Operation]:
    """Parse an entry of any version. `location` names it in the error for a newer version."""
    entry = json.loads(gzip.decompress(content))
    if isinstance(entry, list):
        return [_Version1Statement(*statement) for statement in entry]
    check_version(location, "log version", entry["version"], LOG_VERSION)
    return [OPERATION_TYPES[fields.pop("type")](**fields) for fields in entry["operations"]]
