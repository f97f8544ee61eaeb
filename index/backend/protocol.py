"""The interface that queries search. Results from several shards can be merged."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from earmark.api.requests import AuditOptions, ClusterOptions, SearchOptions, Stored
from earmark.api.results import Finding, Match, Neighbour
from earmark.index.cluster import recordings
from earmark.index.matching.searcher import WindowSearcher
from earmark.index.matching.similarity import Floats
from earmark.index.matching.spans import Span, WindowResult
from earmark.index.sources.readers import Origin, StoredSource
from earmark.index.sources.windows import Window
from earmark.index.two_stage.clip import Clip


class Backend(Protocol):
    """The recordings of a collection that pass a filter, in this process or in shards."""

    searcher: WindowSearcher

    @property
    def missing_shards(self) -> Collection[int]:
        """The indices of the shards that a partial result omits."""

    def count_tracks_and_samples(self) -> tuple[int, int]:
        """Return the number of selected tracks, and their total number of samples."""

    def iter_tracks(self) -> Iterator[StoredSource]:
        """Yield every selected track. The channels of a recording are consecutive."""

    def load_stored_sources(self, query: Stored) -> list[StoredSource]:
        """Return a source for each requested channel. The filter must select only `query.id`."""

    def search_windows(
        self, windows: Sequence[Window], candidate_limit: int, min_confidence: float
    ) -> list[WindowResult]:
        """See `WindowSearcher.search_windows`."""

    def search_with_widening(
        self, windows: Sequence[Window], min_confidence: float, top_k: int
    ) -> list[WindowResult]:
        """See `WindowSearcher.search_with_widening`."""

    def score_pitches(self, excerpts: Sequence[Window]) -> list[Floats]:
        """See `pitch_scan.score_pitches`."""

    def scan_window(self, window: Window, min_confidence: float) -> list[Span]:
        """Return the spans that match `window`, by an exact scan of every selected track."""

    def iter_findings(
        self, windows: Sequence[Window], origin: Origin, options: AuditOptions
    ) -> Iterator[tuple[list[Finding], int]]:
        """See `exhaustive.iter_findings`."""

    def search_two_stage(self, clips: Sequence[Clip], options: SearchOptions) -> list[list[Match]]:
        """See `two_stage.search.search_clips`."""

    def find_similar_tracks(
        self, profile: Mapping[str, Tensor], top_k: int, excluded_id: str
    ) -> list[Neighbour]:
        """See `profile_search.find_similar_tracks`."""

    def extract_cluster_features(self, options: ClusterOptions) -> list[recordings.ItemFeatures]:
        """Return the features of the recordings or audio segments that are to be clustered."""
