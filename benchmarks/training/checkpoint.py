"""A trained model on disk, and the model that a row starts from."""

from pathlib import Path

import attrs
from torch import Tensor

from memops import Codec, MemopsError, WorldModel
from memops.config import Choice, unstructure
from memops.files.storage import atomic, load_strictly, read_tensors, save_tensors
from memops.model import ModelConfig, read_config

_HEADS = "objectives.safetensors"


@attrs.frozen
class Checkpoint:
    """`is_gim_world` is for the layout of the GIM-World release."""

    folder: Path
    config: ModelConfig
    is_gim_world: bool

    def load(self, config: ModelConfig, codec: Codec | None = None) -> WorldModel:
        """Load its weights under `config`. Another memory, if it has no weights, takes the place of its own."""
        if config.memory.name == self.config.memory.name:
            return WorldModel.restored(config, self.folder, self.is_gim_world, codec)
        own_config = attrs.evolve(config, memory=self.config.memory)
        own = WorldModel.restored(own_config, self.folder, self.is_gim_world, codec)
        model = WorldModel(config, own.codec, own.backbone)
        if model.memory.state_dict():
            raise MemopsError(
                f"the checkpoint's memory is {self.config.memory.name}, and {config.memory.name} has weights of its "
                "own to train. Only a memory without weights can be tried on another's backbone."
            )
        return model.eval()


@attrs.frozen(eq=False, kw_only=True)
class RowModel:
    """A row's model before training: fresh from `seed`, or from a `checkpoint`, with any `weights` for its memory."""

    config: ModelConfig
    seed: int = 0
    checkpoint: Checkpoint | None = None
    weights: dict[str, Tensor] | None = None

    def initial(self, codec: Codec) -> WorldModel:
        if self.checkpoint:
            model = self.checkpoint.load(self.config, codec)
        else:
            model = WorldModel.initial(self.config, self.seed, codec)
        if self.weights is not None:
            sizes = {name: getattr(model.memory, name) for name in ("width", "latent_shape", "budget")}
            where = f"the instance of '{self.config.memory.name}' must be built with {sizes}, but"
            load_strictly(model.memory, self.weights, where)
        return model

    def trained(self, codec: Codec, folder: Path | None) -> WorldModel:
        """Load what training saved in `folder`, if anything, to run under today's sampler and base."""
        if folder is None:
            return self.initial(codec)
        stored, _ = read_config(folder)  # a pretrained base has replaced the sizes that the settings give
        config = attrs.evolve(stored, sampler=self.config.sampler, base=self.config.base)
        return WorldModel.restored(config, folder, released=False, codec=codec)


@attrs.frozen(eq=False)
class Heads:
    """The trained objectives that can predict their teacher's features, kept beside a checkpoint for `look`."""

    choices: tuple[Choice, ...]
    teacher: Choice
    weights: dict[str, Tensor]
    """Each under its objective's name, as in "geometry.out.weight"."""

    def save(self, checkpoint: Path) -> None:
        notes = {"objectives": unstructure(list(self.choices)), "teacher": unstructure(self.teacher)}
        with atomic(checkpoint / _HEADS) as draft:
            save_tensors(draft, self.weights, notes)

    @classmethod
    def load(cls, checkpoint: Path) -> "Heads | None":
        if not (checkpoint / _HEADS).exists():
            return None
        weights, notes = read_tensors(checkpoint / _HEADS)
        return cls(tuple(Choice(**choice) for choice in notes["objectives"]), Choice(**notes["teacher"]), weights)
