"""One immutable view of a collection, which a search holds from start to end."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.index.features.columns import (
    CODES_COLUMN,
)
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.runtime.device import to_tensor
from earmark.index.store import timestamps
from earmark.index.store.derived import Derivable
from earmark.index.store.segment import Segment

# What the catalogue says of each slot. `samples` is 0 in a tombstone.
TRACK_METADATA_DTYPE = np.dtype(
    [("samples", "i8"), ("channel", "i1"), ("timed", "?"), ("at", "i8"), ("utc_offset", "i4")]
)


class Track(NamedTuple):
    """One channel of a recording, or their mix. It means the same in every snapshot."""

    id: str
    channel: int | None
    duration_seconds: float
    recorded_at: datetime | None


@dataclass(eq=False)
class View(Derivable):
    """A segment, and which of its slots hold a track that matches the filter, if any."""

    segment: Segment
    generation: int  # Of the last write that changed one of its slots.
    ids: Sequence[str]
    track_metadata: NDArray[np.void]
    is_selected: NDArray[np.bool_]
    period: tuple[datetime | None, datetime | None] = None, None

    def __post_init__(self) -> None:
        super().__init__()

    @functools.cached_property
    def selected_mask(self) -> Tensor:
        """`is_selected` on the device, with shape `(slot_count,)`."""
        return to_tensor(self.is_selected, self.segment.device)

    @functools.cached_property
    def slots(self) -> NDArray[np.intp]:
        """The indices of the selected slots."""
        return np.flatnonzero(self.is_selected)

    @functools.cached_property
    def live_bytes(self) -> int:
        """An estimate of the file's bytes that belong to selected slots."""
        rows = np.diff(self.segment.get_row_starts(CODES_COLUMN))
        return int(self.segment.file.size * rows[self.is_selected].sum() / rows.sum())

    @functools.cached_property
    def sample_bounds(self) -> NDArray[np.int64]:
        """Return `(2, slots)`: the first sample, and the end, of each track's selection."""
        samples = self.track_metadata["samples"] * self.is_selected
        bounds = np.stack([0 * samples, samples])
        for side, time in zip(bounds, self.period, strict=True):
            if time:
                since_start = timestamps.to_microseconds(time) - self.track_metadata["at"]
                side[:] = (since_start // (1_000_000 // SAMPLE_RATE)).clip(0, samples)
        return bounds

    @functools.cached_property
    def selected_sample_count(self) -> int:
        """The total length of the selected audio, in samples."""
        return int(np.diff(self.sample_bounds, axis=0).sum())

    @functools.cached_property
    def is_whole(self) -> bool:
        """Whether every row of the segment is selected."""
        return len(self.slots) == len(self.is_selected) and not any(self.period)

    def compute_row_mask(self, column: str, row_samples: int) -> NDArray[np.bool_]:
        """Tell for each row of a column whether any of its audio is selected."""
        first, count = self._compute_row_runs(row_samples, slice(None))
        runs = np.stack(
            [first, count, np.diff(self.segment.get_row_starts(column)) - first - count], 1
        )
        return np.tile([False, True, False], len(runs)).repeat(runs.ravel())

    def list_selected_rows(
        self, column: str, row_samples: int, slots: NDArray[np.intp]
    ) -> NDArray[np.int64]:
        """List the selected rows of `slots`. A row of `column` has `row_samples` samples."""
        first, count = self._compute_row_runs(row_samples, slots)
        shifts = self.segment.get_row_starts(column)[slots] + first - (count.cumsum() - count)
        rows: NDArray[np.int64] = np.arange(count.sum()) + shifts.repeat(count)
        return rows

    def _compute_row_runs(
        self, row_samples: int, slots: slice | NDArray[np.intp]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        start, end = self.sample_bounds[:, slots]
        first = start // row_samples
        return first, (-(-end // row_samples) - first) * (end > start)

    def get_track(self, slot: int) -> Track:
        """Return the track in a selected slot."""
        samples, channel, timed, at, utc_offset = self.track_metadata[slot].item()
        time = timestamps.from_columns(at, utc_offset) if timed else None
        return Track(self.ids[slot], channel or None, samples / SAMPLE_RATE, time)

    def to_device(self, device: torch.device) -> "View":
        """Return the same view with its tensors on `device`."""
        return self if device == self.segment.device else self.get_derived(_move_view, device)


def _index_slots(view: View) -> dict[tuple[str, int], int]:
    channels = view.track_metadata["channel"].tolist()
    return {(view.ids[slot], channels[slot]): slot for slot in view.slots.tolist()}


def _move_view(view: View, device: torch.device) -> View:
    return dataclasses.replace(view, segment=view.segment.to_device(device))


class Snapshot(Derivable):
    """Indexes its views' slots, and their rows, consecutively. Indices are local to it."""

    def __init__(self, views: Sequence[View]) -> None:
        super().__init__()
        self.views = tuple(views)
        self._track_offsets: list[int] = np.cumsum(
            [0, *(view.segment.slot_count for view in views)]
        ).tolist()
        self.size = self._track_offsets[-1]

    def __iter__(self) -> Iterator[tuple[int, View]]:
        """Yield each view after the track index of its first slot."""
        return zip(self._track_offsets, self.views, strict=False)

    def __hash__(self) -> int:
        return hash(self.views)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self.views == other.views

    def to_device(self, device: torch.device) -> "Snapshot":
        """Return the same snapshot with its tensors on `device`."""
        moved = tuple(view.to_device(device) for view in self.views)
        return self if moved == self.views else Snapshot(moved)

    def locate_track(self, track_index: int) -> tuple[View, int]:
        """Return a track's view, and its slot in that."""
        view_index = bisect.bisect(self._track_offsets, track_index) - 1
        return self.views[view_index], track_index - self._track_offsets[view_index]

    def get_track(self, track_index: int) -> Track:
        """Return the track with that index."""
        view, slot = self.locate_track(track_index)
        return view.get_track(slot)

    def find_track_index(self, track: Track) -> int:
        """Return the track's index, or -1."""
        for first, view in self:
            if (
                slot := view.get_derived(_index_slots).get((track.id, track.channel or 0))
            ) is not None:
                return first + slot
        return -1

    def get_track_starts_tensor(self, column: str) -> Tensor:
        """Return each track's first row, and the end of the last."""
        return self.get_derived(_move_to_device, _compute_track_starts, column)

    def get_view_starts_tensor(self, column: str) -> Tensor:
        """Return each view's first row, and the end of the last."""
        return self.get_derived(_move_to_device, _compute_view_starts, column)

    def get_track_starts(self, column: str) -> NDArray[np.int64]:
        """As `get_track_starts_tensor`, on the host."""
        return self.get_derived(_compute_track_starts, column)

    def get_view_starts(self, column: str) -> NDArray[np.int64]:
        """As `get_view_starts_tensor`, on the host."""
        return self.get_derived(_compute_view_starts, column)

    def gather_rows(
        self, columns: Sequence[str], track_indices: Tensor, first_rows: Tensor, count: int
    ) -> list[Tensor]:
        """Read `count` rows from each of `(n,)` tracks, starting at `(n,)` rows within them.

        `columns` must have the same rows. Returns `(n, count, ...)` for each, and then an
        `(n, count)` mask of the rows that exist.
        A row beyond either end of its track repeats the row at that end.
        """
        starts = self.get_track_starts_tensor(columns[0])
        first, end = starts.unfold(0, 2, 1)[track_indices].T[..., None]
        requested_rows = (
            first + first_rows[:, None] + torch.arange(count, device=track_indices.device)
        )
        rows, track_counts = requested_rows.clamp(first, end - 1), [len(track_indices)]
        exists = rows == requested_rows
        if len(self.views) > 1:
            view_starts = self.get_view_starts_tensor(columns[0])
            view_indices = torch.searchsorted(view_starts, first[:, 0].contiguous(), right=True) - 1
            rows, track_counts = (
                rows - view_starts[view_indices, None],
                view_indices.bincount().tolist(),
            )
        segments = [
            view.segment for view, size in zip(self.views, track_counts, strict=False) if size
        ]
        if len(segments) <= 1:
            (segment,) = segments or [self.views[0].segment]
            values = [segment.take_rows(column, rows.flatten()) for column in columns]
            return [*(torch.unflatten(value, 0, rows.shape) for value in values), exists]
        order = view_indices.argsort()
        segment_rows = torch.split(
            rows[order].flatten(), [size * count for size in track_counts if size]
        )
        values = [
            torch.cat(
                [
                    segment.take_rows(column, indices)
                    for segment, indices in zip(segments, segment_rows, strict=True)
                ]
            )
            for column in columns
        ]
        inverse_order = order.argsort()
        ordered = (
            torch.unflatten(value, 0, rows.shape).index_select(0, inverse_order) for value in values
        )
        return [*ordered, exists]


def _compute_track_starts(snapshot: Snapshot, column: str) -> NDArray[np.int64]:
    first, *rest = (view.segment for view in snapshot.views)
    parts = [first.get_row_starts(column)]
    for segment in rest:
        parts.append(segment.get_row_starts(column)[1:] + parts[-1][-1])
    return np.concatenate(parts) if rest else parts[0]


def _compute_view_starts(snapshot: Snapshot, column: str) -> NDArray[np.int64]:
    return np.cumsum([0, *(len(view.segment.columns[column]) for view in snapshot.views)])


def _move_to_device(
    snapshot: Snapshot, compute: Callable[[Snapshot, str], NDArray[np.int64]], column: str
) -> Tensor:
    return to_tensor(snapshot.get_derived(compute, column), snapshot.views[0].segment.device)
