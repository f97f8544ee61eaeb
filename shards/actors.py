"""Starts shards as Ray actors, and calls them. Ray places them, and restarts those that die."""

import contextlib
import functools
import logging
import pickle
import secrets
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError, RayTaskError

from earmark.api.cancellation import raise_if_cancelled
from earmark.api.errors import EarmarkError, UnavailableError
from earmark.index import Index
from earmark.shards import serialisation
from earmark.shards.epochs import SupersededError, create_claim
from earmark.shards.gpus import GpuPlan, plan_gpu_use
from earmark.shards.layout import Layout, get_instance_name, get_shard_store
from earmark.shards.object_store import ObjectStore
from earmark.shards.shard import Shard, StartingError

logger = logging.getLogger(__name__)

# Health checks and cancellations have their own threads, so that they wait for no call.
_CONTROL_GROUP = "control"
_MAX_CONCURRENT_CALLS, _MAX_CONCURRENT_CONTROL_CALLS = 128, 32
_POLL_SECONDS, _PROGRESS_LOG_SECONDS = 0.2, 30
# A shard that doesn't answer a health check for this long is down, until it answers.
_HEALTH_TIMEOUT_SECONDS = 10
# Negligible, so that tasks can use the cores, but a node that offers none gets no shard.
_CPU_FRACTION = 0.0001
# Ray sends an argument under 100 KiB within the call. A larger one goes through the object store,
# which adds round trips to the raylet at both ends.
_INLINE_ARGUMENT_BYTES = 96 << 10
_MAX_INLINE_REQUEST_BYTES = 2 << 20


class _ActorClient:
    """Calls one shard's actor. It polls the actor's health, since a call to a hung node blocks."""

    def __init__(self, start_actor: Callable[[], Any]) -> None:
        self._start_actor, self.handle = start_actor, start_actor()
        self.health_error: EarmarkError | None = StartingError()
        self.is_closed = False
        self.health_thread = threading.Thread(target=self._poll_health, daemon=True)
        self.health_thread.start()

    def get_remote_method(self, method: Callable[..., object]) -> Any:
        """Look up a method of `Shard` on Ray's untyped handle, by a reference that mypy checks."""
        return getattr(self.handle, method.__name__)

    def send_request(self, call_id: int, request: bytes) -> Any:
        """Return Ray's reference to the response, or None if the shard is down."""
        if self.health_error:
            return None
        return self.get_remote_method(Shard.call).remote(call_id, *split_request(request))

    def receive_response(self, reference: Any) -> Any:
        """Return the call's result, or its `EarmarkError`."""
        while not (health_error := self.health_error) and reference is not None:
            try:
                result, error = pickle.loads(ray.get(reference, timeout=_POLL_SECONDS))
                return error or result
            except GetTimeoutError:
                raise_if_cancelled()
            except RayError as failure:
                if isinstance(failure, RayTaskError) and not isinstance(failure.cause, RayError):
                    raise  # A bug in the shard's code.
                break
        return UnavailableError(str(health_error or StartingError()))

    def cancel_call(self, call_id: int) -> None:
        """Ask the shard to stop a call, without waiting."""
        if ray.is_initialized():
            self._call_control_method(Shard.cancel_call, call_id)

    def _call_control_method(self, method: Callable[..., object], argument: object) -> Any:
        remote_method = self.get_remote_method(method).options(concurrency_group=_CONTROL_GROUP)
        return remote_method.remote(argument)

    def _poll_health(self) -> None:
        reference, sent_at = None, 0.0
        while not self.is_closed:
            try:
                if reference is None:
                    is_healthy, sent_at = self.health_error is None, time.monotonic()
                    reference = self._call_control_method(Shard.get_health_error, is_healthy)
                self.health_error, reference = ray.get(reference, timeout=_POLL_SECONDS), None
            except GetTimeoutError:
                if time.monotonic() - sent_at > _HEALTH_TIMEOUT_SECONDS:
                    self.health_error = self.health_error or UnavailableError("it doesn't answer")
                continue
            except RayError as error:
                self.health_error, reference = StartingError(), None
                if isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False):
                    # For example, Earmark is not installed on its node.
                    self.health_error = UnavailableError(str(error))
                if isinstance(error, ActorDiedError) and not self.is_closed:
                    # Ray doesn't restart a GPU shard, nor one whose program has exited.
                    with contextlib.suppress(RayError, ValueError):
                        self.handle = self._start_actor()
            if self.health_error:
                time.sleep(_POLL_SECONDS)


