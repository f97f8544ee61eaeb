"""Lets a command remove its partial output when it is terminated."""

import contextlib
import signal
import sys
from collections.abc import Iterator

_SIGNALS = signal.SIGTERM, signal.SIGHUP


@contextlib.contextmanager
def exit_on_termination() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM or SIGHUP, so that cleanup runs. A second signal kills."""
    # An ignored signal, as under `nohup`, stays ignored.
    signals = [number for number in _SIGNALS if signal.getsignal(number) == signal.SIG_DFL]

    def restore_defaults() -> None:
        for signal_number in signals:
            signal.signal(signal_number, signal.SIG_DFL)

    def raise_exit(signal_number: int, _: object) -> None:
        restore_defaults()
        sys.exit(128 + signal_number)

    for signal_number in signals:
        signal.signal(signal_number, raise_exit)
    try:
        yield
    finally:
        restore_defaults()
