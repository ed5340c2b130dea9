"""MIND's `action.json`: a pose and the pressed keys for each frame of the `video.mp4` beside it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from memops import Cameras, MemopsError
from memops.interfaces import Size
from memops.storage import read_json, write_json

from . import unreal, video
from .clip import Clip, VideoFile

KEYS = ("ws", "ad", "ud", "lr")
_FARTHEST = 1e12


class Records(NamedTuple):
    cameras: Cameras
    actions: torch.Tensor
    mark: int
    caption: str | None
    video_frames: int | None
    """How long the video must be, or None where `total_time` says which of its frames count."""


def lens(fov: float, size: Size) -> tuple[float, float, float, float]:
    """Normalised intrinsics for square pixels and a horizontal field of view in degrees."""
    focal = 0.5 / math.tan(math.radians(fov) / 2)
    return focal, focal * size[1] / size[0], 0.5, 0.5


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _FARTHEST


def _whole(value: Any, name: str) -> int:
    if not _is_number(value) or value != int(value):
        raise MemopsError(f"{name} must be a whole number, not {value!r:.40}")
    return int(value)


def _vector(record: dict[str, Any], name: str, perspective: str) -> list[float]:
    key = f"camera_{name}" if perspective == "3rd" and f"camera_{name}" in record else f"actor_{name}"
    if not isinstance(found := record.get(key), dict):
        raise MemopsError(f"has no {key} with x, y and z")
    for axis in "xyz":
        if not _is_number(found.get(axis)):
            raise MemopsError(f"{key}.{axis} must be a finite number, not {found.get(axis)!r:.40}")
    return [found[axis] for axis in "xyz"]


def _intrinsics(value: Any) -> list[float]:
    if not (isinstance(value, list) and len(value) == 4 and all(map(_is_number, value)) and min(value[:2]) > 0):
        raise MemopsError("intrinsics must be [fx / W, fy / H, cx / W, cy / H], with positive focal lengths")
    return value


def _row(record: Any, time: int, perspective: str, default: Any) -> list[float]:
    """Keys, position, angles and intrinsics."""
    if not isinstance(record, dict):
        raise MemopsError("the record is not an object")
    if _whole(record.get("time", time), "time") != time:
        raise MemopsError(f"has time {record['time']}, not {time}: records are out of order or missing")
    codes = [_whole(record.get(key, 0), key) for key in KEYS]
    for key, code in zip(KEYS, codes):
        if code not in (0, 1, 2):
            raise MemopsError(f"action {key} is {code}, and must be 0, 1 or 2")
    pose = _vector(record, "pos", perspective) + _vector(record, "rpy", perspective)
    return codes + pose + _intrinsics(record.get("intrinsics", default))


def _parse(data: dict[str, Any], perspective: str, default: Any) -> tuple[np.ndarray, int, int, str | None]:
    records = data.get("data")
    if not isinstance(records, list) or not records:
        raise MemopsError("has no list of records under 'data'")
    if len(records) > video.MAX_FRAMES:
        raise MemopsError(f"{len(records)} records is over the limit of {video.MAX_FRAMES}")
    stated = len(records) if data.get("total_time") is None else _whole(data["total_time"], "total_time")
    total, mark = min(stated, len(records)), _whole(data.get("mark_time"), "mark_time")
    if not 0 < mark < total:
        raise MemopsError(
            f"mark_time is frame {mark}, and must be from 1 to {total - 1}, to leave frames on both sides"
        )
    if not isinstance(caption := data.get("caption"), str | None):
        raise MemopsError("the caption must be text")
    first = int(isinstance(records[0], dict) and records[0].get("time") == 1)  # some tools count from 1
    rows = []
    for frame, record in enumerate(records[:total]):
        try:
            rows.append(_row(record, first + frame, perspective, data.get("intrinsics", default)))
        except MemopsError as error:
            raise MemopsError(f"frame {frame}: {error}") from None
    return np.array(rows, dtype=np.float64), len(records), mark, caption or None


def read_records(path: Path, perspective: str, default_lens: Sequence[float]) -> Records:
    data = read_json(path)
    try:
        table, count, mark, caption = _parse(data, perspective, list(default_lens))
    except MemopsError as error:
        raise MemopsError(f"{path}: {error}") from None
    cameras = Cameras.from_c2w(unreal.to_c2w(table[:, 4:7], table[:, 7:10]), table[:, 10:])
    whole = None if data.get("total_time") == len(table) else count
    return Records(cameras, torch.from_numpy(table[:, :4].astype(np.int64)), mark, caption, whole)


def load_clip(folder: Path, perspective: str, fov: float = 90.0) -> Clip:
    path = folder / "video.mp4"
    info = video.probe(path)
    cameras, actions, mark, caption, whole = read_records(folder / "action.json", perspective, lens(fov, info.size))
    if info.frames < len(cameras) or whole not in (None, info.frames):
        raise MemopsError(f"{path}: has {info.frames} frames, and action.json has {whole or len(cameras)} poses")
    return Clip(folder.name, VideoFile(path, info), cameras, actions, mark, caption, folder)


def write_records(path: Path, cameras: Cameras, actions: torch.Tensor, mark: int, caption: str | None) -> None:
    """MIND's fields, and `intrinsics`: once if they never change, and otherwise in each record."""
    positions, angles = unreal.from_c2w(cameras.c2w[0].numpy())
    lenses = cameras.intrinsics[0].tolist()
    records = [
        {"time": time, **dict(zip(KEYS, codes))}
        | {"actor_pos": dict(zip("xyz", position)), "actor_rpy": dict(zip("xyz", rpy))}
        | ({} if own == lenses[0] else {"intrinsics": own})
        for time, (codes, position, rpy, own) in enumerate(
            zip(actions.tolist(), positions.tolist(), angles.tolist(), lenses)
        )
    ]
    head = {"mark_time": mark, "total_time": len(records), "caption": caption, "intrinsics": lenses[0]}
    write_json(path, {key: value for key, value in head.items() if value} | {"data": records}, indent=None)


def write_clip(folder: Path, clip: Clip) -> None:
    video.write(folder / "video.mp4", clip.pixels(), clip.fps)
    write_records(folder / "action.json", clip.cameras, clip.actions, clip.mark, clip.caption)
