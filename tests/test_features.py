import numpy as np
import pytest
import pywt
import torch
import torchaudio

from earmark.api import Filter
from earmark.index.features import chunking, embeddings, frames, wavelet
from earmark.index.features.grid import MARGIN_SAMPLES
from earmark.index.features.recording import extract_columns, extract_columns_batch
from earmark.index.kernels.spectra import filter_blocks
from earmark.index.matching.batch import Batch
from earmark.index.sources.windows import split_windows
from examples import sounds
from tests.conftest import add_all
from training import filter_banks


def compute_columns(model, *chunks):
    """Return the whole columns of a recording that arrives as `chunks`."""
    column_parts = {}
    for chunk_columns in extract_columns(chunks, model):
        for name, column in chunk_columns.items():
            column_parts.setdefault(name, []).append(column.cpu())
    return {name: torch.cat(parts) for name, parts in column_parts.items()}


def compute_wavelet_features(model, samples):
    return wavelet.compute_features(compute_columns(model, samples)["wavelet"].double().sum(0))


def test_shipped_filter_banks_equal_those_of_training(model):
    for name, expected in filter_banks.compute_fixed_tensors().items():
        torch.testing.assert_close(model[name].cpu(), expected, atol=1e-4, rtol=1e-4)


def test_mfccs_agree_with_torchaudio(model):
    samples = sounds.synthesise_voice(0, 3)
    mel = torchaudio.transforms.MelSpectrogram(
        8000, 256, hop_length=128, f_min=100, f_max=3800, n_mels=32, center=False
    )(torch.tensor(np.pad(samples, 64 + 31 * 128))).T.double()
    peaks = mel.sum(1).unfold(0, 63, 1).amax(1, keepdim=True)
    dct = torchaudio.functional.create_dct(13, 32, "ortho").double()
    expected = 8 * (torch.log1p(mel[31:-31] / peaks * 10**3.5) @ dct)[:, 1:]
    actual = compute_columns(model, samples)["cepstra"][: len(expected), 1:]
    assert (actual - expected.clamp(-127, 127)).abs().max() < 0.55


def test_wavelet_transform_agrees_with_pywavelets(model):
    samples = np.random.default_rng(0).normal(size=24 + 64 * 10)
    tensor = torch.tensor(samples, dtype=torch.float32, device=model.device)
    actual = filter_blocks(tensor, matrix=model["wavelet.transform"], hop_samples=64).cpu()
    expected = pywt.wavedec(samples, "db4", mode="zero", level=2)
    for band, whole, start in zip(actual.split([16, 16, 32], 1), expected, (6, 6, 12), strict=True):
        np.testing.assert_allclose(band.flatten(), whole[start:][: band.numel()], atol=1e-4)


def test_features_are_independent_of_chunk_size(model, monkeypatch):
    samples = sounds.synthesise_voice(1, 9.37)
    whole = compute_columns(model, samples)
    monkeypatch.setitem(chunking.CHUNK_BLOCKS, model.device.type, 2)
    chunked = compute_columns(model, *np.array_split(samples, 7))
    for name, column in whole.items():
        assert chunked[name].shape == column.shape
        assert (
            torch.isclose(chunked[name].float(), column.float(), rtol=1e-2, atol=1e-2)
            .float()
            .mean()
            > 0.99
        )


def test_batched_features_equal_single_features(model):
    lengths = 1, 511, 1024, 8193, 12_345, 24_000
    voices = [sounds.synthesise_voice(n, 3)[-length:] for n, length in enumerate(lengths)]
    for samples, batched in zip(voices, extract_columns_batch(model, voices), strict=True):
        single = compute_columns(model, samples)
        assert batched.keys() == single.keys()
        for name, column in single.items():
            assert batched[name].shape == column.shape
            is_close = torch.isclose(batched[name].float(), column.float(), rtol=1e-2, atol=1e-2)
            assert is_close.float().mean() > 0.97, (name, len(samples))


