"""A folder of predictions, matched with the clips that they continue."""

from collections import Counter, defaultdict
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
from . import alignment
from .alignment import MOST_SHORTFALL, Alignment, Pair


@attrs.frozen
class Prediction:
    """`clip` is None in the mirror test, which has no truth. `shortfall` counts the frames that it lacks."""

    test: str
    name: str
    footage: Footage
    clip: Clip | None
    shortfall: int = 0
    aligned: Clip | None = None
    """The clip, cropped or retimed to line up with the prediction, and ending where a short one does."""

    @property
    def covered(self) -> Clip:
        assert self.aligned is not None
        return self.aligned

    def score(self, scorer: Scorer) -> ClipScores:
        if self.clip is None:
            return scorer.against_itself(self.footage, self.name)
        return attrs.evolve(scorer.against_truth(self.footage, self.covered), shortfall=self.shortfall or None)


def _paired(folder: Path, clip: Clip, spec: Spec) -> Pair:
    count = spec.score.frames(len(clip) - clip.mark)
    if not layout.visible(folder):
        raise MemopsError(
            f"{folder / 'video.mp4'}: clip '{clip.name}' has 0 predicted frames, and needs {count}. Generate it."
        )
    return Pair(folder, open_prediction(folder), clip, count)


def _with_truth(pair: Pair, test: str, clip: Clip, opens: bool) -> Prediction:
    """Check that an aligned prediction's frames can be those that follow the clip's mark."""
    found, count, truth = pair.footage.info.frames, pair.count, pair.truth
    problem = f"{pair.folder}: clip '{clip.name}' has {found} predicted frames{' after its start frame' * opens}"
    if found < count and pair.future - found > min(MOST_SHORTFALL, found):
        raise MemopsError(f"{problem}, and needs {count}. Generate it whole, or give all clips one --horizon.")
    if found == len(clip) and pair.spare_frames != 1:
        raise MemopsError(
            f"{problem}, as many as with its context, and needs {count}. A prediction starts at mark_time."
        )
    if found > pair.future:
        log.warning(f"{pair.folder}: has {found} frames, and only the first {count} have a truth")
    if found < count:
        stop = truth.mark + found
        truth = attrs.evolve(truth, cameras=truth.cameras.take(slice(stop)), actions=truth.actions[:stop])
    return Prediction(test, clip.name, pair.footage, clip, max(count - found, 0), truth)


def _aligned(
    side: Path, named: list[tuple[str, Pair]], given: Alignment, spec: Spec, faults: Faults
) -> list[Prediction]:
    """Line up the predictions, each of which comes with the name of its test."""
    pairs = alignment.in_one_shape([pair for _, pair in named], given.pred_fit, spec.score.fit == "stretch")
    found, remarks = [], defaultdict(list)
    for (test, original), pair, opens in zip(named, pairs, alignment.opening(pairs, given.pred_start)):
        with faults.caught():
            retimed, remark = alignment.in_time(pair, opens, given.pred_fps)
            found.append(_with_truth(retimed, test, original.truth, opens))
            if remark:
                remarks[remark].append(original.truth.name)
    for remark, names in remarks.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        log.warning(f"{side}: '{names[0]}'{others}: {remark}")
    return found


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


def find(
    root: Path, side: Path, perspective: str, spec: Spec, given: Alignment | None = None
) -> tuple[Splits, list[Prediction]]:
    """The clips under `root`, and their predictions under `side`. A test that has some must have them all."""
    tests: dict[str, list[Clip]] = {}
    pairs, found, faults = [], [], Faults()
    truth = layout.side(root, perspective)
    wanted = [test for test in spec.data.tests or (*layout.TESTS, MIRROR_TEST) if (side / test).is_dir()]
    for test in (test for test in layout.TESTS if test in wanted):
        if not (folders := layout.find_clips(root, perspective, test)):
            faults.append(f"{truth / layout.split_path(test)}: has no clips")
        for folder in folders:
            with faults.caught():
                clip = load_clip(folder, perspective, spec.data.fov)
                pairs.append((test, _paired(side / test / clip.name, clip, spec)))
                tests.setdefault(test, []).append(clip)
    with faults.caught():
        found += _aligned(side, pairs, given or Alignment(), spec, faults)
    for entry in layout.visible(side / MIRROR_TEST) if MIRROR_TEST in wanted else ():
        for name, path in _mirror_paths(entry).items():
            with faults.caught():
                found.append(Prediction(MIRROR_TEST, name, open_prediction(path), None))
    faults.check()
    if not found:
        raise MemopsError(f"{side}: has no predictions. Expected mem_test/CLIP/video.mp4 there.")
    mirror = _mirror_kind(truth / layout.split_path(MIRROR_TEST), found)
    return Splits(Folder(root, perspective).label, perspective, [], tests, mirror=mirror), found
