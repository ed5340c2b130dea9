"""The settings of the Wan backbone, and how it sees cameras and actions."""

from typing import Literal

import attrs
import torch
from torch import Tensor, nn

from memops import Cameras, Chunk, MemopsError, Tokens
from memops.config import between
from memops.geometry import CAMERA_FEATURES, cell_centres, pose_features, ray_features, unreal_pose_features
from memops.nn.attention import Backend
from memops.nn.layers import CameraLinear, without_autocast
from memops.nn.transfer import upload

from .wan_positions import projections

MAX_WEIGHTS = 32 * 10**9


@attrs.frozen
class WanConfig:
    """The sizes are Wan2.1-1.3B's. A pretrained base replaces them with its own."""

    width: int = between(1536, 2, 16384)
    """A token's channels."""
    ffn_width: int = between(8960, 1, 65536)
    """The feed-forward layer's channels."""
    heads: int = between(12, 1, 256)
    """Attention heads."""
    layers: int = between(30, 1, 256)
    """Blocks."""
    patch: int = between(2, 1, 32)
    """A token covers this many latent cells a side."""
    freq_width: int = between(256, 2, 4096)
    """The channels of the timestep's sinusoids."""
    text_width: int = between(4096, 0, 65536)
    """The text encoder's channels. At 0 no caption is read."""
    text_tokens: int = between(512, 1, 4096)
    """A caption is cut or padded to this many tokens."""
    eps: float = 1e-6
    """Added to the variance in each norm."""
    cameras: Literal["none", "pose", "rays"] = "pose"
    """What it sees of cameras: `none`, a `pose` a frame, or `rays`, one a token."""
    memory_attention: Literal["joint", "cached"] = "joint"
    """`joint`, or `cached`: memory tokens do not see the targets, so their keys are computed once a chunk."""
    origin: Literal["newest", "first"] = "newest"
    """The history frame that cameras are relative to: `newest` or `first`."""
    pose_axes: Literal["opencv", "unreal"] = "opencv"
    """`opencv`, or the GIM-World release's `unreal`."""
    memory_cameras: Literal["own", "targets"] = "own"
    """Memory tokens have their `own` cameras, or as in that release the `targets`'."""
    partial_cameras: bool = True
    """Where only some of the memory's tokens have cameras, read those. If false, read none."""
    lora_rank: int = between(0, 0, 4096)
    """Above 0, only adapters of this rank and the new layers are trained."""
    attention: Backend = "auto"
    """The kernel. `auto` is xformers where it works and is no slower, and otherwise torch's SDPA."""
    ray_frequencies: tuple[float, ...] = between((), 0)
    """The camera layers also see sines and cosines of each ray at these frequencies."""
    camera_attention: Literal["none", "bearing", "prope"] = "none"
    """How cameras enter self-attention itself, beside the rotary positions. With `cameras=none` they do not."""
    prediction: Literal["velocity", "clean"] = "velocity"
    """What the last layer gives; a pretrained base gives a velocity. `denoise` returns a velocity either way."""

    def __attrs_post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise MemopsError(f"a width of {self.width} does not split into {self.heads} heads of even width")
        weights = self.layers * self.width * (8 * self.width + 2 * self.ffn_width)  # two attentions and a feed-forward
        if weights > MAX_WEIGHTS:
            raise MemopsError(
                f"{self.layers} layers of width {self.width} have {weights / 1e9:.0f} billion weights, over the limit "
                f"of {MAX_WEIGHTS / 1e9:.0f} billion. Wan2.1's largest model has 14."
            )