def test_packed_features_are_independent_of_neighbours(model):
    """The lengths are around the one that leaves exactly a margin before the next block."""
    loud = np.random.default_rng(0).normal(size=8192).astype(np.float32)
    for length in 11_263, 11_264, 11_265, 16_384:
        quiet = sounds.synthesise_voice(0, 3)[-length:] * 0.01
        beside_noise = extract_columns_batch(model, [loud[:3072], quiet, loud])[1]
        beside_silence = extract_columns_batch(model, [loud[:3072] * 0, quiet, loud * 0])[1]
        torch.testing.assert_close(beside_noise, beside_silence)


def test_interpolated_half_steps_approximate_network_output(model):
    padded = torch.tensor(
        np.pad(sounds.synthesise_music(3, 6.144), MARGIN_SAMPLES), device=model.device
    )[None]
    exact = embeddings.compute_embeddings(padded, model, phases=2).vectors[0, 2:-4]
    on_steps = embeddings.compute_embeddings(padded, model, phases=1)
    similarities = torch.linalg.vecdot(
        embeddings.interpolate_half_steps(on_steps).vectors[0], exact
    )
    assert similarities[::2].min() > 0.99 and similarities[1::2].mean() > 0.9


def test_window_cepstra_equal_stored_cepstra(model):
    samples = sounds.synthesise_music(2, 25.01)
    stored = compute_columns(model, samples)["cepstra"].view(-1, 8, frames.CEPSTRA)
    windows = list(split_windows(np.array_split(samples, 40)))
    assert [window.first_step for window in windows] == [0, 48, 96, 132]
    assert windows[-1].first_step * 1024 + windows[-1].sample_count == len(samples)
    for window in windows:
        (cepstra,) = Batch([window], model).get_frames([0]).cepstra
        expected = stored[window.first_step :][:64].flatten(0, 1)
        assert torch.equal(torch.from_numpy(cepstra), expected)


@pytest.mark.parametrize("sample_count", [1, 65_536, 65_537, 70_656, 114_688, 114_689, 200_080])
def test_stored_and_decoded_queries_have_equal_windows(index, sample_count):
    samples = np.random.default_rng(0).normal(0, 0.1, sample_count).astype(np.float32)
    add_all(index, {"noise": samples})
    (source,) = index.create_backend(Filter()).iter_tracks()
    stored, decoded = (
        [(window.first_step, window.sample_count) for window in windows]
        for windows in (source.iter_windows(), split_windows(np.array_split(samples, 9)))
    )
    assert stored == decoded
    assert stored[0][0] == 0 and stored[-1][0] * 1024 + stored[-1][1] == sample_count


def test_frame_codes_mark_pause_as_silent_and_count_tone_crossings(model):
    tone = np.sin(2 * np.pi * 250 * (np.arange(8192) + 0.3) / 8000).astype(np.float32)
    tone[4096:5120] *= 0.01
    is_non_silent = frames.is_non_silent_code(compute_columns(model, tone)["codes"])
    assert is_non_silent[:31].all() and not is_non_silent[33:39].any() and is_non_silent[41:].all()
    padded = torch.tensor(np.pad(tone, MARGIN_SAMPLES), device=model.device)
    assert frames.compute_crossing_rates(padded, model)[10].tolist() == [16, 16, 16]


@pytest.mark.parametrize("transform", [lambda x: x * 0.01, lambda x: x + 0.3])
def test_features_are_invariant_to_gain_and_dc_offset(model, transform):
    samples = sounds.synthesise_voice(3, 5)
    original, transformed = (
        compute_columns(model, samples),
        compute_columns(model, transform(samples)),
    )
    assert (original["codes"] == transformed["codes"])[40:-40].float().mean() > 0.95
    assert (original["cepstra"].int() - transformed["cepstra"])[40:-40].abs().max() <= 1


def test_speech_has_more_low_energy_frames_and_pitch_changes_than_music(model):
    speech, music = (
        compute_wavelet_features(model, sounds.synthesise_voice(4, 20)),
        compute_wavelet_features(model, sounds.synthesise_music(4, 20)),
    )
    assert speech.shape == (14,)
    assert speech[0] > 0.2 > 0.05 > music[0]
    assert speech[1] > music[1] + 0.2
