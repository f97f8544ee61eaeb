"""Sizes the fractional GPU requests of shards and of analysis tasks.

Ray puts a fractional request on a node's first GPU that has room for it. So to use every GPU, each
request must be large enough that only an even part of them fits on one.
"""

import itertools
import math
from typing import NamedTuple

# Ray rounds a quantity down to a multiple of 1 / 10,000.
_UNITS_PER_GPU = 10_000
_MAX_TASKS_PER_GPU, _MAX_TASKS_PER_SHARDED_GPU = 8, 4
# Of each GPU's memory. The rest is for searches and for the analysis of new recordings.
_SHARDS_MEMORY_FRACTION = 0.5


class GpuPlan(NamedTuple):
    """Each fraction is of one GPU, and is 0 if no GPU is used."""

    gpu_count: int = 0
    shard_fraction: float = 0  # What each shard requests from Ray.
    shard_memory_fraction: float = 0  # What its features may occupy.
    task_fraction: float = 0  # What each analysis task requests from Ray.


def plan_gpu_use(gpu_count: int, core_count: int, shard_count: int) -> GpuPlan:
    """Spread `shard_count` shards, which may be 0, and a task for each core over the GPUs."""
    if not gpu_count:
        return GpuPlan()
    shards_per_gpu = math.ceil(shard_count / gpu_count)
    max_tasks_per_gpu = _MAX_TASKS_PER_SHARDED_GPU if shard_count else _MAX_TASKS_PER_GPU
    tasks_per_gpu = min(max_tasks_per_gpu, max(1, math.ceil(core_count / gpu_count)))
    shard_units = shard_count and min(
        _round_up_units(_UNITS_PER_GPU // (shards_per_gpu + 1) + 1),  # One more would not fit.
        (_UNITS_PER_GPU - tasks_per_gpu) // shards_per_gpu,
    )
    task_units = (_UNITS_PER_GPU - shards_per_gpu * shard_units) // tasks_per_gpu
    return GpuPlan(
        gpu_count,
        shard_units / _UNITS_PER_GPU,
        shard_count and _SHARDS_MEMORY_FRACTION / shards_per_gpu,
        task_units / _UNITS_PER_GPU,
    )


def _round_up_units(min_units: int) -> int:
    """Skip the quantities that Ray truncates: 0.3334 * 10,000 is just below 3,334 as a float."""
    return next(
        units
        for units in itertools.count(min_units)
        if int(units / _UNITS_PER_GPU * _UNITS_PER_GPU) == units
    )
