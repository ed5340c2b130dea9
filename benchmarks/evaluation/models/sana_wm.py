"""SANA-WM (arXiv 2605.15178), through diffusers' `SanaWMPipeline`."""

from typing import Any

import attrs
import torch
from PIL import Image

from memops import MemopsError
from memops.config import between, local
from memops.files import hub

from ...datasets.video import MAX_FRAMES, MAX_SIDE
from .base import Shot, VideoModel

_FRAMES_A_LATENT, _PIXELS_A_LATENT = 8, 32
_FILES = ("*.json", "*.safetensors", "*.model", "*.txt", "*.jinja")


@attrs.frozen
class SanaWmConfig:
    weights: str = "Efficient-Large-Model/SANA-WM_bidirectional-diffusers"
    """The pipeline's folder or hub id."""
    height: int = between(704, _PIXELS_A_LATENT, MAX_SIDE)
    """Of its frames."""
    width: int = between(1280, _PIXELS_A_LATENT, MAX_SIDE)
    """Of its frames."""
    steps: int = between(60, 1)
    """Denoising steps."""
    guidance: float = between(5.0, 0)
    """The scale of classifier-free guidance."""
    offload: bool = local(False)
    """Keep each part of the pipeline on the GPU only while it runs."""

    def __attrs_post_init__(self) -> None:
        if self.height % _PIXELS_A_LATENT or self.width % _PIXELS_A_LATENT:
            raise MemopsError(f"height and width must be multiples of {_PIXELS_A_LATENT}")


class SanaWm(VideoModel):
    """SANA-WM's first stage, without its refiner. It needs diffusers 0.43.

    It makes a whole video at once, so lower `data.frames` if that does not fit. Its poses are assumed to be in metres.
    """

    Config = SanaWmConfig
    fps = 16
    lengths = range(_FRAMES_A_LATENT + 1, MAX_FRAMES, _FRAMES_A_LATENT)  # the pipeline would cut others in silence

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self.size = (self.config.height, self.config.width)

    def weights(self) -> list[str]:
        return [self.config.weights]

    def setup(self, device: torch.device) -> None:
        pipeline_class = hub.library_class("diffusers", "SanaWMPipeline", since="0.43")
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        folder = hub.locate(self.config.weights, files=_FILES)
        self.pipeline = pipeline_class.from_pretrained(folder, dtype=dtype, use_safetensors=True)
        self.pipeline.set_progress_bar_config(disable=True)
        if self.config.offload and device.type != "cpu":
            self.pipeline.enable_model_cpu_offload(device=device)
        else:
            self.pipeline.to(device)

    def generate(self, shot: Shot) -> list[Image.Image]:
        height, width = shot.size
        made = self.pipeline(
            shot.image,
            shot.caption,
            c2w=shot.c2w,
            intrinsics=shot.intrinsics,
            height=height,
            width=width,
            num_frames=len(shot),
            num_inference_steps=self.config.steps,
            guidance_scale=self.config.guidance,
            generator=torch.Generator().manual_seed(shot.seed),
            output_type="pil",
        )
        return made.frames
