"""Selects the device for a problem's size, and splits batches to fit a memory budget."""

from collections.abc import Iterator

import torch

HOST = torch.device("cpu")
# On the CPU, chunks that stay in the cache are the fastest; a GPU needs few, large launches.
BUDGET_BYTES = {"cpu": 8 << 20, "cuda": 1 << 30}


def select_work_device(device: torch.device, size: int, *, min_size: int) -> torch.device:
    """Return `device`, or the host if `size < min_size`, where launch overhead would dominate."""
    return device if size >= min_size else HOST


def split_by_budget(
    count: int, *, item_bytes: int, device: torch.device, min_slice_count: int = 0
) -> Iterator[slice]:
    """Yield slices that cover `range(count)`, whose items each need `item_bytes` of memory.

    With a `min_slice_count` of 1, an empty range still yields one slice.
    """
    slice_size = max(1, BUDGET_BYTES.get(device.type, BUDGET_BYTES["cuda"]) // max(1, item_bytes))
    return (
        slice(start, start + slice_size)
        for start in range(0, max(min_slice_count, count), slice_size)
    )
