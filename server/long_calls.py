"""Runs long work beside a streaming call: at low priority, with progress, until cancelled."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from earmark.api import cancellation
from earmark.api.requests import Progress
from earmark.index.runtime.threads import CORE_COUNT, lower_thread_priority, set_thread_count

_REPORT_INTERVAL_SECONDS = 0.2
_MAX_QUEUED_RESULTS = 1000


def run_with_progress[Result](
    work: Callable[[Progress], Iterable[Result]],
) -> Iterator[tuple[float, list[Result]]]:
    """Yield the fraction of `work` that is done, and its new results, a few times a second."""
    done_fraction, results = 0.0, queue.Queue[Result](_MAX_QUEUED_RESULTS)
    is_active, abandoned = cancellation.get_active_check(), threading.Event()

    def report_progress(fraction: float) -> None:
        nonlocal done_fraction
        done_fraction = max(done_fraction, float(fraction))
        cancellation.raise_if_cancelled()

    @cancellation.cancellation_scope(lambda: is_active() and not abandoned.is_set())
    def produce_results() -> None:
        for result in work(report_progress):
            while True:
                cancellation.raise_if_cancelled()
                with contextlib.suppress(queue.Full):
                    results.put(result, timeout=_REPORT_INTERVAL_SECONDS)
                    break

    def drain_results() -> list[Result]:
        return [results.get() for _ in range(results.qsize())]

    with ThreadPoolExecutor(1, "earmark-long", _initialise_thread) as thread:
        future = thread.submit(produce_results)
        try:
            while wait([future], 0 if results.full() else _REPORT_INTERVAL_SECONDS).not_done:
                yield done_fraction, drain_results()
        finally:
            abandoned.set()
    future.result()
    yield 1.0, drain_results()


def run_to_completion[Result](work: Callable[[Progress], Result]) -> Result:
    """Run `work` as `run_with_progress` does, and return its result."""
    reports = run_with_progress(lambda progress: [work(progress)])
    (result,) = (result for _, results in reports for result in results)
    return result


def _initialise_thread() -> None:
    lower_thread_priority()
    set_thread_count(CORE_COUNT)
