"""A backbone, a memory and a codec, with everything that must be the same for every memory."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, nn

from . import seeds
from .config import Choice, between, structure, unstructure
from .errors import MemopsError
from .files import hub, migrations, release
from .files.storage import atomic, check_format, load_strictly, read_json, read_tensors, save_tensors, write_json
from .guards.backbone_guard import Loan
from .guards.calls import check_losses, check_target, check_tokens
from .guards.weights import check_restorable
from .interfaces import Backbone, Codec, MemoryOperator
from .memory import patch_grid
from .nn.flow import Sampler
from .registry import configure, create, registry
from .scale import Ruler
from .values import Cameras, Frames, Tokens

FORMAT = 1
_WITH_CODEC = {"codec": "codec.safetensors"}
Perspective = Literal["1st", "3rd"]


@attrs.frozen(kw_only=True)
class ModelConfig:
    backbone: Choice
    codec: Choice
    memory: Choice
    base: str | None = None
    """The folder or hub id of the pretrained pipeline."""
    size: tuple[int, int] = between((480, 832), 1, 8192)
    """A frame's height and width."""
    chunk: int = between(20, 1, 1024)
    """How many latents are generated together."""
    memory_frames: int = between(20, 1, 1024)
    """The budget, as the tokens of this many latents."""
    pace: float | None = between(0.05, 1e-6)
    """Poses of any unit are scaled so that the usual step from one video frame to the next is this many metres.

    With None they are taken to be in metres already.
    """
    sampler: Sampler = attrs.field(factory=Sampler)
    perspective: Perspective | None = None
    preset: str | None = None
    """The preset that the model was trained under, if it is known."""


def _new_memory(config: ModelConfig, codec: Codec, backbone: Backbone) -> MemoryOperator:
    rows, columns = patch_grid(backbone, codec.latent_shape)
    return create(
        "operator",
        config.memory.name,
        config.memory.config,
        width=backbone.width,
        latent_shape=codec.latent_shape,
        budget=config.memory_frames * rows * columns,
    )


def _new_codec(config: ModelConfig) -> Codec:
    return create("codec", config.codec.name, config.codec.config, size=config.size, base=config.base)


def _completed(config: ModelConfig, folder: Path) -> ModelConfig:
    """Give each component of a stored model the settings that it has gained since."""
    parts = {}
    for part, kind in (("memory", "operator"), ("backbone", "backbone"), ("codec", "codec")):
        stored = getattr(config, part)
        if stored.name.lower() not in registry().entries[kind]:
            advice = (
                f"{folder}: its {part} '{stored.name}' comes from a plugin that is not loaded. Load the plugin first: "
                "install its package, or give its file to memops.load_plugin or --plugin."
            )
            raise MemopsError(" ".join([advice, *registry().faults]))
        settings_class = registry().find(kind, stored.name).Config
        parts[part] = Choice(stored.name, migrations.completed(stored.config, settings_class))
    return attrs.evolve(config, **parts)  # type: ignore[arg-type]


