"""Adding recordings: analyse a batch into a segment file, then commit it."""
