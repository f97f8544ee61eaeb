"""Checks a GPU's answers against the CPU's, and then times its kernels and a real server.

The checks and kernels need only torch, NumPy and numba. The server needs all of Earmark's
dependencies, and is skipped without them.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import report
from benchmarks.gpu_archive import SyntheticIndex, extract_columns
from earmark.api.errors import EarmarkError
from earmark.api.requests import Method, Scale, ignore_progress
from earmark.index.cluster.vectors import cluster_vectors
from earmark.index.features.columns import (
    CEPSTRA_COLUMN,
    CODES_COLUMN,
    EMBEDDINGS_COLUMN,
    GAUSSIAN_COLUMNS,
    HISTOGRAM_COLUMN,
)
from earmark.index.features.embeddings import unpack_rows
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.kernels import divergence, mean_shift
from earmark.index.runtime.device import format_device, select_device
from earmark.index.two_stage import histogram_filter

_CPU = torch.device("cpu")
_METHODS: tuple[Method, ...] = "auto", "two-stage"
# The embedding network's, for a second of audio.
_FEATURE_FLOPS = 9.4e6


def _generate_points(count: int, device: torch.device) -> torch.Tensor:
    """Return `(count, 14)` points in eight blobs, in units of the bandwidth."""
    rng = np.random.default_rng(0)
    points = rng.normal(0, 2, (8, 14))[np.arange(count) % 8] + rng.normal(size=(count, 14))
    return torch.tensor(points / 1.5, dtype=torch.float32, device=device)


def _compute_agreement(first: torch.Tensor, second: torch.Tensor) -> float:
    """Return the purity of two `(points,)` labellings, in the direction where it is lower."""
    width = int(second.max()) + 1
    pairs, counts = torch.unique(first.cpu() * width + second.cpu(), return_counts=True)
    overlaps = (
        counts.new_zeros(len(first)).scatter_reduce(0, labels, counts, "amax").sum()
        for labels in (pairs // width, pairs % width)
    )
    return float(min(overlaps)) / len(first)


def run_checks(
    archive: SyntheticIndex, reference: SyntheticIndex, point_count: int
) -> Iterator[tuple[str, float, float]]:
    """Yield each check's name, the fraction that agrees with `reference`, and its minimum."""
    device = archive.models.primary_model.device
    actual_columns, expected_columns = (
        {
            name: segment.get_tensor(name).cpu()
            for name in (CODES_COLUMN, CEPSTRA_COLUMN, EMBEDDINGS_COLUMN)
        }
        for segment in (
            archive.backend.snapshot.views[0].segment,
            reference.backend.snapshot.views[0].segment,
        )
    )
    differences = (actual_columns[CEPSTRA_COLUMN].int() - expected_columns[CEPSTRA_COLUMN]).abs()
    actual, expected = (
        unpack_rows(columns[EMBEDDINGS_COLUMN], reference.models.primary_model)
        for columns in (actual_columns, expected_columns)
    )
    cosines = torch.cosine_similarity(actual.vectors, expected.vectors)
    yield (
        "ZCR codes",
        float((actual_columns[CODES_COLUMN] == expected_columns[CODES_COLUMN]).float().mean()),
        0.99,
    )
    yield "MFCCs, within 1", float((differences <= 1).float().mean()), 0.999
    yield "Codes, cosine over 0.98", float((cosines > 0.98).float().mean()), 0.999
    for method in _METHODS:
        best_matches = (
            [
                [(match.id, round(match.start_seconds, 1)) for match in result.matches[:1]]
                for result in results
            ]
            for results in (
                index.search(index.cut_clips(), method) for index in (archive, reference)
            )
        )
        agreements = [
            bool(actual_match) and actual_match == expected_match
            for actual_match, expected_match in zip(*best_matches, strict=True)
        ]
        yield f"Best positions by `{method}`", statistics.mean(agreements), 0.9
    few_points, many_points = _generate_points(3000, device), _generate_points(point_count, device)
    yield (
        "Mean-shift",
        _compute_agreement(
            *(
                mean_shift.find_modes(copy, ignore_progress)[1]
                for copy in (few_points, few_points.cpu())
            )
        ),
        0.999,
    )
    float32_labels = mean_shift.converge_seeds(
        many_points, mean_shift.prepare_density(many_points), ignore_progress
    )[1]
    yield (
        "Mean-shift, against float32",
        _compute_agreement(mean_shift.find_modes(many_points, ignore_progress)[1], float32_labels),
        0.999,
    )


