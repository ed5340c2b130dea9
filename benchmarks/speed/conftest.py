"""Times our way beside its rivals, and prints their times as multiples of ours."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pytest
import torch
from threadpoolctl import threadpool_limits

Call = Callable[[], Any]
_figures: list[str] = []


@pytest.fixture
def race(benchmark: Any) -> Iterator[Callable[..., list[Any]]]:
    """Times calls on one core, and returns their results, ours first.

    A machine's speed drifts by more than some of these ratios, so the calls take turns: the rivals run just
    before each round of ours, and a ratio is the median over those rounds.
    """

    def run(title: str, ours: Call, rivals: Mapping[str, Call], rounds: int, warmup: int = 1) -> list[Any]:
        times: dict[str, list[float]] = {name: [] for name in rivals}
        results = {}

        def run_rivals() -> None:
            for name, call in rivals.items():
                began, results[name] = time.perf_counter(), call()
                times[name].append(time.perf_counter() - began)

        result = benchmark.pedantic(ours, setup=run_rivals, rounds=rounds, warmup_rounds=warmup)
        stats = benchmark.stats.stats
        parts = [f"ours {1e3 * stats.median:.0f} ms"]
        for name, seconds in times.items():
            ratios = benchmark.extra_info[name] = [a / b for a, b in zip(seconds[warmup:], stats.data, strict=True)]
            spread = f" ({min(ratios):.2f}–{max(ratios):.2f})" * (rounds > 1)
            parts.append(f"{name} {statistics.median(ratios):.2f}×{spread}")
        _figures.append(f"{title}: {', '.join(parts)}")
        return [result, *results.values()]

    torch.set_num_threads(1)
    with torch.no_grad(), threadpool_limits(1):
        yield run


@pytest.fixture
def figure() -> Callable[[str], None]:
    """Adds a line that is not a time to the summary."""
    return _figures.append


def pytest_terminal_summary(terminalreporter: Any) -> None:
    terminalreporter.section(
        "figures; a × is a multiple of our time on one core: the median of the rounds, and their range"
    )
    for line in _figures:
        terminalreporter.line(line)
