"""Decodes and analyses new recordings as Ray tasks. The caller alone commits them, each once."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import chain
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from earmark.api.audio import Audio
from earmark.api.errors import EarmarkError, StorageError
from earmark.api.requests import NewRecording
from earmark.api.results import AddResult
from earmark.index import Index
from earmark.index.engine import Engine
from earmark.index.ingest.batch_queue import (
    BatchQueue,
    Job,
    PendingItem,
    run_jobs_in_order,
    validate_item,
)
from earmark.index.ingest.worker import SerialisedBatch, serialise_batch
from earmark.index.model.runner import ModelRunner
from earmark.index.runtime.device import select_device
from earmark.index.runtime.threads import lower_thread_priority
from earmark.shards.actors import count_cores, create_gpu_plan
from earmark.shards.runtime import MAX_TASK_RETRIES

# By shard index: the shard's recordings in one batch, and their features.
type ShardBatches = Mapping[int, tuple[list[NewRecording], SerialisedBatch]]

# A task takes a core, less the fractions that the shards on its node have requested.
_CPU_FRACTION = 0.97
_MAX_INLINE_UPLOAD_BYTES = 32 << 20


class Builder:
    """Analyses batches with the serialised `model`. A task requests `gpu_fraction` of a GPU."""

    def __init__(
        self, model: bytes, gpu_fraction: float, get_shard_index: Callable[[str], int]
    ) -> None:
        self._model_reference, self._gpu_fraction = ray.put(model), gpu_fraction
        self._get_shard_index = get_shard_index

    def add_stream(
        self,
        index: Engine,
        items: Iterator[NewRecording],
        commit_batches: Callable[[ShardBatches], Mapping[int, list[AddResult]]],
    ) -> Iterator[AddResult]:
        """Analyse `items` for `index`, commit them, and yield their results in order."""
        start_job = functools.partial(
            self._start_job, index.path, index.splits_channels(), commit_batches
        )
        batch_queue = BatchQueue(map(validate_item, items), count_cores())
        for results in run_jobs_in_order(batch_queue, start_job):
            yield from results

    def _start_job(
        self,
        local_directory: Path,
        split_channels: bool,
        commit_batches: Callable[[ShardBatches], Mapping[int, list[AddResult]]],
        batch: list[PendingItem],
    ) -> Job:
        shard_items = defaultdict[int, list[PendingItem]](list)
        for pending in batch:
            if isinstance(pending.audio, Audio):
                shard_items[self._get_shard_index(pending.item.id)].append(pending)
        task = self._submit_task(shard_items, split_channels, local_directory)
        future = task.future()

        def finish_job() -> list[AddResult]:
            committed = commit_batches(_collect_batches(future, shard_items, split_channels))
            results = {index: iter(shard_results) for index, shard_results in committed.items()}
            return [
                next(results[self._get_shard_index(pending.item.id)])
                if isinstance(pending.audio, Audio)
                else AddResult(pending.item.id, error=pending.audio)
                for pending in batch
            ]

        return Job(future, finish_job, lambda: ray.is_initialized() and ray.cancel(task))

    def _submit_task(
        self,
        shard_items: Mapping[int, Sequence[PendingItem]],
        split_channels: bool,
        local_directory: Path,
    ) -> Any:
        """Other nodes can't read uploads in `local_directory`: they are sent, or analysed here."""
        audios = {
            shard_index: [_inline_small_upload(pending, local_directory) for pending in items]
            for shard_index, items in shard_items.items()
        }
        options: dict[str, Any] = {"num_gpus": self._gpu_fraction}
        if any(_is_under(audio, local_directory) for audio in chain(*audios.values())):
            node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
            options = {"num_cpus": 0, "num_gpus": 0, "scheduling_strategy": node}
        device = "auto" if options["num_gpus"] else "cpu"
        return _analyse_batch.options(**options).remote(
            self._model_reference, device, audios, split_channels
        )


class RayIndex(Index):
    """An ordinary index directory on this machine, whose bulk adds are analysed on Ray."""

    def __init__(self, path: str | Path, *, collection: str, device: str) -> None:
        self._builder_device = device
        super().__init__(path, collection=collection, device="cpu")

    def _add_stream(self, items: Iterator[NewRecording]) -> Iterator[AddResult]:
        self.acquire_writer_lock()
        gpu_fraction = create_gpu_plan(self._builder_device, shard_count=0).task_fraction
        builder = Builder(self._model_runner.model_bytes, gpu_fraction, lambda _: 0)
        with self._compactor.bulk_mode():
            yield from builder.add_stream(self, items, self._commit_batches)

    def _commit_batches(self, batches: ShardBatches) -> dict[int, list[AddResult]]:
        return {index: self.add_analysed_batch(*batch) for index, batch in batches.items()}


# Without `max_calls=0`, a worker that had a GPU exits after one task.
@ray.remote(num_cpus=_CPU_FRACTION, max_retries=MAX_TASK_RETRIES, max_calls=0)
def _analyse_batch(
    model: bytes,
    device: str,
    audios: Mapping[int, list[Audio | EarmarkError]],
    split_channels: bool,
) -> dict[int, SerialisedBatch]:
    lower_thread_priority()
    return {
        shard_index: serialise_batch(shard_audios, _load_runner(model, device), split_channels)
        for shard_index, shard_audios in audios.items()
    }


@functools.lru_cache(1)
def _load_runner(model: bytes, device: str) -> ModelRunner:
    return ModelRunner(model, select_device(device))


def _collect_batches(
    future: Future[dict[int, SerialisedBatch]],
    shard_items: Mapping[int, Sequence[PendingItem]],
    split_channels: bool,
) -> ShardBatches:
    """Pair the items, without their audio, with the task's features or with its failure."""
    try:
        features = future.result()
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        failure = StorageError(f"its Ray task failed, so this wasn't added: {cause}")
        features = {
            shard_index: SerialisedBatch(b"", [failure] * len(items), split_channels)
            for shard_index, items in shard_items.items()
        }
    return {
        shard_index: (
            [dataclasses.replace(pending.item, audio=Audio(b"")) for pending in items],
            features[shard_index],
        )
        for shard_index, items in shard_items.items()
    }


def _is_under(audio: Audio | EarmarkError, directory: Path) -> bool:
    content = getattr(audio, "content", None)
    return isinstance(content, Path) and content.is_relative_to(directory)


def _inline_small_upload(pending: PendingItem, local_directory: Path) -> Audio | EarmarkError:
    audio = pending.audio
    is_small = pending.size_bytes <= _MAX_INLINE_UPLOAD_BYTES
    if isinstance(audio, Audio) and is_small and _is_under(audio, local_directory):
        try:
            with audio.open() as file:
                return dataclasses.replace(audio, content=file.read())
        except EarmarkError as error:
            return error
    return audio