class ActionEmbedding(nn.Module):
    """The sum of the pressed keys' embeddings, through an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.atom_embedding = nn.Embedding(8, width)
        self.proj = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, actions: Tensor) -> Tensor:
        """[B, L, 4] codes as [B, L, d]."""
        pressed = torch.stack([actions == 1, actions == 2], -1).flatten(-2)
        weight = self.atom_embedding.weight
        with without_autocast(weight):  # it is added to the timestep's embedding, and keeps that precision
            return self.proj(upload(pressed, weight.device, weight.dtype) @ weight)


class CameraLayer(CameraLinear):
    """Also takes features that `expanded` gave, so that a backbone's layers compute their sines and cosines once."""

    def expanded(self, features: Tensor) -> Tensor:
        return self._with_waves(features.float())

    def _with_waves(self, features: Tensor) -> Tensor:
        return features if features.shape[-1] == self.in_features else super()._with_waves(features)


def camera_features(config: WanConfig, cameras: Cameras, origin: Cameras, points: Tensor) -> Tensor:
    """[B, T, P, 12] for rays through image `points` [..., P, 2], or [B, T, 1, 12] for poses."""
    if config.cameras == "rays":
        return ray_features(cameras, origin, points)
    features = unreal_pose_features if config.pose_axes == "unreal" else pose_features
    return features(cameras, origin)[:, :, None]


def _origin(config: WanConfig, chunk: Chunk) -> Cameras:
    assert chunk.cameras is not None
    origin = chunk.first if config.origin == "first" else chunk.newest
    return origin or chunk.cameras.take([0])


def _memory_cameras(config: WanConfig, tokens: Tokens, chunk: Chunk) -> Cameras | None:
    """A camera for each of the memory's tokens, if they have any."""
    if config.memory_cameras == "own" or chunk.cameras is None:
        is_partial = tokens.has_camera is not None
        return None if is_partial and not config.partial_cameras else tokens.cameras
    times = tokens.positions[..., 0].cpu().long()
    return chunk.cameras.take(times % len(chunk.cameras))


def _has_camera(config: WanConfig, tokens: Tokens) -> Tensor:
    """Mark the tokens [B, N] whose entry in `_memory_cameras` is a true camera, and no stand-in."""
    if config.memory_cameras == "own" and tokens.has_camera is not None:
        return tokens.has_camera
    return torch.ones(tokens.values.shape[:2], dtype=torch.bool, device="cpu")


def token_projections(config: WanConfig, grid: tuple[int, int], tokens: Tokens | None, chunk: Chunk) -> Tensor:
    """PRoPE's matrices [B, N + L·h·w, 4, 4] of the memory's tokens, then the targets'. No camera is the identity."""
    assert chunk.cameras is not None
    origin = _origin(config, chunk)
    targets = projections(chunk.cameras, origin).repeat_interleave(grid[0] * grid[1], 1)
    if tokens is None:
        return targets
    cameras = _memory_cameras(config, tokens, chunk)
    memory = torch.diag_embed(targets.new_ones(len(targets), len(tokens), 4))
    if cameras is not None:
        memory = projections(cameras, origin).where(_has_camera(config, tokens)[..., None, None], memory)
    return torch.cat([memory, targets], 1)


def token_cameras(config: WanConfig, grid: tuple[int, int], tokens: Tokens | None, chunk: Chunk) -> Tensor | None:
    """Features [B, N + L·h·w, 12] of the memory's tokens, then the targets'. Zero stands for no camera."""
    if config.cameras == "none" or chunk.cameras is None:
        return None
    origin = _origin(config, chunk)
    targets = camera_features(config, chunk.cameras, origin, cell_centres(*grid))
    targets = targets.expand(-1, -1, grid[0] * grid[1], -1).flatten(1, 2)
    if tokens is None:
        return targets
    positions, cameras = tokens.positions.cpu(), _memory_cameras(config, tokens, chunk)
    if cameras is None:
        return torch.cat([targets.new_zeros(*positions.shape[:2], CAMERA_FEATURES), targets], 1)
    cells = positions[..., 1:].double() + 0.5
    points = (cells / positions.new_tensor(grid)).flip(-1)  # (row, column) as (u, v)
    memory = camera_features(config, cameras, origin, points[:, :, None])[:, :, 0]
    return torch.cat([memory * _has_camera(config, tokens)[..., None], targets], 1)