def time_kernels(archive: SyntheticIndex, hours: float, point_count: int) -> Iterator[list[object]]:
    """Yield each kernel's name, milliseconds and lower bound.

    The bound is the time of its minimum arithmetic or memory traffic, at the measured peak.
    """
    model = archive.models.primary_model
    device = model.device

    def measure_ms(call: Callable[[], object], repeats: int = 5) -> float:
        times = []
        for _ in range(repeats + 1):
            start_time = time.perf_counter()
            call()
            torch.get_device_module(device).synchronize()
            times.append(1000 * (time.perf_counter() - start_time))
        return statistics.median(times[1:])

    size = 4096 if device.type == "cuda" else 512
    square, block = torch.ones(size, size, device=device), torch.ones(16 * size**2, device=device)
    byte_ms = measure_ms(block.clone) / (2 * block.nbytes)
    flop_ms = measure_ms(partial(torch.mm, square, square)) / (2 * size**3)

    audio = np.resize(archive.recordings[-1], round(min(1, hours) * 3600 * SAMPLE_RATE))
    elapsed_ms, seconds = (
        measure_ms(lambda: extract_columns(audio, model)),
        len(audio) / SAMPLE_RATE,
    )
    name = f"Features of {seconds:,.0f} s: {1000 * seconds / elapsed_ms:,.0f}x real time"
    yield [name, elapsed_ms, seconds * _FEATURE_FLOPS * flop_ms]

    view = archive.backend.snapshot.views[-1]
    view_hours = f"{view.selected_sample_count / SAMPLE_RATE / 3600:.3g} h"
    query_histogram = view.segment.get_tensor(HISTOGRAM_COLUMN)[:1] // 12
    elapsed_ms = measure_ms(
        lambda: histogram_filter.find_candidate_windows(view, query_histogram, model)
    )
    yield [
        f"Histogram filter, {view_hours}",
        elapsed_ms,
        view.segment.get_tensor(HISTOGRAM_COLUMN).nbytes * byte_ms,
    ]
    fields = (view.segment.get_tensor(name) for name in GAUSSIAN_COLUMNS)
    terms = divergence.compute_kl_terms(divergence.Gaussian(*fields), standardised=True)
    count, elapsed_ms = (
        len(terms.natural),
        measure_ms(lambda: divergence.compute_kl_distance(terms, terms)),
    )
    yield [f"K-L of {count:,} x {count:,}", elapsed_ms, 4 * count**2 * 144 * flop_ms]

    vectors = _generate_points(point_count, _CPU).numpy()
    elapsed_ms = measure_ms(lambda: cluster_vectors(vectors, Scale(), device), 1)
    yield [f"Mean-shift of {point_count:,} x 14, choosing the bandwidth too", elapsed_ms]


@torch.inference_mode()
def main() -> None:
    """Run the checks, and the timings if they pass."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="`cpu` checks the benchmark itself")
    parser.add_argument("--hours", type=float, default=1000, help="of synthetic features")
    parser.add_argument("--added-hours", type=float, default=40, help="of WAV files to add")
    parser.add_argument("--clips", type=int, default=480, help="to search for through the server")
    parser.add_argument("--callers", type=int, default=8, help="concurrent client processes")
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--docs", type=Path, help="rewrite the tables in this directory")
    arguments = parser.parse_args()
    try:
        device, report.docs_directory = select_device(arguments.device), arguments.docs
    except EarmarkError as error:
        parser.exit(1, f"{error}\n")
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryDirectory() as reference_directory,
    ):
        archive = SyntheticIndex(Path(directory), device, arguments.hours)
        agreements = list(
            run_checks(
                archive, SyntheticIndex(Path(reference_directory), _CPU, 0), arguments.points // 5
            )
        )
        report.print_table(
            "GPU checks", [format_device(device), "Agree with the CPU", "At least"], agreements
        )
        if any(fraction < min_fraction for _, fraction, min_fraction in agreements):
            parser.exit(1, "the device's answers differ from the CPU's\n")
        rows = time_kernels(archive, arguments.hours, arguments.points)
        report.print_table("GPU times", [format_device(device), "ms", "Limit, ms"], rows)
        archive.store.close()
        del archive  # Leaves the device's memory to the server.
        torch.cuda.empty_cache()
        try:
            from benchmarks import gpu_server
        except ModuleNotFoundError as error:
            print(f"\nThe server's table is skipped: {error}")
            return
        load = gpu_server.Load(arguments.added_hours, arguments.clips, arguments.callers)
        gpu_server.compare_devices(Path(directory), device, load)


if __name__ == "__main__":
    main()
