"""The clips of a run: a folder in MIND's layout, or the built-in world."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import attrs
import torch
from torch import Tensor

from memops import Cameras, MemopsError

from ..datasets import layout, video
from ..datasets.clip import Clip, fingerprint
from ..datasets.records import load_clip
from ..datasets.worlds import clips as world
from .faults import Faults
from .settings import DataConfig, Settings

_MIRROR_FRAMES = 48


@attrs.frozen
class Dataset:
    label: str
    perspective: str
    train: list[Clip]
    tests: dict[str, list[Clip]]

    @property
    def clips(self) -> list[Clip]:
        return [*self.train, *(clip for test in layout.TESTS for clip in self.tests.get(test, ()))]

    def hashes(self) -> dict[str, str]:
        splits = {"train": self.train, **self.tests}
        return {name: fingerprint([(c.name, c.digest) for c in clips]) for name, clips in splits.items() if clips}


@attrs.frozen
class _ThereAndBack:
    """The footage of `clip` up to frame `turn`, and then backwards to its mark."""

    clip: Clip
    turn: int
    info: video.VideoInfo
    digest: str

    def frames(self, start: int, stop: int) -> Iterator[Tensor]:
        def back() -> Iterator[Tensor]:
            yield from reversed(list(self.clip.pixels(None, self.clip.mark, self.turn)))

        return islice(chain(self.clip.pixels(None, 0, self.turn), back()), start, stop)

    def depth(self) -> None:
        return None


def mirrored(clip: Clip) -> Clip:
    """The clip's context, the start of its path, and that path reversed with the opposite keys."""
    turn = min(clip.mark + _MIRROR_FRAMES, len(clip))
    back = torch.arange(clip.mark, turn).flip(0)
    there = clip.cameras.take(torch.cat([torch.arange(turn), back]))
    opposite = (3 - clip.actions[back[:-1]]) % 3
    actions = torch.cat([clip.actions[:turn], torch.zeros_like(clip.actions[:1]), opposite])
    footage = _ThereAndBack(clip, turn, attrs.evolve(clip.footage.info, frames=len(there)), clip.footage.digest)
    cameras = Cameras.from_c2w(there.c2w, there.intrinsics)
    return attrs.evolve(clip, footage=footage, cameras=cameras, actions=actions, folder=None)


def _with_mirror(tests: dict[str, list[Clip]], wanted: Sequence[str]) -> dict[str, list[Clip]]:
    return tests | ({layout.MIRROR: list(map(mirrored, tests["mem_test"]))} if layout.MIRROR in wanted else {})


def built_in(settings: Settings, perspective: str) -> Dataset:
    wanted = {"mem_test", *(settings.data.tests or ())}
    splits = ["train"] * bool(settings.train.steps) + [test for test in layout.TESTS if test in wanted]
    clips = {split: world.make_clips(settings.world, perspective, split, settings.model.size) for split in splits}
    return Dataset(world.LABEL, perspective, clips.pop("train", []), _with_mirror(clips, list(wanted)))


def from_folder(root: Path, perspective: str, config: DataConfig, training: bool) -> Dataset:
    """The memory test must be there. The action-space test is read if it is there, unless `tests` omits it."""
    wanted, faults = config.tests or layout.TESTS, Faults()
    clips: dict[str, list[Clip]] = {}
    for split in ["train"] * training + [test for test in layout.TESTS if test in ("mem_test", *wanted)]:
        folders = layout.find_clips(root, perspective, split)
        if not folders and split != "action_space_test":
            where = layout.side(root, perspective) / layout.split_path(split)
            faults.append(f"{where}: has no clips. Expected CLIP/video.mp4 and CLIP/action.json there.")
        for folder in folders:
            with faults.caught():
                clips.setdefault(split, []).append(load_clip(folder, perspective, config.fov))
    faults.check()
    name = label(root, perspective, clips["mem_test"])
    return Dataset(name, perspective, clips.pop("train", []), _with_mirror(clips, wanted))


def label(root: Path, perspective: str, clips: Sequence[Clip]) -> str:
    """The folder's name. The built-in world keeps its own label when it is exported."""
    exported = clips and all(clip.name.startswith(world.PREFIX) for clip in clips)
    return world.LABEL if exported else layout.side(root, perspective).absolute().parent.name


def one_clip(folder: Path, perspective: str, config: DataConfig) -> Clip:
    if not layout.is_clip(folder):
        raise MemopsError(f"{folder}: expected a clip, a folder with video.mp4 and action.json")
    return load_clip(folder.resolve(), perspective, config.fov)
