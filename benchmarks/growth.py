"""How the matcher's cost grows with the index: measured to 100 h, and simulated beyond."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks import report, scale
from benchmarks.synthetic import from_pcm
from earmark.api import Filter
from earmark.index import Index
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.matching import lists, pipeline
from earmark.index.model.runner import ModelRunner
from earmark.index.sources.windows import Window, split_windows
from earmark.index.store.snapshot import Snapshot

_FILLER_HOURS = 100
# A simulated index has this many copies of the larger one. Only the second number are distinct.
_COPY_COUNTS, _MAX_DISTINCT_COPIES = (10, 40, 100, 1000), 10
_WINDOW_COUNT, _BATCH_SIZE = 96, 24


def run_benchmark(corpus: Path, index: Path) -> None:
    """Time a window's search in real indexes, and in snapshots that repeat their segments."""
    torch.set_num_threads(1)
    clips = (from_pcm(clip) for clip in scale.load_timing_clips(corpus))
    clip_windows = [next(split_windows([clip])) for clip in clips][:: 480 // _WINDOW_COUNT]
    with contextlib.ExitStack() as stack:
        large_index = stack.enter_context(scale.build_padded_index(corpus, index, _FILLER_HOURS))
        paths = index, *[large_index] * _MAX_DISTINCT_COPIES
        backends = [stack.enter_context(Index(path)).create_backend(Filter()) for path in paths]
        snapshots = [backend.snapshot for backend in backends[:2]]
        for count in _COPY_COUNTS:
            copies = itertools.islice(itertools.cycle(backends[1:]), count)
            snapshots.append(Snapshot([view for copy in copies for view in copy.snapshot.views]))
        # As `duplicates` searches them.
        stored_windows = [
            next(source.iter_windows())._replace(
                excluded_track=source.track, retries_retrieval=False
            )
            for source in itertools.islice(backends[0].iter_tracks(), 0, 2 * _WINDOW_COUNT, 2)
        ]
        models = backends[0].searcher.model_runner
        rounds = [
            [
                [_time_windows(snapshot, models, part) for part in (clip_windows, stored_windows)]
                for snapshot in snapshots
            ]
            for _ in range(2)
        ]
    rows = (
        [
            sum(view.selected_sample_count for view in snapshot.views) / SAMPLE_RATE / 3600,
            len(snapshot.views),
            sum(lists.select_centroid_count(view.segment) ** 2 for view in snapshot.views),
            *milliseconds,
        ]
        for snapshot, milliseconds in zip(snapshots, np.min(rounds, 0).tolist(), strict=True)
    )
    headers = "Hours", "Segments", "Lists", "A 5 s clip, ms", "A window of `duplicates`, ms"
    report.print_table("Growth of the cost", headers, rows)


@torch.inference_mode()
def _time_windows(snapshot: Snapshot, models: ModelRunner, windows: Sequence[Window]) -> float:
    """Return the mean CPU milliseconds of a window's first search."""
    start_time = time.process_time()
    for batch in itertools.batched(windows, _BATCH_SIZE):
        pipeline.search_windows(
            snapshot, pipeline.CANDIDATE_LIMIT, 0.5, models.primary_model, batch
        )
    return 1000 * (time.process_time() - start_time) / len(windows)
