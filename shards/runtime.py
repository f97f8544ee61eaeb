"""Connects to Ray, or starts it: with authentication, and with no dashboard or usage reports."""

import contextlib
import importlib
import logging
import os
import platform
import secrets
import signal
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from earmark.api.errors import InvalidInputError, UnavailableError

logger = logging.getLogger(__name__)

LOCAL = "local"
# A file that kills its worker, or exhausts its memory, must not be retried forever.
MAX_TASK_RETRIES = 5


def build_environment(*, is_local: bool) -> dict[str, str]:
    """Return the variables that Ray reads at import, and that its processes inherit."""
    environment = {
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Otherwise a call after the shutdown would start Ray again.
        "RAY_ENABLE_AUTO_CONNECT": "0",
        # Under `uv run`, Ray would upload the working directory and reinstall it per worker.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # A kill by Ray's memory monitor doesn't count towards `max_retries`, and has no limit.
        "RAY_task_oom_retries": str(MAX_TASK_RETRIES),
    }
    if is_local:
        environment["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
        # Despite its name, this is what keeps a node on loopback on Linux too.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return environment


def disable_dashboard() -> contextlib.AbstractContextManager[object]:
    """Keep a head from starting the dashboard process, which queries cloud metadata services.

    `include_dashboard=False` doesn't. This module patches two private functions of Ray, so
    `pyproject.toml` bounds its version, and a test checks their signatures.
    """
    return mock.patch("ray._private.services.start_api_server", return_value=("", None))


def import_ray(address: str) -> None:
    """Import Ray, with the environment for `address`. Raise `UnavailableError` if it is missing."""
    if "://" in address:
        raise InvalidInputError("give the HOST:PORT of Ray's head, and run on one of its nodes")
    os.environ.update(build_environment(is_local=address == LOCAL))
    try:
        importlib.import_module("ray")
    except ImportError:
        raise UnavailableError(
            "Ray is not installed: install Earmark with its `ray` extra on Python 3.14. Ray has no"
            f" build for later versions, and this is Python {platform.python_version()}"
        ) from None


@contextlib.contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect to the cluster at `address`, unless this program has already called `ray.init`."""
    import_ray(address)
    import ray

    if ray.is_initialized():
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    # Ray would print its own messages and its workers' logs into a command's output.
    with mock.patch("ray._private.worker.print_to_stdstream", _log_worker_output):
        try:
            with disable_dashboard():
                ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise UnavailableError(f"can't use Ray at {address}: {error}") from error
        if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's skips a graceful shutdown.
            signal.signal(signal.SIGTERM, handler)
        try:
            yield
        finally:
            ray.shutdown()


def _log_worker_output(batch: Mapping[str, Any], ignore_prefix: bool) -> None:
    lines = (line for line in batch["lines"] if not line.startswith(":"))  # Ray's metadata.
    if batch["pid"] != "autoscaler" and (text := "\n".join(lines).strip()):
        logger.warning("Ray: %s", text)
