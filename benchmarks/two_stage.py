"""The retrieval paper's method: its accuracy, what each stage adds, and its speed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks import harness, plain_search
from benchmarks.harness import compute_percentage
from benchmarks.report import print_table
from benchmarks.score import Row
from earmark.api.audio import as_audio
from earmark.index.features import frames
from earmark.index.features.columns import (
    CEPSTRA_COLUMN,
    CODES_COLUMN,
)
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.kernels.zcr import BINS
from earmark.index.model.weights import Model
from earmark.index.sources.readers import AudioSource
from earmark.index.store.directory import Store
from earmark.index.store.snapshot import Snapshot
from earmark.index.two_stage.clip import read_clip
from earmark.index.two_stage.histogram_filter import compute_thresholds, find_candidate_windows

CONDITIONS = ("clean", "white30", "white25", "white20")


def run_benchmark(corpus: Path, index: Path) -> None:
    """Score the method and each of its stages, and compare its cost with a plain loop's."""
    store = Store(index, torch.device("cpu"), create=False)
    snapshot, model = store.get_snapshot(), Model.from_bytes(store.model_bytes)
    cells = [
        harness.load_queries(corpus, folder="library", kind="speech", condition=condition)
        for condition in CONDITIONS
    ]
    timing_rows = [
        row
        for condition in CONDITIONS
        for row in harness.load_queries(corpus, folder="library", seconds=5, condition=condition)
    ]
    with harness.serve_index(index) as client:
        scores = [harness.score_search(client, corpus, rows, method="two-stage") for rows in cells]
        corpus_scores = harness.score_search(
            client, corpus, harness.load_queries(corpus), method="two-stage"
        )
        clips = [harness.read_samples(row["path"]) for row in timing_rows]
        times = {
            "Through gRPC, a WAV file": harness.measure_milliseconds(
                lambda row: client.search(row["path"], method="two-stage"), timing_rows
            ),
            "Through gRPC, PCM": harness.measure_milliseconds(
                lambda samples: client.search(samples, sample_rate=SAMPLE_RATE, method="two-stage"),
                clips,
            ),
        }
        returned_names = [
            [Path(match.id).name for match in result.matches]
            for result in client.search_batch(
                [row["path"] for rows in cells for row in rows], method="two-stage"
            )
        ]
    rankings = [[_rank_as_published(snapshot, model, row) for row in rows] for rows in cells]
    top_1_rates = [
        [
            compute_percentage(
                ranking[stage][:1] == [row["file"]]
                for row, ranking in zip(rows, cell_rankings, strict=True)
            )
            for rows, cell_rankings in zip(cells, rankings, strict=True)
        ]
        for stage in (0, 1)
    ]
    print_table(
        "Two-stage, speech: right file first, %",
        ["", *CONDITIONS],
        [
            ["Histogram alone", *top_1_rates[0]],
            ["With K-L", *top_1_rates[1]],
            ["With alignment (the method)", *(score["right_file"] for score in scores)],
            ["The method, right position too", *(score["right"] for score in scores)],
        ],
    )
    truths = [row["file"] for rows in cells for row in rows]
    by_histogram, by_distance = zip(
        *(ranking for cell_rankings in rankings for ranking in cell_rankings), strict=True
    )
    print_table(
        "Two-stage, speech, the four conditions together, %",
        ["Returned", "Precision", "Recall"],
        [
            [
                "Every file over the histogram threshold",
                *_compute_precision_recall(truths, by_histogram),
            ],
            [
                "The best by histogram",
                *_compute_precision_recall(truths, [names[:1] for names in by_histogram]),
            ],
            [
                "The best by K-L",
                *_compute_precision_recall(truths, [names[:1] for names in by_distance]),
            ],
            ["The method's matches", *_compute_precision_recall(truths, returned_names)],
        ],
    )
    print_table(
        "Two-stage, the whole corpus, %",
        ["Right position", "Wrong file", "False alarms"],
        [[corpus_scores["right"], corpus_scores["wrong_file"], corpus_scores["false_alarm"]]],
    )
    _report_cost(snapshot, model, timing_rows, times)
    store.close()


