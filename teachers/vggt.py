"""VGGT's image encoder, loaded into transformers' DINOv2 with registers, so that the `vggt` package is not needed."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import safetensors
import torch
from torch import Tensor, nn

from memops import MemopsError
from memops.config import between
from memops.errors import one_line
from memops.files import hub
from memops.files.storage import load_strictly
from memops.interfaces import Size

from .vit import PATCH, VitTeacher

PREFIX = "aggregator.patch_embed."
_RENAMES = (
    (r"^(cls_token|mask_token|register_tokens)", r"embeddings.\1"),
    (r"^pos_embed", "embeddings.position_embeddings"),
    (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"^norm\.", "layernorm."),
    (r"^blocks\.", "encoder.layer."),
    (r"\.ls(\d)\.gamma", r".layer_scale\1.lambda1"),
)
_HEAD_WIDTH = 64
# The names of an attention's query, key, value and output layers. transformers changed them within version 5.
_FLAT_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_NESTED_ATTENTION = ("attention.query", "attention.key", "attention.value", "output.dense")


@attrs.frozen
class VggtConfig:
    """The sizes are VGGT-1B's."""

    model: str = "facebook/VGGT-1B"
    """Its folder or hub id."""
    columns: int | None = between(37, 1, 128)
    """Patches along a frame's longer side."""
    width: int = between(1024, 64, 8192)
    """The channels of its encoder, which its weights must match."""
    layers: int = between(24, 1, 256)
    """Its encoder's blocks, likewise."""


def convert(weights: Mapping[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """The encoder's weights under the names that `network`, one of transformers', has for them."""
    is_flat = any(".q_proj." in name for name in network.state_dict())
    *inputs, output = _FLAT_ATTENTION if is_flat else _NESTED_ATTENTION
    converted = {}
    for name, tensor in weights.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if ".attn.qkv" in name:
            for layer, third in zip(inputs, tensor.chunk(3)):
                converted[name.replace("attn.qkv", f"attention.{layer}")] = third
        else:
            converted[name.replace("attn.proj", f"attention.{output}")] = tensor
    return converted


def _encoder_weights(path: Path) -> dict[str, Tensor]:
    """Only these are read: they are a quarter of the file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(PREFIX)]  # noqa: SIM118
            return {name.removeprefix(PREFIX): file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise MemopsError(f"{path}: cannot be read ({one_line(error)}). Download it again.") from None


class Vggt(VitTeacher):
    """VGGT's fine-tuned ViT-L/14 encoder: 1,024 wide, on 37 columns (a 21×37 grid for MIND).

    The paper's "VGGT encoder" could mean two things, and we take `aggregator.patch_embed`. With the same random
    weights, its features of a 518×294 frame equal those of VGGT's own code (the copy in DengKaiCQ/VGGT-Long). No test
    repeats that comparison.
    """

    Config = VggtConfig
    licence = "CC BY-NC 4.0 (non-commercial)"

    def __init__(self, config: VggtConfig, *, size: Size) -> None:
        super().__init__(config, size=size)
        self.width = config.width

    def build(self) -> Any:
        """The network, with no weights."""
        model_class = hub.library_class("transformers", "Dinov2WithRegistersModel", since="4.48")
        sizes = model_class.config_class(
            hidden_size=self.width,
            num_attention_heads=self.width // _HEAD_WIDTH,
            num_hidden_layers=self.config.layers,
            image_size=518,
            patch_size=PATCH,
            num_register_tokens=4,
        )
        with torch.device("meta"):
            return model_class(sizes)

    def load(self) -> Any:
        network = self.build()
        path = hub.locate(self.config.model, files=["model.safetensors"]) / "model.safetensors"
        load_strictly(network, convert(_encoder_weights(path), network), path)
        return network.requires_grad_(False).eval()

    def tokens(self, images: Tensor) -> Tensor:
        return self.network(images).last_hidden_state
