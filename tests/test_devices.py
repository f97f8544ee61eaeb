"""Device placement, the device's memory budget and torch's thread count, checked without a GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from earmark.api import Filter, Stored
from earmark.index import Index
from earmark.index.matching import retrieval
from earmark.index.runtime import device
from earmark.index.runtime.batching import DynamicBatcher
from earmark.index.store.derived import Derivable
from tests.conftest import add_all, build_library, cut_excerpt, search_samples
from tests.test_package import ROOT


def run_on_calling_thread(batcher, requests):
    return [batcher._process(*request) for request in requests]


@pytest.mark.parametrize(("max_exact_rows", "capacity_bytes"), [(10**9, 10**9), (0, 10**9), (0, 0)])
def test_no_tensor_is_created_on_default_device(
    tmp_path, monkeypatch, max_exact_rows, capacity_bytes
):
    """The cases are an exact scan, inverted lists, and an index that exceeds the capacity."""
    monkeypatch.setattr(retrieval, "MAX_EXACT_ROWS", max_exact_rows)
    monkeypatch.setattr(device, "get_capacity_bytes", lambda _: capacity_bytes)
    monkeypatch.setattr(DynamicBatcher, "run", run_on_calling_thread)
    speech = build_library()["low/0"]
    with Index(tmp_path, device="cpu") as index, torch.device("meta"):
        add_all(index, {"twice": np.tile(speech, 2), "other": build_library()["music/0"]})
        assert len(search_samples(index, cut_excerpt(speech, 2, 12))) == 2
        assert (
            search_samples(index, cut_excerpt(speech, 2.048, 0.28), min_confidence=0)[0].id
            == "twice"
        )
        assert search_samples(index, cut_excerpt(speech, 2, 4), method="two-stage")[0].id == "twice"
        assert len(index.search(Stored("twice", end_seconds=9)).matches) == 2
        assert [finding.id for finding in index.search_all(speech, sample_rate=8000)] == ["twice"]
        assert index.duplicates(filter=Filter(id_prefix="t")) == []
        assert index.similar(speech, sample_rate=8000).neighbours[0].id == "twice"
        for features in "broadcast", "timbre", "wavelet":
            (cluster,) = index.cluster(
                features=features, segments=True, bandwidth=99, points=True
            ).clusters
            assert cluster.members == ["other", "twice"]
        vectors = (
            np.random.default_rng(0).normal(size=(3000, 3)) + 20 * (np.arange(3000) % 2)[:, None]
        )
        assert len(index.cluster_vectors(vectors).centres) == 2


def test_reservation_is_released_with_its_owner(monkeypatch):
    monkeypatch.setattr(device, "get_capacity_bytes", lambda _: 10)
    first, second, meta_device = Derivable(), Derivable(), torch.device("meta")
    assert device.reserve_memory(first, 6, meta_device) and not device.reserve_memory(
        second, 6, meta_device
    )
    del first
    assert device.reserve_memory(second, 6, meta_device)


def test_embedded_index_leaves_torch_thread_count_unchanged(tmp_path):
    """Search threads lower their count. Neither the caller nor its new threads may see it."""
    speech, original_count = cut_excerpt(build_library()["low/0"], 0, 8), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with Index(tmp_path, device="cpu") as index:
            add_all(index, {"speech": speech})
            for method in "auto", "two-stage":
                assert search_samples(index, cut_excerpt(speech, 2, 4), method=method)
            with ThreadPoolExecutor(1) as executor:
                assert executor.submit(torch.get_num_threads).result() == 3
            assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(original_count)


def test_gpu_benchmark_needs_only_torch_numpy_and_numba():
    absent_modules = "av pywt loky scipy sklearn grpc click tabulate tqdm psutil soundfile ray"
    program = f"""import runpy, sys
sys.modules.update(dict.fromkeys({absent_modules.split()}))
runpy.run_module("benchmarks.gpu", run_name="__main__")"""
    flags = "--device", "cpu", "--hours", "2", "--points", "2000"
    # Beside another test process, a second OpenMP thread would spend most of its time waiting.
    command = ["env", "OMP_NUM_THREADS=1", sys.executable, "-c", program, *flags]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "| Best positions by `auto` | 1 |" in output and "Mean-shift of 2,000" in output
