"""The recordings that a compliance answer must account for, including those it can't check."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from earmark.api.errors import NotFoundError
from earmark.api.recordings import Recordings
from earmark.api.requests import Filter
from earmark.api.results import Recording


class ScopeEntry(NamedTuple):
    recording: Recording
    unchecked: str  # Why the absence of a match proves nothing. Empty if it does.


def iter_scope(archive: Recordings, filter: Filter) -> Iterator[ScopeEntry]:
    """Yield the filter's recordings, and those that it omits only for lack of data.

    These are recordings without the filter's channel, recordings without a time when it has a time
    range, and its ids that aren't in the index. Raise `NotFoundError` if it selects no recording.
    """
    any_channel = dataclasses.replace(filter, channel=None)
    any_time = dataclasses.replace(any_channel, since=None, until=None)
    has_time_range = any_time != any_channel
    ids_in_range = _list_ids(archive, any_channel) if has_time_range else set()
    is_empty = True
    for recording in archive.list(filter=any_time):
        if has_time_range and recording.recorded_at and recording.id not in ids_in_range:
            continue
        is_empty, reason = False, ""
        if has_time_range and not recording.recorded_at:
            reason = "no recorded time"
        elif (filter.channel or 0) > (recording.channels or 1):
            reason = f"no such channel: the recording has {recording.channels or 1}"
        elif recording.damage:
            reason = f"corrupt file: {recording.damage}"
        yield ScopeEntry(recording, reason)
    if is_empty:
        raise NotFoundError(
            f"no recording of the collection {archive.collection_name!r} passes the filter,"
            " so none was checked"
        )
    if filter.ids:
        for id in sorted(set(filter.ids) - _list_ids(archive, Filter(filter.ids))):
            yield ScopeEntry(Recording(id, 0.0), "not in the index")


def _list_ids(archive: Recordings, filter: Filter) -> set[str]:
    return {recording.id for recording in archive.list(filter=filter)}
