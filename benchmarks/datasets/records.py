"""MIND's `action.json`: a pose and the pressed keys for each frame of the `video.mp4` beside it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from memops import Cameras, MemopsError
from memops.files.storage import read_json, write_json
from memops.interfaces import Size

from . import depth, unreal, video
from .clip import Clip, Footage, VideoFile
from .context_only import ContextOnly

KEYS = ("ws", "ad", "ud", "lr")
CODES = (0, 1, 2)
_FARTHEST = 1e12


class Records(NamedTuple):
    cameras: Cameras
    actions: torch.Tensor
    mark: int
    caption: str | None
    video_frames: int | None
    """How long the video must be, or None where `total_time` says which of its frames count."""


class _Record(NamedTuple):
    codes: list[int]
    position: list[float]
    angles: list[float]
    intrinsics: list[float]


def lens(fov: float, size: Size, pixel_aspect: Fraction = Fraction(1)) -> tuple[float, float, float, float]:
    """Normalised intrinsics for a horizontal field of view in degrees, and pixels of this width over height."""
    focal = 0.5 / math.tan(math.radians(fov) / 2)
    return focal, focal * size[1] / size[0] * float(pixel_aspect), 0.5, 0.5


def _folded(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields under lower-case names, so that `WS` is read as `ws`, and is not taken for an idle key."""
    folded: dict[str, Any] = {}
    for key, value in fields.items():
        name = key.strip().lower()
        if name in folded and folded[name] != value:
            raise MemopsError(f"has {name} twice, in two spellings, with different values")
        folded[name] = value
    return folded


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _FARTHEST


def _whole(value: Any, name: str) -> int:
    if not _is_number(value) or value != int(value):
        raise MemopsError(f"{name} must be a whole number, not {value!r:.40}")
    return int(value)


def _vector(record: dict[str, Any], name: str, perspective: str) -> list[float]:
    key = f"camera_{name}" if perspective == "3rd" and f"camera_{name}" in record else f"actor_{name}"
    if not isinstance(record.get(key), dict):
        raise MemopsError(f"has no {key} with x, y and z")
    found = _folded(record[key])
    for axis in "xyz":
        if not _is_number(found.get(axis)):
            raise MemopsError(f"{key}.{axis} must be a finite number, not {found.get(axis)!r:.40}")
    return [found[axis] for axis in "xyz"]


def _intrinsics(value: Any) -> list[float]:
    """Only the form is checked here: `Cameras.from_c2w` judges the values."""
    if not (isinstance(value, list) and len(value) == 4 and all(type(x) is float or _is_number(x) for x in value)):
        raise MemopsError(f"intrinsics must be the four numbers [fx / W, fy / H, cx / W, cy / H], not {value!r:.40}")
    return value


def _record(fields: Any, time: int, perspective: str, default_lens: Any) -> _Record:
    if not isinstance(fields, dict):
        raise MemopsError("the record is not an object")
    record = _folded(fields)
    if _whole(record.get("time", time), "time") != time:
        raise MemopsError(f"has time {record['time']}, not {time}: records are out of order or missing")
    codes = [record.get(key, 0) for key in KEYS]
    for key, code in zip(KEYS, codes):
        if not _is_number(code) or code not in CODES:
            raise MemopsError(f"action {key} is {code!r:.40}, and must be 0, 1 or 2")
    return _Record(
        codes=[int(code) for code in codes],
        position=_vector(record, "pos", perspective),
        angles=_vector(record, "rpy", perspective),
        intrinsics=_intrinsics(record.get("intrinsics", default_lens)),
    )


def _mark(stated: Any, total: int, needs_mark: bool) -> int:
    if stated is None:
        if needs_mark:
            raise MemopsError("has no mark_time, the number of frames that the model is shown")
        return total
    mark = _whole(stated, "mark_time")
    if not 0 < mark < total:
        raise MemopsError(
            f"mark_time is frame {mark}, and must be from 1 to {total - 1}, to leave frames on both sides"
        )
    return mark


