"""DINOv2 as a teacher."""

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
class Dinov2Config:
    model: str = "facebook/dinov2-small"
    """Its folder or hub id."""
    columns: int | None = between(None, 1, 128)
    """Patches along a frame's longer side. By default as many as it has room for, from 6 to 37."""


class Dinov2(VitTeacher):
    """DINOv2's last patch tokens: 384 wide for the small model, on a grid that follows the frame's size."""

    Config = Dinov2Config
    licence = "Apache-2.0"

    def __init__(self, config: Dinov2Config, *, size: Size) -> None:
        super().__init__(config, size=size)
        described = read_json(hub.locate(config.model, files=["config.json"]) / "config.json")
        if described.get("model_type") != "dinov2":
            raise MemopsError(f"{config.model}: is not a DINOv2 model in transformers' layout")
        self.width = described["hidden_size"]

    def load(self) -> Any:
        from transformers import Dinov2Model

        return hub.load_model(Dinov2Model, hub.locate(self.config.model))

    def tokens(self, images: Tensor) -> Tensor:
        return self.network(images).last_hidden_state
