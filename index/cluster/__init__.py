"""Grouping recordings by mean-shift."""
