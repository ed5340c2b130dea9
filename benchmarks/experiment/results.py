"""`results.json`: rows, the protocol they share, and where they came from."""

import platform
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from statistics import median
from typing import Any

import torch

from memops.config import unstructure

from ..datasets import layout
from ..evaluation.scoring import Scorer
from ..report.schema import FORMAT
from .dataset import Dataset
from .settings import Settings, essence

Entry = dict[str, Any]


def _by_action(clips: Sequence[Entry]) -> Entry:
    """Means over all steps of each action. Medians do not add up, so they stay with their clips."""
    groups = defaultdict(list)
    for clip in clips:
        for name, group in clip.get("actions", {}).items():
            groups[name].append(group)
    return {
        name: {"count": (count := sum(group["count"] for group in parts))}
        | {key: sum(g[f"{key}_mean"] * g["count"] for g in parts) / count for key in ("rpe_trans", "rpe_rot")}
        for name, parts in sorted(groups.items())
    }


def summarise(clips: Sequence[Entry]) -> Entry:
    """Each metric's mean over the clips that have it, with the reason where none has."""
    metrics: Entry = {}
    missing = {}
    for name in dict.fromkeys(name for clip in clips for name in clip["metrics"]):
        values = [value for clip in clips if (value := clip["metrics"].get(name)) is not None]
        metrics[name] = sum(values) / len(values) if values else None
        if not values:
            missing[name] = next(clip["missing"][name] for clip in clips if name in clip["missing"])
    return {"metrics": metrics, "missing": missing, "actions": _by_action(clips), "clips": list(clips)}


def floors(data: Dataset, scorer: Scorer) -> dict[str, Entry]:
    """By test, the true video's scores under the estimators."""
    tests = {test: clips for test, clips in data.tests.items() if test != layout.MIRROR}
    return {test: summarise(list(map(scorer.motion.floor, clips)))["metrics"] for test, clips in tests.items()}


def cost(notes: Sequence[Entry], train_seconds: float) -> Entry:
    """From the notes of each clip's rollout. Sizes are the largest, and times are medians over chunks."""
    chunks = [chunk for clip in notes for chunk in clip["chunks"]]
    return {
        "tokens": max(chunk["tokens"] for chunk in chunks),
        **{key: max(clip[key] for clip in notes) for key in ("budget", "parameters", "state_bytes")},
        "train_seconds": train_seconds,
        "chunk_seconds": median(chunk["seconds"] for chunk in chunks),
        "memory_over_backbone": median(chunk["seconds"] / chunk["backbone"] - 1 for chunk in chunks),
    }


def make_row(head: Entry, tests: dict[str, list[Entry]], floors: dict[str, Entry], settings: Settings) -> Entry:
    """The memory test is the row itself, and the other tests go under `tests`."""
    summaries = {test: summarise(clips) | {"floor": floors.get(test, {})} for test, clips in tests.items()}
    estimators = {"estimator": settings.estimator.name, "depth_estimator": settings.depth_estimator.name}
    return head | estimators | summaries.pop("mem_test", summarise([])) | {"tests": summaries}


def protocol(settings: Settings, datasets: Sequence[Dataset], trained: bool) -> Entry:
    """What rows must share to stand in one table."""
    tree = essence(settings)
    scoring = {key: value for key, value in tree["score"].items() if key != "metrics"}
    shared = {"data": datasets[0].label, **scoring, **{key: tree[key] for key in ("estimator", "depth_estimator")}}
    shared["data_hashes"] = {data.perspective: data.hashes() for data in datasets}
    shared["frames"] = {
        data.perspective: max(settings.score.frames(len(clip) - clip.mark) for clip in clips)
        for data in datasets
        if (clips := data.tests.get(layout.TESTS[0]))
    }
    return shared | ({"preset": settings.preset, "model": tree["model"], "train": tree["train"]} if trained else {})


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def assemble(shared: Entry, rows: Sequence[Entry], views: Entry, settings: Settings, **extra: Any) -> Entry:
    packages = ("memops", "torch", "diffusers", "transformers", "numpy", "av")
    return {
        "format": FORMAT,
        "protocol": shared,
        "rows": list(rows),
        **extra,
        "views": views,
        "config": unstructure(settings),
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in packages},
        "hardware": torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU",
    }
