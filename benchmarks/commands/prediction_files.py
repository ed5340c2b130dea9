"""A folder of predictions, matched with the clips that they continue."""

import math
from collections import Counter
from pathlib import Path

import attrs

from memops import MemopsError

from ..datasets import layout, mind_mirror
from ..datasets.base import MIRROR_TEST
from ..datasets.clip import Clip, Footage
from ..datasets.folder import Folder
from ..datasets.formats.order import natural
from ..datasets.mirror import Mirror
from ..datasets.predictions import open_prediction
from ..datasets.records import load_clip
from ..evaluation.scores import ClipScores
from ..evaluation.scoring import Scorer
from ..planning.spec import Spec
from ..planning.splits import Splits
from ..support.faults import Faults
from ..support.messages import log

_MOST_SHORTFALL = 3
"""A video VAE with four frames to a latent cannot make up to three at a clip's end."""
_SAME_RATE = 0.01
"""23.976 frames a second pass for 24."""


@attrs.frozen
class Prediction:
    """`clip` is None in the mirror test, which has no truth. `shortfall` counts the frames that it lacks."""

    test: str
    name: str
    footage: Footage
    clip: Clip | None
    shortfall: int = 0

    @property
    def covered(self) -> Clip:
        """The clip, up to where a short prediction ends."""
        assert self.clip is not None
        if not self.shortfall:
            return self.clip
        stop = self.clip.mark + self.footage.info.frames
        return attrs.evolve(self.clip, cameras=self.clip.cameras.take(slice(stop)), actions=self.clip.actions[:stop])

    def score(self, scorer: Scorer) -> ClipScores:
        if self.clip is None:
            return scorer.against_itself(self.footage, self.name)
        return attrs.evolve(scorer.against_truth(self.footage, self.covered), shortfall=self.shortfall or None)


def _with_truth(folder: Path, test: str, clip: Clip, spec: Spec) -> Prediction:
    """The prediction in a folder, if its frames can be those that follow the clip's mark."""
    future = len(clip) - clip.mark
    count = spec.score.frames(future)
    if not layout.visible(folder):
        raise MemopsError(
            f"{folder / 'video.mp4'}: clip '{clip.name}' has 0 predicted frames, and needs {count}. Generate it."
        )
    footage = open_prediction(folder)
    found = footage.info.frames
    problem = f"{folder}: clip '{clip.name}' has {found} predicted frames"
    if found < count and future - found > min(_MOST_SHORTFALL, found):
        raise MemopsError(f"{problem}, and needs {count}. Generate it whole, or give all clips one --horizon.")
    if found == len(clip) != count:
        raise MemopsError(
            f"{problem}, as many as with its context, and needs {count}. A prediction starts at mark_time."
        )
    if found > future:
        log.warning(f"{folder}: has {found} frames, and only the first {count} have a truth")
    return Prediction(test, clip.name, footage, clip, shortfall=max(count - found, 0))


def _mirror_paths(entry: Path) -> dict[str, Path]:
    """By name: the entry if it is a video, each video in it, or else the folder itself, of images."""
    if not entry.is_dir():
        return {entry.stem: entry} if entry.suffix.lower() == ".mp4" else {}
    videos = [path for path in layout.visible(entry) if path.suffix.lower() == ".mp4"]
    videos.sort(key=lambda path: natural(path.name))
    return {f"{entry.name}/{path.stem}": path for path in videos} or {entry.name: entry}


def _mirror_kind(folder: Path, predictions: list[Prediction]) -> Mirror | None:
    """A video does not say which path it took. It counts as MIND's test only if there is one for each of MIND's."""
    found = Counter(one.name.partition("/")[0] for one in predictions if one.test == MIRROR_TEST)
    if not found:
        return None
    pictures, paths = mind_mirror.contents(folder)
    return "mind" if found == {image.stem: len(paths) for image in pictures} else "unknown"


def _warn_of_rates(side: Path, predictions: list[Prediction]) -> None:
    mismatched: dict[tuple[float, float], list[str]] = {}
    for one in predictions:
        rate = float(one.footage.info.fps)
        if one.clip is not None and rate and not math.isclose(rate, one.clip.fps, rel_tol=_SAME_RATE):
            mismatched.setdefault((rate, float(one.clip.fps)), []).append(one.name)
    for (rate, true_rate), names in mismatched.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        log.warning(
            f"{side}: '{names[0]}'{others}: predicted at {rate:g} fps, and the truth is at {true_rate:g} fps. "
            "Frames are paired by number, so the scores hold only if the model made one for each true frame."
        )


def find(root: Path, side: Path, perspective: str, spec: Spec) -> tuple[Splits, list[Prediction]]:
    """The clips under `root`, and their predictions under `side`. A test that has some must have them all."""
    tests: dict[str, list[Clip]] = {}
    found, faults = [], Faults()
    truth = layout.side(root, perspective)
    wanted = [test for test in spec.data.tests or (*layout.TESTS, MIRROR_TEST) if (side / test).is_dir()]
    for test in (test for test in layout.TESTS if test in wanted):
        if not (folders := layout.find_clips(root, perspective, test)):
            faults.append(f"{truth / layout.split_path(test)}: has no clips")
        for folder in folders:
            with faults.caught():
                clip = load_clip(folder, perspective, spec.data.fov)
                found.append(_with_truth(side / test / clip.name, test, clip, spec))
                tests.setdefault(test, []).append(clip)
    for entry in layout.visible(side / MIRROR_TEST) if MIRROR_TEST in wanted else ():
        for name, path in _mirror_paths(entry).items():
            with faults.caught():
                found.append(Prediction(MIRROR_TEST, name, open_prediction(path), None))
    faults.check()
    if not found:
        raise MemopsError(f"{side}: has no predictions. Expected mem_test/CLIP/video.mp4 there.")
    _warn_of_rates(side, found)
    mirror = _mirror_kind(truth / layout.split_path(MIRROR_TEST), found)
    return Splits(Folder(root, perspective).label, perspective, [], tests, mirror=mirror), found
