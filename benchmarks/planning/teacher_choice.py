"""Which teacher a run uses."""

from pathlib import Path

from memops.config import Choice
from memops.files.storage import read_json, write_json

from ..support.damaged_files import read_or_discard
from .resolver import choose
from .spec import AUTOMATIC, Spec

_WITH_DEPTH, _WITHOUT_DEPTH = "oracle", "colour"
"""What `auto` means. Neither has weights, so the choice never depends on the network."""


def decide(spec: Spec, has_depth: bool, out: Path) -> Choice:
    """Resolve `auto`. A folder keeps the teacher that it began with."""
    if spec.teacher.name != AUTOMATIC:
        return spec.teacher
    usual = {"name": _WITH_DEPTH if has_depth else _WITHOUT_DEPTH}
    chosen = read_or_discard(out / "teacher.json", read_json) or usual
    return choose(spec.components, "teacher", chosen["name"], spec.teacher.config)


def remember(choice: Choice, out: Path) -> None:
    write_json(out / "teacher.json", {"name": choice.name})
