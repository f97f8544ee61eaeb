"""Reads a list of stations from CSV or TOML."""

import hashlib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from earmark.api.checks import check_text
from earmark.api.errors import InvalidInputError
from earmark.api.limits import MAX_ID_BYTES
from earmark.clients.csv_input import read_csv_rows, read_text_file

# The first of these columns or keys that a station has is its id.
_ID_KEYS = "id", "stream_id", "station_id", "station", "name"


class Station(NamedTuple):
    """A live stream. Its events' ids start with `id`."""

    id: str
    url: str


def is_http_url(text: str) -> bool:
    """Whether `text` has the scheme http or https."""
    return text.lower().startswith(("http://", "https://"))


def check_http_url(name: str, url: str) -> None:
    """Raise `InvalidInputError` unless `url` is valid. The message omits it: it may be secret."""
    try:
        parts = urlsplit(url)
        is_valid = is_http_url(url) and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InvalidInputError(f"{name} must be a valid http:// or https:// URL")


def create_station(url: str, id: str = "") -> Station:
    """Validate a station. The default `id` is its URL, without credentials or query values."""
    check_http_url("the station's url", url)
    if not id:
        parts = urlsplit(url)
        id = parts.netloc.rpartition("@")[2] + parts.path
        if parts.query:
            id += "-" + hashlib.sha256(parts.query.encode()).hexdigest()[:8]
    check_text("the station's id", id, MAX_ID_BYTES)
    return Station(id, url)


def read_station_list(path: Path) -> list[Station]:
    """Read TOML if the extension is `.toml`, and otherwise CSV. Any invalid entry is an error."""
    stations: dict[str, Station] = {}
    text, location = read_text_file(path), ""
    try:
        read_entries = _read_toml if path.suffix.lower() == ".toml" else _read_csv
        for location, entry in read_entries(text):  # noqa: B007
            station = _convert_entry(entry)
            if stations.setdefault(station.id, station) is not station:
                raise InvalidInputError(f"two stations have the id {station.id!r}")
        if not stations:
            raise InvalidInputError("it lists no stations")
    except (InvalidInputError, tomllib.TOMLDecodeError) as error:
        raise InvalidInputError(f"{str(path)!r}{location}: {error}") from None
    return [*stations.values()]


def _read_csv(text: str) -> Iterator[tuple[str, object]]:
    return ((f", line {line_number}", row) for line_number, row in read_csv_rows(text, "url"))


def _read_toml(text: str) -> Iterator[tuple[str, object]]:
    """Accept `[[stations]]` with an `id`, or `[stations.ID]`."""
    document: dict[str, Any] = tomllib.loads(text)
    entries = document.get("stations", document.get("station"))
    if isinstance(entries, dict):
        entries = [
            {"id": id, **(entry if isinstance(entry, dict) else {"url": entry})}
            for id, entry in entries.items()
        ]
    if not isinstance(entries, list):
        raise InvalidInputError("it has no [[stations]] tables")
    return ((f", station {index}", entry) for index, entry in enumerate(entries, 1))


def _convert_entry(entry: object) -> Station:
    if isinstance(entry, InvalidInputError):
        raise entry
    if not isinstance(entry, Mapping):
        raise InvalidInputError("a station must be a table with an id and a url")
    fields = {key.lower().replace(" ", "_"): str(value).strip() for key, value in entry.items()}
    id = next((fields[key] for key in _ID_KEYS if fields.get(key)), "")
    return create_station(fields.get("url", ""), id)
