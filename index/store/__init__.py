"""The index directory: a SQLite catalogue over immutable segment files."""
