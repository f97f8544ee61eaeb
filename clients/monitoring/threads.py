"""Daemon threads with futures. An executor's threads would delay the exit while they block."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def start_thread(function: Callable[[], None]) -> Future[None]:
    """Call `function` on a daemon thread."""
    future = Future[None]()

    def run_function() -> None:
        try:
            function()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future
