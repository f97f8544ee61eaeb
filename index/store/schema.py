"""The catalogue's tables, as a sequence of migrations."""

from sqlite3 import Connection

from earmark.api.requests import DEFAULT_COLLECTION

# A track is one channel of a recording, or their mix (channel 0). A slot that no track names is
# a tombstone. `changes` tells a snapshot which slots to read again, and since which write.
# `labels` only indexes the JSON in `recordings`. Times are microseconds since 1970, in UTC.
_VERSION_1 = (
    "CREATE TABLE model (content BLOB NOT NULL)",
    "CREATE TABLE state (generation INTEGER NOT NULL)",
    "INSERT INTO state VALUES (0)",
    """CREATE TABLE collections (
        number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE,
        split_channels INTEGER NOT NULL)""",
    """CREATE TABLE segments (
        name TEXT PRIMARY KEY, size INTEGER NOT NULL, checksum INTEGER NOT NULL,
        collection INTEGER NOT NULL)""",
    """CREATE TABLE recordings (
        number INTEGER PRIMARY KEY,
        collection INTEGER NOT NULL REFERENCES collections ON DELETE CASCADE,
        id TEXT NOT NULL, samples INTEGER NOT NULL, labels TEXT NOT NULL,
        source_version TEXT NOT NULL, damage TEXT NOT NULL,
        recorded_at INTEGER, utc_offset_seconds INTEGER, channels INTEGER NOT NULL,
        checksum INTEGER NOT NULL, UNIQUE (collection, id))""",
    "CREATE INDEX by_time ON recordings (recorded_at) WHERE recorded_at IS NOT NULL",
    """CREATE TABLE labels (
        recording INTEGER NOT NULL REFERENCES recordings ON DELETE CASCADE,
        key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (recording, key)) WITHOUT ROWID""",
    "CREATE INDEX by_label ON labels (key, value)",
    """CREATE TABLE tracks (
        segment TEXT NOT NULL REFERENCES segments, slot INTEGER NOT NULL,
        recording INTEGER NOT NULL REFERENCES recordings ON DELETE CASCADE,
        channel INTEGER NOT NULL, PRIMARY KEY (segment, slot)) WITHOUT ROWID""",
    "CREATE INDEX by_recording ON tracks (recording)",
    """CREATE TABLE changes (
        segment TEXT NOT NULL REFERENCES segments ON DELETE CASCADE, slot INTEGER NOT NULL,
        generation INTEGER NOT NULL, PRIMARY KEY (segment, slot)) WITHOUT ROWID""",
    "CREATE INDEX by_generation ON changes (segment, generation)",
    """CREATE TRIGGER deleted AFTER DELETE ON tracks BEGIN
        INSERT INTO changes SELECT old.segment, old.slot, generation FROM state WHERE true
        ON CONFLICT (segment, slot) DO UPDATE SET generation = excluded.generation; END""",
    """CREATE TRIGGER updated AFTER UPDATE ON recordings BEGIN
        INSERT INTO changes SELECT segment, slot, generation FROM tracks, state
        WHERE recording = new.number
        ON CONFLICT (segment, slot) DO UPDATE SET generation = excluded.generation; END""",
    f"INSERT INTO collections VALUES (1, '{DEFAULT_COLLECTION}', 0)",
)
_VERSION_2 = (
    "ALTER TABLE state ADD COLUMN schema_version INTEGER",
    """CREATE TABLE sources (
        recording INTEGER PRIMARY KEY REFERENCES recordings ON DELETE CASCADE,
        location TEXT NOT NULL, size_bytes INTEGER NOT NULL, sha256 TEXT NOT NULL,
        checksum INTEGER NOT NULL)""",
)
_MIGRATIONS = _VERSION_1, _VERSION_2

SCHEMA_VERSION = len(_MIGRATIONS)


def read_schema_version(database: Connection) -> int:
    """Return the schema version of an existing catalogue. Version 1 does not store its number."""
    _, *stored_version = database.execute("SELECT * FROM state").fetchone()
    return int(stored_version[0]) if stored_version else 1


def migrate_schema(database: Connection, from_version: int) -> None:
    """Upgrade to `SCHEMA_VERSION`, in the caller's transaction. An empty file has version 0."""
    if from_version < SCHEMA_VERSION:
        for migration in _MIGRATIONS[from_version:]:
            for statement in migration:
                database.execute(statement)
        database.execute("UPDATE state SET schema_version = ?", (SCHEMA_VERSION,))