class WorldModel(nn.Module):
    """Load one with `from_pretrained`, and generate with a `Rollout`."""

    def __init__(self, config: ModelConfig, codec: Codec, backbone: Backbone) -> None:
        super().__init__()
        self.codec, self.backbone = codec, backbone
        self.memory = _new_memory(config, codec, backbone)
        # With every default written out, a checkpoint means the same after a default changes.
        parts = {
            name: Choice(getattr(config, name).name.lower(), unstructure(getattr(self, name).config))
            for name in ("backbone", "codec", "memory")
        }
        self.config = attrs.evolve(config, **parts)  # type: ignore[arg-type]
        self.trained_on: dict[str, Any] | None = None
        """How the cameras and keys of its training clips moved, if that is known. It changes no result."""

    @classmethod
    def initial(cls, config: ModelConfig, seed: int = 0, codec: Codec | None = None) -> "WorldModel":
        """The model that training starts from. Its backbone does not depend on its memory.

        A `codec` that is given, such as one already fitted, is used as it is.
        """
        device = torch.empty(0).device
        if device.type not in ("cpu", "meta"):  # a seed gives the same weights whatever the default device
            with torch.device("cpu"):
                return cls.initial(config, seed, codec).to(device)

        if codec is None:
            with seeds.seeded(seed, "codec"):
                codec = _new_codec(config)
        kind, settings = configure("backbone", config.backbone.name, config.backbone.config)
        with seeds.seeded(seed, "backbone"):
            backbone = kind.initial(settings, latent_shape=codec.latent_shape, base=config.base)
        with seeds.seeded(seed, "memory"):
            model = cls(config, codec, backbone)
            model._set_up_memory()
        return model

    def _set_up_memory(self) -> None:
        try:
            with Loan(self.backbone, "setup") as embed:
                self.memory.setup(embed)
            with seeds.seeded("restored"):
                check_restorable(self.memory, _new_memory(self.config, self.codec, self.backbone))
        except MemopsError as error:
            raise MemopsError(f"memory '{self.config.memory.name}': {error}") from error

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

        In a GIM-World checkpoint, a latent covers four frames and takes the camera of the first. Its decoder is causal,
        so give it the history's latents before the chunk's. A caption goes in as `Rollout(model,
        text=model.backbone.encode_text([caption])[0][None])`.
        """
        folder = hub.locate(path_or_hub_id, subfolder, revision)
        config, is_gim_world = read_config(folder)
        return cls.restored(config if base is None else attrs.evolve(config, base=str(base)), folder, is_gim_world)

    @classmethod
    def restored(cls, config: ModelConfig, folder: Path, released: bool, codec: Codec | None = None) -> "WorldModel":
        """The model whose weights are in `folder`, in the GIM-World layout if `released`.

        A `codec` that is given is used as it is.
        """
        if released:
            weights, notes = release.backbone_weights(folder), None
        else:
            weights, notes = read_tensors(folder / "backbone.safetensors")
        if codec is None:
            codec = _new_codec(config)
            path = folder / "codec.safetensors"
            # Older checkpoints never held a codec. A newer one says if it does, so that a lost file is an error.
            if path.exists() or codec.needs_fitting or notes == _WITH_CODEC:
                codec.restore(read_tensors(path)[0], path)

        kind, settings = configure("backbone", config.backbone.name, config.backbone.config)
        backbone = kind.restored(settings, weights, folder, latent_shape=codec.latent_shape, base=config.base)
        with seeds.seeded("restored"):
            model = cls(config, codec, backbone)
        path = folder / ("memory_encoder.safetensors" if released else "memory.safetensors")
        load_strictly(model.memory, read_tensors(path)[0], path)
        model.trained_on = read_trained_on(folder)
        return model.eval()

    def save_pretrained(self, path: str | Path) -> None:
        """Write `config.json`, and a safetensors file for the backbone, the memory and any codec with weights."""
        folder = Path(path)
        parts = {"backbone": self.backbone.stored(), "memory": self.memory.state_dict()}
        if codec_weights := self.codec.stored():
            parts["codec"] = codec_weights
        notes = _WITH_CODEC if codec_weights else None
        with ExitStack() as drafts:  # no file is replaced until all are written; config.json goes last
            config = drafts.enter_context(atomic(folder / "config.json"))
            write_json(config, {"format": FORMAT, **unstructure(self.config), "trained_on": self.trained_on})
            for name, weights in parts.items():
                save_tensors(drafts.enter_context(atomic(folder / f"{name}.safetensors")), weights, notes)
        if not codec_weights:  # an earlier checkpoint in this folder may have had some
            (folder / "codec.safetensors").unlink(missing_ok=True)

    @property
    def device(self) -> torch.device:
        """The backbone's."""
        return next(self.backbone.parameters()).device

    def ruler(self) -> Ruler:
        """Start a ruler for one history. All that `write`, `recall` and the backbone get must pass through it."""
        pace = None if self.config.pace is None else self.config.pace * self.codec.stride
        return Ruler(pace, reads_depth=self.memory.needs_depth)

    def write(self, state: Any, frames: Frames) -> Any:
        """The memory's state after `frames`. It gets its own copy of them, with depth only if it needs depth."""
        with Loan(self.backbone, "write") as embed:
            return self.memory.write(state, self._for_memory(frames), embed)

    def recall(self, state: Any, target: Cameras, generator: torch.Generator) -> Tokens:
        """The memory's tokens for the `target` cameras, checked against the budget."""
        check_target(target)
        with Loan(self.backbone, "read") as embed:
            tokens = self.memory.read(state, target.clone(), embed, generator)
        return check_tokens(tokens, self.memory, len(target.c2w))

    def memory_losses(self, state: Any, history: Frames) -> dict[str, Tensor]:
        """The memory's own training losses, by name. `state` is what `history` wrote."""
        with Loan(self.backbone, "losses") as embed:
            return check_losses(self.memory.losses(state, self._for_memory(history), embed))

    def _for_memory(self, frames: Frames) -> Frames:
        depth = frames.depth if self.memory.needs_depth else None
        return attrs.evolve(frames, depth=depth, source=None, written=None).clone()


def read_trained_on(folder: Path) -> dict[str, Any] | None:
    """Return what a checkpoint records of its training clips."""
    return read_json(folder / "config.json").get("trained_on")


def read_config(folder: Path) -> tuple[ModelConfig, bool]:
    """Return a checkpoint's config with every setting, and whether it is in the layout of the GIM-World release."""
    path = folder / "config.json"
    if not path.is_file():
        inner = sorted(child.parent.name for child in folder.glob("*/config.json"))
        remedy = f"Choose a subfolder: {', '.join(inner)}." if inner else "Give a checkpoint's folder."
        raise MemopsError(f"{folder}: has no config.json. {remedy}")
    data = read_json(path)
    if is_gim_world := "memory_encoder" in data:
        data = release.translate(data, folder)
    else:
        check_format(data, FORMAT, path)
        data = {key: value for key, value in data.items() if key not in ("format", "trained_on")}
    config = structure(migrations.completed(data, ModelConfig), ModelConfig, str(path))
    return _completed(config, folder), is_gim_world
