"""Wan2.1's causal VAE, one latent at a time."""

import functools
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import attrs
import torch
from torch import Tensor

from memops import Codec, MemopsError
from memops.config import between
from memops.interfaces import Size

from .wan_pipeline import diffusers_class, half_on_gpu, load_part


@attrs.frozen
class WanVaeConfig:
    channels: int = between(16, 1, 1024)
    """A latent's channels, which the VAE must match."""


class WanVae(Codec):
    """Wan2.1's VAE: 8 times smaller in space, and 4 in time after the first frame.

    Each stream owns its convolution cache, so memory does not grow with the clip, and streams may interleave.
    """

    Config = WanVaeConfig
    stride = 4
    lead_in = 8

    def __init__(self, config: WanVaeConfig, *, size: Size, base: str | None = None) -> None:
        super().__init__(config, size=size, base=base)
        for name, length in zip(("height", "width"), size):
            if length % 16:
                below = length // 16 * 16
                raise MemopsError(f"Wan needs a {name} divisible by 16, not {length}. Use {below} or {below + 16}.")
        self.latent_shape = (config.channels, size[0] // 8, size[1] // 8)

    @functools.cached_property
    def _loaded(self) -> Any:
        vae = load_part(diffusers_class("AutoencoderKLWan"), self.base, "vae", half_on_gpu(self.device))
        if vae.config.z_dim != self.config.channels:
            raise MemopsError(f"{self.base}: its VAE has {vae.config.z_dim} channels. Use a Wan2.1 pipeline.")
        return vae

    def stored(self) -> dict[str, Tensor]:
        """Nothing: the weights stay in the pretrained pipeline that `base` names."""
        return {}

    def _statistics(self) -> tuple[Tensor, Tensor]:
        config = self._loaded.config
        mean, std = torch.tensor([config.latents_mean, config.latents_std], device="cpu")[..., None, None]
        return mean, std

    def normalise(self, raw: Tensor) -> Tensor:
        mean, std = self._statistics()
        return (raw.float().cpu() - mean) / std

    def denormalise(self, latent: Tensor) -> Tensor:
        mean, std = self._statistics()
        return latent.float().cpu() * std + mean

    @staticmethod
    def _empty_cache(network: torch.nn.Module) -> list[Tensor | None]:
        return [None for module in network.modules() if isinstance(module, torch.nn.Conv3d)]

    @torch.no_grad()
    def encode(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        vae = self._loaded.to(self.device)
        frames = self.checked_frames(frames)
        wanted = 1
        cache = self._empty_cache(vae.encoder)
        while len(group := list(islice(frames, wanted))) == wanted:
            pixels = torch.stack(group).to(self.device).permute(3, 0, 1, 2)[None] / 127.5 - 1
            moments = vae.quant_conv(vae.encoder(pixels.to(vae.dtype), feat_cache=cache, feat_idx=[0]))
            yield self.normalise(moments[0, : self.config.channels, 0])
            wanted = self.stride

    @torch.no_grad()
    def decode(self, latents: Iterable[Tensor]) -> Iterator[Tensor]:
        vae = self._loaded.to(self.device)
        cache = self._empty_cache(vae.decoder)
        for latent in latents:
            z = vae.post_quant_conv(self.denormalise(latent)[None, :, None].to(self.device, vae.dtype))
            pixels = vae.decoder(z, feat_cache=cache, feat_idx=[0])[0].float()
            yield from ((pixels.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 3, 0).cpu()
