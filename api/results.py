"""The result types. Each class mirrors the gRPC message with the same fields."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from earmark.api.errors import EarmarkError

Kind = Literal["provisional", "final", "retracted"]
AuditStatus = Literal["played", "partial", "missing", "unchecked"]


@dataclass(frozen=True)
class Collection:
    name: str
    split_channels: bool
    recordings: int
    duration_seconds: float


@dataclass(frozen=True)
class Source:
    """The file that a recording was analysed from. The index computes its size and hash."""

    location: str  # A path or a URL, as the caller gave it. It may be empty.
    size_bytes: int
    sha256: str  # In hexadecimal.


@dataclass(frozen=True)
class Recording:
    id: str
    duration_seconds: float
    labels: dict[str, str] = field(default_factory=dict)
    source_version: str = ""
    damage: str = ""  # The decode errors, if only part of the file could be read.
    recorded_at: datetime | None = None
    channels: int | None = None  # Only where they are indexed apart.
    source: Source | None = None  # Not for raw samples, nor if a release without it added this.


@dataclass(frozen=True)
class RecordingPage:
    recordings: list[Recording]
    next_page_token: str = ""


@dataclass(frozen=True)
class AddResult:
    """The outcome for one recording of many: either `recording` or `error` is set."""

    id: str
    recording: Recording | None = None
    error: EarmarkError | None = None

    def unwrap(self) -> Recording:
        """Return the recording, or raise the error."""
        if self.recording is None:
            raise self.error or EarmarkError(f"{self.id!r} wasn't added")
        return self.recording


@dataclass(frozen=True)
class Match:
    """A span of a recording, and the span of the query that it is a copy of."""

    id: str
    start_seconds: float
    end_seconds: float
    query_start_seconds: float
    query_end_seconds: float
    confidence: float
    histogram_similarity: float
    kl_distance: float
    # Counted from 1, and only where channels are indexed apart.
    channel: int | None = None
    query_channel: int | None = None
    # The spans by the clock, where a side has a `recorded_at` or a `start_time`.
    start_time: datetime | None = None
    end_time: datetime | None = None
    query_start_time: datetime | None = None
    query_end_time: datetime | None = None


@dataclass(frozen=True)
class SearchResult:
    matches: list[Match] = field(default_factory=list)  # Best first.
    truncated: bool = False  # Whether `top_k` cut off further matches.
    damage: str = ""  # The decode errors, if only part of the clip could be read.
    error: EarmarkError | None = None  # Only in a batch: why this clip couldn't be searched.
    missing_shards: list[int] = field(default_factory=list)  # Only with `allow_partial`.


@dataclass(frozen=True)
class Finding:
    """A recording, and how much of a clip it holds."""

    id: str
    coverage: float  # The matched fraction of the clip's non-stationary sound.
    matches: list[Match]
    unchecked: str = ""  # Only with `lacking`: why the recording may have the clip after all.


@dataclass(frozen=True)
class AuditRow:
    """Whether one recording played a clip. The last four fields are set if any of it matched."""

    id: str
    status: AuditStatus
    reason: str = ""  # Why the recording is unchecked, or why its match doesn't count.
    labels: dict[str, str] = field(default_factory=dict)
    recorded_at: datetime | None = None
    coverage: float = 0.0
    start_seconds: float | None = None
    start_time: datetime | None = None
    channel: int | None = None
    version: int | None = None  # From 1, in the order of the clips.


@dataclass(frozen=True)
class AuditTotals:
    """The number of rows with each status."""

    played: int = 0
    partial: int = 0
    missing: int = 0
    unchecked: int = 0

    def add_rows(self, rows: Iterable[AuditRow]) -> "AuditTotals":
        """Return these totals plus the counts of `rows`."""
        counts = Counter[str](vars(self))
        counts.update(row.status for row in rows)
        return AuditTotals(**counts)


@dataclass(frozen=True)
class AuditReport:
    """A row for each recording in scope, in the order of the ids."""

    rows: list[AuditRow]
    totals: AuditTotals


@dataclass(frozen=True)
class RecordingMatches:
    """The matches of a recording that was the query."""

    id: str
    matches: list[Match]
    truncated: bool = False


@dataclass(frozen=True)
class Event:
    """A state of an occurrence in a stream. The stream is the query of its `match`."""

    id: str  # The same in each event of one occurrence.
    kind: Kind
    match: Match
    played_fraction: float


@dataclass(frozen=True)
class Neighbour:
    id: str
    similarity: float
    histogram_similarity: float
    kl_distance: float
    channel: int | None = None


@dataclass(frozen=True)
class SimilarResult:
    neighbours: list[Neighbour]  # Most similar first.
    missing_shards: list[int] = field(default_factory=list)  # Only with `allow_partial`.


@dataclass(frozen=True)
class Segment:
    """A span of a recording."""

    id: str
    start_seconds: float
    end_seconds: float
    channel: int | None = None


@dataclass(frozen=True)
class DuplicateGroup:
    """The spans in which the same audio occurs."""

    segments: list[Segment]
    duration_seconds: float  # The median over the segments.


@dataclass(frozen=True)
class Point:
    """A member's coordinates on the first two principal axes."""

    x: float
    y: float


@dataclass(frozen=True)
class Cluster:
    members: list[str]  # Ids. With segments, an id is there once for each of its segments.
    size: int
    duration_seconds: float
    typical: Segment  # The member nearest to the cluster's mean.
    name: str  # Only for the broadcast features.
    singletons: bool  # The last cluster may pool the members that joined no other.
    segments: list[Segment]  # One for each member: a part of a recording, or the whole recording.
    points: list[Point]  # One for each member, if asked for.


@dataclass(frozen=True)
class ClusterResult:
    clusters: list[Cluster]  # Largest first.
    bandwidth: float


@dataclass(frozen=True)
class VectorClusters:
    labels: list[int]  # 0 is the largest cluster.
    centres: list[list[float]]
    bandwidth: float


@dataclass(frozen=True)
class Stats:
    recordings: int
    duration_seconds: float
    disk_bytes: int  # Of all the collections.
    device: str
    format_version: int
    model: str = ""  # The name of the model that the index stores.
    better_model: str | None = None  # That of the release's model, if `reindex` would gain.


@dataclass(frozen=True)
class Fault:
    """Corruption in an index, and the recordings to add again or restore because of it."""

    message: str
    collection: str = ""
    ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verification:
    files: int
    faults: list[Fault]
