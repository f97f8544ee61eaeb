"""Which errors move work from the device to the host, and which work never leaves the host."""

import pytest
import torch

from earmark.api import Filter
from earmark.api.audio import as_audio
from earmark.api.requests import ClusterOptions, ignore_progress
from earmark.index.backend import profile_search
from earmark.index.cluster import recordings
from earmark.index.features import frames
from earmark.index.kernels import spectra
from earmark.index.kernels.budget import HOST
from earmark.index.model.runner import ModelRunner
from earmark.index.model.weights import Model, read_default_model
from earmark.index.queries.similar import compute_profile
from earmark.index.sources.readers import AudioSource
from tests.conftest import add_all, build_library, cut_excerpt, search_samples
from tests.fake_cuda import ALLOCATION_ERRORS


def run_with_error(error):
    """Return whether an operation that raises `error` is retried with the CPU model."""
    model_runner = ModelRunner(read_default_model(), HOST)

    def operation(model):
        if model is model_runner.primary_model:
            raise error
        return model

    return model_runner.run(operation) is model_runner.cpu_model


@pytest.mark.parametrize("error", ALLOCATION_ERRORS, ids=repr)
def test_allocation_failure_falls_back_to_host(error):
    assert run_with_error(error)


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("cuFFT error: CUFFT_INVALID_SIZE"),
    ],
    ids=repr,
)
def test_other_cuda_error_propagates(error):
    with pytest.raises(type(error), match=str(error)):
        run_with_error(error)


@pytest.mark.parametrize("error", ALLOCATION_ERRORS[1:], ids=repr)
def test_add_and_search_survive_allocation_failure_in_fft(index, client, monkeypatch, error):
    """Each FFT with the primary model's window fails, as it would on a full GPU."""
    primary_window, failures = index._model_runner.primary_model["mfcc.window"], []

    def compute_or_fail(samples, *, window, **options):
        if window is primary_window:
            failures.append(error)
            raise error
        return spectra.compute_band_powers(samples, window=window, **options)

    monkeypatch.setattr(frames, "compute_band_powers", compute_or_fail)
    speech = cut_excerpt(build_library()["low/0"], 0, 8)
    add_all(client, {"speech": speech})
    for method in "auto", "two-stage":
        failures.clear()
        (match,) = search_samples(client, cut_excerpt(speech, 2, 4), method=method)
        assert failures and match.start_seconds == pytest.approx(2, abs=0.15)


def test_to_host_does_not_copy_host_model():
    model = Model.from_bytes(read_default_model())
    assert model.to_host() is model


def test_small_index_is_ranked_and_clustered_on_host(index):
    """Tensors on the meta device have no values, so any work that reaches it raises."""
    host_model, meta_model = (
        Model.from_bytes(read_default_model(), name) for name in ("cpu", "meta")
    )
    add_all(index, {id: build_library()[id] for id in ("low/0", "music/0")})
    snapshot, options = index.create_backend(Filter()).snapshot, ClusterOptions()
    profile = compute_profile([AudioSource(as_audio(build_library()["low/0"], 8000))], host_model)
    assert profile_search.find_similar_tracks(snapshot, profile, 1, "", meta_model)[0].id == "low/0"
    item_features = recordings.extract_item_features(snapshot, options, meta_model)
    assert recordings.cluster_recordings(
        item_features, options, ignore_progress, meta_model
    ).clusters
