"""Depth Anything V2's encoder as a teacher."""

from typing import Any

import attrs
from torch import Tensor

from memops import MemopsError
from memops.config import between
from memops.files import hub
from memops.files.storage import read_json
from memops.interfaces import Size

from .vit import VitTeacher


@attrs.frozen
class DepthAnythingConfig:
    model: str = "depth-anything/Depth-Anything-V2-Small-hf"
    """Its folder or hub id."""
    columns: int | None = between(None, 1, 128)
    """Patches along a frame's longer side. By default as many as it has room for, from 6 to 37."""


class DepthAnything(VitTeacher):
    """The last tokens of Depth Anything V2's encoder: 384 wide for Small, on a grid that follows the frame's size."""

    Config = DepthAnythingConfig
    licence = "Apache-2.0 for Small; CC BY-NC 4.0 for Base and Large"

    def __init__(self, config: DepthAnythingConfig, *, size: Size) -> None:
        super().__init__(config, size=size)
        described = read_json(hub.locate(config.model, files=["config.json"]) / "config.json")
        if described.get("model_type") != "depth_anything":
            raise MemopsError(f"{config.model}: is not a Depth Anything model in transformers' layout")
        # A saved config leaves out the values that equal DINOv2's defaults.
        self.width = described["backbone_config"].get("hidden_size", 768)

    def load(self) -> Any:
        from transformers import DepthAnythingForDepthEstimation

        return hub.load_model(DepthAnythingForDepthEstimation, hub.locate(self.config.model)).backbone

    def tokens(self, images: Tensor) -> Tensor:
        return self.network(images).feature_maps[-1]
