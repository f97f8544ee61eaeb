"""Pickles the requests to a shard, and its responses."""

import io
import pickle
from typing import Any

import torch


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor's default pickling is slow, and needs the same device at the other end."""
        if isinstance(value, torch.Tensor):
            return torch.from_numpy, (value.cpu().numpy(),)
        return NotImplemented


def dumps(value: object) -> bytes:
    """Pickle `value`. Unlike Ray's serialiser, this restores writable arrays, as torch needs."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
