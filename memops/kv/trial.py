"""A stand-in for a causal model, on which a policy is tried. Its queries, keys and values are random."""

import functools
from collections.abc import Sequence

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from .. import seeds
from ..nn.attention import rotary, rotate
from ..values import Cameras, grid_positions
from .cache import KVCache

LAYERS, HEADS, HEAD_WIDTH, GRID = 2, 2, 12, (2, 3)
TOKENS = GRID[0] * GRID[1]
LONGEST = 512
_TEXT_TOKENS, _CHANNELS = 5, 4


@functools.cache
def wandering_path(video: int) -> Cameras:
    """Make a batch of one camera that turns to and fro, and drifts."""
    draws = torch.rand(LONGEST, 4, generator=seeds.generator("path", video), dtype=torch.float64, device="cpu")
    steps = (draws - 0.4).cumsum(0)
    c2w = torch.eye(4, dtype=torch.float64, device="cpu").repeat(LONGEST, 1, 1)
    c2w[:, :3, :3] = torch.from_numpy(Rotation.from_euler("y", 2 * steps[:, :1].numpy()).as_matrix())
    c2w[:, :3, 3] = 0.5 * steps[:, 1:]
    return Cameras.from_c2w(c2w)


class Trial:
    """Drives a cache through blocks. Every input depends only on a video's number and the block's start."""

    def __init__(
        self, cache: KVCache, videos: Sequence[int] = (0,), *, dtype: torch.dtype = torch.float32, device: str = "cpu"
    ) -> None:
        self.cache, self.videos, self.dtype, self.device = cache, videos, dtype, device
        self.path = Cameras.cat([wandering_path(video) for video in videos], 0)
        text = self.draw("text", LAYERS, _TEXT_TOKENS, HEADS, HEAD_WIDTH)
        self.text_keys = list(text.to(device, dtype).unbind(1))

    def draw(self, purpose: object, *shape: int) -> Tensor:
        """Draw [B, *shape] on the host."""
        generators = (seeds.generator("trial", purpose, video) for video in self.videos)
        return torch.stack([torch.randn(shape, generator=generator, device="cpu") for generator in generators])

    def raw(self, start: int, latents: int) -> Tensor:
        """Draw a block's unrotated queries, keys and values, as [B, layers, 3, tokens, heads, head width]."""
        return self.draw(start, LAYERS, 3, latents * TOKENS, HEADS, HEAD_WIDTH)

    def begin(self, latents: int) -> None:
        start = self.cache.start
        cameras = self.path.take(slice(start, start + latents)) if self.cache.policy.needs_cameras else None
        self.cache.begin(latents, cameras=cameras, text_keys=self.text_keys)

    def inputs(self, latents: int) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Give each layer's rotated queries, keys and values for the block that has begun."""
        table = rotary(grid_positions(latents, *GRID, self.cache.start), HEAD_WIDTH)
        raw = self.raw(self.cache.start, latents)
        raw[:, :, :2] = rotate(raw[:, :, :2], table)
        return [(layer[:, 0], layer[:, 1], layer[:, 2]) for layer in raw.to(self.device, self.dtype).unbind(1)]

    def commit(self, latents: int) -> None:
        content = self.draw(("latents", self.cache.start), latents, _CHANNELS, *GRID)
        self.cache.commit(content, observed=True, depth=1 + content[:, :, 0].abs())

    def block(self, latents: int) -> Tensor:
        """Run one block, and return what attention gave, as [B, layers, tokens, heads, head width]."""
        self.begin(latents)
        mixed = [self.cache.attend(layer, *inputs) for layer, inputs in enumerate(self.inputs(latents))]
        self.commit(latents)
        return torch.stack(mixed, 1)

    def run(self, blocks: int, latents: int = 2) -> Tensor:
        """Run several blocks, and join what attention gave along the tokens."""
        return torch.cat([self.block(latents) for _ in range(blocks)], 2)
