"""A query's input, for either search method: decoded audio or a stored track."""
