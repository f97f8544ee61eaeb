"""The records that `earmark monitor` prints, logs and posts."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from earmark.api.json_encoding import get_present_fields
from earmark.api.results import Event

if TYPE_CHECKING:  # It imports numpy, which a client that sends a file doesn't need.
    from earmark.clients.monitoring.outages import Outage

type Record = dict[str, Any]


def create_event_record(stream_id: str, event: Event) -> Record:
    """Flatten an event."""
    return {
        "kind": event.kind,
        "stream_id": stream_id,
        "event_id": event.id,
        **get_present_fields(event.match),
        "played_fraction": event.played_fraction,
    }


def create_outage_record(stream_id: str, outage: "Outage") -> Record:
    """Flatten an outage. Its span has the same field names as an event's."""
    return {
        "kind": "outage",
        "stream_id": stream_id,
        "event_id": f"{stream_id}@outage-{outage.start_time:.3f}",
        **outage.interruption._asdict(),
        "query_start_time": datetime.fromtimestamp(outage.start_time, UTC),
        "query_end_time": datetime.fromtimestamp(outage.end_time, UTC),
        "duration_seconds": round(outage.end_time - outage.start_time, 3),
    }


def get_record_span(record: Mapping[str, Any]) -> tuple[datetime, datetime]:
    """Return a station's record's start and end, which are text if it was read from the log."""
    return (
        datetime.fromisoformat(str(record["query_start_time"])),
        datetime.fromisoformat(str(record["query_end_time"])),
    )
