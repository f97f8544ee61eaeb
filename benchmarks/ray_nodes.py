"""A real Ray cluster of several nodes on this machine, on loopback."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil

from earmark.shards import runtime

_NODE_OPTIONS = {"object_store_memory": 200 << 20, "include_dashboard": False}


@contextlib.contextmanager
def start_cluster(node_count: int) -> Iterator[Any]:
    """Yield a cluster of a head that runs no tasks, and `node_count` nodes of one core."""
    with mock.patch.dict(os.environ, runtime.build_environment(is_local=True)):
        from ray.cluster_utils import Cluster

        with runtime.disable_dashboard():
            cluster: Any = Cluster(
                initialize_head=True, head_node_args={"num_cpus": 0, **_NODE_OPTIONS}
            )
        try:
            for _ in range(node_count):
                cluster.add_node(num_cpus=1, **_NODE_OPTIONS)
            yield cluster
        finally:
            cluster.shutdown()


def kill_shard_node(cluster: Any) -> None:
    """Kill a node of `cluster` that hosts a shard."""
    raylets = {node.all_processes["raylet"][0].process.pid: node for node in cluster.worker_nodes}
    host = next(
        raylets[process.ppid()] for process in find_processes("Shard") if process.ppid() in raylets
    )
    cluster.remove_node(host, allow_graceful=False)


def find_processes(title: str) -> list[psutil.Process]:
    """Return this program's descendants that run a task or an actor, such as `Shard`."""
    processes = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            processes += [process] * " ".join(process.cmdline()).startswith(f"ray::{title}")
    return processes
