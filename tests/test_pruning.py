"""Pruning never changes a result: the batched kernel and the host's scan against brute force."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import plain_search
from earmark.index.kernels import budget, code_table, intersection
from earmark.index.two_stage import host_scan
from tests import literal
from tests.literal import create_tensor


@st.composite
def draw_case(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    bin_count, max_repeats = (
        draw(st.sampled_from([1, 3, 20, 128])),
        draw(st.sampled_from([1, 6, 80])),
    )

    def draw_codes(length):
        return np.repeat(
            rng.integers(bin_count, size=length), rng.integers(1, max_repeats + 1, length)
        )[:length]

    lengths = st.one_of(st.integers(0, 70), st.integers(0, 1500))
    library = [draw_codes(length) for length in draw(st.lists(lengths, min_size=1, max_size=5))]
    queries = []
    for size in draw(st.lists(st.integers(1, 200), min_size=1, max_size=3)):
        source = np.concatenate([library[rng.integers(len(library))], draw_codes(size)])
        query = source[rng.integers(len(source) - size + 1) :][:size]
        queries.append(
            np.where(rng.random(size) < draw(st.floats(0, 0.4)), draw_codes(size), query)
        )
    thresholds = [max(1, round(len(query) * draw(st.floats(0, 1)))) for query in queries]
    return library, queries, thresholds, rng.random(len(library)) < 0.9


def run_search(search, device, library, queries, thresholds, is_allowed):
    """Return sorted `[query, recording, start frame, shared frames]` rows, and the raw result."""
    table, _ = code_table.build_code_table(
        create_tensor(device, np.concatenate(library), torch.uint8),
        create_tensor(device, [len(codes) for codes in library], torch.long),
    )
    windows = search(
        table,
        create_tensor(
            device, [np.bincount(query, minlength=128) for query in queries], torch.int32
        ),
        thresholds=create_tensor(device, thresholds, torch.long),
        is_allowed=create_tensor(device, is_allowed, torch.bool),
    )
    start_frames = windows.start_frame - table.first_runs[windows.recording_index] * code_table.RUN
    fields = windows.query_index, windows.recording_index, start_frames, windows.shared_frames
    return sorted(torch.stack(fields, 1).tolist()), windows


def run_variable_search(device, *case):
    return run_search(intersection.search_windows, device, *case)


def assert_fixed_searches_return(expected, device, *case):
    """Check the batched kernel on `device`, and the host's scan."""
    batched = functools.partial(intersection.search_windows, variable=False)
    for search, search_device in (batched, device), (host_scan.scan_windows, "cpu"):
        rows, windows = run_search(search, search_device, *case)
        assert rows == expected
        assert windows.query_index.tolist() == sorted(windows.query_index.tolist())


def search_exhaustively(library, queries, thresholds, is_allowed, group_size):
    """Return the best of every `group_size` consecutive windows, if it passes its threshold."""
    expected = []
    for query_index, (query, threshold) in enumerate(zip(queries, thresholds, strict=True)):
        for recording_index in np.flatnonzero(is_allowed):
            scores = literal.score_every_window(library[recording_index], query)
            for first in range(0, len(scores), group_size):
                start = first + int(np.argmax(scores[first : first + group_size]))
                if scores[start] >= threshold:
                    expected.append([query_index, recording_index, start, scores[start]])
    return expected


@given(draw_case(), st.sampled_from([20_000, 8 << 20]))
def test_variable_threshold_finds_best_window_of_each_recording(device, case, budget_bytes):
    with mock.patch.dict(budget.BUDGET_BYTES, {device.type: budget_bytes}):
        assert run_variable_search(device, *case)[0] == search_exhaustively(*case, group_size=10**9)


@given(draw_case())
def test_fixed_threshold_finds_best_window_of_each_run(device, case):
    assert_fixed_searches_return(search_exhaustively(*case, code_table.RUN), device, *case)


@given(draw_case())
def test_sequential_reference_passes_same_recordings(case):
    library, queries, thresholds, _ = case
    rng = np.random.default_rng(0)
    *sounds, clip = (
        plain_search.Sound(codes, rng.normal(size=(len(codes), 12)))
        for codes in [*library, queries[0]]
    )
    results, _ = plain_search.search_library(sounds, clip, thresholds[0])
    expected = search_exhaustively(
        library, queries[:1], thresholds[:1], [True] * len(library), 10**9
    )
    assert sorted(index for _, index in results) == [index for _, index, *_ in expected]


def test_wrapped_prefix_sums_give_best_window_with_little_work(device):
    rng = np.random.default_rng(0)
    codes = np.where(rng.random(200_000) < 0.6, 5, rng.integers(64, size=200_000))
    query = codes[150_001:150_301] = np.where(rng.random(300) < 0.3, 5, rng.integers(64, 128, 300))
    rows, windows = run_variable_search(device, [codes], [query], [200], [True])
    assert rows == [[0, 0, 150_001, 300]]
    assert windows.evaluated + windows.bounds < 1000


@pytest.mark.parametrize("sizes", [[254, 257], [300, 60, 385], [386, 700, 100]])
@pytest.mark.parametrize("dominant_fraction", [0.5, 0.95])
def test_uint8_overflow_loses_no_window(device, sizes, dominant_fraction):
    rng = np.random.default_rng(0)
    library = [
        np.where(rng.random(length) < dominant_fraction, 5, rng.integers(128, size=length))
        for length in (1500, 40, 2100)
    ]
    queries = [library[2][777 : 777 + size] for size in sizes]
    case = library, queries, [round(0.7 * size) for size in sizes], [True] * 3
    assert_fixed_searches_return(search_exhaustively(*case, code_table.RUN), device, *case)


@pytest.mark.parametrize("size", [200, 30_000])
def test_int16_overflow_loses_no_block(device, size):
    codes = np.full(100_000, 5)
    codes[32_760] = 6
    query = codes[32_760 : 32_760 + size]
    rows, _ = run_variable_search(device, [codes[:70], codes], [query], [size], [False, True])
    assert rows == [[0, 1, 32_761 - size, size]]


@pytest.mark.parametrize("size", [385, 30_000])
def test_host_scan_equals_batched_kernel_across_tiles_and_overflows(size):
    """The table has several tiles, of which the first isn't allowed. Its prefix sums wrap."""
    rng = np.random.default_rng(0)
    library = [
        np.where(rng.random(length) < 0.8, 5, rng.integers(128, size=length))
        for length in (2_200_000, 2_100_000, 40_000)
    ]
    queries = [library[1][start : start + size] for start in (7, 1_994_000, 2_100_000 - size)]
    case = library, queries, [round(0.995 * size)] * 3, [False, True, True]
    expected, _ = run_search(
        functools.partial(intersection.search_windows, variable=False), "cpu", *case
    )
    assert {query_index for query_index, *_, shared in expected if shared == size} == {0, 1, 2}
    assert run_search(host_scan.scan_windows, "cpu", *case)[0] == expected
