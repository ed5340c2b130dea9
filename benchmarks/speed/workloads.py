"""Random models and inputs of a given size, and the calls that are timed on them."""

from collections.abc import Callable
from typing import Any, cast

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from memops import Cameras, Chunk, Frames, Rollout, Tokens, WorldModel
from memops.config import Choice
from memops.files.release import QUIRKS
from memops.model import ModelConfig
from memops.nn.flow import Sampler

from ..datasets import unreal
from . import baseline


def walk(count: int, seed: int = 0) -> Cameras:
    """A smooth random path that turns and tilts."""
    rng = np.random.default_rng(seed)
    angles = rng.normal(0, [0.3, 1.0, 6.0], (count, 3)).cumsum(0)
    yaw = np.radians(angles[:, 2])
    moves = rng.uniform(0, 40, (count, 1)) * np.stack([np.cos(yaw), np.sin(yaw), 0 * yaw], 1)
    return Cameras.from_c2w(unreal.to_c2w(moves.cumsum(0), angles))


@attrs.frozen
class Size:
    """The defaults are the paper's. `frames` is both the chunk and the memory."""

    width: int = 1536
    layers: int = 30
    frames: int = 20
    pixels: tuple[int, int] = (480, 832)
    keep: int = 200
    steps: int = 50
    text_width: int = 4096


def backbone_settings(size: Size) -> dict[str, Any]:
    """Give Wan's proportions at this size, with the release's options."""
    shape = {"width": size.width, "ffn_width": size.width * 35 // 6, "heads": max(size.width // 128, 1)}
    return shape | {"layers": size.layers, "text_width": size.text_width} | QUIRKS["backbone"]


class Workload:
    """A model with the release's options, so that it and the baseline compute the same thing."""

    def __init__(self, size: Size, device: str = "cpu", **options: Any) -> None:
        backbone = backbone_settings(size) | options
        config = ModelConfig(
            backbone=Choice("wan", backbone),
            codec=Choice("wan"),
            memory=Choice("gim", {"keep": size.keep, "heads": backbone["heads"]} | QUIRKS["memory"]),
            size=size.pixels,
            chunk=size.frames,
            memory_frames=size.frames,
            sampler=Sampler(size.steps),
        )
        with torch.device(device):
            self.model = WorldModel.initial(config).eval()
        self.size, self.device = size, device
        self.wan = cast(Any, self.model.backbone)
        self.history = self.frames(size.keep)
        first, cameras = self.history.cameras.take([0]), walk(size.frames, seed=1)
        self.chunk = Chunk(cameras, torch.randint(3, (1, size.frames, 4)), first, first, size.frames)
        self.noisy = self.frames(size.frames).latents.to(device)
        rows, columns = self.wan.grid
        self.tokens = Tokens.from_grid(torch.randn(1, size.frames, rows, columns, size.width, device=device))
        self.text = torch.randn(1, 512, size.text_width, device=device)
        self.timestep = torch.tensor([500.0], device=device)

    def frames(self, count: int) -> Frames:
        device = "meta" if self.device == "meta" else "cpu"
        return Frames(torch.randn(1, count, *self.model.codec.latent_shape, device=device), walk(count))

    def _poses(self, cameras: Any) -> Tensor:
        return self.wan.cameras(cameras, self.chunk.first).flatten(2).to(self.device)

    def encoder(self) -> Tensor:
        return self.model.memory.read(self.history, walk(1), self.wan, torch.Generator()).values

    def baseline_encoder(self) -> Tensor:
        latents = self.history.latents.to(self.device)
        return baseline.encode(self.model.memory, self.wan, latents, self._poses(self.history.cameras))

    def prepare(self) -> Any:
        return self.wan.prepare(self.tokens, self.text, self.chunk)

    def step(self) -> Callable[[], Tensor]:
        prepared = self.prepare()
        return lambda: self.wan.denoise(prepared, self.noisy, self.timestep)

    def baseline_step(self) -> Callable[[], Tensor]:
        known = (self._poses(self.chunk.cameras), self.chunk.actions, self.text)
        return lambda: baseline.velocity(self.wan, self.tokens.values, self.noisy, self.timestep, *known)  # type: ignore[arg-type]

    def stock_step(self, dtype: torch.dtype = torch.float32) -> Callable[[], Tensor]:
        """diffusers' own model of the same size, on as many tokens as the memory and targets together."""
        from diffusers import WanTransformer3DModel

        config = self.wan.config
        sizes = {"text_dim": config.text_width, "ffn_dim": config.ffn_width, "num_layers": config.layers}
        with torch.device(self.device):
            heads = {"num_attention_heads": config.heads, "attention_head_dim": config.width // config.heads}
            stock = WanTransformer3DModel(**heads, **sizes).eval().type(dtype)
        latents, text = torch.cat([self.noisy] * 2, 1).transpose(1, 2).to(dtype), self.text.to(dtype)
        return lambda: stock(latents, self.timestep, text).sample

    def denoise_chunk(self) -> Tensor:
        """All of a chunk's steps, and what is prepared for them."""
        prepared = self.prepare()
        return self.model.config.sampler.sample(lambda z, t: self.wan.denoise(prepared, z, t), self.noisy)

    def rollout_chunk(self, number: int) -> Callable[[], Frames]:
        """Chunk `number` of a rollout whose history was full at chunk 1."""
        rollout = Rollout(self.model, text=self.text)
        rollout.observe(self.frames(self.size.keep + 1 + (number - 1) * self.size.frames))
        return lambda: rollout.fork().step(walk(self.size.frames), self.chunk.actions)


def flops(call: Callable[[], object]) -> int:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()
