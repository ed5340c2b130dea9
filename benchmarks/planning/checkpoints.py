"""The trained model that `--checkpoint` names."""

from pathlib import Path

import attrs

from memops import Codec, MemopsError, WorldModel, hub
from memops.model import ModelConfig, read_config

from .presets import PRESETS
from .request import Request

_SUBFOLDERS = {"1st": "first_person", "3rd": "third_person"}


@attrs.frozen
class Checkpoint:
    """`released` is for the layout of the GIM-World release."""

    folder: Path
    config: ModelConfig
    released: bool

    @classmethod
    def find(cls, request: Request, perspective: str | None) -> "Checkpoint":
        """Of a download that has a folder for each perspective, the right one is taken."""
        assert request.checkpoint is not None
        subfolder = request.subfolder
        if subfolder is None:
            root = hub.locate(request.checkpoint, None, request.revision, ["config.json", "*/config.json"])
            usual = _SUBFOLDERS[perspective or "1st"]
            subfolder = usual if not (root / "config.json").exists() and (root / usual).is_dir() else None
        folder = hub.locate(request.checkpoint, subfolder, request.revision)
        config, released = read_config(folder)
        if perspective and config.perspective not in (None, perspective):
            raise MemopsError(
                f"{folder}: was trained in {config.perspective} person, and these clips are in {perspective}. "
                f"Use the {_SUBFOLDERS[perspective]} checkpoint, or {config.perspective}-person clips."
            )
        return cls(folder, config, released)

    @property
    def preset(self) -> str:
        """The preset that it records. An older checkpoint is told by whether it rests on a pretrained pipeline."""
        if self.config.preset in PRESETS:
            return str(self.config.preset)
        return "cpu" if self.config.base is None else "paper"

    def load(self, config: ModelConfig, codec: Codec | None = None) -> WorldModel:
        """Its weights under `config`. Another memory, if it has no weights, takes the place of its own."""
        if config.memory.name == self.config.memory.name:
            return WorldModel.restored(config, self.folder, self.released, codec)
        own = WorldModel.restored(attrs.evolve(config, memory=self.config.memory), self.folder, self.released, codec)
        model = WorldModel(config, own.codec, own.backbone)
        if model.memory.state_dict():
            raise MemopsError(
                f"the checkpoint's memory is {self.config.memory.name}, and {config.memory.name} has weights of its "
                "own to train. Only a memory without weights can be tried on another's backbone."
            )
        return model.eval()
