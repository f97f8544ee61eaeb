"""Checks of single values. Each names the value and what is wrong with it."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from numbers import Integral, Real

from earmark.api import limits
from earmark.api.errors import InvalidInputError

_EARLIEST, _LATEST = datetime(1000, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


def check_id(id: str) -> None:
    """Require a non-empty id within the size limit."""
    check_text("the id", id, limits.MAX_ID_BYTES)
    if not id:
        raise InvalidInputError("the id is empty")


def check_text(name: str, text: str, max_bytes: int) -> None:
    """Require Unicode text of at most `max_bytes` in UTF-8."""
    try:
        size = len(text.encode())
    except (AttributeError, UnicodeError):
        raise InvalidInputError(f"{name} must be Unicode text, not {text!r:.80}") from None
    if size > max_bytes:
        raise InvalidInputError(f"{name} is {size} bytes long, and the limit is {max_bytes}")


def check_collection(name: str) -> None:
    """Require a valid collection name."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise InvalidInputError(
            "a collection's name is up to 63 ASCII letters, digits, dots, dashes and underscores,"
            f" and starts with a letter or a digit, unlike {name!r:.80}"
        )


def check_labels(labels: Mapping[str, str]) -> None:
    """Require text labels within the count and size limits."""
    if len(labels) > limits.MAX_LABELS:
        raise InvalidInputError(f"at most {limits.MAX_LABELS} labels, not {len(labels)}")
    for key, value in labels.items():
        check_text("a label's key", key, limits.MAX_LABEL_BYTES)
        check_text(f"label {key!r}", value, limits.MAX_LABEL_BYTES)


def parse_labels(pairs: Sequence[str]) -> dict[str, str]:
    """Parse labels that are written as KEY=VALUE."""
    if invalid := [pair for pair in pairs if "=" not in pair]:
        raise InvalidInputError(f"{invalid[0]!r} isn't KEY=VALUE")
    labels = dict(pair.split("=", 1) for pair in pairs)
    if len(labels) < len(set(pairs)):
        raise InvalidInputError("a label's key has two values")
    return labels


def check_time(name: str, time: datetime | None) -> None:
    """Require None, or a time with a zone."""
    if time is None:
        return
    if not isinstance(time, datetime) or time.utcoffset() is None:
        raise InvalidInputError(f"{name} must be a datetime with a time zone, not {time!r:.80}")
    if not _EARLIEST <= time < _LATEST:
        raise InvalidInputError(f"{name} must be in the years 1000 to 8999, not {time}")


def check_count(name: str, count: object, maximum: int) -> None:
    """Require an integer from 1 to `maximum`."""
    if not isinstance(count, Integral) or not 1 <= int(count) <= maximum:
        raise InvalidInputError(f"{name} must be a whole number from 1 to {maximum}, not {count!r}")


def check_channel(channel: int | None) -> None:
    """Require None, or a channel number from 1."""
    if channel is not None:
        check_count("channel", channel, limits.MAX_CHANNELS)


def check_range(name: str, value: object, minimum: float, maximum: float) -> None:
    """Require a real number from `minimum` to `maximum`."""
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise InvalidInputError(f"{name} must be {minimum:g} to {maximum:g}, not {value!r}")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    """Require one of `choices`."""
    if value not in choices:
        raise InvalidInputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_not_single(name: str, items: object) -> None:
    """Refuse a string or a path where a collection of items is expected."""
    if isinstance(items, str | bytes | os.PathLike):
        raise InvalidInputError(f"{name} must be a list or other iterable, not one item")
