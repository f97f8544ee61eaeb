"""Runs operations on the index's device, and in smaller batches or on the CPU when it is full."""

import functools
import logging
import re
from collections.abc import Callable, Sequence

import torch

logger = logging.getLogger(__name__)

# CUDA's libraries allocate outside torch's pool, and report a failure only by a status name.
# cuFFT reports an internal error when it has no memory for a plan.
_ALLOCATION_FAILURE = re.compile(
    r"CUDA error: out of memory|CUFFT_INTERNAL_ERROR|\bCU[A-Z_]+_ALLOC(ATION)?_FAILED"
)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether `error` reports that the device's memory is exhausted."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_ALLOCATION_FAILURE.search(str(error)))


class DeviceFallback[Model]:
    """Calls an operation with the model to use. It may be retried, so it must be idempotent."""

    def __init__(self, primary_model: Model, load_on_cpu: Callable[[], Model]) -> None:
        self.primary_model, self._load_on_cpu = primary_model, load_on_cpu

    @functools.cached_property
    def cpu_model(self) -> Model:
        """The model on the CPU, loaded at the first fallback."""
        logger.warning("the GPU's memory ran out, so some work runs on the CPU")
        return self._load_on_cpu()

    def run[Result](self, operation: Callable[[Model], Result]) -> Result:
        """Return `operation(model)`, retried on the CPU if the device runs out of memory."""
        return self.run_batch(lambda model, _: [operation(model)], [None])[0]

    @torch.inference_mode()
    def run_batch[Item, Result](
        self, operation: Callable[[Model, Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Return `operation(model, items)`, which has one result per item.

        When the device runs out of memory, the batch is halved, and a single item runs on the CPU.
        """
        try:
            return operation(self.primary_model, items)
        except RuntimeError as error:  # Includes `torch.AcceleratorError`.
            if not is_out_of_memory(error):
                raise
        # The failed attempt's tensors are freed only once the exception is out of scope.
        torch.cuda.empty_cache()
        if len(items) == 1:
            return operation(self.cpu_model, items)
        midpoint = len(items) // 2
        return self.run_batch(operation, items[:midpoint]) + self.run_batch(
            operation, items[midpoint:]
        )
