"""The kernels, checked against the literal equations in `literal.py` and against NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from earmark.index.kernels import alignment, divergence, embedding, ranking, zcr
from earmark.index.kernels.pca import compute_pca
from tests import literal
from tests.literal import create_tensor


def compute_gaussians(device, features):
    mask = torch.ones(features.shape[:-1], device=device)
    return divergence.compute_gaussian(
        divergence.compute_moments(create_tensor(device, features, torch.float64), mask)
    )


def test_zero_crossings_follow_equation_2(device):
    samples = np.random.default_rng(0).integers(-50, 50, (2, 3 + 5 * 128))
    actual = zcr.count_zero_crossings(create_tensor(device, samples), hop_samples=128, frame_hops=2)
    expected = [
        [
            [literal.count_zero_crossings(row[128 * frame :][:259], order) for order in range(3)]
            for frame in range(4)
        ]
        for row in samples
    ]
    assert actual.tolist() == expected


def test_quantise_rates_uses_every_joint_bin(device):
    edges = create_tensor(device, [[0, 1, 2, 3, 4, 5, 6]] + [[0, 1, 2] + [np.inf] * 4] * 2)
    rates = torch.cartesian_prod(*(torch.arange(n, device=device) for n in zcr.LEVELS))
    assert zcr.quantise_rates(rates, edges=edges).tolist() == list(range(zcr.BINS))


def test_histograms_and_their_intersection_follow_equation_1(device):
    rng = np.random.default_rng(1)
    codes, mask = rng.integers(128, size=(2, 300)), rng.random((2, 300)) < 0.7
    actual = zcr.compute_histograms(
        create_tensor(device, codes, torch.uint8), create_tensor(device, mask, torch.bool)
    )
    expected = [
        literal.compute_histogram(row[row_mask]) for row, row_mask in zip(codes, mask, strict=True)
    ]
    assert actual.tolist() == np.array(expected).tolist()
    similarity = literal.intersect_histograms(*(counts / counts.sum() for counts in expected))
    assert zcr.intersect_histograms(*actual).item() == pytest.approx(similarity)


@given(st.integers(0, 10_000))
def test_downscale_histograms_preserves_total_and_proportions(seed):
    counts = torch.tensor(np.bincount(np.random.default_rng(seed).integers(128, size=400)))
    downscaled = zcr.downscale_histograms(counts, 4)
    assert downscaled.sum() == 100 and (downscaled - counts / 4).abs().max() < 1


def test_autocorrelation_follows_equation_5_over_chunks(device):
    rng = np.random.default_rng(2)
    features = rng.normal(5, 9, (3, 200, 12)) @ rng.normal(size=(12, 12))
    mask = rng.random((3, 200)) < 0.8
    chunks = zip(
        create_tensor(device, features, torch.float64).split(70, 1),
        create_tensor(device, mask).split(70, 1),
        strict=True,
    )
    actual = divergence.compute_gaussian(
        sum(divergence.compute_moments(*chunk) for chunk in chunks)
    )
    for n in range(3):
        expected = literal.compute_autocorrelation(features[n][mask[n]], divergence.VARIANCE_FLOOR)
        np.testing.assert_allclose(actual.autocorrelation[n].cpu(), expected, atol=1e-9)
        np.testing.assert_allclose(actual.mean[n].cpu(), features[n][mask[n]].mean(0))


@pytest.mark.parametrize("standardised", [True, False])
def test_kl_distance_follows_equation_6_for_all_pairs(device, standardised):
    rng = np.random.default_rng(3)
    features = rng.normal(size=(4, 90, 12)) @ rng.normal(0, 3, (4, 12, 12)) + rng.normal(
        0, 5, (4, 1, 12)
    )
    terms = divergence.compute_kl_terms(
        compute_gaussians(device, features), standardised=standardised
    )
    parameters = []
    for sequence in features:
        matrix = literal.compute_autocorrelation(
            sequence, divergence.VARIANCE_FLOOR
        ) + divergence.RIDGE * np.eye(12)
        deviation = np.sqrt(sequence.var(0) + divergence.VARIANCE_FLOOR)
        parameters.append(
            (np.zeros(12), matrix)
            if standardised
            else (sequence.mean(0), matrix * np.outer(deviation, deviation))
        )
    expected = [
        [literal.compute_kl_distance(*first, *second) for second in parameters]
        for first in parameters
    ]
    np.testing.assert_allclose(
        divergence.compute_kl_distance(terms, terms).cpu(), expected, atol=1e-6
    )


def test_kl_distance_of_constant_features_is_finite(device):
    features = np.stack([np.full((50, 12), 7.0), np.random.default_rng(0).normal(0, 9, (50, 12))])
    terms = divergence.compute_kl_terms(compute_gaussians(device, features), standardised=True)
    distances = divergence.compute_kl_distance(terms, terms)
    assert distances.isfinite().all() and distances[0, 1] > 10


def test_pca_follows_equations_1_to_3(device):
    rng = np.random.default_rng(4)
    points = rng.normal(size=(2, 60, 14)) @ rng.normal(size=(14, 14))
    rotated, variances = (
        output.cpu().numpy() for output in compute_pca(create_tensor(device, points, torch.float64))
    )
    for n in range(2):
        expected, values = literal.compute_pca(points[n])
        np.testing.assert_allclose(variances[n], values, atol=1e-9)
        np.testing.assert_allclose(
            rotated[n], expected * np.sign(expected[0] * rotated[n, 0]), atol=1e-7
        )


def test_correlate_lags_returns_cosine_at_every_lag(device):
    rng = np.random.default_rng(7)
    query, references = rng.normal(0, 9, (30, 13)), rng.normal(0, 9, (2, 50, 13))
    windows = [[reference[lag : lag + 30].ravel() for lag in range(21)] for reference in references]
    expected = windows @ query.ravel() / np.linalg.norm(windows, axis=-1) / np.linalg.norm(query)
    mask = torch.ones(30, dtype=torch.bool, device=device)
    bank = alignment.build_lag_bank(create_tensor(device, query), mask, max_lag=20)
    cosines = alignment.correlate_lags(bank, create_tensor(device, references))
    np.testing.assert_allclose(cosines.cpu(), expected, atol=1e-4)


def test_correlate_lags_applies_strides_and_mask(device):
    rng = np.random.default_rng(7)
    query, reference = rng.normal(0, 9, (30, 13)), rng.normal(0, 9, (50, 13))
    mask, expected = rng.random(30) < 0.7, []
    for lag in range(0, 21, 2):
        used_frames = np.flatnonzero(mask & ((np.arange(30) + lag) % 4 == 0))
        first, second = query[used_frames].ravel(), reference[used_frames + lag].ravel()
        expected.append(first @ second / np.linalg.norm(first) / np.linalg.norm(second))
    bank = alignment.build_lag_bank(
        create_tensor(device, query),
        torch.tensor(mask, device=device),
        max_lag=20,
        lag_stride=2,
        row_stride=4,
    )
    (cosines,) = alignment.correlate_lags(bank, create_tensor(device, reference[None, ::4]))
    np.testing.assert_allclose(cosines.cpu(), expected, atol=1e-4)


def test_correlate_sections_splits_by_energy_and_applies_mask(device):
    query = np.repeat([2.0, 1.0, 9.0], [2, 8, 3])[:, None]
    reference = query * np.repeat([1, -1, 1], [2, 8, 3])[:, None]
    mask = torch.arange(13, device=device) < 10
    cosines = alignment.correlate_sections(
        create_tensor(device, query), mask, create_tensor(device, reference[None]), 2
    )
    np.testing.assert_allclose(cosines.cpu(), [[1, -1]], atol=1e-4)


def test_find_peaks_interpolates_between_samples(device):
    scores = -((torch.arange(9.0, device=device) - 3.3) ** 2)
    assert alignment.find_peaks(scores[None])[1].item() == pytest.approx(3.3, abs=1e-4)


def test_embedding_is_independent_of_batch_and_code_preserves_signs(model):
    magnitudes = create_tensor(model.device, np.random.default_rng(9).rayleigh(size=(3, 60, 480)))
    vectors, _ = embedding.embed_spectra(magnitudes, model.tensors, phases=2)
    single, _ = embedding.embed_spectra(magnitudes[1:2], model.tensors, phases=2)
    torch.testing.assert_close(vectors[1:2], single, atol=2e-3, rtol=0)
    assert torch.equal(embedding.unpack_codes(embedding.pack_codes(vectors)), vectors.sign() / 16)


def test_select_top_k_per_group_orders_by_group_then_score(device):
    groups = torch.tensor([2, 2, 2, 5, 7, 7], device=device)
    scores = torch.tensor([-3.0, -1, -1, -9, 0, 4], device=device)
    assert ranking.select_top_k_per_group(groups, scores, 2).tolist() == [1, 2, 3, 5, 4]
    assert ranking.select_top_k_per_group(groups, scores, 9).tolist() == [1, 2, 0, 3, 5, 4]
