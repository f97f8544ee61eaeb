"""Every search and clustering, written once for one index and for shards."""

import functools
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from earmark.api import requests, results
from earmark.api.archive import Archive
from earmark.api.audio import Audio, LiveAudio, as_audio
from earmark.api.errors import EarmarkError, InvalidInputError, NotFoundError, StorageError
from earmark.api.requests import Filter, Progress, Query, Stored
from earmark.index.backend.protocol import Backend
from earmark.index.cluster.recordings import cluster_recordings
from earmark.index.cluster.vectors import cluster_vectors
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.kernels.progress import scale_progress
from earmark.index.matching.searcher import WindowSearcher
from earmark.index.model.runner import ModelRunner
from earmark.index.queries import audit, duplicates, monitor, search, search_all, similar
from earmark.index.queries.scope import iter_scope
from earmark.index.runtime.device import format_device
from earmark.index.sources.readers import AudioSource, Source
from earmark.index.store import recordings
from earmark.index.warm_up import compile_matcher

if TYPE_CHECKING:
    from earmark.api.vectors import Vectors

logger = logging.getLogger(__name__)


class Engine(Archive):
    """An archive that computes its results. `path` is a local directory, for uploads too."""

    def __init__(self, collection: str, path: Path, model: bytes, device: torch.device) -> None:
        super().__init__(collection)
        self.path, self.device, self.device_name = path, device, format_device(device)
        self._model_runner = ModelRunner(model, device)
        self._searcher, self._background_searcher = (
            WindowSearcher(self._model_runner),
            WindowSearcher(self._model_runner, background=True),
        )

    @abstractmethod
    def acquire_writer_lock(self) -> None:
        """Become the index's writer now, not at the first write."""

    @abstractmethod
    def create_backend(
        self, filter: Filter, *, background: bool = False, allow_partial: bool = False
    ) -> Backend:
        """Return what to search. Work in the `background` delays no other search."""

    @abstractmethod
    def splits_channels(self) -> bool:
        """Tell whether the collection indexes channels apart."""

    def is_superseded(self) -> bool:
        """Tell whether another writer has taken the index permanently."""
        return False

    def warm_up(self) -> None:
        """Do now what would slow the first search: compile, open files and start the device."""
        compile_matcher()
        noise = np.random.default_rng(0).normal(0, 0.1, (20, SAMPLE_RATE // 10))
        clip = as_audio((noise * np.arange(20)[:, None] % 0.3).ravel(), SAMPLE_RATE + 1)
        for collection in self.list_collections():
            try:
                self.collection(collection.name).search(clip, min_confidence=0)
            except StorageError as error:  # The index stays open, so that it can be repaired.
                logger.error("%s", error)

    def _search(
        self, clips: Sequence[Query], options: requests.SearchOptions
    ) -> list[results.SearchResult]:
        def load_or_fail(clip: Query) -> Sequence[Source] | EarmarkError:
            try:
                return self._load_sources(clip)
            except (InvalidInputError, NotFoundError) as error:
                return error

        backend = self.create_backend(options.filter, allow_partial=options.allow_partial)
        return search.search_queries(backend, [load_or_fail(clip) for clip in clips], options)

    def _search_all(
        self, clip: Query, options: requests.SearchAllOptions, progress: Progress
    ) -> Iterator[results.Finding]:
        backend = self.create_backend(options.filter, background=True)
        findings = search_all.scan_recordings(backend, self._read_clip(clip), options, progress)
        if options.lacking:
            scope = iter_scope(self, options.filter)
            yield from search_all.select_lacking(findings, scope, options.min_coverage)
        else:
            yield from (f for f in findings if search_all.contains_clip(f, options.min_coverage))

    def _audit(
        self, clips: Sequence[Query], options: requests.AuditOptions, progress: Progress
    ) -> Iterator[results.AuditRow]:
        versions = []
        for version, clip in enumerate(clips, 1):
            try:
                versions.append(self._read_clip(clip))
            except InvalidInputError as error:
                prefix = f"version {version}: " if len(clips) > 1 else ""
                raise InvalidInputError(f"{prefix}{error}") from None
        backend = self.create_backend(options.filter, background=True)
        yield from audit.audit_recordings(self, backend, versions, options, progress)

    def _search_collection(
        self, options: requests.SearchCollectionOptions, progress: Progress
    ) -> Iterator[results.RecordingMatches]:
        source = self.collection(options.source).create_backend(
            options.source_filter, background=True
        )
        backend = self.create_backend(options.filter, background=True)
        return search.search_collection(backend, source, options.min_confidence, progress)

    def _duplicates(
        self, options: requests.DuplicateOptions, progress: Progress
    ) -> list[results.DuplicateGroup]:
        return duplicates.find_duplicates(
            self.create_backend(options.filter, background=True), options, progress
        )

    def _monitor(
        self,
        audio: Audio | LiveAudio,
        options: requests.MonitorOptions,
        on_damage: Callable[[str], None],
    ) -> Iterator[results.Event]:
        return monitor.monitor_stream(
            lambda: self.create_backend(options.filter), audio, options, on_damage
        )

    def _similar(self, query: Query, options: requests.SimilarOptions) -> results.SimilarResult:
        is_in_collection = isinstance(query, Stored) and query.collection in (
            "",
            self.collection_name,
        )
        excluded_id = query.id if isinstance(query, Stored) and is_in_collection else ""
        backend = self.create_backend(
            options.filter, background=True, allow_partial=options.allow_partial
        )
        profile = self._model_runner.run(
            functools.partial(similar.compute_profile, self._load_sources(query))
        )
        neighbours = backend.find_similar_tracks(profile, options.top_k, excluded_id)
        neighbours.sort(
            key=lambda neighbour: (-neighbour.similarity, neighbour.id, neighbour.channel)
        )
        return results.SimilarResult(neighbours[: options.top_k], sorted(backend.missing_shards))

    def _cluster(
        self, options: requests.ClusterOptions, progress: Progress
    ) -> results.ClusterResult:
        if options.ids:
            existing_ids = {recording.id for recording in self.list(filter=Filter(ids=options.ids))}
            for id in (id for id in options.ids if id not in existing_ids):
                raise recordings.create_not_found_error(id)
        progress(0)
        items = self.create_backend(options.filter, background=True).extract_cluster_features(
            options
        )
        work = functools.partial(
            cluster_recordings, items, options, scale_progress(progress, 0.2, 1)
        )
        return self._model_runner.run(work)

    def _cluster_vectors(
        self, vectors: "Vectors", scale: requests.Scale, progress: Progress
    ) -> results.VectorClusters:
        labels, centres, bandwidth = self._model_runner.run(
            lambda model: cluster_vectors(vectors, scale, model.device, progress)
        )
        return results.VectorClusters(labels.tolist(), centres.tolist(), bandwidth)

    def _read_clip(self, query: Query) -> search_all.Clip:
        return search_all.read_clip(query, self._load_sources(query), self._background_searcher)

    def _load_sources(self, query: Query) -> Sequence[Source]:
        """Return the query's one source, or one for each channel of a stored recording."""
        if not isinstance(query, Stored):
            return [AudioSource(query)]
        source_archive = self.collection(query.collection or self.collection_name)
        return source_archive.create_backend(
            Filter(ids=[query.id]), background=True
        ).load_stored_sources(query)
