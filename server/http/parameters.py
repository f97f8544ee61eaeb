"""Query parameters and JSON bodies. They have the names of the command line's options.

Only their types are checked here: `earmark.api` checks the values, as it does for gRPC.
"""

from datetime import datetime
from typing import Annotated, Any, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from earmark.api import checks, limits, requests
from earmark.api.audio import PcmEncoding, PcmFormat
from earmark.api.errors import InvalidInputError
from earmark.api.requests import Filter, Stored


def _parse_time(value: object) -> object:
    if not isinstance(value, str):  # Pydantic would take a number for a Unix time.
        raise ValueError("a time must be ISO 8601 text")
    # In a query string, the + before an offset is decoded as a space.
    head, space, offset = value.rpartition(" ")
    return datetime.fromisoformat(f"{head}+{offset}" if space and "T" in head else value)


def _check_time(time: datetime) -> datetime:
    checks.check_time("a time", time)
    return time


type Time = Annotated[datetime, BeforeValidator(_parse_time), AfterValidator(_check_time)]


class Parameters(BaseModel):
    """An unknown name is an error, so that a misspelt condition can't widen a filter."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def select_fields(self, *names: str) -> dict[str, Any]:
        """Return some fields as keyword arguments."""
        return {name: getattr(self, name) for name in names}


class FilterParameters(Parameters):
    only: list[str] = Field([], description="Filter: any of these ids.")
    prefix: str = Field("", description="Filter: ids that start with this.")
    label: list[str] = Field([], description="Filter: all of these labels, each as KEY=VALUE.")
    since: Time | None = Field(None, description="Filter: with audio from this time on.")
    until: Time | None = Field(None, description="Filter: with audio before this time.")
    channel: int | None = Field(None, description="Filter: this channel, from 1.")

    @property
    def filter(self) -> Filter:
        labels = checks.parse_labels(self.label)
        return Filter(self.only or None, self.prefix, labels, self.since, self.until, self.channel)


class AudioParameters(Parameters):
    filename: str = Field("", description="Its extension identifies a headerless format.")
    sample_rate: int | None = Field(None, description="Marks the audio as raw PCM.")
    channels: int = Field(1, description="Of raw PCM.")
    encoding: PcmEncoding = Field("s16le", description="Of raw PCM.")

    def get_pcm_format(self) -> PcmFormat | None:
        """Return the format of raw PCM, or None for a file."""
        if self.sample_rate is None:
            return None
        return PcmFormat(self.sample_rate, self.channels, self.encoding)


class QueryParameters(AudioParameters, FilterParameters):
    id: list[str] = Field([], description="A stored recording, instead of a clip.")
    id_collection: str = ""
    id_start: float = 0
    id_end: float | None = None
    id_channel: int | None = None

    def list_stored_queries(self) -> list[Stored]:
        """Return a query for each `id`."""
        span = self.id_collection, self.id_start, self.id_end, self.id_channel
        if not self.id and any(span):
            raise InvalidInputError("the parameters that start with id_ need id")
        return [Stored(id, *span) for id in self.id]


class SimilarParameters(QueryParameters):
    top_k: int = requests.DEFAULT_TOP_K
    allow_partial: bool = False


class SearchParameters(SimilarParameters):
    method: requests.Method = requests.DEFAULT_METHOD
    min_confidence: float = requests.DEFAULT_MIN_CONFIDENCE


class AuditParameters(QueryParameters):
    min_coverage: float = requests.DEFAULT_MIN_PLAYED_COVERAGE
    min_confidence: float = requests.DEFAULT_MIN_CONFIDENCE
    within_seconds: float | None = None


class SearchAllParameters(AuditParameters):
    min_coverage: float = requests.DEFAULT_MIN_COVERAGE
    lacking: bool = False


class SearchCollectionParameters(FilterParameters):
    source: str = Field(description="The collection whose recordings are the queries.")
    min_confidence: float = requests.DEFAULT_MIN_CONFIDENCE


class DuplicateParameters(FilterParameters):
    min_seconds: float = requests.DEFAULT_MIN_SHARED_SECONDS
    min_confidence: float = requests.DEFAULT_MIN_CONFIDENCE


class MonitorParameters(AudioParameters, FilterParameters):
    whole_file: bool = Field(False, description="The body is a file of any format, not a stream.")
    stream_id: str = ""
    start_time: Time | None = None
    offset_seconds: float = 0
    last_event_id: str = ""
    finals_only: bool = False
    min_seconds: float = requests.DEFAULT_MIN_PLAYED_SECONDS
    min_confidence: float = requests.DEFAULT_MIN_CONFIDENCE


class ScaleParameters(Parameters):
    bandwidth: float | None = None
    detail: float = 1


class ClusterParameters(ScaleParameters, FilterParameters):
    id: list[str] = Field([], description="The recordings to group. Each must exist.")
    features: requests.Features = requests.DEFAULT_FEATURES
    segments: bool = False
    points: bool = False


class AddParameters(AudioParameters):
    label: list[str] = Field([], description="KEY=VALUE.")
    recorded_at: Time | None = None
    replace: bool = False
    keep_labels: bool = False
    source_version: str = ""


class AddOneParameters(AddParameters):
    id: str | None = Field(None, description="By default, the file's name.")
    source_location: str = ""


class AddManyParameters(AddParameters):
    id_prefix: str = Field("", description="An id is this, and then the file's name.")


class ListParameters(FilterParameters):
    page_size: int = limits.MAX_PAGE_SIZE
    page_token: str = ""


class IdParameters(Parameters):
    id: str


class ExcerptParameters(IdParameters):
    start_seconds: float = 0
    end_seconds: float
    channel: int | None = None


class DeleteCollectionParameters(Parameters):
    force: bool = Field(False, description="Delete its recordings too.")


class CreateCollectionParameters(Parameters):
    split_channels: bool = False


class FilterBody(Parameters):
    """The recordings that meet every condition. An empty `ids` selects none."""

    ids: list[str] = Field(default=cast(Any, None))  # It may be absent, but not null.
    id_prefix: str = Field(default="", min_length=1)
    labels: dict[str, str] = {}
    since: Time | None = None
    until: Time | None = None


class UpdateBody(Parameters):
    """Labels and fields that aren't named are unchanged."""

    labels: dict[str, str] = {}
    remove_labels: list[str] = []
    recorded_at: Time | None = None
    remove_recorded_at: bool = False
    new_id: str | None = None
    source_location: str | None = None
    source_version: str | None = None


class VectorsBody(Parameters):
    vectors: list[list[float]]
