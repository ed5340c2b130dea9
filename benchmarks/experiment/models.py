"""Where a row's model comes from: a preset, or `--checkpoint`."""

from argparse import Namespace
from pathlib import Path

import attrs

from memops import MemopsError, WorldModel, hub
from memops.model import ModelConfig, read_config

_SUBFOLDERS = {"1st": "first_person", "3rd": "third_person"}


@attrs.frozen
class Checkpoint:
    folder: Path
    config: ModelConfig
    released: bool

    @classmethod
    def find(cls, args: Namespace, perspective: str | None) -> "Checkpoint":
        """Of a download that has a folder for each perspective, the right one is taken."""
        subfolder = args.subfolder
        if subfolder is None:
            root = hub.locate(args.checkpoint, None, args.revision, ["config.json", "*/config.json"])
            usual = _SUBFOLDERS[perspective or "1st"]
            subfolder = usual if not (root / "config.json").exists() and (root / usual).is_dir() else None
        folder = hub.locate(args.checkpoint, subfolder, args.revision)
        config, released = read_config(folder)
        if perspective and config.perspective not in (None, perspective):
            raise MemopsError(
                f"{folder}: was trained in {config.perspective} person, and these clips are in {perspective}. "
                f"Use the {_SUBFOLDERS[perspective]} checkpoint, or {config.perspective}-person clips."
            )
        return cls(folder, config, released)

    @property
    def preset(self) -> str:
        """The preset whose scoring and training suit a model of this kind."""
        return "cpu" if self.config.codec.name == "thumbnail" else "paper"


def starting_model(config: ModelConfig, seed: int, checkpoint: Checkpoint | None) -> WorldModel:
    if checkpoint is None:
        return WorldModel.initial(config, seed)
    return WorldModel.restored(config, checkpoint.folder, checkpoint.released)