def _rank_as_published(snapshot: Snapshot, model: Model, row: Row) -> list[list[str]]:
    """Rank the files over the threshold by their best window's intersection, and by its K-L.

    This is the paper's search alone: one histogram, a variable threshold and no alignment.
    """
    clip, scored_windows = _read_plain_clip(row, model), list[tuple[int, float, str]]()
    histogram, clip_matrix = _count_codes(clip), plain_search.compute_matrix(clip.mfccs)
    for view in snapshot.views:
        non_silent, windows = find_candidate_windows(view, histogram, model, variable=True)
        for slot, start, intersection in zip(
            *(field.tolist() for field in windows[1:4]), strict=True
        ):
            cepstra = view.segment.take_rows(
                CEPSTRA_COLUMN, non_silent.rows[start : start + len(clip.codes)]
            )
            matrix = plain_search.compute_matrix(frames.get_mfccs(cepstra).double().numpy())
            distance = plain_search.compute_distance(clip_matrix, matrix)
            scored_windows.append((-intersection, distance, Path(view.get_track(slot).id).name))
    rankings = sorted(scored_windows), sorted(scored_windows, key=lambda window: window[1])
    return [[name for *_, name in ranking] for ranking in rankings]


def _read_plain_clip(row: Row, model: Model) -> plain_search.Sound:
    """Read all of a clip's non-silent frames. Its codes are its histogram's, in bin order."""
    source = AudioSource(as_audio(row["path"]))
    histogram = read_clip(source, model).probes[0].histogram
    codes, cepstra = map(
        torch.cat, zip(*(chunk[:2] for chunk in source.iter_frames(model)), strict=True)
    )
    return plain_search.Sound(
        np.repeat(np.arange(len(histogram), dtype=np.uint8), histogram),
        frames.get_mfccs(cepstra[frames.is_non_silent_code(codes)]).double().numpy(),
    )


def _count_codes(clip: plain_search.Sound) -> torch.Tensor:
    """Return the clip's `(1, BINS)` histogram."""
    return torch.tensor(np.bincount(clip.codes, minlength=BINS)[None], dtype=torch.int32)


def _compute_precision_recall(
    truths: Sequence[str], returned: Sequence[Sequence[str]]
) -> list[float]:
    right_count = sum(truth in names for truth, names in zip(truths, returned, strict=True))
    return [100 * right_count / sum(map(len, returned)), 100 * right_count / len(truths)]


def _report_cost(
    snapshot: Snapshot, model: Model, rows: Sequence[Row], times: Mapping[str, NDArray[np.float64]]
) -> None:
    def to_sound(codes: torch.Tensor, cepstra: torch.Tensor) -> plain_search.Sound:
        is_non_silent = frames.is_non_silent_code(codes)
        return plain_search.Sound(
            codes[is_non_silent].numpy(), frames.get_mfccs(cepstra[is_non_silent]).double().numpy()
        )

    stored = (
        view.segment.get_track_columns(slot)
        for view in snapshot.views
        for slot in view.slots.tolist()
    )
    library = [
        to_sound(torch.tensor(columns[CODES_COLUMN]), torch.tensor(columns[CEPSTRA_COLUMN]))
        for columns in stored
    ]
    counts, jobs = [], []
    for row in rows:
        clip = _read_plain_clip(row, model)
        histogram = _count_codes(clip)
        jobs.append((clip, threshold := int(compute_thresholds(histogram.sum(-1), model))))
        window_count = sum(max(0, len(codes) - len(clip.codes) + 1) for codes, _ in library)
        counts.append([window_count])
        for variable in False, True:
            results = [
                find_candidate_windows(view, histogram, model, variable=variable)[1]
                for view in snapshot.views
            ]
            counts[-1].append(
                plain_search.search_library(library, clip, threshold, variable=variable)[1]
            )
            counts[-1].append(sum(part.evaluated + part.bounds for part in results))
    window_count, *evaluated_counts = np.sum(counts, axis=0)
    saved_percentages = [100 * (1 - count / window_count) for count in evaluated_counts]
    print_table(
        "Work saved",
        [f"% of {window_count // len(rows):,} windows a clip", "The paper's loop", "Batched"],
        [
            ["Skipping, fixed threshold", *saved_percentages[:2]],
            ["Skipping, variable threshold", *saved_percentages[2:]],
        ],
    )
    loop_times = harness.measure_milliseconds(
        lambda job: plain_search.search_library(library, *job), jobs
    )
    print_table(
        "Two-stage, 5 s clips, ms",
        ["", "Median", "p95"],
        [
            *([name, *np.percentile(values, [50, 95])] for name, values in times.items()),
            ["NumPy loop, features given", *np.percentile(loop_times, [50, 95])],
        ],
    )
