"""Ctrl-C and SIGTERM as requests to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tiercel.runs.folder import RunFolder

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, lambda got, _: handler(got)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, restored in previous.items():
            signal.signal(number, restored)


def request_stop(folder: RunFolder) -> Callable[[int], None]:
    """A handler that asks the workers to stop. A second Ctrl-C does not wait for them."""

    def handle(number: int) -> None:
        if number == signal.SIGINT and folder.stop_request.exists():
            raise KeyboardInterrupt
        folder.stop_request.touch()

    return handle
