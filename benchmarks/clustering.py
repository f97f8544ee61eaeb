"""Clustering the corpus: broadcast, segments, timbre, and the paper's method with its parts."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import soundfile
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score

from benchmarks import harness, score
from benchmarks.report import print_table
from benchmarks.similar import parse_file_name
from earmark.api import ClusterResult
from earmark.api.requests import Scale
from earmark.index.cluster import items, spaces
from earmark.index.cluster.bandwidth import estimate_by_neighbours
from earmark.index.cluster.grouping import cluster_points
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.store.directory import Store

SETS = ("0", "1", "2", "3")
_SMALL_SETS = ("one", "two")
_TICKS_PER_SECOND = 10


def run_benchmark(corpus: Path, index: Path) -> None:
    """Print the accuracy of each feature space on the corpus."""
    scores: dict[str, list[score.Row]] = {}
    for name in SETS + _SMALL_SETS:
        directory = corpus / "clusters" / name
        for variant, assignment in _cluster_variants(directory).items():
            scores.setdefault(variant, []).append(score.score_clusters(directory, assignment))
    rows = []
    for variant, results in scores.items():
        cells = [f"{row['accuracy']} ({row['clusters']})" for row in results]
        mean = np.mean([row["accuracy"] for row in results[: len(SETS)]])
        rows.append([variant, *cells[: len(SETS)], mean, *cells[len(SETS) :]])
    print_table("One-to-one accuracy in % (clusters)", ["", *SETS, "Mean", *_SMALL_SETS], rows)
    print_table(
        "Segments of an hour",
        ["Time in the right cluster, %", "Clusters"],
        [_measure_segments(corpus)],
    )
    with harness.serve_index(index) as client:
        calls = [
            item.id for item in client.list() if parse_file_name(Path(item.id).name)[0] == "speech"
        ]
        voices = _get_assignment(client.cluster(features="timbre", ids=calls))
    agreement = adjusted_rand_score(
        [parse_file_name(name)[1] for name in voices], list(voices.values())
    )
    print_table(
        "Timbre",
        ["Calls", "Clusters", "Adjusted Rand index"],
        [[len(calls), len(set(voices.values())), agreement]],
    )


def _get_assignment(result: ClusterResult) -> dict[str, int]:
    return {Path(id).name: n for n, cluster in enumerate(result.clusters) for id in cluster.members}


def _cluster_variants(directory: Path) -> Mapping[str, Mapping[str, int]]:
    with tempfile.TemporaryDirectory() as index:
        with harness.serve_index(Path(index)) as client:
            client.add_many(sorted(directory.glob("*.wav")))
            assignments = {
                "broadcast": _get_assignment(client.cluster()),
                "wavelet": _get_assignment(client.cluster(features="wavelet")),
            }
        store = Store(Path(index), torch.device("cpu"), create=False)
        snapshot = store.get_snapshot()
        store.close()
    view_items = (
        items.create_track_items(view.segment, torch.arange(view.segment.slot_count))
        for view in snapshot.views
    )
    features = torch.cat([spaces.extract_wavelet_features(part)[0] for part in view_items])
    variants = {
        "wavelet, without the corrections": spaces.SPACES["wavelet"].project_features(features),
        "wavelet, without PCA": spaces.project_wavelet_features(features),
        "wavelet, without PCA or scaling": features,
        "wavelet, every feature at unit variance": features / features.std(0),
    }
    names = [Path(id).name for view in snapshot.views for id in view.ids]
    for variant, points in variants.items():
        labels = cluster_points(
            points, Scale(), estimate_by_neighbours, corrected="corrections" not in variant
        ).labels
        assignments[variant] = dict(zip(names, labels.tolist(), strict=True))
    return assignments


def _measure_segments(corpus: Path) -> Sequence[float]:
    """Join the sets' segments, in their random order, into one recording of an hour."""
    expected_labels: list[str] = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "hour.wav")
        with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1, "PCM_16") as file:
            for directory in (corpus / "clusters" / name for name in SETS):
                for name, label in json.loads((directory / "labels.json").read_text()).items():
                    if file.tell() < 3600 * SAMPLE_RATE:
                        file.write(harness.read_samples(directory / name).clip(-1, 1))
                        expected_labels += [label] * (
                            file.tell() * _TICKS_PER_SECOND // SAMPLE_RATE - len(expected_labels)
                        )
        with harness.serve_index(Path(temporary_directory, "index")) as client:
            client.add(path)
            clusters = client.cluster(segments=True).clusters
    classes = np.unique(expected_labels, return_inverse=True)[1]
    ticks = np.zeros((len(clusters), classes.max() + 1))
    for row, cluster in zip(ticks, clusters, strict=True):
        for segment in cluster.segments:
            span = slice(
                round(segment.start_seconds * _TICKS_PER_SECOND),
                round(segment.end_seconds * _TICKS_PER_SECOND),
            )
            row += np.bincount(classes[span], minlength=len(row))
    return 100 * ticks[linear_sum_assignment(-ticks)].sum() / len(expected_labels), len(clusters)
