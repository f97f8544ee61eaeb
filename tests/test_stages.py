"""The matcher's dense stages must be capturable as CUDA graphs. The checks need no GPU."""

import contextlib
import logging
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from earmark.index.features.grid import MARGIN_SAMPLES, STEP_SAMPLES
from earmark.index.matching import batch, pipeline, pitch_scan, verifier
from earmark.index.model.architecture import PITCH_RATIOS, ROW_MEASURE_COUNT
from earmark.index.model.weights import Model
from earmark.index.runtime.stages import StageRunner, pad_length
from earmark.index.sources.windows import split_windows
from tests.conftest import add_bulk, build_library, cut_excerpt
from tests.fake_cuda import (
    ALLOCATION_ERRORS,
    OperationTrace,
    create_cuda_tensor,
    create_fake_cuda_model,
)
from tests.test_matching import MODELS

_PADDED_SAMPLES = 48 * STEP_SAMPLES + 2 * MARGIN_SAMPLES
# Each stage's input: the shape of one item, and its dtype.
STAGES = {
    batch.embed_samples: ((_PADDED_SAMPLES,), torch.float32),
    batch.extract_frames: ((_PADDED_SAMPLES,), torch.float32),
    batch.embed_stored_rows: ((51, 35), torch.uint8),
    verifier.verify_rows: ((48, ROW_MEASURE_COUNT), torch.float32),
}


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.__name__)
@pytest.mark.parametrize("name", MODELS)
def test_stage_has_fixed_operations_and_no_synchronisation(name, stage):
    model, (shape, dtype), operations = Model.from_bytes(MODELS[name]), STAGES[stage], []
    assert model.banks
    with FakeTensorMode():
        fake_model = create_fake_cuda_model(model)
        for item_count in 4, 64:
            inputs = create_cuda_tensor(item_count, *shape, dtype=dtype)
            with OperationTrace(is_cuda_only=True) as trace:
                assert len(stage(inputs, fake_model)) == item_count
            operations.append(trace.operations)
    assert operations[0] == operations[1]


def test_pitch_stage_has_no_synchronisation():
    model = Model.from_bytes(MODELS["format 2"])
    assert model.banks
    with FakeTensorMode():
        inputs = create_cuda_tensor(4, _PADDED_SAMPLES, dtype=torch.float32)
        outputs = pitch_scan.embed_at_pitches(inputs, create_fake_cuda_model(model))
    assert outputs.shape == (4, len(PITCH_RATIOS), 48, 259)


def test_search_stays_within_operation_budget(index):
    add_bulk(index, build_library())
    model, snapshot = Model.from_bytes(MODELS["format 2"]), index._store.get_snapshot("default")
    arguments = snapshot, pipeline.CANDIDATE_LIMIT, 0.5, model
    windows = [*split_windows([cut_excerpt(build_library()["low/0"], 3, 5)])]
    pipeline.search_windows(*arguments, windows)
    with (
        mock.patch.object(StageRunner, "run", autospec=True, side_effect=StageRunner.run) as run,
        OperationTrace() as trace,
    ):
        ((result, _),) = pipeline.search_windows(*arguments, windows)
    assert result.spans[0].track.id == "low/0"
    stages = [call.args[1] for call in run.call_args_list]
    assert stages == [batch.embed_samples, batch.extract_frames, verifier.verify_rows]
    assert len(trace.operations) <= 150


def test_failed_capture_logs_once_and_runs_eagerly(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock(side_effect=RuntimeError("no capture")))
    runner = StageRunner(torch.device("cpu"), uses_graphs=True)
    with caplog.at_level(logging.WARNING):
        for count in 3, 4:
            assert (
                runner.run("negate", torch.neg, np.ones((count, 2))).tolist() == [[-1, -1]] * count
            )
    assert caplog.messages == [
        "CUDA graph capture failed, so shape (4, 2) runs eagerly: no capture"
    ]


@pytest.mark.parametrize("error", ALLOCATION_ERRORS, ids=repr)
def test_allocation_failure_during_capture_propagates_and_is_retried(monkeypatch, error):
    create_graph = mock.Mock(side_effect=error)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", create_graph)
    runner = StageRunner(torch.device("cpu"), uses_graphs=True)
    for _ in range(2):
        with pytest.raises(type(error)):
            runner.run("negate", torch.neg, np.ones((4, 2)))
    assert create_graph.call_count == 2


def test_stage_runner_reuses_graphs_and_copies_results(monkeypatch):
    """The mock graph replays its stage on the tensors that were captured, as a real one does."""
    calls = []

    def negate(inputs):
        calls.append((inputs, outputs := -inputs))
        return outputs

    @contextlib.contextmanager
    def capture(graph, *_, **__):
        yield
        inputs, outputs = calls[-1]
        graph.replay = lambda: torch.neg(inputs, out=outputs)

    for name in "CUDAGraph", "Stream", "stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, lambda *_: mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "graph", capture)
    runner = StageRunner(torch.device("cpu"), uses_graphs=True)
    arrays = [np.full((count, 2), count) for count in range(1, 65)]
    results = [runner.run("negate", negate, array) for array in arrays]
    assert all(
        np.array_equal(result, -array) for result, array in zip(results, arrays, strict=True)
    )
    assert [len(inputs) for inputs, _ in calls[1::2]] == [1, 4, 16, 64]
    assert {pad_length(steps, torch.device("cuda")) for steps in range(1, 65)} == {16, 32, 48, 64}
