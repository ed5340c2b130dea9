"""Wan2.1 with block-causal attention over a cache: the public models, and the small one that follows cameras."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from memops import Cameras
from memops.causal.model import Pasts
from memops.interfaces import LatentShape
from memops.kv import CachePolicy, KVCache, shift_in_time
from memops.nn.attention import attend
from memops.nn.flow import TIMESTEPS
from memops.values import grid_positions

from . import wan_pipeline, wan_relative
from .wan import Wan
from .wan_block import KeysValues, SelfAttention, Text
from .wan_conditions import WanConfig
from .wan_positions import Positions

Velocity = Callable[[Tensor, float], Tensor]
"""From a block's latents [B, L, C, H, W] and their timestep to their velocity."""


class CausalWan(Wan):
    """A block of latents attends to itself and to what a `KVCache` holds. It reads no actions and no memory tokens.

    Without cameras its weights are exactly Wan2.1's. With them, each layer also has `wan_relative`'s terms.
    """

    def __init__(
        self, config: WanConfig, *, latent_shape: LatentShape, base: str | None = None, with_cameras: bool = False
    ) -> None:
        super().__init__(config, latent_shape=latent_shape, base=base)
        del self.action_embedding
        layers = config.layers if with_cameras else 0
        self.camera_terms = nn.ModuleList(wan_relative.CameraTerms(config.width, config.heads) for _ in range(layers))

    def encode_text(self, captions: Sequence[str]) -> list[Tensor] | None:
        """Encode on the host: the text encoder alone would fill a card that holds all the rest."""
        if not self.config.text_width:
            return None
        return wan_pipeline.encode_text(self.base, captions, self.config, self.device, on_host=True)

    def new_cache(self, policy: CachePolicy, *, length: int | None, seed: int) -> KVCache:
        """Make an empty cache for cameras that are already in metres."""
        shift = None if self.camera_terms else shift_in_time
        kernel = functools.partial(attend, backend=self.config.attention)
        return KVCache(policy, shift=shift, attention=kernel, length=length, pace=None, seed=seed)

    def begin(self, cache: KVCache, shape: Sequence[int], texts: Sequence[Text], cameras: Cameras | None) -> Velocity:
        """Begin a block of `shape` [B, L, C, H, W] in the cache, and return its velocity. Each call writes the block.

        `cameras` are those of the whole video, up to the block's end.
        """
        batch, count, _, height, width = shape
        grid = self._grid(height, width)
        cache.begin(
            count,
            cameras=None if cameras is None else cameras.take(slice(cache.start, None)),
            text_keys=[text.keys for text in texts if isinstance(text, KeysValues)] or None,
        )
        if self.camera_terms:
            assert cameras is not None
            attention = self._by_layer(wan_relative.FromCache(self._terms, cache, cameras, grid))
        else:
            positions = self.positions(grid_positions(count, *grid, cache.start)[None])
            attention = self._by_layer(functools.partial(_attend_to_cache, cache, positions))

        def velocity(latents: Tensor, timestep: float) -> Tensor:
            timesteps = torch.full((batch,), timestep, device=self.device)
            return self.velocity(latents, timesteps, attention=attention, texts=texts)

        return velocity

    def teacher_forced(self, clean: Tensor, cameras: Cameras, *, noisy: Tensor, sigmas: Tensor, pasts: Pasts) -> Tensor:
        """Estimate M `noisy` blocks [M, L, C, H, W] of one video, each from its own past among the `clean` ones.

        `sigmas` [M] are their shares of noise. This one pass computes what a cache would, block by block.
        """
        forced = wan_relative.TeacherForced(self._terms, cameras, self._grid(*clean.shape[-2:]), pasts)
        velocity = self.velocity(
            torch.cat([clean, noisy]),
            TIMESTEPS * torch.cat([torch.zeros_like(sigmas), sigmas]),
            attention=self._by_layer(forced),
            texts=self.texts(None, 2 * len(clean)),
        )
        return noisy - sigmas.view(-1, 1, 1, 1, 1) * velocity[len(clean) :]

    @property
    def _terms(self) -> list[wan_relative.CameraTerms]:
        return list(self.camera_terms)  # type: ignore[arg-type]

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        return height // self.config.patch, width // self.config.patch

    def _by_layer(self, attention: Callable[[int, Tensor, Tensor, Tensor], Tensor]) -> list[SelfAttention]:
        return [functools.partial(attention, layer) for layer in range(len(self.blocks))]


def _attend_to_cache(cache: KVCache, positions: Positions, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return cache.attend(layer, positions.queries(q), positions.keys(k), v)
