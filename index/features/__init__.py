"""Extracts the features that the index stores, and those of queries, from samples."""
