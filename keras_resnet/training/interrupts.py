"""Turns SIGINT (Ctrl-C) and SIGTERM into a request to save a checkpoint and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from keras_resnet.utils import console


@contextlib.contextmanager
def capture_stop_signals() -> Iterator[list[int]]:
    """Yields a list that collects the numbers of the caught signals. A second Ctrl-C interrupts immediately."""
    caught_signals: list[int] = []

    def handle_signal(signal_number: int, frame: Any) -> None:
        if caught_signals and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        caught_signals.append(signal_number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, handle_signal)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield caught_signals


def raise_interrupt(caught_signals: list[int]) -> None:
    """Raises KeyboardInterrupt if SIGINT was caught, or else SystemExit with the exit status of SIGTERM."""
    console.log_info("Saved a checkpoint. Run the same command to resume.")
    if signal.SIGINT in caught_signals:
        raise KeyboardInterrupt
    raise SystemExit(128 + signal.SIGTERM)
