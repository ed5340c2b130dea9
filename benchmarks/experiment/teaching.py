"""Which teacher a run uses."""

from pathlib import Path

import torch

from memops import MemopsError, Teacher, create_teacher
from memops.config import Choice
from memops.errors import one_line
from memops.storage import read_json, write_json

from ..datasets.clip import Clip
from .progress import say
from .settings import Settings, choose


def build(choice: Choice, settings: Settings) -> Teacher:
    return create_teacher(choice.name, size=settings.model.size, **choice.config)


@torch.no_grad()
def try_out(teacher: Teacher, clip: Clip) -> None:
    """Load its weights, and show it one frame."""
    depths = clip.footage.depth()
    if teacher.needs_depth and depths is None:
        raise MemopsError(f"the teacher {type(teacher).__name__} needs true depth. For footage, use dinov2 or colour.")
    pixels = next(clip.pixels(teacher.size, 0, 1)).permute(2, 0, 1)[None, None] / 255
    teacher.cpu()(pixels, clip.cameras.take([0]), None if depths is None else next(depths)[None, None])


def decide(settings: Settings, clip: Clip, out: Path) -> Choice:
    """`auto` is the oracle where there is true depth, and otherwise DINOv2 if it can be had. A run keeps its choice."""
    asked = settings.teacher
    if asked.name != "auto":
        return asked
    if (out / "teacher.json").exists():
        name = read_json(out / "teacher.json")["name"]
    elif clip.footage.depth() is not None:
        name = "oracle"
    else:
        try:
            try_out(build(choose(settings.preset, "teacher", name := "dinov2", {}), settings), clip)
        except MemopsError as error:
            say(f"warning: the teacher is {(name := 'colour')}, since dinov2 cannot be had. {one_line(error)}")
    return choose(settings.preset, "teacher", name, asked.config)


def remember(choice: Choice, out: Path) -> None:
    write_json(out / "teacher.json", {"name": choice.name})
