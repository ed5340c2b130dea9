"""Passes a worker process's messages to the main one, so that a host program can silence or capture them too."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .messages import log

_POLL_SECONDS = 0.1


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps([record.levelno, record.getMessage()])


def send_to(path: Path) -> None:
    """In a worker, write every message to `path` and nowhere else."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_AsJson())
    log.handlers, log.propagate = [handler], False


@contextmanager
def receiving(path: Path) -> Iterator[None]:
    """In the main process, log what a worker writes to `path`, as it comes."""
    path.touch()
    ended = threading.Event()

    def follow() -> None:
        with path.open(encoding="utf-8") as file:
            unfinished, is_last = "", False
            while not is_last:
                is_last = ended.wait(_POLL_SECONDS)
                *lines, unfinished = (unfinished + file.read()).split("\n")
                for line in lines:
                    log.log(*json.loads(line))

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
