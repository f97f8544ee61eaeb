"""The JSON form of results, which the command line and the HTTP API share."""

import dataclasses
import json
from datetime import datetime
from typing import Any


def get_present_fields(result: Any) -> dict[str, Any]:
    """Return a result's fields, without those that are None."""
    return {name: value for name, value in vars(result).items() if value is not None}


def format_time(time: datetime) -> str:
    """Format a time as ISO 8601, to the millisecond."""
    return time.isoformat(timespec="milliseconds" if time.microsecond else "seconds")


def _encode_value(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return get_present_fields(value)
    return format_time(value) if isinstance(value, datetime) else str(value)


_ENCODER = json.JSONEncoder(allow_nan=False, default=_encode_value)


def encode_json(value: object) -> str:
    """Encode a value on one line. Results become objects, and times and errors become text."""
    return _ENCODER.encode(value)
