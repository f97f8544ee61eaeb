"""What callers ask for. Each class checks itself, so every interface refuses the same input."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self, get_args

from earmark.api import checks, limits
from earmark.api.audio import Audio, AudioLike, Url, as_audio, format_path, is_url
from earmark.api.errors import InvalidInputError

Method = Literal["auto", "two-stage"]
Features = Literal["broadcast", "timbre", "wavelet"]

# Called with the fraction of a long run that is done. It may raise, to cancel the run.
type Progress = Callable[[float], None]

DEFAULT_COLLECTION = "default"
DEFAULT_METHOD: Method = "auto"
DEFAULT_FEATURES: Features = "broadcast"
DEFAULT_TOP_K = 10
DEFAULT_MIN_CONFIDENCE = 0.5
DEFAULT_MIN_COVERAGE = 0.5
DEFAULT_MIN_PLAYED_COVERAGE = 0.9
DEFAULT_MIN_SHARED_SECONDS = 2.0
DEFAULT_MIN_PLAYED_SECONDS = 4.0

_MAX_SECONDS = limits.MAX_AUDIO_HOURS * 3600


@dataclass(frozen=True)
class NewRecording:
    """A recording to add. `source_version` is any text that the caller defines, such as an ETag.

    With `replace` and `keep_labels`, the replaced recording's labels stay, unless `labels` has
    their keys. They are read in the transaction that replaces it.
    """

    id: str
    audio: Audio
    labels: Mapping[str, str] = field(default_factory=dict)
    replace: bool = False
    source_version: str = ""
    recorded_at: datetime | None = None
    keep_labels: bool = False
    source_location: str = ""

    @classmethod
    def of(
        cls,
        audio: AudioLike,
        *,
        id: str | None = None,
        labels: Mapping[str, str] | None = None,
        recorded_at: datetime | None = None,
        sample_rate: int | None = None,
        replace: bool = False,
        source_version: str = "",
        keep_labels: bool = False,
        source_location: str | None = None,
    ) -> Self:
        """Describe a path, bytes or an array. A path is the default `id` and `source_location`."""
        audio = as_audio(audio, sample_rate)
        location = get_path_id(audio.content) if isinstance(audio.content, Path | Url) else ""
        if id is None and not location:
            raise InvalidInputError("audio that isn't a path needs an id")
        return cls(
            location if id is None else id,
            audio,
            dict(labels or {}),
            replace,
            source_version,
            recorded_at,
            keep_labels,
            location if source_location is None else source_location,
        )

    def check(self) -> None:
        """Refuse bad fields. Called on adding, so that in bulk one invalid item fails alone."""
        checks.check_id(self.id)
        checks.check_text("source_version", self.source_version, limits.MAX_LABEL_BYTES)
        checks.check_text("source_location", self.source_location, limits.MAX_ID_BYTES)
        checks.check_labels(self.labels)
        checks.check_time("recorded_at", self.recorded_at)


@dataclass(frozen=True)
class Update:
    """A change to one recording's metadata. None leaves a field unchanged."""

    id: str
    labels: Mapping[str, str] = field(default_factory=dict)
    remove_labels: Sequence[str] = ()
    recorded_at: datetime | None = None
    remove_recorded_at: bool = False
    new_id: str | None = None
    source_location: str | None = None
    source_version: str | None = None

    def __post_init__(self) -> None:
        checks.check_id(self.id)
        if self.new_id is not None:
            checks.check_id(self.new_id)
        checks.check_text("source_location", self.source_location or "", limits.MAX_ID_BYTES)
        checks.check_text("source_version", self.source_version or "", limits.MAX_LABEL_BYTES)
        checks.check_labels(self.labels)
        checks.check_labels(dict.fromkeys(self.remove_labels, ""))
        if self.recorded_at and self.remove_recorded_at:
            raise InvalidInputError("give either recorded_at or remove_recorded_at, not both")
        checks.check_time("recorded_at", self.recorded_at)


