"""A folder of clips in MIND's layout."""

from pathlib import Path

from memops import MemopsError

from ..support.faults import Faults
from ..support.progress import track
from . import layout, mind_mirror, presets
from .base import ACTION_TEST, MEMORY_TEST, MIRROR_TEST, TRAIN, VALIDATION, ClipOptions, Dataset
from .clip import Clip
from .records import load_clip
from .worlds.clips import PREFIX, RoomWorld


class Folder(Dataset):
    """A root in MIND's layout. An exported built-in world keeps its label and its settings."""

    has_actions = True
    takes_one_image = True

    def __init__(self, root: Path, perspective: str | None = None) -> None:
        super().__init__()
        self.root = root
        self.default_tests = (MEMORY_TEST, ACTION_TEST)
        self.perspectives = tuple(layout.sides(root))
        perspective = perspective or self.perspectives[0]
        optional = [split for split in (VALIDATION, ACTION_TEST) if layout.find_clips(root, perspective, split)]
        self.splits = (TRAIN, MEMORY_TEST, *optional)
        if any(mind_mirror.contents(self._mirror_folder(perspective))):
            self.splits += (MIRROR_TEST,)
            self.default_tests += (MIRROR_TEST,)

        tested = layout.find_clips(root, perspective, MEMORY_TEST)
        if tested and all(folder.name.startswith(PREFIX) for folder in tested):
            self.label, self.defaults = RoomWorld.label, RoomWorld.defaults
        else:
            self.label = layout.side(root, perspective).absolute().parent.name
            self.defaults = presets.FOOTAGE

    def _mirror_folder(self, perspective: str) -> Path:
        return layout.side(self.root, perspective) / layout.split_path(MIRROR_TEST)

    def clips(self, split: str, options: ClipOptions) -> list[Clip]:
        if split == MIRROR_TEST:
            return mind_mirror.read_clips(self._mirror_folder(options.perspective), options.perspective, options.fov)
        folders = layout.find_clips(self.root, options.perspective, split)
        if not folders:
            where = layout.side(self.root, options.perspective) / layout.split_path(split)
            raise MemopsError(f"{where}: has no clips. Expected CLIP/video.mp4 and CLIP/action.json there.")
        clips, faults = [], Faults()
        for folder in track(folders, f"opening {split}") if layout.is_slow_to_read(folders) else folders:
            with faults.caught():
                clips.append(load_clip(folder, options.perspective, options.fov, needs_mark=split != TRAIN))
        faults.check()
        return clips


def one_clip(folder: Path, perspective: str, fov: float, needs_mark: bool = True) -> Clip:
    """Load a clip to generate from, whose video need not go past its mark."""
    if not layout.is_clip(folder):
        raise MemopsError(f"{folder}: expected a clip, a folder with video.mp4 and action.json")
    return load_clip(folder.resolve(), perspective, fov, needs_mark, needs_future=False)
