"""Runs operations with a model on the index's device, or on the CPU if that runs out of memory."""

import functools

import torch

from earmark.index.model.weights import Model
from earmark.index.runtime.fallback import DeviceFallback
from earmark.index.runtime.threads import retain_freed_memory


class ModelRunner(DeviceFallback[Model]):
    """Loads `model_bytes`, the content of a model file, on `device`."""

    def __init__(self, model_bytes: bytes, device: torch.device) -> None:
        retain_freed_memory()
        load_model = functools.partial(Model.from_bytes, model_bytes)
        super().__init__(load_model(device), load_model)
        self.model_bytes = model_bytes
