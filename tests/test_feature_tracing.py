"""Traces feature extraction on fake CUDA tensors."""

import numpy as np
import pytest
from torch._subclasses.fake_tensor import FakeTensorMode

from earmark.index.features import frames, recording
from earmark.index.features.chunking import CHUNK_BLOCKS
from earmark.index.features.grid import BLOCK_SAMPLES, MARGIN_SAMPLES
from earmark.index.kernels.spectra import compute_power_spectra
from earmark.index.model.weights import Model, read_default_model
from tests.fake_cuda import OperationTrace, create_cuda_tensor, create_fake_cuda_model

MAX_INGEST_OPERATIONS = 250
MAX_FRAME_OPERATIONS = 45


@pytest.fixture
def fake_model():
    host_model = Model.from_bytes(read_default_model())
    assert host_model.banks
    with FakeTensorMode():
        yield create_fake_cuda_model(host_model)


def trace_ingest(model, sample_counts):
    with OperationTrace() as trace:
        recording.extract_columns_batch(
            model, [np.zeros(count, np.float32) for count in sample_counts]
        )
    return trace


def test_batch_extraction_has_two_transfers_and_fixed_operations(fake_model):
    small = trace_ingest(fake_model, [1, 40_000])
    large = trace_ingest(fake_model, range(5000, 1_000_000, 17_001))
    assert small.transfer_destinations == large.transfer_destinations == ["cuda", "cpu"]
    assert small.cuda_operations == large.cuda_operations
    assert len(large.cuda_operations) <= MAX_INGEST_OPERATIONS, len(large.cuda_operations)


def test_long_recording_has_two_transfers_per_chunk(fake_model):
    samples = np.zeros((CHUNK_BLOCKS["cuda"] + 2) * BLOCK_SAMPLES, np.float32)
    with OperationTrace() as trace:
        *chunks, _ = recording.extract_columns([samples], fake_model)
    assert len(chunks) == 2 and trace.transfer_destinations == ["cuda", "cpu"] * 2


@pytest.mark.parametrize("phases", [1, 4])
def test_frame_extraction_has_no_transfer(fake_model, phases):
    padded = create_cuda_tensor(3, 40_960 + 2 * MARGIN_SAMPLES)
    with OperationTrace() as trace:
        frames.extract_frame_features(padded, fake_model, phases=phases)
    assert not trace.transfer_destinations
    assert len(trace.cuda_operations) <= MAX_FRAME_OPERATIONS, len(trace.cuda_operations)


@pytest.mark.usefixtures("fake_model")
def test_cuda_fft_batch_sizes_are_powers_of_two():
    with OperationTrace() as trace:
        for frame_count in 1, 4, 5, 100:
            spectra = compute_power_spectra(create_cuda_tensor(2, frame_count, 256))
            assert spectra.shape == (2, frame_count, 129)
    assert trace.fft_batch_sizes == [2, 8, 16, 256]
