"""Thread counts and priorities: searches use a few cores, and background work has low priority."""

import contextlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

CORE_COUNT = torch.get_num_threads()
# A search's tensors are small: more torch threads would busy-wait, and delay other work.
SEARCH_CORE_COUNT = min(4, max(1, CORE_COUNT // 2))
_NICENESS = 19


def set_thread_count(thread_count: int) -> None:
    """Set the number of torch threads that the calling thread uses."""
    # This runs torch's lazy per-thread initialisation, which would otherwise reset the count later.
    torch.get_num_threads()
    torch.set_num_threads(thread_count)


def start_search_thread(*, torch_threads: int, background: bool = False) -> ThreadPoolExecutor:
    """Return a single-thread executor that uses at most `torch_threads` torch threads.

    The thread starts now: started lazily, it would inherit the priority of its first submitter.
    """
    executor, previous_count = ThreadPoolExecutor(1, "earmark-search"), torch.get_num_threads()
    executor.submit(set_thread_count, min(previous_count, torch_threads)).result()
    set_thread_count(previous_count)  # The last count that was set is the default for new threads.
    if background:
        executor.submit(lower_thread_priority)
    return executor


def retain_freed_memory() -> None:
    """Make glibc reuse the memory of freed tensors, which avoids page faults in each batch.

    Freeing a block raises the dynamic mmap threshold to its size, up to 32 MiB: see mallopt(3).
    """
    torch.empty(24 << 20, dtype=torch.uint8, device="cpu")


def lower_thread_priority() -> None:
    """On Linux, give the lowest priority to the calling thread and the threads that it starts."""
    if sys.platform == "linux":
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
