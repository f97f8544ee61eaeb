"""The backend that searches one snapshot in this process."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from earmark.api.requests import AuditOptions, ClusterOptions, SearchOptions, Stored
from earmark.api.results import Finding, Match, Neighbour
from earmark.index.backend import exhaustive, profile_search
from earmark.index.cluster import recordings
from earmark.index.matching.searcher import WindowSearcher
from earmark.index.matching.similarity import Floats
from earmark.index.matching.spans import Span, WindowResult
from earmark.index.model.runner import ModelRunner
from earmark.index.runtime.batching import DynamicBatcher
from earmark.index.runtime.threads import SEARCH_CORE_COUNT, start_search_thread
from earmark.index.sources import readers
from earmark.index.sources.readers import Origin, StoredSource
from earmark.index.sources.windows import Window
from earmark.index.store.snapshot import Snapshot
from earmark.index.two_stage.clip import Clip
from earmark.index.two_stage.search import search_clips

TWO_STAGE_BATCH_CLIPS = 64

type TwoStageBatcher = DynamicBatcher[tuple[Snapshot, SearchOptions], Clip, list[Match]]


@dataclasses.dataclass
class LocalBackend:
    """Implements `Backend`, whose methods are documented there, on one snapshot."""

    snapshot: Snapshot
    searcher: WindowSearcher
    two_stage_batcher: TwoStageBatcher
    missing_shards = ()

    def count_tracks_and_samples(self) -> tuple[int, int]:
        views = self.snapshot.views
        track_count = sum(len(view.slots) for view in views)
        return track_count, sum(view.selected_sample_count for view in views)

    def iter_tracks(self) -> Iterator[StoredSource]:
        for view in self.snapshot.views:
            bounds = view.sample_bounds.T[view.slots].tolist()
            for slot, (start_sample, end_sample) in zip(view.slots.tolist(), bounds, strict=True):
                if start_sample < end_sample:
                    yield StoredSource(view, slot, start_sample, end_sample)

    def load_stored_sources(self, query: Stored) -> list[StoredSource]:
        return readers.load_stored_sources(self.snapshot, query)

    def search_windows(
        self, windows: Sequence[Window], candidate_limit: int, min_confidence: float
    ) -> list[WindowResult]:
        return self.searcher.search_windows(self.snapshot, windows, candidate_limit, min_confidence)

    def search_with_widening(
        self, windows: Sequence[Window], min_confidence: float, top_k: int
    ) -> list[WindowResult]:
        return self.searcher.search_with_widening(self.snapshot, windows, min_confidence, top_k)

    def score_pitches(self, excerpts: Sequence[Window]) -> list[Floats]:
        return self.searcher.score_pitches(self.snapshot, excerpts)

    def scan_window(self, window: Window, min_confidence: float) -> list[Span]:
        return [
            span.drop_sums()
            for view, slots in exhaustive.partition_snapshot(self.snapshot)
            for span in exhaustive.scan_slots(
                view, slots, window, min_confidence, self.searcher.model_runner
            ).spans
        ]

    def iter_findings(
        self, windows: Sequence[Window], origin: Origin, options: AuditOptions
    ) -> Iterator[tuple[list[Finding], int]]:
        return exhaustive.iter_findings(
            self.snapshot, self.searcher.model_runner, windows, origin, options
        )

    def search_two_stage(self, clips: Sequence[Clip], options: SearchOptions) -> list[list[Match]]:
        # The snapshot already reflects the other options, which needn't be equal within a batch.
        batch_options = SearchOptions(options.top_k, options.method, options.min_confidence)
        return self.two_stage_batcher.run([((self.snapshot, batch_options), clips)])[0]

    def find_similar_tracks(
        self, profile: Mapping[str, Tensor], top_k: int, excluded_id: str
    ) -> list[Neighbour]:
        operation = functools.partial(
            profile_search.find_similar_tracks, self.snapshot, profile, top_k, excluded_id
        )
        return self.searcher.model_runner.run(operation)

    def extract_cluster_features(self, options: ClusterOptions) -> list[recordings.ItemFeatures]:
        operation = functools.partial(recordings.extract_item_features, self.snapshot, options)
        return self.searcher.model_runner.run(operation)


def create_two_stage_batcher(model_runner: ModelRunner) -> TwoStageBatcher:
    """Start the thread that runs `two-stage` searches, and return the batcher that feeds it."""
    return DynamicBatcher(
        lambda key, clips: model_runner.run_batch(functools.partial(search_clips, *key), clips),
        lambda _: TWO_STAGE_BATCH_CLIPS,
        [start_search_thread(torch_threads=SEARCH_CORE_COUNT)],
    )
