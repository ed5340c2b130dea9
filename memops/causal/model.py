"""A causal Wan with its codec and its sampler: a starter, one that was saved, or a public one."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from .. import seeds, siblings
from ..config import Choice, between, structure, unstructure
from ..errors import MemopsError, suggest
from ..files import hub
from ..files.release import WAN
from ..files.storage import atomic, check_format, load_strictly, read_json, read_tensors, save_tensors, write_json
from ..interfaces import Codec
from ..registry import configure, create
from . import published
from .sampler import FewSteps

FORMAT = 1
KIND = "causal"
"""What `config.json` says, to tell its folder from a `WorldModel`'s."""
_WEIGHTS = "backbone.safetensors"
_SECTIONS = ("model", "sampler", "backbone", "lora")
Settings = Mapping[str, Any]
_log = logging.getLogger("memops")


@attrs.frozen(kw_only=True)
class CausalConfig:
    """The defaults are Self-Forcing's."""

    backbone: dict[str, Any]
    """The settings of the `wan` backbone."""
    codec: Choice
    base: str | None = None
    """The folder or hub id of the pipeline that has the VAE and the text encoder."""
    size: tuple[int, int] = between((480, 832), 1, 8192)
    """A frame's height and width."""
    fps: float = between(16.0, 1e-3, 1000)
    """Frames a second."""
    block: int = between(3, 1, 1024)
    """How many latents are generated together."""
    budget: int = between(18, 1)
    """How many past latents a policy attends to, unless it is given another budget."""
    policy: str = "window"
    """The policy that `generate` uses unless it is given another."""
    pace: float | None = between(None, 1e-6)
    """The metres that a camera's usual step from one latent to the next is taken to be. None: it reads no cameras."""
    sampler: FewSteps = attrs.field(factory=FewSteps)


@attrs.frozen
class LoraSettings:
    alpha: float | None = between(None, 0)
    """The adapter is scaled by alpha / rank. The default is the rank, as LongLive has it."""


@attrs.frozen(eq=False)
class Pasts:
    """For training: what each of M blocks of L latents attends to, besides itself."""

    latents: Tensor
    """[M, K] indices among the M·L latents."""
    times: Tensor
    """[M, K], counted from the block's own first latent, and so negative."""
    visible: Tensor
    """[M, K, tokens of a latent]: false for tokens that are left out."""


def _by_section(settings: Settings | None) -> dict[str, dict[str, Any]]:
    """Sort {"section.key": value} by section."""
    sections: dict[str, dict[str, Any]] = {name: {} for name in _SECTIONS}
    for name, value in (settings or {}).items():
        section, _, key = name.partition(".")
        if section not in sections or not key:
            raise MemopsError(f"'{name}' is not a setting of a causal model. {suggest(section, _SECTIONS)}")
        sections[section][key] = value
    return sections


def _changed(data: dict[str, Any], sections: Mapping[str, Settings]) -> CausalConfig:
    """Build a config from its JSON, with the user's settings over it."""
    own = {name: data.get(name, {}) | dict(sections[name]) for name in ("sampler", "backbone")}
    return structure(data | dict(sections["model"]) | own, CausalConfig, "model")


def _new_codec(config: CausalConfig) -> Codec:
    return create("codec", config.codec.name, config.codec.config, size=config.size, base=config.base)


