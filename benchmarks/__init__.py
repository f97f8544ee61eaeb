"""Measures Earmark on the evaluation corpus: `python -m benchmarks CORPUS [PART...]`."""
