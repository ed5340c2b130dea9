"""The benchmark harness, from Python. It is imported on first use, even beside a host's own `benchmarks`."""

from typing import Any

from . import siblings

_MODULES = {
    "run": "benchmarks.commands.api",
    "train": "benchmarks.commands.api",
    "evaluate": "benchmarks.commands.api",
    "generate": "benchmarks.commands.api",
    "look": "benchmarks.commands.look",
    "fidelity": "benchmarks.commands.fidelity",
    "load_clips": "benchmarks.commands.api",
    "load_results": "benchmarks.commands.api",
    "Clip": "benchmarks.datasets.clip",
    "Dataset": "benchmarks.datasets.base",
    "Metric": "benchmarks.evaluation.metrics.base",
    "VideoModel": "benchmarks.evaluation.models.base",
    "Shot": "benchmarks.evaluation.models.base",
    "Results": "benchmarks.report.results",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'memops.harness' has no attribute '{name}'")
    return getattr(siblings.load(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
