"""Parses clock times. An ambiguous or incomplete time is an error."""

import re
import warnings
from datetime import UTC, datetime, tzinfo

from earmark.api.checks import check_time
from earmark.api.errors import InvalidInputError

# `fromisoformat` takes any character as the separator, so it would misread epoch milliseconds.
_ISO_DATE = re.compile(r"\d{4}-?(\d\d-?\d\d|W\d\d(-?\d)?)($|[Tt _])")
_UTC_NAME = re.compile(r"(?<![a-z])(UTC|GMT|Z)(?![a-z]|[+-]\d)", re.IGNORECASE)
_ZONE_ABBREVIATION = re.compile(r"\b(?!SAT\b|OCT\b|SEPT\b)([A-Z]{2,4}T|MSK)\b")
_SAMPLE_TIME = datetime(2033, 11, 22, 15, tzinfo=UTC)


def check_time_format(time_format: str) -> None:
    """Raise `InvalidInputError` unless the `strptime` format determines the date and the hour."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of a day without a year.
            parsed = datetime.strptime(_SAMPLE_TIME.strftime(time_format), time_format)
    except (ValueError, re.error) as error:
        raise InvalidInputError(f"the time format {time_format!r} is invalid: {error}") from None
    if parsed.date() != _SAMPLE_TIME.date():
        raise InvalidInputError(
            f"the time format {time_format!r} must have a year, a month and a day"
            " (a `date` column is read before the time, with a space between them)"
        )
    if parsed.hour not in (0, _SAMPLE_TIME.hour):
        raise InvalidInputError(f"the time format {time_format!r} has %I without %p")


def parse_time(text: str, zone: tzinfo | None = None, time_format: str | None = None) -> datetime:
    """Parse ISO 8601, or a checked `strptime` format. `zone` applies if `text` has none."""
    try:
        time = datetime.strptime(text, time_format) if time_format else _parse_iso(text)
    except ValueError:
        expected = time_format or "ISO 8601, like 2026-03-01T09:30:00+01:00"
        raise InvalidInputError(f"the time {text!r} isn't {expected}") from None
    if time.tzinfo is None:
        # `strptime` discards the name of a zone, whether it matches %Z or literal text.
        time = _localise_time(time, UTC if _UTC_NAME.search(text) else zone, text)
    check_time("the time", time)
    return time


def _parse_iso(text: str) -> datetime:
    if not _ISO_DATE.match(text):
        raise ValueError(text)
    return datetime.fromisoformat(re.sub(r" ?(UTC|GMT)$", "", text))


def _localise_time(time: datetime, zone: tzinfo | None, text: str) -> datetime:
    if zone is None:
        raise InvalidInputError(f"the time {text!r} has no zone, such as Z or +01:00")
    time = time.replace(tzinfo=zone)
    if time.utcoffset() != time.replace(fold=1).utcoffset():
        raise InvalidInputError(f"clocks in {zone} change at {text!r}: write its UTC offset")
    abbreviation = _ZONE_ABBREVIATION.search(text)
    if abbreviation and abbreviation[0] != time.tzname() and not _UTC_NAME.search(text):
        raise InvalidInputError(f"the time {text!r} isn't in the zone {zone}: write its UTC offset")
    return time
