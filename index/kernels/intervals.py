"""Arithmetic on `(start, end)` intervals, in any one unit."""

type Interval = tuple[float, float]


def measure_overlap(first: Interval, second: Interval) -> float:
    """Return the length of the intersection. If there is none, return minus the distance."""
    return min(first[1], second[1]) - max(first[0], second[0])


def measure_covered_fraction(interval: Interval, cover: Interval) -> float:
    """Return the fraction of `interval` that lies inside `cover`: 0 if `interval` is empty."""
    overlap = measure_overlap(interval, cover)
    return overlap / (interval[1] - interval[0]) if overlap > 0 else 0.0
