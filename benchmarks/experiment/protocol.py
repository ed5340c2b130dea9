"""What results say of their run as a whole."""

import platform
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from memops.config import unstructure

from ..datasets.base import MEMORY_TEST
from ..evaluation.scoring import Scorer
from ..planning.spec import Spec
from ..planning.splits import Splits
from ..report.results import Results, Row

_PACKAGES = ("memops", "torch", "diffusers", "transformers", "numpy", "av")


def scoring_protocol(spec: Spec, sides: Sequence[Splits], scorer: Scorer) -> dict[str, Any]:
    """What any rows must share to stand in one table. `sides` has the clips of each perspective."""
    settings = spec.shared()
    frames = {
        side.perspective: max(spec.score.frames(len(clip) - clip.mark) for clip in side.tests[MEMORY_TEST])
        for side in sides
        if side.tests.get(MEMORY_TEST)
    }
    return {
        "data": sides[0].label,
        **settings["score"],
        "estimator": settings["estimator"],
        "depth_estimator": settings["depth_estimator"],
        "data_hashes": {side.perspective: side.hashes() for side in sides},
        "frames": frames,
        "metrics": {metric.name: metric.config for metric in spec.metrics},
        "sources": scorer.sources(),
    }


def training_protocol(spec: Spec) -> dict[str, Any]:
    """What trained rows must share as well."""
    settings = spec.shared()
    return {"preset": spec.preset, "model": settings["model"], "train": settings["train"]}


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def new_results(spec: Spec, protocol: dict[str, Any], rows: list[Row], device: torch.device) -> Results:
    is_cuda = device.type == "cuda"
    return Results(
        protocol=protocol,
        rows=rows,
        config=unstructure(spec),
        versions={"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
        hardware=torch.cuda.get_device_name(device) if is_cuda else f"{platform.machine()} {device.type.upper()}",
    )
