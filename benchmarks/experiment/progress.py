"""Progress bars on a terminal, and a line now and then in a log."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")
_LOG_SECONDS = 15


def say(message: str) -> None:
    """Once, however many processes `torchrun` started."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


@contextmanager
def bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with how much is done."""
    if sys.stderr.isatty() and multiprocessing.parent_process() is None and os.environ.get("RANK", "0") == "0":
        columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
        clocks = [progress.MofNCompleteColumn(), progress.TimeRemainingColumn(elapsed_when_finished=True)]
        with progress.Progress(*columns, *clocks, console=Console(stderr=True), refresh_per_second=2) as display:
            task = display.add_task(title, total=total)
            yield lambda done: display.update(task, completed=done)
        return

    began = spoken = time.monotonic()
    first: tuple[int, float] | None = None

    def log(done: int) -> None:
        nonlocal spoken, first
        now = time.monotonic()
        first = first or (done, now)  # a resumed stage does not start from zero
        if done == total:
            say(f"{title}: {done}/{total} in {timedelta(seconds=round(now - began))}")
        elif now - spoken >= _LOG_SECONDS and done > first[0]:
            left = (total - done) * (now - first[1]) / (done - first[0])
            say(f"{title}: {done}/{total}, about {timedelta(seconds=round(left))} left")
            spoken = now

    yield log


def track(items: Sequence[T], title: str) -> Iterator[T]:
    if items:
        with bar(title, len(items)) as report:
            for done, item in enumerate(items, 1):
                yield item
                report(done)
