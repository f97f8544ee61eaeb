"""Runs windows through the default method: in shared batches, with more candidates if saturated."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from earmark.index.matching import pipeline, pitch_scan
from earmark.index.matching.batch import Batch, get_batch_key
from earmark.index.matching.pipeline import CANDIDATE_LIMIT
from earmark.index.matching.similarity import Floats
from earmark.index.matching.spans import WindowResult
from earmark.index.matching.widening import WIDENING_FACTOR, needs_widening, widen_saturated_windows
from earmark.index.model.runner import ModelRunner
from earmark.index.model.weights import Model
from earmark.index.runtime.batching import DynamicBatcher
from earmark.index.runtime.threads import CORE_COUNT, start_search_thread
from earmark.index.sources.windows import Window
from earmark.index.store.snapshot import Snapshot

_BATCH_WINDOWS = {"cpu": 24, "cuda": 64}
# Python's part of a batch runs on one thread at a time, so more threads would only wait.
_MAX_THREADS = 6
# Very wide searches have separate threads, so they delay no others. The count bounds their memory.
_MAX_WIDE_THREADS = 2


class _BatchKey(NamedTuple):
    """What a batch's windows share. `function` gets `arguments`, the model and the windows."""

    function: Callable[..., list[Any]]
    arguments: tuple[Hashable, ...]
    max_windows: int
    shape: Hashable


class WindowSearcher:
    """Searches windows on a pool of threads. With `background`, those have a low priority."""

    def __init__(self, model_runner: ModelRunner, *, background: bool = False) -> None:
        self.model_runner = model_runner
        self.batch_size = _BATCH_WINDOWS[model_runner.primary_model.device.type]

        def create_batcher(max_threads: int) -> DynamicBatcher[_BatchKey, Window, Any]:
            # torch's intra-op threads do little for such small tensors, but parallel batches do.
            executors = [
                start_search_thread(torch_threads=1, background=background)
                for _ in range(min(CORE_COUNT, max_threads))
            ]
            return DynamicBatcher(self._run_batch, lambda key: key.max_windows, executors)

        self._batcher = create_batcher(_MAX_THREADS)
        self._wide_batcher = create_batcher(_MAX_WIDE_THREADS)

    def extract_features(self, windows: Sequence[Window]) -> list[Window]:
        """Return `windows` with their features instead of their samples."""
        return self._run_in_batches(_extract_features, (), windows, CANDIDATE_LIMIT)

    def search_windows(
        self,
        snapshot: Snapshot,
        windows: Sequence[Window],
        candidate_limit: int,
        min_confidence: float,
    ) -> list[WindowResult]:
        """Verify each window's `candidate_limit` best candidates."""
        pairs = self._search_and_export(snapshot, windows, candidate_limit, min_confidence)
        return [result for result, _ in pairs]

    def score_pitches(self, snapshot: Snapshot, excerpts: Sequence[Window]) -> list[Floats]:
        """See `pitch_scan.score_pitches`."""
        return self._run_in_batches(
            pitch_scan.score_pitches, (snapshot,), excerpts, CANDIDATE_LIMIT
        )

    def search_with_widening(
        self, snapshot: Snapshot, windows: Sequence[Window], min_confidence: float, top_k: int
    ) -> list[WindowResult]:
        """Search windows, and again with more candidates where many of them were copies.

        Widening stops at several times `top_k` copies.
        """
        pairs = self._search_and_export(snapshot, windows, CANDIDATE_LIMIT, min_confidence)
        return widen_saturated_windows(
            [window for _, window in pairs],
            [result for result, _ in pairs],
            lambda saturated, limit: self.search_windows(
                snapshot, saturated, limit, min_confidence
            ),
            functools.partial(needs_widening, top_k=top_k),
        )

    def _search_and_export(
        self,
        snapshot: Snapshot,
        windows: Sequence[Window],
        candidate_limit: int,
        min_confidence: float,
    ) -> list[tuple[WindowResult, Window]]:
        return self._run_in_batches(
            pipeline.search_windows,
            (snapshot, candidate_limit, min_confidence),
            windows,
            candidate_limit,
        )

    def _run_in_batches[Result](
        self,
        function: Callable[..., list[Result]],
        arguments: tuple[Hashable, ...],
        windows: Sequence[Window],
        candidate_limit: int,
    ) -> list[Result]:
        """Return `function`'s result for each window. Batches are shared with other callers."""
        size = max(1, self.batch_size * CANDIDATE_LIMIT // candidate_limit)
        groups = defaultdict[_BatchKey, list[int]](list)
        for index, window in enumerate(windows):
            groups[_BatchKey(function, arguments, size, get_batch_key(window))].append(index)
        parts = [
            (key, part) for key, group in groups.items() for part in itertools.batched(group, size)
        ]
        requests = [(key, [windows[index] for index in part]) for key, part in parts]
        is_wide = candidate_limit > CANDIDATE_LIMIT * WIDENING_FACTOR
        outputs = (self._wide_batcher if is_wide else self._batcher).run(requests)
        indices = (index for _, part in parts for index in part)
        results = dict(zip(indices, itertools.chain(*outputs), strict=True))
        return [results[index] for index in range(len(windows))]

    def _run_batch(self, key: _BatchKey, windows: Sequence[Window]) -> list[Any]:
        return self.model_runner.run_batch(functools.partial(key.function, *key.arguments), windows)


def _extract_features(model: Model, windows: Sequence[Window]) -> list[Window]:
    return Batch(windows, model).export_features(range(len(windows)))
