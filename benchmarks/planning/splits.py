"""The clips of a run: which to train on, which to watch training with, and which to test on."""

from collections import Counter
from collections.abc import Sequence

import attrs

from memops import MemopsError
from memops.errors import one_line

from ..datasets import layout
from ..datasets.base import ACTION_TEST, MEMORY_TEST, MIRROR_TEST, TRAIN, VALIDATION, ClipOptions, Dataset
from ..datasets.clip import Clip
from ..datasets.folder import Folder
from ..datasets.mirror import Mirror, mirrored
from ..provenance.fingerprints import fingerprint
from ..support.faults import Faults
from ..support.progress import track
from .spec import Spec


@attrs.frozen
class Splits:
    """`monitored` clips are neither trained nor tested on. `mirror` says whose the mirror test is, if there is one."""

    label: str
    perspective: str
    train: list[Clip]
    tests: dict[str, list[Clip]]
    monitored: list[Clip] = attrs.field(factory=list)
    mirror: Mirror | None = None

    def tests_for(self, has_model: bool) -> dict[str, list[Clip]]:
        """MIND's mirror test shows one image and has no truth, so a control could only hold that image still."""
        if has_model or self.mirror != "mind":
            return self.tests
        return {test: clips for test, clips in self.tests.items() if test != MIRROR_TEST}

    @property
    def with_truth(self) -> list[Clip]:
        """The test clips whose predictions are compared with a true video."""
        return [clip for test, clips in self.tests.items() if test != MIRROR_TEST for clip in clips]

    @property
    def clips(self) -> list[Clip]:
        return [*self.train, *self.with_truth]

    @property
    def has_depth(self) -> bool:
        return all(clip.footage.depth() is not None for clip in (*self.clips, *self.monitored))

    def hashes(self) -> dict[str, str]:
        splits = {TRAIN: self.train, **self.tests}
        return {name: fingerprint([(c.name, c.digest) for c in clips]) for name, clips in splits.items() if clips}


def _check(clips: Sequence[Clip], dataset: Dataset, split: str) -> None:
    if not clips or not all(isinstance(clip, Clip) for clip in clips):
        raise MemopsError("it must return at least one memops.harness.Clip")
    name, count = Counter(clip.name for clip in clips).most_common(1)[0]
    if count > 1:
        raise MemopsError(f"{count} clips are named '{name}'")
    for clip in clips:
        if clip.folder is None:
            layout.check_name(clip.name)
        if split != TRAIN and not 0 < clip.mark < len(clip):
            raise MemopsError(f"the mark of '{clip.name}' is {clip.mark}, and must be from 1 to {len(clip) - 1}")
        if dataset.has_depth and clip.footage.depth() is None:
            raise MemopsError(f"it declares depth, and '{clip.name}' has none")


def read_split(dataset: Dataset, split: str, spec: Spec, test_clips: int | None = None) -> list[Clip]:
    """One split, checked. `test_clips` replaces the number that `world.test_clips` asks for."""
    where = f"data set '{dataset.label or spec.dataset.name}'"
    if split not in dataset.splits:
        remedy = " Set data.hold_out to take some training clips for it." if split == VALIDATION else ""
        raise MemopsError(f"{where} has no {split} split, only {', '.join(dataset.splits)}.{remedy}")
    world = attrs.evolve(spec.world, test_clips=test_clips or spec.world.test_clips)
    options = ClipOptions(perspective=spec.perspective, size=spec.model.size, world=world, fov=spec.data.fov)
    try:
        clips = list(dataset.clips(split, options))
    except MemopsError:
        raise
    except Exception as error:
        raise MemopsError(f"{where}, split {split}: {one_line(error)}") from error
    try:
        _check(clips, dataset, split)
    except MemopsError as error:
        raise MemopsError(f"{where}, split {split}: {error}") from None
    return clips


def _hold_out(train: list[Clip], count: int) -> tuple[list[Clip], list[Clip]]:
    """The clips to train on, and the last `count`, with a mark where they have none."""
    if count >= len(train):
        raise MemopsError(f"data.hold_out={count} leaves none of the {len(train)} training clips")
    held = [clip if 0 < clip.mark < len(clip) else attrs.evolve(clip, mark=len(clip) // 2) for clip in train[-count:]]
    return train[:-count], held


def _to_monitor(dataset: Dataset, spec: Spec, held_out: list[Clip], tested: list[Clip]) -> list[Clip]:
    wanted = spec.monitor.clips
    pool = held_out
    if not pool and wanted and dataset.has_truth and VALIDATION in dataset.splits:
        already_used = spec.world.test_clips if spec.world.validation else 0
        pool = read_split(dataset, VALIDATION, spec, already_used + wanted)
    used = {clip.digest for clip in tested}
    unused = [clip for clip in pool if clip.digest not in used]
    count = min(wanted, len(unused))
    return [unused[number * len(unused) // count] for number in range(count)]


def _mirror_kind(dataset: Dataset, spec: Spec) -> Mirror | None:
    if MIRROR_TEST not in (spec.data.tests or dataset.default_tests):
        return None
    if MIRROR_TEST not in dataset.splits or spec.world.validation or spec.data.own_mirror:
        return "ours"
    return "mind" if isinstance(dataset, Folder) else "dataset"


def _hash_with_progress(clips: Sequence[Clip]) -> None:
    """A clip keeps its digest, so later steps need not read its file in silence."""
    if layout.is_slow_to_read([clip.folder for clip in clips if clip.folder]):
        for clip in track(clips, "hashing clips"):
            _ = clip.digest


def load(dataset: Dataset, spec: Spec, training: bool) -> Splits:
    """The memory test is always there. All faults in the clips are raised together."""
    wanted = spec.data.tests or dataset.default_tests
    train: list[Clip] = []
    held_out: list[Clip] = []
    tests, faults = {}, Faults()
    with faults.caught():
        if training or spec.data.hold_out:
            train = read_split(dataset, TRAIN, spec)
        if spec.data.hold_out:
            train, held_out = _hold_out(train, spec.data.hold_out)
    with faults.caught():
        if spec.world.validation:
            tests[MEMORY_TEST] = held_out or read_split(dataset, VALIDATION, spec)
        else:
            tests[MEMORY_TEST] = read_split(dataset, MEMORY_TEST, spec)
    with faults.caught():
        if ACTION_TEST in wanted and ACTION_TEST in dataset.splits:
            tests[ACTION_TEST] = read_split(dataset, ACTION_TEST, spec)
    mirror = _mirror_kind(dataset, spec)
    with faults.caught():
        if mirror in ("mind", "dataset"):
            tests[MIRROR_TEST] = read_split(dataset, MIRROR_TEST, spec)
    faults.check()

    _hash_with_progress([*train, *tests[MEMORY_TEST], *tests.get(ACTION_TEST, ())])
    if mirror == "ours":
        tests[MIRROR_TEST] = [mirrored(clip) for clip in tests[MEMORY_TEST]]
    monitored = _to_monitor(dataset, spec, held_out, tests[MEMORY_TEST]) if training else []
    return Splits(dataset.label or spec.dataset.name, spec.perspective, train, tests, monitored, mirror)
