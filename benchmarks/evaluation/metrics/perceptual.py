"""Distances between the features of pretrained networks."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memops import MemopsError, hub
from memops.errors import one_line

from ..config import MIND_DINO, ScoreConfig
from .base import Column, Compared, Metric
from .pixels import check_pair

_ABSENT = "Add --set score.download=true on a machine with a network"


class Lpips:
    """The `lpips` package's distance, on a trunk with AlexNet's layers."""

    def __init__(self, trunk: dict[str, Tensor], device: torch.device) -> None:
        import lpips

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it calls torchvision by deprecated arguments
            self.network = lpips.LPIPS(net="alex", pnet_rand=True, verbose=False)
        # lpips keeps torchvision's layer numbers, under slices of its own.
        own = self.network.net.state_dict()
        self.network.net.load_state_dict({name: trunk[f"features.{name.partition('.')[2]}"] for name in own})
        self.network.to(device)

    @classmethod
    def pretrained(cls, download: bool, device: torch.device) -> "Lpips":
        from torchvision.models import AlexNet_Weights

        weights = AlexNet_Weights.IMAGENET1K_V1
        path = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
        if not download and not path.is_file():
            raise MemopsError(f"AlexNet's weights are not on this machine. {_ABSENT}.")
        try:
            return cls(weights.get_state_dict(progress=False, check_hash=True, weights_only=True), device)
        except Exception as error:  # the network's errors, and torch's for a damaged file
            raise MemopsError(
                f"AlexNet's weights could not be loaded ({one_line(error)[:80]}). "
                f"Put {weights.url} in torch hub's checkpoints folder."
            ) from error

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        check_pair(a, b)
        if min(a.shape[2:]) < 31:
            raise MemopsError("AlexNet needs frames of at least 31×31. Raise score.size.")
        return self.network(2 * a - 1, 2 * b - 1).flatten()


class Dino:
    """MIND's distance: the mean squared difference of unit-length patch features, at 224×224."""

    def __init__(self, model: str, download: bool, device: torch.device) -> None:
        from huggingface_hub import try_to_load_from_cache

        if not (download or Path(model).is_dir() or try_to_load_from_cache(model, "model.safetensors")):
            raise MemopsError(f"{model} is not on this machine. {_ABSENT} and access to that model.")
        folder = hub.locate(model)
        from transformers import AutoModel

        self.network: Any = hub.load_model(AutoModel, folder, trust_remote_code=False).to(device)

    def _features(self, images: Tensor) -> Tensor:
        mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        images = F.interpolate(images, (224, 224), mode="bilinear", antialias=True)
        patches = (224 // self.network.config.patch_size) ** 2
        return F.normalize(self.network((images - mean) / std).last_hidden_state[:, -patches:], dim=-1)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        check_pair(a, b)
        return (self._features(a) - self._features(b)).square().mean((1, 2))


class LpipsMetric(Metric):
    """LPIPS on AlexNet."""

    title, higher = "LPIPS", False

    def setup(self, score: ScoreConfig, device: torch.device) -> None:
        self.distance = Lpips.pretrained(score.download, device)

    def measure(self, frames: Compared) -> Tensor:
        return self.distance(frames.predicted, frames.truth)


class DinoMetric(Metric):
    """The distance between DINOv3's patch features. With another `score.dino_model`, the column takes its name."""

    def setup(self, score: ScoreConfig, device: torch.device) -> None:
        self.distance = Dino(score.dino_model, score.download, device)

    def weights(self, score: ScoreConfig) -> str:
        return score.dino_model

    def columns(self, name: str, score: ScoreConfig) -> dict[str, Column]:
        if score.dino_model == MIND_DINO:
            return {name: Column("DINOv3", digits=6, higher=False)}
        key = f"{name}[{score.dino_model}]"
        return {key: Column(key, digits=6, higher=False)}

    def measure(self, frames: Compared) -> Tensor:
        return self.distance(frames.predicted, frames.truth)
