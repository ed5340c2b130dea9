"""Collects what is wrong, so that the user sees all of it at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from memops import MemopsError
from memops.errors import one_line


class Faults(list[str]):
    @contextmanager
    def caught(self) -> Iterator[None]:
        try:
            yield
        except (MemopsError, OSError) as error:
            self.extend(error.lines if isinstance(error, ManyFaults) else [one_line(error)])

    def check(self) -> None:
        if self:
            raise ManyFaults(list(dict.fromkeys(self)))


class ManyFaults(MemopsError):
    def __init__(self, lines: list[str]) -> None:
        super().__init__("\n".join(lines))
        self.lines = lines