@dataclass(frozen=True)
class Filter:
    """Selects the recordings that meet every condition given. Empty `ids` select none.

    The time range takes recordings with any audio from `since` until just before `until`.
    """

    ids: Sequence[str] | None = None
    id_prefix: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    since: datetime | None = None
    until: datetime | None = None
    channel: int | None = None

    def __post_init__(self) -> None:
        checks.check_not_single("ids", self.ids)
        if self.ids is not None:
            # No recording has the empty id, so this selects none even where no ids mean any id.
            object.__setattr__(self, "ids", tuple(self.ids) or ("",))
        if len(self.ids or ()) > limits.MAX_FILTER_IDS:
            raise InvalidInputError(f"a filter holds at most {limits.MAX_FILTER_IDS} ids")
        for id in *(self.ids or ()), self.id_prefix:
            checks.check_text("an id", id, limits.MAX_ID_BYTES)
        object.__setattr__(self, "labels", dict(self.labels))
        checks.check_labels(self.labels)
        for name in "since", "until":
            checks.check_time(name, time := getattr(self, name))
            # In a local zone, the two instants of a repeated hour compare as equal.
            object.__setattr__(self, name, time and time.astimezone(UTC))
        if self.since and self.until and self.since > self.until:
            raise InvalidInputError(f"since ({self.since}) is after until ({self.until})")
        checks.check_channel(self.channel)

    def check_deletable(self) -> None:
        """Refuse a filter that a delete can't take."""
        if not self:
            raise InvalidInputError("the filter is empty, and would delete every recording")
        if self.channel:
            raise InvalidInputError("one channel can't be deleted: leave it out of the filter")

    def __hash__(self) -> int:
        return hash((self.ids, self.id_prefix, frozenset(self.labels.items()), self.since))

    def __bool__(self) -> bool:
        return any(vars(self).values())


EVERYTHING = Filter()


@dataclass(frozen=True)
class Stored:
    """A recording, or a span of it, as the query. By default, each of its channels."""

    id: str
    collection: str = ""  # By default, the one that is searched.
    start_seconds: float = 0
    end_seconds: float | None = None
    channel: int | None = None

    def __post_init__(self) -> None:
        checks.check_id(self.id)
        checks.check_collection(self.collection or DEFAULT_COLLECTION)
        checks.check_range("start_seconds", self.start_seconds, 0, _MAX_SECONDS)
        if self.end_seconds is not None and not self.end_seconds > self.start_seconds:
            raise InvalidInputError(f"end_seconds ({self.end_seconds}) isn't after start_seconds")
        checks.check_channel(self.channel)


type Query = Audio | Stored


@dataclass(frozen=True)
class SearchOptions:
    top_k: int = DEFAULT_TOP_K
    method: Method = DEFAULT_METHOD
    min_confidence: float = DEFAULT_MIN_CONFIDENCE
    filter: Filter = EVERYTHING
    allow_partial: bool = False

    def __post_init__(self) -> None:
        checks.check_count("top_k", self.top_k, limits.MAX_TOP_K)
        checks.check_choice("method", self.method, get_args(Method))
        checks.check_range("min_confidence", self.min_confidence, 0, 1)


@dataclass(frozen=True)
class SimilarOptions:
    top_k: int = DEFAULT_TOP_K
    filter: Filter = EVERYTHING
    allow_partial: bool = False

    def __post_init__(self) -> None:
        checks.check_count("top_k", self.top_k, limits.MAX_TOP_K)


@dataclass(frozen=True)
class AuditOptions:
    """The options of `Archive.audit`."""

    min_coverage: float = DEFAULT_MIN_PLAYED_COVERAGE
    min_confidence: float = DEFAULT_MIN_CONFIDENCE
    filter: Filter = EVERYTHING
    within_seconds: float | None = None

    def __post_init__(self) -> None:
        checks.check_range("min_coverage", self.min_coverage, 0, 1)
        checks.check_range("min_confidence", self.min_confidence, 0, 1)
        if self.within_seconds is not None:
            checks.check_range("within_seconds", self.within_seconds, 0, _MAX_SECONDS)

    @property
    def requires_single_playback(self) -> bool:
        """Whether coverage is that of the best playback, and not the union of all matches."""
        return True


