"""Traces device stages with fake CUDA tensors, on which a host read or a dynamic shape raises."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._pytree import tree_map_only

from earmark.index.backend import profile_search
from earmark.index.kernels import alignment, divergence, intersection
from earmark.index.kernels.code_table import RUN, build_code_table
from earmark.index.kernels.zcr import BINS
from tests.fake_cuda import create_cuda_tensor, trace_fake_cuda


@pytest.fixture
def trace():
    with trace_fake_cuda() as cuda_trace:
        yield cuda_trace


@pytest.fixture(scope="module")
def host_table():
    codes = torch.from_numpy(np.random.default_rng(0).integers(BINS, size=70_000, dtype=np.uint8))
    return build_code_table(codes, torch.tensor([30_000, 40_000]))[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
    ],
    ids=["item", "nonzero", "mask", "unique", "tolist", "download"],
)
def test_tracing_rejects_host_synchronisation(trace, read):
    with pytest.raises((DataDependentOutputException, DynamicOutputShapeException, AssertionError)):
        read(create_cuda_tensor(4))


@pytest.mark.parametrize("query_count", [1, 5])
@pytest.mark.parametrize("max_frames", [300, 2000])
def test_intersection_stages_have_static_shapes(host_table, trace, query_count, max_frames):
    table = tree_map_only(
        torch.Tensor, lambda x: create_cuda_tensor(*x.shape, dtype=x.dtype), host_table
    )
    queries = create_cuda_tensor(query_count, BINS, dtype=torch.int32)
    thresholds = create_cuda_tensor(query_count, dtype=torch.long)
    is_allowed, indices = (
        create_cuda_tensor(2, dtype=torch.bool),
        create_cuda_tensor(9000, dtype=torch.long),
    )
    trace.operations.clear()
    batch = intersection.QueryBatch(table, queries, thresholds, is_allowed, max_frames)
    assert batch.prefilter_blocks().shape == (query_count, 3)
    for stage in batch.prefilter_groups, batch.compute_bounds, batch.evaluate_runs:
        assert len(intersection.run_stage(stage, indices, indices, 64 * RUN)) == len(indices)
    assert len(trace.operations) <= 180


@pytest.mark.parametrize("standardised", [False, True])
def test_kl_distances_have_static_shapes(trace, standardised):
    moments = divergence.compute_moments(
        create_cuda_tensor(50, 300, 12), create_cuda_tensor(50, 300, dtype=torch.bool)
    )
    gaussians = divergence.compute_gaussian(moments.double())
    terms = divergence.compute_kl_terms(gaussians, standardised=standardised)
    assert divergence.compute_kl_distance(terms, terms).shape == (50, 50)
    assert len(trace.operations) <= 50


def test_sounds_like_scores_have_static_shapes(trace):
    query_terms, terms = (
        divergence.KlTerms(*create_cuda_tensor(2, count, 157, dtype=torch.float64))
        for count in (1, 30_000)
    )
    mask = create_cuda_tensor(30_000, dtype=torch.bool)
    profiles = create_cuda_tensor(30_000, BINS), mask, terms
    scores = profile_search.compute_scores(create_cuda_tensor(1, BINS), query_terms, profiles, mask)
    assert scores.shape == (30_000, 3) and len(trace.operations) <= 30


def test_frame_alignment_has_static_shapes(trace):
    mask = create_cuda_tensor(300, dtype=torch.bool)
    query = alignment.compute_contours(create_cuda_tensor(300, 13), mask)
    bank = alignment.build_lag_bank(query, mask, max_lag=8)
    scores, lags = alignment.find_peaks(
        alignment.correlate_lags(bank, create_cuda_tensor(40, 308, 13))
    )
    sections = alignment.correlate_sections(query, mask, create_cuda_tensor(40, 300, 13), 4)
    assert scores.shape == lags.shape == (40,) and sections.shape == (40, 4)
