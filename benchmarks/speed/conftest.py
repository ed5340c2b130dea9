"""Prints each group's times as ratios to its `ours`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from threadpoolctl import threadpool_limits

_times: dict[str, dict[str, float]] = defaultdict(dict)
_figures: list[str] = []


@pytest.fixture
def timed(benchmark: Any) -> Iterator[Callable[..., Any]]:
    """Times a call on one core, and files its median under a group and a name."""

    def run(group: str, name: str, call: Callable[[], Any], rounds: int = 3, warmup: int = 1) -> Any:
        benchmark.group = group
        result = benchmark.pedantic(call, rounds=rounds, warmup_rounds=warmup)
        _times[group][name] = benchmark.stats.stats.median
        return result

    torch.set_num_threads(1)
    with torch.no_grad(), threadpool_limits(1):
        yield run


@pytest.fixture
def figure() -> Callable[[str], None]:
    """Adds a line that is not a time to the summary."""
    return _figures.append


def pytest_terminal_summary(terminalreporter: Any) -> None:
    terminalreporter.section("time as a multiple of ours, on one core")
    for group, times in _times.items():
        if ours := times.get("ours"):
            ratios = [f"{name} {time / ours:.2f}×" for name, time in times.items() if name != "ours"]
            terminalreporter.line(f"{group}: " + ", ".join([f"ours {1e3 * ours:.1f} ms", *ratios]))
    for line in _figures:
        terminalreporter.line(line)