@dataclass(frozen=True)
class SearchAllOptions(AuditOptions):
    """The options of `Archive.search_all`."""

    min_coverage: float = DEFAULT_MIN_COVERAGE
    lacking: bool = False

    @property
    def requires_single_playback(self) -> bool:
        return self.within_seconds is not None


@dataclass(frozen=True)
class SearchCollectionOptions:
    source: str
    source_filter: Filter = EVERYTHING
    min_confidence: float = DEFAULT_MIN_CONFIDENCE
    filter: Filter = EVERYTHING

    def __post_init__(self) -> None:
        checks.check_collection(self.source)
        checks.check_range("min_confidence", self.min_confidence, 0, 1)


@dataclass(frozen=True)
class DuplicateOptions:
    min_seconds: float = DEFAULT_MIN_SHARED_SECONDS
    min_confidence: float = DEFAULT_MIN_CONFIDENCE
    filter: Filter = EVERYTHING

    def __post_init__(self) -> None:
        checks.check_range("min_seconds", self.min_seconds, 0, _MAX_SECONDS)
        checks.check_range("min_confidence", self.min_confidence, 0, 1)


@dataclass(frozen=True)
class MonitorOptions:
    stream_id: str = ""
    start_time: datetime | None = None
    offset_seconds: float = 0
    last_event_id: str = ""
    finals_only: bool = False
    min_seconds: float = DEFAULT_MIN_PLAYED_SECONDS
    min_confidence: float = DEFAULT_MIN_CONFIDENCE
    filter: Filter = EVERYTHING

    def __post_init__(self) -> None:
        checks.check_text("stream_id", self.stream_id, limits.MAX_ID_BYTES)
        checks.check_text("last_event_id", self.last_event_id, limits.MAX_ID_BYTES + 64)
        checks.check_time("start_time", self.start_time)
        checks.check_range("offset_seconds", self.offset_seconds, 0, 1e10)
        checks.check_range("min_seconds", self.min_seconds, 0, _MAX_SECONDS)
        checks.check_range("min_confidence", self.min_confidence, 0, 1)


@dataclass(frozen=True)
class Scale:
    """How coarse clusters are. `detail` divides the bandwidth, given or taken from the data."""

    bandwidth: float | None = None
    detail: float = 1

    def __post_init__(self) -> None:
        if self.bandwidth is not None and not 0 < self.bandwidth < math.inf:
            raise InvalidInputError(f"bandwidth must be positive and finite, not {self.bandwidth}")
        checks.check_range("detail", self.detail, 1 / limits.MAX_DETAIL, limits.MAX_DETAIL)
        if self.bandwidth is not None:
            checks.check_range("bandwidth / detail", self.bandwidth / self.detail, 1e-300, 1e300)


@dataclass(frozen=True)
class ClusterOptions(Scale):
    features: Features = DEFAULT_FEATURES
    ids: Sequence[str] | None = None  # Unlike a filter's, each must exist.
    segments: bool = False
    points: bool = False
    filter: Filter = EVERYTHING

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_choice("features", self.features, get_args(Features))
        for id in self.ids or ():
            checks.check_id(id)


def ignore_progress(_: float) -> None:
    pass


def get_path_id(path: str | os.PathLike[str] | Url) -> str:
    """Return the id of a file: its absolute, normalised path, with links left as they are."""
    if isinstance(path, Url) or is_url(path):
        return str(path)
    parts = Path(path).absolute().parts
    # What `..` leads to depends on the links before it, so those alone are followed.
    resolved_count = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return format_path(
        Path(os.path.realpath(Path(*parts[:resolved_count])), *parts[resolved_count:])
    )
