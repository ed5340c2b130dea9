"""Finds the trained model that `--checkpoint` names."""

from pathlib import Path

from memops import MemopsError
from memops.files import hub
from memops.model import read_config

from ..training.checkpoint import Checkpoint
from .presets import PRESETS
from .request import Request

_SUBFOLDERS = {"1st": "first_person", "3rd": "third_person"}


def locate(request: Request, perspective: str | None) -> Path:
    """Find the checkpoint's folder. Of a download that has one for each perspective, the right one is taken."""
    assert request.checkpoint is not None
    subfolder = request.subfolder
    if subfolder is None:
        root = hub.locate(request.checkpoint, None, request.revision, ["config.json", "*/config.json"])
        usual = _SUBFOLDERS[perspective or "1st"]
        subfolder = usual if not (root / "config.json").exists() and (root / usual).is_dir() else None
    return hub.locate(request.checkpoint, subfolder, request.revision)


def read(folder: Path, perspective: str | None) -> Checkpoint:
    config, is_gim_world = read_config(folder)
    if perspective and config.perspective not in (None, perspective):
        raise MemopsError(
            f"{folder}: was trained in {config.perspective} person, and these clips are in {perspective}. "
            f"Use the {_SUBFOLDERS[perspective]} checkpoint, or {config.perspective}-person clips."
        )
    return Checkpoint(folder, config, is_gim_world)


def preset_of(checkpoint: Checkpoint) -> str:
    """Return the preset that it records, or else the one that suits a model with or without a pretrained base."""
    if checkpoint.config.preset in PRESETS:
        return str(checkpoint.config.preset)
    return "cpu" if checkpoint.config.base is None else "paper"
