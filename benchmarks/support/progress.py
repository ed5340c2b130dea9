"""Progress bars on a terminal, and a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Literal, TypeVar

from rich import progress
from rich.console import Console

from .messages import is_speaker, log

T = TypeVar("T")
_LOG_SECONDS = 15
Style = Literal["bars", "lines", "silent"]
_STYLE: ContextVar[Style] = ContextVar("style", default="bars")


@contextmanager
def shown_as(style: Style) -> Iterator[None]:
    """Only one process can draw bars on a terminal. Messages are printed in any style."""
    token = _STYLE.set(style)
    try:
        yield
    finally:
        _STYLE.reset(token)


@contextmanager
def bar(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields a function to call with how much is done, and perhaps a few words on how it goes."""
    if _STYLE.get() == "silent" or not log.isEnabledFor(logging.INFO):
        yield lambda done, status="": None
        return
    if sys.stderr.isatty() and _STYLE.get() == "bars" and is_speaker():
        columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
        clocks = [progress.MofNCompleteColumn(), progress.TimeRemainingColumn(elapsed_when_finished=True)]
        status = progress.TextColumn("{task.fields[status]}", markup=False)
        with progress.Progress(
            *columns, *clocks, status, console=Console(stderr=True), refresh_per_second=2
        ) as display:
            task = display.add_task(title, total=total, status="")
            yield lambda done, status="": display.update(task, completed=done, status=status)
        return

    began = spoken = time.monotonic()
    first: tuple[int, float] | None = None

    def report(done: int, status: str = "") -> None:
        nonlocal spoken, first
        status = status and f"; {status}"
        now = time.monotonic()
        first = first or (done, now)  # a resumed stage does not start from zero
        if done == total:
            log.info(f"{title}: {done}/{total} in {timedelta(seconds=round(now - began))}{status}")
        elif now - spoken >= _LOG_SECONDS and done > first[0]:
            left = (total - done) * (now - first[1]) / (done - first[0])
            log.info(f"{title}: {done}/{total}, about {timedelta(seconds=round(left))} left{status}")
            spoken = now

    yield report


def track(items: Sequence[T], title: str) -> Iterator[T]:
    if items:
        with bar(title, len(items)) as report:
            for done, item in enumerate(items, 1):
                yield item
                report(done)
