"""The matcher's compiled loops, each against a plain computation of the same thing."""

import itertools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from earmark.index.features import embeddings
from earmark.index.matching import alignment, lists, retrieval, similarity, verifier
from earmark.index.model.architecture import CENTROID_COUNTS, ROW_MEASURE_COUNT
from earmark.index.model.weights import Model, read_default_model
from tests import format_1

MODELS = {
    "format 1": Path(format_1.__file__).with_name("sharded").joinpath("model.npz").read_bytes(),
    "format 2": read_default_model(),
}


def create_queries(bit_weights):
    auxiliary_outputs = np.zeros((*bit_weights.shape[:2], 3), np.float32)
    return similarity.quantise_queries(
        bit_weights, auxiliary_outputs, np.array([bit_weights.shape[1]])
    )


def unpack_planes(queries):
    """Return the signs and the magnitudes of the first window's positions."""
    bits = np.unpackbits(queries.planes[0].view(np.uint8), -1, bitorder="little").astype(int)
    return 2 * bits[:, 0] - 1, np.einsum("p,npb->nb", [8, 4, 2, 1], bits[:, 1:])


@pytest.mark.parametrize("name", MODELS)
def test_quantised_queries_approximate_dot_product(name):
    model, generator = Model.from_bytes(MODELS[name]), torch.Generator().manual_seed(0)
    vectors = torch.randn(40, {"format 1": 64, "format 2": 256}[name], generator=generator)
    vectors /= vectors.norm(dim=1, keepdim=True)
    stored = embeddings.pack_rows(embeddings.Embeddings(vectors, torch.zeros(40, 3)), model)
    expected = (vectors @ embeddings.unpack_rows(stored, model).vectors.T).numpy()
    queries = create_queries(embeddings.compute_bit_weights(vectors[None], model).numpy())
    signs, magnitudes = unpack_planes(queries)
    bits = 2 * np.unpackbits(stored.numpy()[:, :32], 1, bitorder="little").astype(int) - 1
    actual = (signs * magnitudes) @ bits.T * queries.factors[0, :, 1:] / 2
    assert np.abs(actual - expected).mean() < 0.02 and expected.diagonal().min() > 0.7
    np.testing.assert_allclose(
        queries.factors[0, :, 0], magnitudes.sum(1) * queries.factors[0, :, 1] / 2, 1e-5
    )


@pytest.mark.parametrize("neighbour_count", [1, 12, 3000])
@pytest.mark.parametrize("is_filtered", [False, True])
def test_scan_lists_returns_nearest_allowed_rows(neighbour_count, is_filtered):
    rng = np.random.default_rng(0)
    stored, assignments = (
        rng.integers(256, size=(2000, 35), dtype=np.uint8),
        rng.integers(1, 9, 2000, np.uint32),
    )
    is_allowed = rng.random(2000) < (0.5 if is_filtered else 1)
    queries = create_queries(rng.normal(size=(1, 20, 256)).astype(np.float32))
    probed_lists = np.array([rng.permutation(9)[:3] for _ in range(20)], np.int32)
    heaps = np.full((20, neighbour_count), retrieval._NO_NEIGHBOUR)
    inverted = lists.group_rows(stored, np.arange(2000), assignments, 9)
    bitmap = np.packbits(is_allowed, bitorder="little")[: 250 * is_filtered]
    retrieval._scan_lists(
        *inverted, bitmap, 0, probed_lists, queries.planes, np.zeros(20, int), np.arange(20), heaps
    )
    bits = 2 * np.unpackbits(stored[:, :32], 1, bitorder="little").astype(int) - 1
    for signs, magnitudes, probed, heap in zip(
        *unpack_planes(queries), probed_lists, heaps, strict=True
    ):
        rows = np.flatnonzero(is_allowed & np.isin(assignments, probed))
        expected = rows[
            ((bits[rows] != signs) @ (magnitudes >> 2)).argsort(stable=True)[:neighbour_count]
        ]
        assert (
            np.sort(heap[heap != retrieval._NO_NEIGHBOUR]) % 2**40
        ).tolist() == expected.tolist()


@pytest.mark.parametrize("centroid_count", CENTROID_COUNTS)
@pytest.mark.parametrize("list_count", [4, 60, 2000, 128**2])
def test_select_lists_returns_lowest_costs(list_count, centroid_count):
    scores = np.random.default_rng(0).normal(0, 0.1, (2, 9, centroid_count)).astype(np.float32)
    selections = retrieval._select_lists(
        retrieval._sort_centroids(scores), np.arange(9), list_count
    )
    for first, second, selected in zip(*scores, selections, strict=True):
        sums = np.add.outer(first, second).ravel()
        expected = (-sums).argsort()[:list_count]
        assert len(set(selected)) == list_count and selected.min() >= 0
        assert np.isin(selected, expected).mean() >= 0.75
        assert sums[selected].min() > sums[expected].min() - 0.005


def test_list_count_grows_with_the_segment():
    def count_lists(hours):
        rows = np.broadcast_to(np.uint8(0), (round(hours * 3600 / 0.128), 35))
        return lists.select_centroid_count(SimpleNamespace(columns={"sketches": rows})) ** 2

    assert [count_lists(hours) for hours in (1, 20, 100)] == [2**14, 2**16, 2**18]


@pytest.mark.parametrize("seed", range(5))
def test_find_best_path_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    gains, bases = rng.random((5, 4), np.float32), rng.integers(3, size=5)
    costs = rng.random(15, np.float32)
    costs[:4] = np.inf

    def score_path(states):
        return gains[range(5), states].sum() - costs[7 + np.diff(bases + states)].sum()

    expected = max(map(score_path, map(np.array, itertools.product(range(4), repeat=5))))
    assert score_path(alignment.find_best_path(gains, bases, costs)) == pytest.approx(
        expected, abs=1e-5
    )


def test_row_logits_ignore_padding(model):
    measures = torch.rand(3, 20, ROW_MEASURE_COUNT, generator=torch.Generator().manual_seed(0))
    measures = measures.to(model.device)
    measures[..., verifier.PRESENT_COLUMN] = 1
    padded = torch.cat([measures, torch.zeros_like(measures)], 1)
    expected, actual = (
        verifier.compute_row_logits(rows, model.tensors) for rows in (measures, padded)
    )
    torch.testing.assert_close(actual[:, :20], expected, atol=1e-3, rtol=1e-3)


def test_compile_loop_works_without_writable_cache(tmp_path):
    """Paths under a file can't be created, whoever runs the test."""
    (tmp_path / "__pycache__").touch()
    (tmp_path / "loop.py").write_text(
        "from earmark.index.runtime.compiler import compile_loop\n"
        "print(compile_loop(lambda x: x + 1)(2))"
    )
    variables = {name: str(tmp_path / "__pycache__") for name in ("HOME", "XDG_CACHE_HOME")}
    assert (
        subprocess.check_output([sys.executable, tmp_path / "loop.py"], env=os.environ | variables)
        == b"3\n"
    )
