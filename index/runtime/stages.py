"""Runs dense stages on a GPU: one upload, one replay of a CUDA graph, and one download."""

import functools
import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.index.runtime.fallback import is_out_of_memory

logger = logging.getLogger(__name__)

_GPU_PADDING_STEPS = 16

type Stage = Callable[[Tensor], Tensor]


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: Tensor


def pad_length(step_count: int, device: torch.device) -> int:
    """Round `step_count` up on a GPU, where each input shape needs a separate graph."""
    return step_count + -step_count % _GPU_PADDING_STEPS if device.type == "cuda" else step_count


class StageRunner:
    """Runs stages: functions from `(count, ...)` to `(count, ...)` with no host synchronisation.

    A stage must treat its items independently. With `uses_graphs`, `count` is padded to a power
    of 4, and each shape is captured once.
    """

    # Graphs share a memory pool, so only one is captured or replayed at a time.
    _lock = threading.Lock()

    def __init__(self, device: torch.device, *, uses_graphs: bool) -> None:
        self._device, self._uses_graphs = device, uses_graphs
        self._graphs: dict[Hashable, _CapturedGraph | None] = {}  # None: the capture failed.

    @torch.inference_mode()
    def run(self, key: Hashable, stage: Stage, array: NDArray[Any]) -> NDArray[Any]:
        """Return `stage(array)` on the host. Calls with one `key` must pass the same `stage`."""
        inputs = torch.from_numpy(array)
        if self._uses_graphs:
            shape = 4 ** -(-(len(inputs) - 1).bit_length() // 2), *inputs.shape[1:]
            with self._lock:
                if (key, shape) not in self._graphs:
                    buffer = torch.zeros(shape, dtype=inputs.dtype, device=self._device)
                    self._graphs[key, shape] = self._capture(stage, buffer)
                if captured := self._graphs[key, shape]:
                    captured.inputs[: len(inputs)].copy_(inputs, non_blocking=True)
                    captured.graph.replay()
                    return captured.outputs[: len(inputs)].to("cpu", copy=True).numpy()
        return stage(inputs.to(self._device)).cpu().numpy()

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def _capture(self, stage: Stage, inputs: Tensor) -> _CapturedGraph | None:
        """Capture `stage` on the static buffer `inputs`. Return None if it can't be captured."""
        pool = next((captured.graph.pool() for captured in self._graphs.values() if captured), None)
        try:
            graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
            stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(stream):
                stage(inputs)  # The first call creates FFT plans, which a capture forbids.
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    return _CapturedGraph(graph, inputs, stage(inputs))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise  # `DeviceFallback` handles it, and a later call retries the capture.
            shape = tuple(inputs.shape)
            logger.warning("CUDA graph capture failed, so shape %s runs eagerly: %s", shape, error)
            return None
