"""The one interface that the embedded index and the remote client both offer."""

import logging
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from earmark.api import checks, limits, requests
from earmark.api.audio import Audio, AudioLike, LiveAudio, as_audio
from earmark.api.errors import InvalidInputError
from earmark.api.recordings import Recordings
from earmark.api.requests import (
    DEFAULT_METHOD,
    DEFAULT_MIN_CONFIDENCE,
    DEFAULT_TOP_K,
    EVERYTHING,
    Filter,
    Method,
    Progress,
    Query,
    Stored,
    ignore_progress,
)
from earmark.api.results import (
    AuditReport,
    AuditRow,
    AuditTotals,
    ClusterResult,
    DuplicateGroup,
    Event,
    Finding,
    RecordingMatches,
    SearchResult,
    SimilarResult,
    VectorClusters,
)
from earmark.api.vectors import as_vectors

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from earmark.api.vectors import Vectors

logger = logging.getLogger(__name__)


class Archive(Recordings):
    """Thread-safe. A `progress` callback gets the completed fraction, and cancels by raising."""

    def search(
        self,
        clip: "AudioLike | Stored",
        *,
        sample_rate: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        method: Method = DEFAULT_METHOD,
        min_confidence: float = DEFAULT_MIN_CONFIDENCE,
        filter: Filter = EVERYTHING,
        allow_partial: bool = False,
    ) -> SearchResult:
        """Find where the clip, or a part of it, occurs. `allow_partial` skips failed shards."""
        options = requests.SearchOptions(top_k, method, min_confidence, filter, allow_partial)
        (result,) = self._search([_create_query(clip, sample_rate)], options)
        if result.error:
            raise result.error
        return result

    def search_batch(
        self,
        clips: Iterable["AudioLike | Stored"],
        *,
        sample_rate: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        method: Method = DEFAULT_METHOD,
        min_confidence: float = DEFAULT_MIN_CONFIDENCE,
        filter: Filter = EVERYTHING,
        allow_partial: bool = False,
    ) -> list[SearchResult]:
        """Search for many clips at once. One that can't be read has `error` in its result."""
        checks.check_not_single("clips", clips)
        options = requests.SearchOptions(top_k, method, min_confidence, filter, allow_partial)
        return self._search([_create_query(clip, sample_rate) for clip in clips], options)

    def search_all(
        self,
        clip: "AudioLike | Stored",
        *,
        sample_rate: int | None = None,
        lacking: bool = False,
        min_coverage: float = requests.DEFAULT_MIN_COVERAGE,
        within_seconds: float | None = None,
        min_confidence: float = DEFAULT_MIN_CONFIDENCE,
        filter: Filter = EVERYTHING,
        progress: Progress = ignore_progress,
    ) -> Iterator[Finding]:
        """Yield every recording that has `min_coverage` of the clip, or each `lacking` it."""
        options = requests.SearchAllOptions(
            min_coverage, min_confidence, filter, within_seconds, lacking
        )
        return self._search_all(_create_query(clip, sample_rate), options, progress)

    def audit(
        self,
        *clips: "AudioLike | Stored",
        sample_rate: int | None = None,
        min_coverage: float = requests.DEFAULT_MIN_PLAYED_COVERAGE,
        within_seconds: float | None = None,
        min_confidence: float = DEFAULT_MIN_CONFIDENCE,
        filter: Filter = EVERYTHING,
        progress: Progress = ignore_progress,
    ) -> AuditReport:
        """Report whether each recording played one of `clips`, the accepted versions of a clip."""
        options = requests.AuditOptions(min_coverage, min_confidence, filter, within_seconds)
        queries = [_create_query(clip, sample_rate) for clip in clips]
        rows = [*self.iter_audit_rows(queries, options, progress)]
        return AuditReport(rows, AuditTotals().add_rows(rows))

    def iter_audit_rows(
        self, clips: Sequence[Query], options: requests.AuditOptions, progress: Progress
    ) -> Iterator[AuditRow]:
        """Yield the rows of `audit`, without holding them all in memory."""
        checks.check_count("the number of clips", len(clips), limits.MAX_AUDIT_VERSIONS)
        return self._audit(clips, options, progress)

    def search_collection(
        self,
        source: str,
        *,
        source_filter: Filter = EVERYTHING,
        min_confidence: float = DEFAULT_MIN_CONFIDENCE,
        filter: Filter = EVERYTHING,
        progress: Progress = ignore_progress,
    ) -> Iterator[RecordingMatches]:
        """Search this collection for each recording of the collection `source`."""
        options = requests.SearchCollectionOptions(source, source_filter, min_confidence, filter)
        return self._search_collection(options, progress)

    def duplicates(
        self,
        *,
        min_seconds: float = requests.DEFAULT_MIN_SHARED_SECONDS,
        min_confidence: float = DEFAULT_MIN_CONFIDENCE,
        filter: Filter = EVERYTHING,
        progress: Progress = ignore_progress,
    ) -> list[DuplicateGroup]:
        """Find the spans of audio that several recordings fraction, the most widespread first."""
        options = requests.DuplicateOptions(min_seconds, min_confidence, filter)
        return self._duplicates(options, progress)

    def monitor(
        self,
        source: "LiveAudio | Audio | str | os.PathLike[str]",
        *,
        stream_id: str = "",
        start_time: datetime | None = None,
        offset_seconds: float = 0,
        last_event_id: str = "",
        finals_only: bool = False,
        min_seconds: float = requests.DEFAULT_MIN_PLAYED_SECONDS,
        min_confidence: float = DEFAULT_MIN_CONFIDENCE,
        filter: Filter = EVERYTHING,
        on_damage: Callable[[str], None] = logger.warning,
    ) -> Iterator[Event]:
        """Yield events for each occurrence of this collection's recordings in the source."""
        options = requests.MonitorOptions(
            stream_id,
            start_time,
            offset_seconds,
            last_event_id,
            finals_only,
            min_seconds,
            min_confidence,
            filter,
        )
        if not isinstance(source, LiveAudio | Audio | str | os.PathLike):
            raise InvalidInputError("the source must be a path, an Audio or a LiveAudio")
        audio = source if isinstance(source, LiveAudio) else as_audio(source)
        return self._monitor(audio, options, on_damage)

    def similar(
        self,
        clip: "AudioLike | Stored | None" = None,
        *,
        id: str | None = None,
        sample_rate: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        filter: Filter = EVERYTHING,
        allow_partial: bool = False,
    ) -> SimilarResult:
        """Rank whole recordings by how much they sound like a clip, or like the stored `id`."""
        options = requests.SimilarOptions(top_k, filter, allow_partial)
        if clip is not None and id is None:
            return self._similar(_create_query(clip, sample_rate), options)
        if clip is None and id is not None:
            return self._similar(Stored(id), options)
        raise InvalidInputError("give either a clip or an id")

    def cluster(
        self,
        *,
        features: requests.Features = requests.DEFAULT_FEATURES,
        ids: Iterable[str] | None = None,
        segments: bool = False,
        bandwidth: float | None = None,
        detail: float = 1,
        points: bool = False,
        filter: Filter = EVERYTHING,
        progress: Progress = ignore_progress,
    ) -> ClusterResult:
        """Group all the recordings, or those with `ids`, whole or cut into `segments`."""
        checks.check_not_single("ids", ids)
        id_list = None if ids is None else [*ids]
        options = requests.ClusterOptions(
            bandwidth, detail, features, id_list, segments, points, filter
        )
        if id_list == []:  # On the wire, no ids would mean all of them.
            return ClusterResult([], bandwidth or 0)
        return self._cluster(options, progress)

    def cluster_vectors(
        self,
        vectors: "ArrayLike",
        *,
        bandwidth: float | None = None,
        detail: float = 1,
        progress: Progress = ignore_progress,
    ) -> VectorClusters:
        """Group the caller's `(vectors, dimensions)` array by mean-shift."""
        scale = requests.Scale(bandwidth, detail)
        return self._cluster_vectors(as_vectors(vectors), scale, progress)

    @abstractmethod
    def _search(
        self, clips: Sequence[Query], options: requests.SearchOptions
    ) -> list[SearchResult]: ...

    @abstractmethod
    def _search_all(
        self, clip: Query, options: requests.SearchAllOptions, progress: Progress
    ) -> Iterator[Finding]: ...

    @abstractmethod
    def _audit(
        self, clips: Sequence[Query], options: requests.AuditOptions, progress: Progress
    ) -> Iterator[AuditRow]: ...

    @abstractmethod
    def _search_collection(
        self, options: requests.SearchCollectionOptions, progress: Progress
    ) -> Iterator[RecordingMatches]: ...

    @abstractmethod
    def _duplicates(
        self, options: requests.DuplicateOptions, progress: Progress
    ) -> list[DuplicateGroup]: ...

    @abstractmethod
    def _monitor(
        self,
        audio: Audio | LiveAudio,
        options: requests.MonitorOptions,
        on_damage: Callable[[str], None],
    ) -> Iterator[Event]: ...

    @abstractmethod
    def _similar(self, query: Query, options: requests.SimilarOptions) -> SimilarResult: ...

    @abstractmethod
    def _cluster(self, options: requests.ClusterOptions, progress: Progress) -> ClusterResult: ...

    @abstractmethod
    def _cluster_vectors(
        self, vectors: "Vectors", scale: requests.Scale, progress: Progress
    ) -> VectorClusters: ...


def _create_query(clip: "AudioLike | Stored", sample_rate: int | None) -> Query:
    return clip if isinstance(clip, Stored) else as_audio(clip, sample_rate)
