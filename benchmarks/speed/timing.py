"""Time each way of doing a piece of work, check that they agree, and write the table."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import torch
from torch import Tensor

from memops import MemopsError
from memops.errors import one_line

from ..support.messages import log
from .ways import Job

_ENOUGH_SECONDS, _MOST_ROUNDS = 2.0, 20
"""After a call to warm up, a way is timed until it reaches either."""
_GB = 1e9


@attrs.define
class Timing:
    """How one way did. Without `seconds`, the `note` says why."""

    seconds: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    """Its result's distance from that of the first way that ran, relative to that one's size."""
    note: str = "not reached in time"
    is_wrong: bool = False


@attrs.frozen
class Comparison:
    """The ways of doing some `work`, by name, with ours first. Their results must agree within `tolerance`."""

    work: str
    tokens: str
    ways: Mapping[str, Callable[[], Job]]
    tolerance: float
    timings: dict[str, Timing] = attrs.field(init=False)

    @timings.default
    def _not_reached(self) -> dict[str, Timing]:
        return {name: Timing() for name in self.ways}

    def run(self, device: torch.device) -> None:
        """Fill in `timings`, one way at a time. A way that fails does not stop the others."""
        reference = None
        for name, make in self.ways.items():
            log.info(f"{self.work}, {self.tokens}: {name}")
            timing, result = _attempt(make, device)
            if result is not None and reference is not None:
                timing.error = float((result - reference).norm() / reference.norm())
                timing.is_wrong = not timing.error <= self.tolerance  # NaN is wrong too
            reference = result if reference is None else reference
            self.timings[name] = timing


def _attempt(make: Callable[[], Job], device: torch.device) -> tuple[Timing, Tensor | None]:
    torch.compiler.reset()
    gc.collect()  # the previous way's model
    torch.cuda.empty_cache()
    try:
        return _measure(make(), device)
    except torch.cuda.OutOfMemoryError:
        return Timing(note="out of memory"), None
    except MemopsError as error:  # such as a kernel that is not installed
        log.info(str(error))
        return Timing(note="not available"), None
    except Exception as error:  # a compiler fails in many ways
        log.warning(one_line(error))
        return Timing(note=f"failed: {type(error).__name__}", is_wrong=True), None


def _measure(job: Job, device: torch.device) -> tuple[Timing, Tensor]:
    on_gpu = device.type == "cuda"
    result = job.call().to("cpu", torch.float32)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    rounds: list[float] = []
    while sum(rounds) < _ENOUGH_SECONDS and len(rounds) < (_MOST_ROUNDS if on_gpu else 1):
        began = time.perf_counter()
        job.call()
        if on_gpu:
            torch.cuda.synchronize()
        rounds.append(time.perf_counter() - began)
    timing = Timing(statistics.median(rounds), torch.cuda.max_memory_allocated() if on_gpu else None, note="")
    return timing, result if job.witness is None else job.witness.to("cpu", torch.float32)


def _cells(timing: Timing, ours: float | None) -> list[str]:
    if timing.seconds is None:
        return [timing.note, "", "", ""]
    return [
        f"{timing.seconds:.3g}",
        "" if ours is None else f"{timing.seconds / ours:.2f}×",
        "" if timing.peak_bytes is None else f"{timing.peak_bytes / _GB:.1f}",
        "" if timing.error is None else f"{timing.error:.0e}" + " WRONG" * timing.is_wrong,
    ]


def table(comparisons: Sequence[Comparison]) -> Iterator[str]:
    """Write the lines of a Markdown table. Each time is also given as a multiple of its comparison's first."""
    yield "| Work | Tokens | Way | Seconds | Against the first | Peak GB | Relative error |"
    yield "|---|---|---|--:|--:|--:|--:|"
    for comparison in comparisons:
        first = next(iter(comparison.timings.values())).seconds
        heading = [comparison.work, comparison.tokens]
        for name, timing in comparison.timings.items():
            yield f"| {' | '.join([*heading, name, *_cells(timing, first)])} |"
            heading = ["", ""]
