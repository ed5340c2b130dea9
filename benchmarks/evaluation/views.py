"""What the report shows of the clips: paths, when each place was last seen, and short previews."""

import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..datasets import video
from ..datasets.clip import Clip, file_digest, fingerprint
from ..experiment.dataset import Dataset
from ..experiment.settings import ScoreConfig

SHOWN = 3
"""How many clips of the memory test get videos and a map."""
_PREVIEW_FRAMES, _PREVIEW_HEIGHT = 480, 144
_NEAR_METRES, _NEAR_DEGREES = 2.0, 30.0


def since_seen(clip: Clip, count: int) -> list[int | None]:
    """For each generated frame, how many frames ago the context last had a camera near its own."""
    positions, forward = clip.cameras.positions[0], clip.cameras.rotations[0, ..., 2]
    ages: list[int | None] = []
    for frames in torch.arange(clip.mark, clip.mark + count).split(256):
        near = torch.cdist(positions[frames], positions[: clip.mark]) <= _NEAR_METRES
        near &= forward[frames] @ forward[: clip.mark].T >= math.cos(math.radians(_NEAR_DEGREES))
        last = (near * torch.arange(1, clip.mark + 1)).amax(1) - 1
        ages += [frame - seen if seen >= 0 else None for frame, seen in zip(frames.tolist(), last.tolist())]
    return ages


def _preview(out: Path, key: object, frames: Iterable[Tensor], clip: Clip, count: int) -> str:
    name, (height, width) = f"previews/{fingerprint(key, count)}.mp4", clip.footage.info.size
    size = (_PREVIEW_HEIGHT, 2 * max(round(_PREVIEW_HEIGHT * width / height / 2), 1))
    if not (out / name).exists():
        small = (video.resize(frame, size) for frame in islice(frames, min(count, _PREVIEW_FRAMES)))
        video.write(out / name, small, clip.fps, preview=True)
    return name


def add_previews(
    out: Path, entries: list[dict[str, Any]], paths: list[Path], dataset: Dataset, config: ScoreConfig
) -> None:
    """Give the first entries of the memory test a small copy of their video, by its path inside `out`."""
    for entry, path, clip in zip(entries[:SHOWN], paths, dataset.tests["mem_test"]):
        key, count = (file_digest(path), str(clip.fps)), config.frames(len(clip) - clip.mark)
        entry["preview"] = _preview(out, key, video.read(path), clip, count)


def describe(out: Path, dataset: Dataset, config: ScoreConfig) -> dict[str, Any]:
    views = {}
    for number, clip in enumerate(dataset.tests.get("mem_test", ())):
        count = config.frames(len(clip) - clip.mark)
        view: dict[str, Any] = {"fps": float(clip.fps), "mark": clip.mark, "since_seen": since_seen(clip, count)}
        if number < SHOWN:
            view["path"] = clip.ground_path()[: clip.mark + count].round(decimals=3).tolist()
            view["preview"] = _preview(out, clip.digest, clip.pixels(None, clip.mark), clip, count)
            view["caption"] = clip.caption
        views[clip.name] = view
    return views
