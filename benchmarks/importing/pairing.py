"""Which pose belongs to which frame: by name, by time or by number, and failing those, in order."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from memops import MemopsError

from ..datasets.formats import order
from ..datasets.formats.trajectory import Poses
from ..support.messages import log
from . import timing
from .sources import Source

Paired = tuple[np.ndarray, Poses]
"""The indices of the frames that have a pose, and their poses."""
_KEYFRAME_SPAN = 0.8
_SLOWEST_LOG = 2.0
"""Seconds a pose. A slower log is probably not in seconds."""


def _in_order(source: Source, poses: Poses, path: Path, hint: str = "") -> Paired:
    if source.info.frames != len(poses.c2w):
        every, rest = divmod(source.info.frames - 1, max(len(poses.c2w) - 1, 1))
        if every > 1 and not rest and not hint:
            hint = f". If each pose stands for {every} frames, add --frames-per-pose {every}."
        raise MemopsError(
            f"{source.path}: has {source.info.frames} frames, and {path} has {len(poses.c2w)} poses{hint}"
        )
    return np.arange(source.info.frames), poses


def _shared_ending(parts: Sequence[str], others: Sequence[str]) -> int:
    count = 0
    while count < min(len(parts), len(others)) and parts[-1 - count] == others[-1 - count]:
        count += 1
    return count


def _of_this_camera(source: Source, names: list[PurePosixPath], path: Path) -> list[int]:
    """A model of several cameras keeps each one's images in a folder of its own."""
    here = source.path.resolve()
    place = (here if source.images else here.with_suffix("")).parts
    likeness = {folder: _shared_ending(folder.parts, place) for folder in {name.parent for name in names}}
    best = max(likeness.values())
    chosen = [index for index, name in enumerate(names) if likeness[name.parent] == best]
    ((name, count),) = Counter(names[index].name for index in chosen).most_common(1)
    if count > 1:
        folders = sorted({str(names[index].parent) for index in chosen})
        if len(folders) == 1:
            raise MemopsError(f"{path}: has {count} poses for the image '{name}'")
        raise MemopsError(
            f"{path}: poses the images of {len(folders)} cameras. Import one at a time, from a folder named as in "
            f"the poses: {', '.join(folders[:5])}."
        )
    return chosen


def _by_name(source: Source, poses: Poses, path: Path) -> Paired:
    assert poses.names is not None
    names = [PurePosixPath(name.replace("\\", "/")) for name in poses.names]
    chosen = _of_this_camera(source, names, path)
    if source.images is None:
        return _in_order(source, poses.take(chosen), path, ". Import the images that the poses name.")

    here, named = source.path.resolve(), names[chosen[0]].parent.name
    if named and not here.name.startswith(named) and (here.parent / named).is_dir():  # images_2 is images, halved
        log.warning(f"{path}: names the images in '{named}', and those in '{here.name}' are taken in their place")

    # Blender's names have no suffix, and images are often converted after they were posed.
    files = source.images.files
    exact = {file.name: frame for frame, file in enumerate(files)}
    by_stem = {file.stem: frame for frame, file in enumerate(files)}
    frames = {}
    for index in chosen:
        name = names[index]
        frame = exact.get(name.name, by_stem.get(name.name))
        if frame is None and name.suffix[1:].isalpha():
            frame = by_stem.get(name.stem)
        if frame is not None:
            frames[index] = frame
    absent = [names[index].name for index in chosen if index not in frames]
    if not frames:
        raise MemopsError(f"{source.path}: has none of the images that {path} names, such as '{absent[0]}'")
    if absent:
        log.warning(
            f"{source.path}: lacks {len(absent)} of the {len(chosen)} images that the poses name, such as "
            f"'{absent[0]}'. Their poses are left out."
        )
    return np.array(list(frames.values())), poses.take(list(frames))


def by_number(frames: np.ndarray | None, others: np.ndarray | None) -> tuple[np.ndarray, np.ndarray] | None:
    """The indices of the frames and of the other files that share a number, or None if numbers cannot pair them.

    Two whole series that differ by a constant are the same series, counted from another start.
    """
    if frames is None or others is None:
        return None
    if len(frames) == len(others):
        evenly_spaced = all(len(set(np.diff(series))) <= 1 for series in (frames, others))
        if evenly_spaced or np.ptp(frames - others) == 0:
            return None
    _, ours, theirs = np.intersect1d(frames, others, return_indices=True)
    return (ours, theirs) if len(ours) else None


