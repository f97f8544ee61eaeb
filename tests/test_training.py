"""`make model` in its tiny configuration, and the filters that degrade its audio."""

import contextlib
import functools
from importlib import resources

import numpy as np
import pytest
import torch

from earmark.index import Index
from earmark.index.model.weights import FORMAT_1_MATCHER, read_default_model
from earmark.index.store.directory import Store
from examples import sounds
from tests.conftest import add_all, build_library, cut_excerpt, get_offset_seconds, search_samples
from training import filters, recordings
from training.__main__ import main

CPU = torch.device("cpu")
# JSON text, and bin edges that are padded with infinity.
NOT_FINITE = "settings", "zcr.edges"


def read_shapes(path):
    with np.load(path) as arrays:
        assert all(np.isfinite(arrays[name]).all() for name in arrays if name not in NOT_FINITE)
        return {name: arrays[name].shape for name in arrays}


def test_tiny_training_writes_model_that_indexes_and_searches(tmp_path, monkeypatch, request):
    # Beside another test process, a second OpenMP thread would spend most of its time waiting.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    shipped_bytes = read_default_model()
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # Each worker process would import torch again.
    monkeypatch.setattr(recordings, "unpack_package", lambda *_: pytest.fail("it downloads"))
    with torch.random.fork_rng():
        main([str(tmp_path), "--tiny", "--device", "cpu"])

    assert read_default_model() == shipped_bytes
    for name in "model.npz", FORMAT_1_MATCHER:
        shipped_path = resources.files("earmark.index.model") / name
        assert read_shapes(tmp_path / "tiny" / name) == read_shapes(shipped_path)

    model_bytes = (tmp_path / "tiny/model.npz").read_bytes()
    Store(tmp_path / "index", CPU, create=True, model=model_bytes).close()
    library = {id: build_library()[id] for id in ("low/0", "high/0", "music/0")}
    with Index(tmp_path / "index") as index:
        add_all(index, library)
        for method in "auto", "two-stage":
            for id, samples in library.items():
                best = search_samples(index, cut_excerpt(samples, 6, 5), method=method)[0]
                assert (best.id, get_offset_seconds(best)) == (id, pytest.approx(6, abs=0.05))
            assert not search_samples(index, sounds.synthesise_voice(99, 5), method=method)
    with contextlib.closing(Store(tmp_path / "index", CPU, create=False)) as store:
        assert store.model_bytes == model_bytes


def test_reverberation_has_requested_decay_and_tail_level():
    impulse, reflections = torch.eye(1, 8000), torch.ones(1, filters.IMPULSE_SAMPLES)
    (response,) = filters.apply_reverberation(impulse, reflections, 0.5, -6)
    assert response[0] == pytest.approx(1, abs=1e-4)
    assert 20 * response[1:].norm().log10() == pytest.approx(-6, abs=0.05)
    assert 20 * (response[2001] / response[1]).log10() == pytest.approx(-30, abs=0.05)


@pytest.mark.parametrize(("frequency_hz", "expected_db"), [(1950, 8), (950, 11), (450, 14)])
def test_equaliser_adds_tilt_to_knot_gains(frequency_hz, expected_db):
    tone = torch.sin(2 * torch.pi * frequency_hz / 8000 * torch.arange(8000))[None]
    filtered = filters.apply_equaliser(tone, torch.full((1, 9), 5.0), 3)
    assert 20 * (filtered.std() / tone.std()).log10() == pytest.approx(expected_db, abs=0.05)
