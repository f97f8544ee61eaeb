"""Reads a manifest: CSV or JSON Lines of each recording's path, id, time and labels."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import tzinfo
from pathlib import Path
from typing import Any

from earmark.api.audio import Url, is_url
from earmark.api.checks import check_text
from earmark.api.errors import InvalidInputError
from earmark.api.limits import MAX_ID_BYTES
from earmark.api.requests import get_path_id
from earmark.clients.csv_input import read_csv_rows, read_text_file, split_lines
from earmark.clients.file_discovery import RequestedFile, SkippedFile
from earmark.clients.times import check_time_format, parse_time

# Normalised heading -> field. Any other column is a label.
_FIELDS = {"path": "path", "id": "id", "time": "time", "recordedat": "time", "labels": "labels"}
# Labels that also give the time, if there is no `time` column and they have a time of day.
_TIME_HEADING = re.compile(
    r"(call|recording)?(timestamp|date|datetime|time|start(ed)?(at|time|date)?)|recorded(on|time)?"
)
_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d")

type Row = Mapping[str, Any]  # None is an empty cell, or JSON's null.


def read_manifest(
    path: Path, zone: tzinfo | None, time_format: str | None
) -> Iterator[RequestedFile | SkippedFile]:
    """Yield each row's recording, or its failure. Paths are relative to the manifest's parent."""
    if time_format:
        check_time_format(time_format)
    text, directory = read_text_file(path), path.absolute().parent
    is_json = text.lstrip().startswith(("{", "["))
    line_numbers: dict[str, int] = {}  # By id.
    for line_number, row in _read_json_rows(text) if is_json else _read_table(text, directory):
        try:
            if isinstance(row, InvalidInputError):
                raise row
            request = _parse_row(row, directory, zone, time_format)
            if line_numbers.setdefault(request.id, line_number) != line_number:
                raise InvalidInputError(f"{request.id!r} is on line {line_numbers[request.id]} too")
            yield request
        except InvalidInputError as error:
            yield SkippedFile(f"{get_path_id(path)}:{line_number}", "failed", str(error))


def _read_table(text: str, directory: Path) -> Iterator[tuple[int, Row | InvalidInputError]]:
    def is_file(name: str) -> bool:
        return os.path.isfile(directory / name)  # noqa: PTH113 - it raises no OSError.

    for line_number, row in read_csv_rows(text, "path", is_file):
        if isinstance(row, InvalidInputError):
            yield line_number, row
        else:
            _map_fields(row)  # A conflict in the header fails the whole manifest.
            yield line_number, {heading: cell or None for heading, cell in row.items()}


def _read_json_rows(text: str) -> Iterator[tuple[int, Row | InvalidInputError]]:
    for line_number, line in enumerate(split_lines(text), 1):
        if line.strip():
            try:
                yield line_number, _parse_json_object(line)
            except InvalidInputError as error:
                yield line_number, error


def _parse_json_object(text: str) -> dict[str, Any]:
    try:  # Numbers keep their spelling: 1.10 and 1.1 are two ids.
        value = json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"this isn't one JSON object on one line: {error}") from None
    if not isinstance(value, dict):
        raise InvalidInputError("this isn't one JSON object on one line")
    return value


def _normalise_heading(heading: str) -> str:
    """Remove case, and the separators between words."""
    return re.sub(r"(?<=[a-z])[\s_./-]{1,3}(?=[a-z])", "", heading.lower())


def _map_fields(headings: Iterable[str]) -> dict[str, str]:
    """Return the heading of each field that has one."""
    field_headings: dict[str, str] = {}
    for heading in headings:
        field = _FIELDS.get(_normalise_heading(heading))
        if field and field_headings.setdefault(field, heading) != heading:
            raise InvalidInputError(f"there are two columns for {field!r}")
    return field_headings


def _parse_row(
    row: Row, directory: Path, zone: tzinfo | None, time_format: str | None
) -> RequestedFile:
    field_headings = _map_fields(row)
    fields = {field: row[heading] for field, heading in field_headings.items()}
    columns = _convert_to_text({key: row[key] for key in row if key not in field_headings.values()})
    labels = columns | _convert_to_text(_parse_labels(fields.pop("labels", None) or {}))
    fields = _convert_to_text(fields)
    if not (location := fields.get("path")) or "\0" in location:
        raise InvalidInputError("the path is missing")
    check_text("the path", location, MAX_ID_BYTES)
    heading, time_text = _find_time(field_headings.get("time"), fields.get("time"), columns)
    try:
        time = parse_time(time_text, zone, time_format) if time_text else None
    except InvalidInputError as error:
        raise InvalidInputError(
            f"column {heading!r}: {error} (see --time-zone and --time-format)"
        ) from None
    file = Url(location) if is_url(location) else directory / location
    return RequestedFile(
        file,
        fields.get("id") or get_path_id(file),
        {key: value for key, value in labels.items() if value is not None},
        time,
        remove_labels=frozenset(key for key, value in labels.items() if value is None),
        remove_recorded_at="time" in fields and not time,
    )


def _find_time(
    heading: str | None, text: str | None, columns: Mapping[str, str | None]
) -> tuple[str | None, str | None]:
    """Return the heading and the text of a row's time, joined to its `date` if that is apart."""
    candidates = {
        key: value
        for key, value in columns.items()
        if value and _TIME_HEADING.fullmatch(_normalise_heading(key))
    }
    dates = [value for key, value in candidates.items() if key.lower().endswith("date")]
    if heading is None:
        times = {
            key: value
            for key, value in candidates.items()
            if _TIME_OF_DAY.search(value) and (dates or not _TIME_OF_DAY.match(value))
        }
        if len(times) > 1:
            raise InvalidInputError(f"columns {list(times)} all hold times: head one `recorded_at`")
        heading, text = next(iter(times.items()), (None, None))
    if text and len(dates) == 1 and re.fullmatch(r"\d{1,2}:\d\d[^/]*", text):
        return heading, f"{dates[0]} {text}"
    return heading, text


def _parse_labels(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and value.startswith("{"):
        return _parse_json_object(value)
    items = value.split(";") if isinstance(value, str) else [""]
    pairs = [item.partition("=") for item in items if item.strip()]
    if not isinstance(value, str) or not all(separator for _, separator, _ in pairs):
        raise InvalidInputError("labels must be a JSON object or KEY=VALUE;KEY=VALUE")
    return {key.strip(): text.strip() for key, _, text in pairs}


def _convert_to_text(values: Row) -> dict[str, str | None]:
    for key, value in values.items():
        if isinstance(value, list | dict):
            raise InvalidInputError(f"{key!r} must be text, not a list or an object")
    return {
        key: value if isinstance(value, str | None) else json.dumps(value)
        for key, value in values.items()
    }