def parse_records(fields: dict[str, Any], perspective: str, default_lens: Sequence[float], needs_mark: bool) -> Records:
    data = _folded(fields)
    clip_lens = data.get("intrinsics", list(default_lens))
    listed = data.get("data")
    if not isinstance(listed, list) or not listed:
        raise MemopsError("has no list of records under 'data'")
    if len(listed) > video.MAX_FRAMES:
        raise MemopsError(f"{len(listed)} records is over the limit of {video.MAX_FRAMES}")
    stated = None if data.get("total_time") is None else _whole(data["total_time"], "total_time")
    if stated is not None and stated < 1:
        raise MemopsError(f"total_time is {stated}, which leaves no frames")
    total = len(listed) if stated is None else min(stated, len(listed))
    mark = _mark(data.get("mark_time"), total, needs_mark)
    caption = data.get("caption")
    if not isinstance(caption, str | None):
        raise MemopsError("the caption must be text")

    counts_from_one = isinstance(listed[0], dict) and _folded(listed[0]).get("time") == 1
    first_time = 1 if counts_from_one else 0
    records = []
    for frame, record in enumerate(listed[:total]):
        try:
            records.append(_record(record, first_time + frame, perspective, clip_lens))
        except MemopsError as error:
            raise MemopsError(f"frame {frame}: {error}") from None
    codes, positions, angles, lenses = (np.array(column, dtype=np.float64) for column in zip(*records))
    return Records(
        cameras=Cameras.from_c2w(unreal.to_c2w(positions, angles), lenses),
        actions=torch.from_numpy(codes.astype(np.int64)),
        mark=mark,
        caption=caption or None,
        video_frames=None if stated == total else len(listed),
    )


def read_records(path: Path, perspective: str, default_lens: Sequence[float], needs_mark: bool = True) -> Records:
    """Without `needs_mark`, `mark_time` may be absent, and then the mark is after the last frame."""
    data = read_json(path)
    try:
        return parse_records(data, perspective, default_lens, needs_mark)
    except MemopsError as error:
        raise MemopsError(f"{path}: {error}") from None


def load_clip(
    folder: Path, perspective: str, fov: float = 90.0, needs_mark: bool = True, needs_future: bool = True
) -> Clip:
    """Load the clip in a folder, with its depth if it has any.

    A training clip needs no mark. Without `needs_future`, the video may end at the mark, while the cameras go on.
    """
    path = folder / "video.mp4"
    info = video.probe(path)
    default_lens = lens(fov, info.size, info.pixel_aspect)
    records = read_records(folder / "action.json", perspective, default_lens, needs_mark)
    count = len(records.cameras)
    lacks_future = not needs_future and info.frames == records.mark < count
    known = records.mark if lacks_future else count
    if not lacks_future and (info.frames < count or records.video_frames not in (None, info.frames)):
        raise MemopsError(
            f"{path}: has {info.frames} frames, and action.json has {records.video_frames or count} poses"
            + ("" if needs_future else f". Give a frame for each pose, or only the first {records.mark}.")
        )
    footage: Footage = VideoFile(path, info)
    if (folder / depth.FILE).exists():
        depth.check(folder / depth.FILE, known)
        footage = depth.VideoWithDepth(path, info, folder / depth.FILE, known)
    if lacks_future:
        footage = ContextOnly(footage, known=known, length=count, fps=info.fps)
    return Clip(folder.name, footage, records.cameras, records.actions, records.mark, records.caption, folder)


def write_records(path: Path, cameras: Cameras, actions: torch.Tensor, mark: int, caption: str | None) -> None:
    """MIND's fields, and `intrinsics`: the first frame's at the top, and in a record only where they differ."""
    positions, angles = unreal.from_c2w(cameras.c2w[0].numpy())
    lenses = cameras.intrinsics[0].tolist()
    records = []
    for time, codes in enumerate(actions.tolist()):
        record = {"time": time, **dict(zip(KEYS, codes))}
        record["actor_pos"] = dict(zip("xyz", positions[time].tolist()))
        record["actor_rpy"] = dict(zip("xyz", angles[time].tolist()))
        if lenses[time] != lenses[0]:
            record["intrinsics"] = lenses[time]
        records.append(record)
    head = {
        "mark_time": mark if mark < len(records) else None,
        "total_time": len(records),
        "caption": caption,
        "intrinsics": lenses[0],
    }
    write_json(path, {key: value for key, value in head.items() if value} | {"data": records}, indent=None)


def write_clip(folder: Path, clip: Clip) -> None:
    """The frames are a truth to score against, so they are stored without loss."""
    video.write(folder / "video.mp4", clip.pixels(), clip.fps, lossless=True)
    if (maps := clip.footage.depth()) is None:
        (folder / depth.FILE).unlink(missing_ok=True)  # that of a clip which was here before
    else:
        depth.write(folder / depth.FILE, maps, len(clip))
    write_records(folder / "action.json", clip.cameras, clip.actions, clip.mark, clip.caption)
