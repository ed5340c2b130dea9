"""TensorBoard and Weights & Biases, through accelerate."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from memops import MemopsError

PROJECT = "memops"


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise MemopsError(f"--log {name} needs a package that is not installed. Run: pip install '.[{name}]'")


class Trackers:
    """Does nothing if there are none."""

    def __init__(self, trackers: Sequence[Any]) -> None:
        self._trackers = trackers

    def numbers(self, values: Mapping[str, float], step: int) -> None:
        for tracker in self._trackers:
            tracker.log(dict(values), step=step)

    def pictures(self, name: str, pictures: np.ndarray, step: int) -> None:
        """uint8 [N, H, W, 3]."""
        for tracker in self._trackers:
            layout = {"dataformats": "NHWC"} if tracker.requires_logging_directory else {}
            tracker.log_images({name: pictures}, step=step, **layout)


def _tensorboard(out: Path, run: str, run_id: str) -> Any:
    from accelerate.tracking import TensorBoardTracker

    return TensorBoardTracker(run, out / "logs")


def _wandb(out: Path, run: str, run_id: str) -> Any:
    from accelerate.tracking import WandBTracker

    return WandBTracker(PROJECT, name=run, group=out.name, id=run_id, resume="allow", dir=str(out))


_MAKERS = {"tensorboard": _tensorboard, "wandb": _wandb}


@contextmanager
def tracking(names: Sequence[str], out: Path, run: str, run_id: str) -> Iterator[Trackers]:
    """Start one run of each tracker, named `run`, with its files inside `out`. The same `run_id` resumes it."""
    if names:
        from accelerate import PartialState

        PartialState()  # trackers ask it which process they are in
    with ExitStack() as started:
        trackers = [_MAKERS[name](out, run, run_id) for name in names]
        for tracker in trackers:
            if hasattr(tracker, "start"):  # older versions of accelerate start a tracker as they make it
                tracker.start()
            started.callback(tracker.finish)
        yield Trackers(trackers)
