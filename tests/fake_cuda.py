"""Tools that check CUDA code paths without a GPU: a fake model, and a trace of torch operations.

A fake tensor has a shape but no values, so `item`, `nonzero` and a data-dependent shape all raise.
"""

import contextlib

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from earmark.index.model.weights import Model

CUDA = torch.device("cuda:0")
# The errors by which torch, the CUDA runtime, cuFFT and cuBLAS report exhausted memory.
ALLOCATION_ERRORS = [
    torch.OutOfMemoryError(),
    torch.AcceleratorError("CUDA error: out of memory"),
    RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


def create_cuda_tensor(*shape, dtype=torch.float32):
    """Return an uninitialised CUDA tensor, which is fake inside a `FakeTensorMode`."""
    return torch.empty(shape, dtype=dtype, device=CUDA)


def create_fake_cuda_model(model):
    """Return a copy whose tensors are fake. Call it in a `FakeTensorMode`, after `model.banks`."""
    tensors = {name: create_cuda_tensor(*tensor.shape) for name, tensor in model.tensors.items()}
    fake_model = Model(model.settings, tensors)
    vars(fake_model)["banks"] = {
        name: [(first_row, create_cuda_tensor(*weights.shape)) for first_row, weights in bank]
        for name, bank in model.banks.items()
    }
    return fake_model


class OperationTrace(TorchDispatchMode):
    """Records the operations that return tensors, except views.

    With `is_cuda_only`, an operation that reads or returns a non-scalar host tensor fails.
    """

    def __init__(self, *, is_cuda_only=False):
        super().__init__()
        self._is_cuda_only = is_cuda_only
        self.operations = []
        self.cuda_operations = []  # Excludes transfers.
        self.transfer_destinations = []  # Device types.
        self.fft_batch_sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        inputs, outputs = _list_tensors(args), _list_tensors(result)
        if not outputs or operation.is_view:
            return result
        self.operations.append(operation)
        if self._is_cuda_only:
            tensors = [outputs[0], *(tensor for tensor in inputs if tensor.ndim)]
            assert all(tensor.is_cuda for tensor in tensors), f"{operation} used a host tensor"
        sources = inputs[1:] if operation is torch.ops.aten.copy_.default else inputs
        if sources and sources[0].device != outputs[0].device:
            self.transfer_destinations.append(outputs[0].device.type)
        elif outputs[0].is_cuda:
            self.cuda_operations.append(operation)
        if operation is torch.ops.aten._fft_r2c.default:
            self.fft_batch_sizes.append(result.shape[:-1].numel())
        return result


@contextlib.contextmanager
def trace_fake_cuda():
    """Make new tensors fake, and yield a trace that rejects operations on the host."""
    with FakeTensorMode(), OperationTrace(is_cuda_only=True) as trace:
        yield trace


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
