"""Imports one clip. It appears whole or not at all."""

import shutil
from collections import deque
from contextlib import ExitStack
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import MemopsError
from memops.files.storage import DRAFTS, draft_name, remove_abandoned, writing_to

from ..datasets import depth, video
from ..datasets.formats import images
from ..datasets.formats.headers import Column
from ..datasets.formats.tables import read_table
from ..datasets.records import CODES, KEYS, load_clip, write_records
from ..support.messages import log
from . import agreement, depth_files
from .cameras import PosedFrames, pose_frames
from .depth_maps import read_depth, why_unregistered
from .request import BOTH, ImportRequest

_KEY_COLUMNS = [Column(key, key) for key in KEYS]


@attrs.frozen
class Imported:
    folder: Path
    frames: int
    mark: int


def read_actions(path: Path) -> np.ndarray:
    """[F, 4] codes."""
    codes = read_table(path, (len(KEYS),), _KEY_COLUMNS).values
    if (wrong := np.argwhere(~np.isin(codes, CODES))).size:
        frame, key = wrong[0]
        raise MemopsError(f"{path}: frame {frame}: action {KEYS[key]} is {codes[frame, key]:g}, and must be 0, 1 or 2")
    return codes.astype(np.int64)


def _actions(path: Path | None, posed: PosedFrames) -> Tensor:
    """The table has a row for each frame of the source, or for each that has a pose."""
    count, total = len(posed.chosen), posed.source.info.frames
    if path is None:
        return torch.from_numpy(np.zeros((count, len(KEYS)), np.int64) if posed.actions is None else posed.actions)
    codes = read_actions(path)
    if len(codes) not in (count, total):
        raise MemopsError(f"{path}: has {len(codes)} rows, and there are {total} frames")
    return torch.from_numpy(codes if len(codes) == count else codes[posed.chosen])


def _plan(request: ImportRequest, count: int) -> list[Imported]:
    """With both splits, training gets only the frames that the test gives as context."""
    mark = count * 2 // 3 if request.mark_time is None else request.mark_time
    least = 2 if request.split == BOTH else 1
    if count <= least:
        raise MemopsError(f"{request.source}: {count} frames are too few to both train and test on. Give a --split.")
    if not least <= mark < count:
        raise MemopsError(f"--mark-time is {mark}, and must be from {least} to {count - 1}")
    whole, *context = request.folders().values()
    return [Imported(whole, count, mark), *(Imported(folder, mark, mark // 2) for folder in context)]


def _warn_of_pixels(request: ImportRequest, posed: PosedFrames) -> None:
    source = posed.source
    if source.info.hdr:
        log.info(f"note: {source.path}: is HDR ({source.info.hdr}), and is tone-mapped")
    if request.background is None:
        files = [source.images.files[frame] for frame in posed.chosen] if source.images else []
        if source.info.has_alpha or any(map(images.is_transparent, files)):
            log.warning(f"{source.path}: what is transparent is laid over white. --background sets another colour.")


def _write_video(path: Path, posed: PosedFrames) -> None:
    source, frames = posed.source, posed.frames()
    if source.can_be_copied(posed.chosen) and not posed.undistortion:
        deque(frames, maxlen=0)  # decoded once, so that damage is found now and not during training
        shutil.copyfile(source.path, path)
    else:
        video.write(path, frames, source.info.fps, lossless=True)


def _write_depth(path: Path, given: Path, request: ImportRequest, posed: PosedFrames) -> None:
    """Write the maps in `given`, unless they are not those of the frames' own camera."""
    unit, source, chosen = request.depth_units, posed.source, posed.chosen
    if request.pose_options.step and unit and not unit.of_poses:
        raise MemopsError(
            f"{given}: --step gives the poses a scale of their own, which depth in metres would not fit. "
            "Give --units for the poses, or a --depth-units in the poses' unit, such as poses/1000."
        )
    with depth_files.opened(given) as stored:
        if posed.format == "spatialvid" and stored.files and stored.files[0].suffix == ".exr":
            raise MemopsError(f"{given}: SpatialVID stores inverse depth, of only some frames. Leave out --depth.")
        cause = (
            None
            if request.depth_registered
            else why_unregistered(stored, unit, source, source.keeping(chosen).info.size)
        )
        if cause:
            log.warning(
                f"{given}: the depth is left out, since it is not registered to the frames: {cause}. "
                "If it is registered, add --depth-registered."
            )
            return
        maps = read_depth(stored, given, unit, source, chosen, posed.scale)
        depth.write(path, posed.undistortion.depth(maps) if posed.undistortion else maps, len(chosen))
        deque(maps, maxlen=0)  # the reader judges the maps once it has seen them all


def _write_footage(folder: Path, request: ImportRequest, posed: PosedFrames) -> None:
    folder.mkdir()
    if request.depth is not None:
        _write_depth(folder / depth.FILE, request.depth, request, posed)
    _write_video(folder / "video.mp4", posed)


def import_clip(request: ImportRequest) -> list[Imported]:
    """Adds the clip to the root `request.out`, once for each of its splits."""
    for folder in request.folders().values():
        if folder.exists():
            raise MemopsError(f"{folder}: is already there. Use another --name, or remove it.")
    posed = pose_frames(request)
    parts = _plan(request, len(posed.chosen))
    actions = _actions(request.actions, posed)
    _warn_of_pixels(request, posed)

    request.out.mkdir(parents=True, exist_ok=True)
    remove_abandoned(request.out.glob(DRAFTS))
    with writing_to(request.out), ExitStack() as afterwards:
        (scratch := request.out / draft_name()).mkdir()
        afterwards.callback(shutil.rmtree, scratch, ignore_errors=True)
        drafts = [scratch / str(number) for number in range(len(parts))]
        _write_footage(drafts[0], request, posed)
        for draft in drafts[1:]:
            shutil.copytree(drafts[0], draft)
        for draft, part in zip(drafts, parts):
            cameras = posed.cameras.take(slice(part.frames))
            write_records(draft / "action.json", cameras, actions[: part.frames], part.mark, request.caption)
        for doubt in agreement.doubts(load_clip(drafts[0], request.perspective)):
            log.warning(f"{request.poses}: {doubt}")
        for draft, part in zip(drafts, parts):
            part.folder.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(part.folder)
    return parts
