"""Filter banks and transforms that the model file stores, so that serving computes none."""

import numpy as np
import pywt
import torch
from scipy.linalg import convolution_matrix
from scipy.signal import firwin
from torch import Tensor
from torchaudio.functional import create_dct, melscale_fbanks

from earmark.index.features import frames, wavelet
from earmark.index.features.grid import FRAME_SAMPLES, SAMPLE_RATE
from earmark.index.kernels import embedding, mel_embedding

MFCC_BANDS = 32
ZCR_CUTOFF_HZ = 800
WAVELET = "db4"


def create_hann_window(sample_count: int) -> Tensor:
    """Return a `(sample_count,)` window with which a power spectrum sums to the mean square."""
    window = torch.hann_window(sample_count)
    return window / (window.square().sum() * sample_count / 2).sqrt()


def create_mel_bank(window_samples: int, band_count: int, low_hz: float) -> Tensor:
    """Return `(bins, band_count)` triangular filters from `low_hz` to 3,800 Hz."""
    bank: Tensor = melscale_fbanks(window_samples // 2 + 1, low_hz, 3800.0, band_count, SAMPLE_RATE)
    return bank


def create_mel_embedding_bank() -> Tensor:
    """Return the `(bins, bands)` mel filters of the audio class and format 1 networks."""
    return create_mel_bank(mel_embedding.WINDOW_SAMPLES, mel_embedding.BAND_COUNT, 45.0)


def compute_embedding_tensors() -> dict[str, Tensor]:
    """Return the embedding network's window, bank and interpolation.

    Their shapes are `(samples,)`, `(bins, bands)` and `(bands, bins)`. The bands are triangular,
    and 60 to 200 Hz apart.
    """
    warp = np.expm1(np.linspace(0, 1.2, embedding.BAND_COUNT))
    centres, bins = (embedding.BIN_COUNT - 1) * warp / warp[-1], np.arange(embedding.BIN_COUNT)
    triangles = torch.tensor(
        np.stack([np.interp(bins, centres, row) for row in np.eye(len(warp))])
    ).float()
    return {
        "embedding.window": torch.hann_window(embedding.WINDOW_SAMPLES) / 20,
        "embedding.bank": (triangles / triangles.sum(1, keepdim=True)).T.contiguous(),
        "embedding.interpolation": triangles,
    }


def compute_fixed_tensors() -> dict[str, Tensor]:
    """Return every tensor that is not learned. `architecture.get_shapes` has their shapes."""
    # MFCCs are stored as int8. The level has a wider range than the rest.
    scales = torch.tensor([3.5] + [8.0] * (frames.CEPSTRA - 1))
    return {
        "mfcc.window": create_hann_window(2 * FRAME_SAMPLES),
        "mfcc.bank": create_mel_bank(2 * FRAME_SAMPLES, MFCC_BANDS, 100.0),
        "mfcc.dct": create_dct(frames.CEPSTRA, MFCC_BANDS, "ortho") * scales,
        "zcr.filter": _create_low_pass_filter(),
        "sketch.window": create_hann_window(mel_embedding.WINDOW_SAMPLES),
        "sketch.bank": create_mel_embedding_bank(),
        **compute_embedding_tensors(),
        **_compute_wavelet_tensors(),
    }


def _create_low_pass_filter() -> Tensor:
    """Return a low-pass with no gain at 0 Hz, as a `(128, 64)` matrix for `filter_blocks`."""
    response = firwin(65, ZCR_CUTOFF_HZ, fs=SAMPLE_RATE) - firwin(65, 1, fs=SAMPLE_RATE)
    return torch.tensor(convolution_matrix(response, frames.LOW_PASS_BLOCK), dtype=torch.float32)


def _compute_wavelet_tensors() -> dict[str, Tensor]:
    """Return the `wavelet.*` tensors, in the shapes of `architecture.get_shapes`."""
    # Two levels of db4's 8 taps depend on 21 earlier samples: 24 keeps the decimation's phase.
    overlap_samples, level_one_start, level_two_start = 24, 12, 6
    impulses = np.eye(wavelet.TRANSFORM_BLOCK + overlap_samples)
    subbands = pywt.wavedec(impulses, WAVELET, mode="zero", level=2)
    starts = level_two_start, level_two_start, level_one_start
    transform = np.hstack([
        subband[:, start : start + size]
        for subband, start, size in zip(subbands, starts, wavelet.SUBBANDS, strict=True)
    ])  # fmt: skip
    # Decimation mirrors the spectrum of each detail band.
    approximation_bin_count = wavelet.FRAME_SAMPLES // 8
    bins = torch.cat([
        torch.arange(approximation_bin_count + 1),
        torch.arange(2 * approximation_bin_count, approximation_bin_count - 1, -1),
        torch.arange(4 * approximation_bin_count, 2 * approximation_bin_count - 1, -1),
    ])  # fmt: skip
    # The autocorrelation of the approximation at pitches from 400 down to 70 Hz, 2% apart.
    frequencies_hz = torch.arange(approximation_bin_count + 1) * SAMPLE_RATE / wavelet.FRAME_SAMPLES
    pitches_hz = 400 / 1.02 ** torch.arange(89)
    lags = torch.cos(2 * torch.pi * frequencies_hz[:, None] / pitches_hz) * (
        frequencies_hz[:, None] > 50
    )
    return {
        "wavelet.transform": torch.tensor(transform, dtype=torch.float32),
        "wavelet.window128": create_hann_window(128) / 2,
        "wavelet.window256": create_hann_window(256) / 2**0.5,
        "wavelet.bank": create_mel_bank(wavelet.FRAME_SAMPLES, MFCC_BANDS, 60.0)[bins],
        "wavelet.dct": create_dct(13, MFCC_BANDS, "ortho")[:, 1:].contiguous(),
        "wavelet.lags": lags,
    }
