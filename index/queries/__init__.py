"""The queries, each written against the backend protocol."""