class CausalModel(nn.Module):
    """Load one with `from_pretrained`, and generate with a `CausalRollout`."""

    def __init__(self, config: CausalConfig, backbone: Any = None) -> None:
        """Build the model. Unless a `backbone` is given, its weights are random."""
        super().__init__()
        self.codec = _new_codec(config)
        self.backbone: Any = backbone or siblings.load("backbones.wan_causal").CausalWan(
            configure("backbone", "wan", config.backbone | {"cameras": "none"})[1],
            latent_shape=self.codec.latent_shape,
            base=config.base,
            with_cameras=config.pace is not None,
        )
        # With every default written out, a checkpoint means the same after a default changes.
        codec = Choice(config.codec.name, unstructure(self.codec.config))
        self.config = attrs.evolve(config, backbone=unstructure(self.backbone.config), codec=codec)
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        *,
        lora: str | Path | None = None,
        base: str | Path | None = None,
        revision: str | None = None,
        settings: Settings | None = None,
    ) -> "CausalModel":
        """Load "starter:causal", a folder that `save_pretrained` wrote, or a public model.

        A public model is a `.pt` file of Self-Forcing, Causal Forcing or LongLive, the hub id of one of them, or
        such an id followed by a file's path. `lora` is a file to merge into it. `base` is the Wan2.1 pipeline that
        has the VAE and the text encoder. `settings` is such as {"model.size": (256, 448), "sampler.steps": 2}.

        A public file holds no configuration. Sizes are read from its weights, and the rest is known from its name.
        `backbone.heads` comes from `base`, or from Wan's 128 channels a head. A file of an unknown name gets
        Self-Forcing's settings, and the first of its entries `generator_ema`, `generator` and `model`.
        """
        sections = _by_section(settings)
        if base is not None:
            sections["model"]["base"] = str(base)
        if published.is_published(source):
            return cls._from_published(source, lora, revision, sections)
        if lora is not None or sections["lora"]:
            raise MemopsError(f"{source}: takes no LoRA, which is for a public model's .pt file")
        folder = hub.locate(source, None, revision)
        config = _changed(unstructure(read_config(folder)), sections)
        return cls._with_weights(config, read_tensors(folder / _WEIGHTS)[0], folder)

    @classmethod
    def _from_published(
        cls, source: str | Path, lora: str | Path | None, revision: str | None, sections: Mapping[str, Settings]
    ) -> "CausalModel":
        path, lora_path = published.locate(source, revision)
        if lora is not None:
            lora_path = published.locate_file(lora)
        known = published.recognise(path)
        alpha = structure(sections["lora"], LoraSettings, "lora").alpha
        generator = siblings.load("backbones.self_forcing").read(
            path, entry=known and known.entry, lora=lora_path, alpha=alpha
        )
        known = known or published.recognise(path, generator.entry)
        if known and known.lora and lora_path is None:
            _log.warning(f"{path}: its authors run it with their LoRA, {known.lora}, and none was given")

        base, width = sections["model"].get("base", WAN), generator.sizes["width"]
        heads = sections["backbone"].get("heads") or siblings.load("backbones.wan_pipeline").count_heads(base, width)
        if heads is None:
            raise MemopsError(f"{path}: does not say how many heads share its width of {width}. Set backbone.heads.")
        data = {
            "backbone": generator.sizes | {"heads": heads, "prediction": "velocity"},
            "codec": {"name": "wan", "config": {"channels": generator.channels}},
            "base": base,
            **(known.settings if known else {}),
        }
        return cls._with_weights(_changed(data, sections), generator.weights, path)

    @classmethod
    def _with_weights(cls, config: CausalConfig, weights: Mapping[str, Tensor], where: Path) -> "CausalModel":
        with torch.device("meta"), seeds.seeded("restored"):
            model = cls(config)
        load_strictly(model.backbone, weights, where)
        if broken := next((name for name, weight in weights.items() if not weight.sum().isfinite()), None):
            raise MemopsError(f"{where}: its {broken} holds NaN or infinity")
        return model

    def save_pretrained(self, path: str | Path) -> None:
        """Write `config.json` and the backbone's weights to a folder."""
        folder = Path(path)
        with ExitStack() as drafts:  # no file is replaced until both are written; config.json goes last
            config = drafts.enter_context(atomic(folder / "config.json"))
            write_json(config, {"format": FORMAT, "kind": KIND, **unstructure(self.config)})
            save_tensors(drafts.enter_context(atomic(folder / _WEIGHTS)), self.backbone.state_dict())

    def with_settings(self, settings: Settings) -> "CausalModel":
        """Return a model that shares these weights, under other `model` and `sampler` settings, such as its size."""
        sections = _by_section(settings)
        if fixed := [name for name in ("backbone", "lora") if sections[name]]:
            raise MemopsError(f"a loaded model's {fixed[0]} settings cannot change. Give them to from_pretrained.")
        config = _changed(unstructure(self.config), sections)
        if config.base != self.config.base or "codec" in sections["model"]:
            raise MemopsError("a loaded model's base and codec cannot change. Give them to from_pretrained.")
        return CausalModel(config, self.backbone)

    @property
    def device(self) -> torch.device:
        """The backbone's."""
        return self.backbone.device

    @property
    def has_cameras(self) -> bool:
        """Whether it follows cameras."""
        return bool(self.backbone.camera_terms)

    @property
    def has_text(self) -> bool:
        """Whether it reads a caption."""
        return self.backbone.config.text_width > 0

    def latent_bytes(self, dtype: torch.dtype) -> int:
        """Count the bytes of one latent's keys and values, in all layers."""
        own, (_, height, width) = self.backbone.config, self.codec.latent_shape
        return 2 * own.layers * own.width * (height // own.patch) * (width // own.patch) * dtype.itemsize


def is_causal(folder: Path) -> bool:
    """Tell whether a checkpoint's folder is a `CausalModel`'s."""
    path = folder / "config.json"
    return path.is_file() and read_json(path).get("kind") == KIND


def read_config(folder: Path) -> CausalConfig:
    """Read the config that `save_pretrained` wrote."""
    if not is_causal(folder):
        raise MemopsError(
            f"{folder}: holds no causal model. Give starter:causal, a folder that one was saved to, "
            "or a .pt file of Self-Forcing, Causal Forcing or LongLive."
        )
    path = folder / "config.json"
    data = read_json(path)
    check_format(data, FORMAT, path)
    return structure(
        {key: value for key, value in data.items() if key not in ("format", "kind")}, CausalConfig, str(path)
    )
