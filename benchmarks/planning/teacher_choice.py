"""Which teacher a run uses."""

from pathlib import Path

import torch

from memops import MemopsError, Teacher, create_teacher
from memops.config import Choice
from memops.errors import one_line
from memops.registry import registry
from memops.storage import read_json, write_json

from ..datasets.clip import Clip
from ..support.damaged_files import read_or_discard
from ..support.messages import log
from .resolver import choose, preset_of
from .spec import AUTOMATIC, Spec

_PREFERENCE = ("oracle", "dinov2", "colour")
"""`auto` is the first of these that suits the clips and can be loaded."""


def build(choice: Choice, spec: Spec) -> Teacher:
    return create_teacher(choice.name, size=spec.model.size, **choice.config)


@torch.no_grad()
def try_out(teacher: Teacher, clip: Clip) -> None:
    """Load its weights, and show it one frame."""
    depths = clip.footage.depth()
    if teacher.needs_depth and depths is None:
        raise MemopsError(f"the teacher {type(teacher).__name__} needs true depth. For footage, use dinov2 or colour.")
    pixels = next(clip.pixels(teacher.size, 0, 1)).permute(2, 0, 1)[None, None] / 255
    depth = None if depths is None else next(depths)[None, None].clone()
    teacher.cpu()(pixels, clip.cameras.take([0]), depth)


def _first_that_works(spec: Spec, clip: Clip, has_depth: bool) -> str:
    *preferred, last_resort = _PREFERENCE
    for name in preferred:
        if registry().find("teacher", name).needs_depth and not has_depth:
            continue
        try:
            try_out(build(choose(preset_of(spec), "teacher", name, {}), spec), clip)
            return name
        except MemopsError as error:
            log.warning(f"the teacher is {last_resort}, since {name} cannot be had. {one_line(error)}")
    return last_resort


def decide(spec: Spec, clip: Clip, has_depth: bool, out: Path) -> Choice:
    """A folder keeps its first choice, so that losing the network does not change a table."""
    if spec.teacher.name != AUTOMATIC:
        return spec.teacher
    remembered = read_or_discard(out / "teacher.json", read_json)
    name = remembered["name"] if remembered else _first_that_works(spec, clip, has_depth)
    return choose(preset_of(spec), "teacher", name, spec.teacher.config)


def remember(choice: Choice, out: Path) -> None:
    write_json(out / "teacher.json", {"name": choice.name})
