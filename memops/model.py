"""A backbone, a memory and a codec, with everything that must be the same for every memory."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, nn

from . import hub, release, seeds
from .config import Choice, between, structure, unstructure
from .errors import MemopsError
from .flow import Sampler
from .interfaces import Backbone, Codec, MemoryOperator, patch_grid
from .registry import configure, create
from .storage import atomic, check_format, load_strictly, read_json, read_tensors, save_tensors, write_json
from .values import Cameras, Frames, Tokens

FORMAT = 1
Perspective = Literal["1st", "3rd"]


@attrs.frozen(kw_only=True)
class ModelConfig:
    backbone: Choice
    codec: Choice
    memory: Choice
    base: str | None = None
    """The folder or hub id of the pretrained pipeline."""
    size: tuple[int, int] = between((480, 832), 1, 8192)
    chunk: int = between(20, 1, 1024)
    memory_frames: int = between(20, 1, 1024)
    sampler: Sampler = attrs.field(factory=Sampler)
    perspective: Perspective | None = None
    preset: str | None = None
    """The preset that the model was trained under, if it is known."""


def check_tokens(tokens: Any, memory: MemoryOperator, batch: int) -> Tokens:
    """What `read` returned, if the backbone can use it."""
    if not isinstance(tokens, Tokens):
        raise MemopsError(f"read returned {type(tokens).__name__}, not memops.Tokens")
    if len(tokens) > memory.budget:
        raise MemopsError(f"read returned {len(tokens)} tokens, over the budget of {memory.budget}")
    if tokens.values.shape[::2] != (batch, memory.width):
        raise MemopsError(f"read returned values {list(tokens.values.shape)}, not [{batch}, N, {memory.width}]")
    if not tokens.values.is_meta and not (tokens.values.isfinite().all() and tokens.positions.isfinite().all()):
        raise MemopsError("read returned NaN or infinity")
    return tokens


class WorldModel(nn.Module):
    """Load one with `from_pretrained`, and generate with a `Rollout`."""

    def __init__(self, config: ModelConfig, codec: Codec, backbone: Backbone) -> None:
        super().__init__()
        self.codec, self.backbone = codec, backbone
        rows, columns = patch_grid(backbone, codec.latent_shape)
        self.memory: MemoryOperator = create(
            "operator",
            config.memory.name,
            config.memory.config,
            width=backbone.width,
            latent_shape=codec.latent_shape,
            budget=config.memory_frames * rows * columns,
        )
        # With every default written out, a checkpoint means the same after a default changes.
        parts = {
            name: Choice(getattr(config, name).name.lower(), unstructure(getattr(self, name).config))
            for name in ("backbone", "codec", "memory")
        }
        self.config = attrs.evolve(config, **parts)  # type: ignore[arg-type]

    @classmethod
    def _parts(cls, config: ModelConfig, codec: Codec | None) -> tuple[Codec, type[Backbone], Any]:
        if codec is None:
            codec = create("codec", config.codec.name, config.codec.config, size=config.size, base=config.base)
        return codec, *configure("backbone", config.backbone.name, config.backbone.config)

    @classmethod
    def initial(cls, config: ModelConfig, seed: int = 0, codec: Codec | None = None) -> "WorldModel":
        """The model that training starts from. Its backbone does not depend on its memory."""
        codec, kind, settings = cls._parts(config, codec)
        with seeds.seeded(seed, "backbone"):
            backbone = kind.initial(settings, latent_shape=codec.latent_shape, base=config.base)
        with seeds.seeded(seed, "memory"):
            model = cls(config, codec, backbone)
            model.memory.setup(backbone)
        return model

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_id: str | Path,
        *,
        subfolder: str | None = None,
        revision: str | None = None,
        base: str | Path | None = None,
    ) -> "WorldModel":
        """Load a memops checkpoint, or one of the GIM-World release.

        `base` replaces the folder or hub id that the VAE and text encoder load from, when first used.
        """
        folder = hub.locate(path_or_hub_id, subfolder, revision)
        config, released = read_config(folder)
        return cls.restored(config if base is None else attrs.evolve(config, base=str(base)), folder, released)

    @classmethod
    def restored(cls, config: ModelConfig, folder: Path, released: bool, codec: Codec | None = None) -> "WorldModel":
        """The model whose weights are in `folder`. A `codec` that is given is used as it is."""
        stored_codec = codec is None and (folder / "codec.safetensors").exists()
        codec, kind, settings = cls._parts(config, codec)
        if stored_codec:
            codec.restore(read_tensors(folder / "codec.safetensors")[0], folder / "codec.safetensors")
        if released:
            weights, memory = release.backbone_weights(folder), folder / "memory_encoder.safetensors"
        else:
            weights, memory = read_tensors(folder / "backbone.safetensors")[0], folder / "memory.safetensors"
        backbone = kind.restored(settings, weights, folder, latent_shape=codec.latent_shape, base=config.base)
        with seeds.seeded("restored"):
            model = cls(config, codec, backbone)
        load_strictly(model.memory, read_tensors(memory)[0], memory)
        return model.eval()

    def save_pretrained(self, path: str | Path) -> None:
        """Write `config.json`, `backbone.safetensors` and `memory.safetensors` into a folder."""
        folder = Path(path)
        with ExitStack() as drafts:  # no file is replaced until all are written; config.json goes last
            config = drafts.enter_context(atomic(folder / "config.json"))
            write_json(config, {"format": FORMAT, **unstructure(self.config)})
            parts = {"backbone": self.backbone.stored(), "memory": self.memory.state_dict()}
            if codec_weights := self.codec.stored():
                parts["codec"] = codec_weights
            for name, weights in parts.items():
                save_tensors(drafts.enter_context(atomic(folder / f"{name}.safetensors")), weights)

    @property
    def device(self) -> torch.device:
        return next(self.backbone.parameters()).device

    def write(self, state: Any, frames: Frames) -> Any:
        """The memory's state after `frames`. It gets its own copy of them, with depth only if it needs depth."""
        return self.memory.write(state, self._for_memory(frames), self.backbone)

    def recall(self, state: Any, target: Cameras, generator: torch.Generator) -> Tokens:
        """The memory's tokens for the `target` cameras, checked against the budget."""
        tokens = self.memory.read(state, target.clone(), self.backbone, generator)
        return check_tokens(tokens, self.memory, len(target.c2w))

    def memory_losses(self, state: Any, history: Frames) -> dict[str, Tensor]:
        """The memory's own training losses, by name. `state` is what `history` wrote."""
        return dict(self.memory.losses(state, self._for_memory(history), self.backbone))

    def _for_memory(self, frames: Frames) -> Frames:
        if self.memory.needs_depth and frames.depth is None and frames.observed.any():
            raise MemopsError(
                f"memory '{self.config.memory.name}' needs depth, and these observed frames have none. "
                "Give Frames(depth=...) [B, T, h, w], in metres."
            )
        depth = frames.depth if self.memory.needs_depth else None
        return attrs.evolve(frames, depth=depth, source=None).clone()


def read_config(folder: Path) -> tuple[ModelConfig, bool]:
    """A checkpoint's config, and whether it is in the layout of the GIM-World release."""
    path = folder / "config.json"
    if not path.is_file():
        inner = sorted(child.parent.name for child in folder.glob("*/config.json"))
        remedy = f"Choose a subfolder: {', '.join(inner)}." if inner else "Give a checkpoint's folder."
        raise MemopsError(f"{folder}: has no config.json. {remedy}")
    data = read_json(path)
    if released := "memory_encoder" in data:
        data = release.translate(data, folder)
    else:
        check_format(data, FORMAT, path)
        del data["format"]
    return structure(data, ModelConfig, str(path)), released
