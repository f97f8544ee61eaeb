"""Clock times as the catalogue stores them: microseconds since 1970, and the zone's offset."""

from datetime import UTC, datetime, timedelta, timezone

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def to_microseconds(time: datetime) -> int:
    """Convert an aware `time` to microseconds since 1970, in UTC."""
    return (time - _EPOCH) // _MICROSECOND


def to_columns(time: datetime | None) -> tuple[int | None, int | None]:
    """Return the values of the columns `recorded_at` and `utc_offset_seconds`."""
    if time is None:
        return None, None
    return to_microseconds(time), (time.utcoffset() or timedelta()) // timedelta(seconds=1)


def from_columns(microseconds: int | None, utc_offset_seconds: int | None) -> datetime | None:
    """Invert `to_columns`."""
    if microseconds is None:
        return None
    zone = timezone(timedelta(seconds=utc_offset_seconds or 0))
    return (_EPOCH + microseconds * _MICROSECOND).astimezone(zone)


def add_seconds(time: datetime | None, seconds: float) -> datetime | None:
    """Add elapsed `seconds`. The UTC offset stays fixed across a daylight saving transition."""
    fixed_offset_time = time and from_columns(*to_columns(time))
    return fixed_offset_time and fixed_offset_time + timedelta(seconds=round(seconds, 3))
