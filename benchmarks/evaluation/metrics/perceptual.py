"""Distances between the features of pretrained networks."""

import warnings
from pathlib import Path
from typing import Any, Literal

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from memops import MemopsError
from memops.errors import one_line
from memops.files import hub

from ..config import DINO_NOTE, MIND_DINO, NotDownloaded, ScoreConfig
from .base import Column, Compared, Metric
from .pixels import check_pair

_ABSENT = "Add --set score.download=true on a machine with a network"
ALEXNET_FILE = "alexnet-owt-7be5be79.pth"
"""As torchvision names it. Importing torchvision to ask would take seconds."""
_DINO_SIDE = 224
_MIND_FORM_NOTE = "MIND's form of the DINO distance divides pixels by 255 twice, so its model sees nearly black frames."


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
        path = Path(torch.hub.get_dir(), "checkpoints", ALEXNET_FILE)
        if not download and not path.is_file():
            raise NotDownloaded(f"AlexNet's weights are not on this machine. {_ABSENT}.")
        from torchvision.models import AlexNet_Weights

        weights = AlexNet_Weights.IMAGENET1K_V1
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


def _on_this_machine(model: str) -> Path:
    """The folder of a model, found without asking the hub."""
    from huggingface_hub import try_to_load_from_cache

    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    weights = try_to_load_from_cache(model, "model.safetensors")
    if not isinstance(weights, str):
        raise NotDownloaded(f"{model} is not on this machine. {_ABSENT} and access to that model.")
    return Path(weights).parent


class Dino:
    """The mean squared difference of unit-length patch features, at 224×224.

    MIND's evaluator gives frames in [0, 1] to a processor that divides them by 255 again. `darkened` does the same.
    """

    def __init__(self, model: str, download: bool, device: torch.device, darkened: bool = False) -> None:
        folder = hub.locate(model) if download else _on_this_machine(model)
        from transformers import AutoModel

        self.gain = 1 / 255 if darkened else 1.0
        self.network: Any = hub.load_model(AutoModel, folder, trust_remote_code=False).to(device)

    def _tokens(self, images: Tensor) -> Tensor:
        """Give unit-length features [N, tokens, channels]. The first is the whole image's; the last are patches."""
        mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        images = F.interpolate(self.gain * images, (_DINO_SIDE, _DINO_SIDE), mode="bilinear", antialias=True)
        return F.normalize(self.network((images - mean) / std).last_hidden_state, dim=-1)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        check_pair(a, b)
        patches = (_DINO_SIDE // self.network.config.patch_size) ** 2
        return (self._tokens(a) - self._tokens(b))[:, -patches:].square().mean((1, 2))

    def of_whole_images(self, a: Tensor, b: Tensor) -> Tensor:
        """Give 1 minus the cosine of the images' own tokens, which a small shift of the camera barely changes."""
        check_pair(a, b)
        return (self._tokens(a) - self._tokens(b))[:, 0].square().sum(1) / 2  # the same, and never below 0


class LpipsMetric(Metric):
    """LPIPS on AlexNet."""

    title, higher = "LPIPS", False

    def setup(self, score: ScoreConfig, device: torch.device) -> None:
        self.distance = Lpips.pretrained(score.download, device)

    def measure(self, frames: Compared) -> Tensor:
        return self.distance(frames.predicted, frames.truth)


@attrs.frozen
class DinoConfig:
    form: Literal["plain", "mind"] = "plain"
    """`mind` darkens the frames as MIND's evaluator does, to compare with its published figures."""


class DinoMetric(Metric):
    """The distance between DINOv3's patch features. With another `score.dino_model`, the column takes its name."""

    Config = DinoConfig

    def setup(self, score: ScoreConfig, device: torch.device) -> None:
        self.distance = Dino(score.dino_model, score.download, device, darkened=self.config.form == "mind")

    def weights(self, score: ScoreConfig) -> str:
        return score.dino_model

    def columns(self, name: str, score: ScoreConfig) -> dict[str, Column]:
        key = name if score.dino_model == MIND_DINO else f"{name}[{score.dino_model}]"
        title = "DINOv3" if score.dino_model == MIND_DINO else key
        if self.config.form == "mind":
            return {f"{key}_mind": Column(f"{title}, MIND's form", digits=8, higher=False, note=_MIND_FORM_NOTE)}
        return {key: Column(title, digits=6, higher=False, note=DINO_NOTE)}

    def measure(self, frames: Compared) -> Tensor:
        return self.distance(frames.predicted, frames.truth)
