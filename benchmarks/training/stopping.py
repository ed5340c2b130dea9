"""Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def _handling(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    on_main = threading.current_thread() is threading.main_thread()
    before = {kind: signal.signal(kind, handler) for kind in (signal.SIGINT, signal.SIGTERM) if on_main}
    try:
        yield
    finally:
        for kind, previous in before.items():
            signal.signal(kind, previous)


@contextmanager
def at_once() -> Iterator[None]:
    """Either signal raises KeyboardInterrupt."""
    with _handling(signal.default_int_handler):
        yield


@contextmanager
def when_ready() -> Iterator[threading.Event]:
    """Either signal sets the event, so that a loop can stop where it is able to save."""
    asked = threading.Event()
    with _handling(lambda *_: asked.set()):
        yield asked