def _by_frame_number(source: Source, poses: Poses, path: Path) -> Paired:
    assert poses.numbers is not None
    countable = source.images is not None or poses.numbers[0] == 0  # others may count a video's frames from 1
    if countable and (found := by_number(source.numbers, poses.numbers)):
        return found[0], poses.take(found[1])
    return _in_order(source, poses, path)


def _at_times(source: Source, poses: Poses, times: np.ndarray, path: Path) -> Paired:
    assert poses.times is not None
    frames, found = timing.interpolate(poses, times, path)
    if not len(frames):
        raise MemopsError(
            f"{source.path}: its frames are at times {times[0]:.3f} to {times[-1]:.3f}, and the poses of {path} are at "
            f"{poses.times[0]:.3f} to {poses.times[-1]:.3f}. Give the first frame's time as --start-time."
        )
    return frames, found


def _are_keyframes(log: np.ndarray, numbers: np.ndarray) -> bool:
    """Whether the times are the numbers of some frames, from start to end. 0, 1, 2, ... may only count the poses."""
    spread = np.ptp(log) >= max(len(log), _KEYFRAME_SPAN * np.ptp(numbers))
    return bool(spread and np.isin(log, numbers).all())


def _from_start(source: Source, poses: Poses, path: Path, start_time: float) -> Paired:
    assert poses.times is not None
    if timing.step(poses.times) > _SLOWEST_LOG:
        raise MemopsError(f"{path}: its times seem not to be seconds. State their unit in a header, as in t[ms].")
    numbers, elapsed = source.numbers, None
    if numbers is not None and order.are_times(numbers):
        elapsed = timing.on_clock_of(numbers - numbers[0], poses.times - poses.times[0])
    return _at_times(source, poses, start_time + (source.seconds() if elapsed is None else elapsed), path)


def _by_time(source: Source, poses: Poses, path: Path, video_clock: bool) -> Paired:
    assert poses.times is not None
    stamps, numbers = poses.times, source.numbers
    same_count = source.info.frames == len(stamps)
    if numbers is not None and order.are_times(numbers):
        times = timing.on_clock_of(numbers, stamps)
        if times is not None:
            return _at_times(source, poses, times, path)
        if not timing.differ_by_an_offset(numbers, stamps):
            raise MemopsError(
                f"{path}: its times, {stamps[0]:.3f} to {stamps[-1]:.3f}, are not those in the images' names, "
                f"{numbers[0]:.3f} to {numbers[-1]:.3f}, and no one offset makes them so. Give the first frame's time "
                "as --start-time; or add --in-order, if there is a pose for each image."
            )
        log.info(f"note: {path}: its times are those in the images' names, but for one offset")
    if not same_count and video_clock and source.images is None:
        seconds = source.seconds()
        if stamps[-1] <= seconds[-1] + timing.step(seconds):
            return _at_times(source, poses, seconds, path)
    if not same_count and numbers is not None and _are_keyframes(stamps, numbers):
        log.info(f"note: {path}: its times are whole numbers, and are taken as the numbers of frames")
        return _at_times(source, poses, numbers, path)
    hint = ". To match them by time, name the images by their times, or give the first frame's time as --start-time."
    return _in_order(source, poses, path, hint)


def pair(source: Source, poses: Poses, path: Path, start_time: float | None, video_clock: bool) -> Paired:
    """`start_time` is the first frame's on the poses' clock. With `video_clock`, that clock is a video's own."""
    if start_time is not None and poses.times is None:
        raise MemopsError(f"{path}: has no times. Leave out --start-time.")
    if poses.names is not None:
        frames, poses = _by_name(source, poses, path)
    elif start_time is not None:
        frames, poses = _from_start(source, poses, path, start_time)
    elif poses.times is not None:
        frames, poses = _by_time(source, poses, path, video_clock)
    elif poses.numbers is not None:
        frames, poses = _by_frame_number(source, poses, path)
    else:
        frames, poses = _in_order(source, poses, path)
    if poses.tracked is not None:
        frames, poses = frames[poses.tracked], poses.take(np.flatnonzero(poses.tracked))

    total = source.info.frames
    if len(left_out := np.setdiff1d(np.arange(total), frames)):
        first = source.images.files[left_out[0]].name if source.images else f"frame {left_out[0]}"
        reason = "have no pose" if poses.times is None else "are outside the log of poses or in a gap of it"
        log.warning(f"{source.path}: {len(left_out)} of {total} frames {reason}, and are left out, from {first} on")
    return frames, poses
