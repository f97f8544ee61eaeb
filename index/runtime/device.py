"""Selects the device, budgets its memory, and moves arrays to it."""

import functools
import logging
import math
import threading
import weakref
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.api.errors import InvalidInputError, UnavailableError

logger = logging.getLogger(__name__)

# The fraction of a GPU's memory that may hold segments; the rest is for intermediate tensors.
# A process that shares its GPU lowers it.
reserved_fraction = 0.6


class _Reservation(NamedTuple):
    device: torch.device
    size_bytes: int


_reservations = weakref.WeakKeyDictionary[object, _Reservation]()
_reservation_lock = threading.Lock()


def select_device(name: str) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. `auto` selects CUDA if a kernel runs on it."""
    device_type, _, device_index = name.partition(":")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if name not in ("auto", "cuda") and not (device_type == "cuda" and device_index.isdecimal()):
        raise InvalidInputError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    try:
        probe = torch.ones(2, 2, device=f"cuda:{device_index or 0}")
        (probe @ probe).sum().item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        if name != "auto":
            raise UnavailableError(f"device {name} doesn't work: {error}") from error
        logger.warning("CUDA doesn't work, so Earmark uses the CPU: %s", error)
        return torch.device("cpu")
    return probe.device


def format_device(device: torch.device) -> str:
    """Return `cpu`, or a CUDA device's index and product name."""
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


@functools.cache
def _get_total_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def get_capacity_bytes(device: torch.device) -> float:
    """Return the total that `reserve_memory` may reserve on `device`: infinity on the CPU."""
    return reserved_fraction * _get_total_bytes(device) if device.type == "cuda" else math.inf


def reserve_memory(owner: object, size_bytes: int, device: torch.device) -> bool:
    """Reserve `size_bytes` until `owner` is garbage-collected. Return False if they don't fit."""
    capacity_bytes = get_capacity_bytes(device)
    if capacity_bytes == math.inf or owner in _reservations:
        return True
    with _reservation_lock:
        reserved_bytes = sum(
            reservation.size_bytes
            for reservation in _reservations.values()
            if reservation.device == device
        )
        if fits := reserved_bytes + size_bytes <= capacity_bytes:
            _reservations[owner] = _Reservation(device, size_bytes)
        return fits


def to_tensor(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return `array` as a tensor of the same shape on `device`. On the CPU they share memory."""
    return torch.from_numpy(array).to(device)