class ShardActors:
    """An index's actors. Programs on one cluster that open the same index share them, by name."""

    def __init__(self, root: ObjectStore, layout: Layout, device: str) -> None:
        self.layout, self._root, self._owner_id = layout, root, uuid.uuid4().hex
        self.gpu_plan = create_gpu_plan(device, layout.shards)
        cluster_id = ray.get_runtime_context().get_session_name()
        shard_indices = range(layout.shards)
        with ThreadPoolExecutor() as executor:
            shard_stores = (get_shard_store(root, index) for index in shard_indices)
            create_cluster_claim = functools.partial(create_claim, cluster_id=cluster_id)
            self._claims = list(executor.map(create_cluster_claim, shard_stores))
        self._clients = [
            _ActorClient(functools.partial(self._start_actor, index)) for index in shard_indices
        ]

    @property
    def is_superseded(self) -> bool:
        """Whether another writer has taken over any shard."""
        return any(isinstance(client.health_error, SupersededError) for client in self._clients)

    def wait_until_ready(self) -> None:
        """Block until every shard is up, or raise the error of one that can't start."""
        logged_at = time.monotonic()
        for shard_index, client in enumerate(self._clients):
            while error := client.health_error:
                if not isinstance(error, StartingError):
                    raise type(error)(f"shard {shard_index} can't start: {error}")
                if time.monotonic() - logged_at > _PROGRESS_LOG_SECONDS:
                    logger.warning("shard %d is still being placed or restored", shard_index)
                    logged_at = time.monotonic()
                raise_if_cancelled()
                time.sleep(_POLL_SECONDS / 4)

    def call[Result](
        self, shard_indices: Iterable[int], function: Callable[[Index], Result]
    ) -> dict[int, Result | EarmarkError]:
        """Run one picklable function on several shards at once."""
        return self._send_requests(dict.fromkeys(shard_indices, serialisation.dumps(function)))

    def call_each[Result](
        self, functions: Mapping[int, Callable[[Index], Result]]
    ) -> dict[int, Result | EarmarkError]:
        """Run a different picklable function on each of several shards, by shard index."""
        return self._send_requests(
            {index: serialisation.dumps(function) for index, function in functions.items()}
        )

    def close(self) -> None:
        """Stop the shards that this program started, once they have finished their compaction."""
        for client in self._clients:
            client.is_closed = True
        for client in self._clients:
            client.health_thread.join()
        close_calls = {
            client: client.get_remote_method(Shard.close).remote(self._owner_id)
            for client in self._clients
            if not client.health_error
        }
        for client, is_owner in close_calls.items():
            with contextlib.suppress(RayError):
                if ray.get(is_owner):
                    ray.kill(client.handle)
        for client in self._clients:
            client.health_error = UnavailableError("the index is closed")

    def _start_actor(self, shard_index: int) -> Any:
        name = f"{get_instance_name(self._root, self.layout)}-{shard_index}"
        location = get_shard_store(self._root, shard_index).location
        # The GPUs have room for no extra shard. If a node is lost, its shards restart on CPUs.
        has_gpus = 0 < self.gpu_plan.gpu_count <= ray.cluster_resources().get("GPU", 0)
        plan = self.gpu_plan if has_gpus else GpuPlan()
        groups: dict[str, Any] = {
            "concurrency_groups": {_CONTROL_GROUP: _MAX_CONCURRENT_CONTROL_CALLS}
        }
        actor = ray.remote(**groups)(Shard).options(
            name=name,
            namespace="earmark",
            get_if_exists=True,
            max_restarts=0 if has_gpus else -1,
            max_concurrency=_MAX_CONCURRENT_CALLS,
            scheduling_strategy="SPREAD",
            num_cpus=_CPU_FRACTION,
            num_gpus=plan.shard_fraction,
            enable_task_events=False,
        )
        claim = self._claims[shard_index]
        return actor.remote(location, name, self._owner_id, claim, plan.shard_memory_fraction)

    def _send_requests(self, requests: Mapping[int, bytes]) -> dict[int, Any]:
        call_id, responses = secrets.randbits(63), {}
        references = {
            index: self._clients[index].send_request(call_id, request)
            for index, request in requests.items()
        }
        try:
            for index, reference in references.items():
                response = self._clients[index].receive_response(reference)
                if isinstance(response, UnavailableError):
                    message = f"shard {index} of {self.layout.shards} is down: {response}"
                    response = UnavailableError(message)
                responses[index] = response
        finally:
            for index in references.keys() - responses.keys():
                self._clients[index].cancel_call(call_id)
        return responses


def split_request(request: bytes) -> list[bytes]:
    """Split a small request into arguments that Ray sends inline. A large one stays whole."""
    if len(request) > _MAX_INLINE_REQUEST_BYTES:
        return [request]
    size = _INLINE_ARGUMENT_BYTES
    return [request[start : start + size] for start in range(0, len(request), size)]


def count_cores() -> int:
    """Return the number of cores that the cluster offers, and at least 1."""
    return max(1, int(ray.cluster_resources().get("CPU", 0)))


def create_gpu_plan(device: str, shard_count: int) -> GpuPlan:
    """Plan the use of the cluster's GPUs, if the `device` setting allows them."""
    gpu_count = 0 if device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    if device not in ("auto", "cpu") and not gpu_count:
        raise UnavailableError(f"device {device} doesn't work: the Ray cluster has no GPU")
    return plan_gpu_use(gpu_count, count_cores(), shard_count)


def unwrap_results[Result](
    responses: Mapping[int, Result | EarmarkError], ignored_error: type[EarmarkError] | None = None
) -> list[Result]:
    """Return the results, or raise the first error.

    An `ignored_error` is raised only if every response is one.
    """
    relevant = [item for item in responses.values() if not isinstance(item, ignored_error or ())]
    results = []
    for response in relevant or responses.values():
        if isinstance(response, EarmarkError):
            raise response
        results.append(response)
    return results
