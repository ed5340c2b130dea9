"""Imports one clip. It appears whole or not at all."""

import shutil
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import MemopsError
from memops.storage import writing_to

from ..datasets import depth, video
from ..datasets.formats import images
from ..datasets.formats.headers import Column
from ..datasets.formats.tables import read_table
from ..datasets.records import CODES, KEYS, load_clip, write_records
from ..support.messages import log
from . import agreement
from .cameras import PosedFrames, pose_frames
from .depth_maps import read_depth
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
    codes = np.zeros((count, len(KEYS)), np.int64) if path is None else read_actions(path)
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
        log.warning(f"{agreement.hdr_warning(source.path, source.info.hdr)}")
    if request.background is None:
        files = [source.images.files[frame] for frame in posed.chosen] if source.images else []
        if source.info.has_alpha or any(map(images.is_transparent, files)):
            log.warning(f"{source.path}: what is transparent is laid over white. --background sets another colour.")


def _write_video(path: Path, posed: PosedFrames) -> None:
    source, frames = posed.source, posed.source.frames(posed.chosen)
    if source.can_be_copied(posed.chosen):
        deque(frames, maxlen=0)  # decoded once, so that damage is found now and not during training
        shutil.copyfile(source.path, path)
    else:
        video.write(path, frames, source.info.fps, lossless=True)


def _write_footage(folder: Path, request: ImportRequest, posed: PosedFrames) -> None:
    folder.mkdir()
    if request.depth is not None:
        if request.pose_options.step and request.depth_units and not request.depth_units.of_poses:
            log.warning(f"{request.depth}: --step gives the poses a scale of their own, which this depth will not fit")
        maps = read_depth(request.depth, request.depth_units, posed.source, posed.chosen, posed.scale)
        depth.write(folder / depth.FILE, maps, len(posed.chosen))
        deque(maps, maxlen=0)  # the reader judges the maps once it has seen them all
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
    with writing_to(request.out), TemporaryDirectory(dir=request.out, prefix=".draft-") as scratch:
        drafts = [Path(scratch, str(number)) for number in range(len(parts))]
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
