"""Runs the generation of examples on every core."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import loky
import torch


def parallel_map[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task]
) -> Iterator[Result]:
    """Yield `function(task)` in order, from a process for each core, or in this one if one core.

    $LOKY_MAX_CPU_COUNT limits the number of cores.
    """
    if (core_count := loky.cpu_count()) == 1:
        yield from map(function, tasks)
        return
    spawn = multiprocessing.get_context("spawn")  # FFmpeg's threads don't survive a fork.
    with ProcessPoolExecutor(core_count, spawn, torch.set_num_threads, (1,)) as pool:
        yield from pool.map(function, tasks)
