"""diffusers' Wan2.1 transformer, with memory tokens, cameras and actions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from typing_extensions import Self

from memops import Backbone, Cameras, Chunk, MemopsError, Tokens
from memops.flow import TIMESTEPS
from memops.geometry import cell_centres
from memops.interfaces import LatentShape
from memops.layers import BEARING, CameraLinear, without_autocast
from memops.storage import load_strictly
from memops.values import grid_positions

from . import wan_pipeline, wan_positions
from .wan_block import Block, KeysValues, modulate
from .wan_conditions import ActionEmbedding, WanConfig, camera_features, token_cameras, token_projections
from .wan_positions import Positions

_NEW_LAYERS = ("camera_proj", "ray_embedding", "action_embedding", "lora_")
_NEW_OUTPUTS = ("camera_proj", "ray_embedding", "action_embedding.proj.3")


@attrs.frozen(eq=False)
class Prepared:
    """What stays the same over a chunk's denoising steps."""

    tokens: Tensor | None
    """The memory [B, N, d], if it is to be denoised with the targets."""
    places: Tensor | None
    """Its (time, row, column) [B, N, 3]."""
    start: int
    cameras: Tensor | None
    """Features [B, N + L·h·w, 12] of `tokens`, then the targets."""
    projections: Tensor | None
    """PRoPE's matrices [B, N + L·h·w, 4, 4] of the same."""
    actions: Tensor | None
    text: Sequence[Tensor | KeysValues | None]
    memory: Sequence[KeysValues | None]
    """Each block's keys and values of the memory, if it is cached."""
    positions: dict[int, Positions] = attrs.field(factory=dict)
    """Made at the first step, by the number of target frames."""


class Wan(Backbone):
    """Wan2.1, at any size. Its layers are diffusers' own, under diffusers' names."""

    Config = WanConfig

    def __init__(
        self, config: WanConfig, *, latent_shape: LatentShape, base: str | None = None, stock: Any = None
    ) -> None:
        super().__init__(config, latent_shape=latent_shape, base=base)
        if latent_shape[1] % config.patch or latent_shape[2] % config.patch:
            raise MemopsError(f"latents of {latent_shape[1:]} do not split into patches of {config.patch}")
        self.width = config.width
        self.grid = (latent_shape[1] // config.patch, latent_shape[2] // config.patch)
        stock = stock or wan_pipeline.build_transformer(config, latent_shape[0])
        self.patch_embedding, self.condition_embedder = stock.patch_embedding, stock.condition_embedder
        self.proj_out, self.scale_shift_table = stock.proj_out, stock.scale_shift_table
        if not config.text_width:
            del self.condition_embedder.text_embedder
        self.blocks = nn.ModuleList(Block(block, config) for block in stock.blocks)
        self.action_embedding = ActionEmbedding(config.width)
        # Rays also enter with the patches, so that the first attention can already match tokens by them.
        self.ray_embedding: CameraLinear | None = None
        if config.cameras == "rays":
            self.ray_embedding = CameraLinear(config.width, frequencies=config.ray_frequencies)
        if base is not None:  # new layers start at zero, so the pretrained output is unchanged
            for name, parameter in self.named_parameters():
                if any(part in name for part in _NEW_OUTPUTS):
                    nn.init.zeros_(parameter)
        if config.lora_rank:
            wan_pipeline.add_lora(self.blocks, config.lora_rank)
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(any(part in name for part in _NEW_LAYERS))

    @classmethod
    def initial(cls, config: WanConfig, *, latent_shape: LatentShape, base: str | None = None) -> Self:
        if base is None:
            if config.lora_rank:
                raise MemopsError("lora_rank adapts pretrained weights. Set base to a Wan2.1 pipeline.")
            return cls(config, latent_shape=latent_shape)
        stock, config = wan_pipeline.load_transformer(base, config, latent_shape[0])
        config = attrs.evolve(config, prediction="velocity")  # what its weights were trained to give
        return cls(config, latent_shape=latent_shape, base=base, stock=stock)

    @classmethod
    def restored(
        cls,
        config: WanConfig,
        weights: Mapping[str, Tensor],
        where: object,
        *,
        latent_shape: LatentShape,
        base: str | None,
    ) -> Self:
        if config.lora_rank:
            backbone = cls.initial(config, latent_shape=latent_shape, base=base)
            adapted = backbone.stored()
            weights = {**{k: v for k, v in backbone.state_dict().items() if k not in adapted}, **weights}
        else:
            with torch.device("meta"):
                backbone = cls(config, latent_shape=latent_shape, base=base)
        load_strictly(backbone, weights, where)
        return backbone

    def stored(self) -> dict[str, Tensor]:
        """Under LoRA: the adapters and every new layer."""
        weights = self.state_dict()
        if not self.config.lora_rank:
            return weights
        return {name: weight for name, weight in weights.items() if any(part in name for part in _NEW_LAYERS)}

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def encode_text(self, captions: Sequence[str]) -> list[Tensor] | None:
        if not self.config.text_width:
            return None
        return wan_pipeline.encode_text(self.base, captions, self.config, self.scale_shift_table.device)

    def patches(self, latents: Tensor) -> Tensor:
        # The convolution's stride is its kernel, so it is a matrix product, which is far faster.
        weight, p = self.patch_embedding.weight, self.config.patch
        cells = rearrange(latents.to(weight), "b t c (h p) (w q) -> b t h w (c p q)", p=p, q=p)
        return F.linear(cells, weight.flatten(1), self.patch_embedding.bias)

    def cameras(self, cameras: Cameras, origin: Cameras) -> Tensor:
        features = camera_features(self.config, cameras, origin, cell_centres(*self.grid))
        return features.unflatten(2, self.grid if self.config.cameras == "rays" else (1, 1))

    def _time(self, timestep: Tensor) -> Tensor:
        """[B, 1, d]. As in Wan's own code, autocast is off, so that close timesteps still differ."""
        embedder = self.condition_embedder
        weight = embedder.time_embedder.linear_1.weight
        with without_autocast(weight):
            waves = embedder.timesteps_proj(timestep.to(weight.device, torch.float32))
            return embedder.time_embedder(waves.to(weight.dtype))[:, None]

    def _modulation(self, conditions: Tensor) -> Tensor:
        """[B, G, d] as each block's shifts, scales and gates [B, G, 6, d]."""
        layer = self.condition_embedder.time_proj
        with without_autocast(layer.weight):
            return layer(F.silu(conditions).to(layer.weight.dtype)).unflatten(-1, (6, -1))

    def _positions(self, places: Tensor, cameras: Tensor | None, projections: Tensor | None) -> Positions:
        head_width, device = self.width // self.config.heads, self.scale_shift_table.device
        if projections is not None:
            return wan_positions.by_projection(places, projections, head_width, device)
        if cameras is not None and self.config.camera_attention == "bearing":
            return wan_positions.by_bearing(places, cameras[..., BEARING], head_width, device)
        return wan_positions.by_grid(places, head_width, device)

    def _texts(self, text: Tensor | None, batch: int) -> list[Tensor | KeysValues | None]:
        if not self.config.text_width:
            return [None] * len(self.blocks)
        if text is None:
            text = torch.zeros(batch, self.config.text_tokens, self.config.text_width)
        text = self.condition_embedder.text_embedder(text.to(self.scale_shift_table))
        # In training there is one step a chunk, and a sharded block's weights exist only inside its call.
        return [text if self.training else block.text_keys(text) for block in self.blocks]  # type: ignore[operator]

    def prepare(self, tokens: Tokens | None, text: Tensor | None, chunk: Chunk) -> Prepared:
        weight = self.scale_shift_table
        tokens = tokens or None
        cameras = token_cameras(self.config, self.grid, tokens, chunk)
        projections = None
        if cameras is not None:
            cameras = cameras.to(weight.device)
            if self.config.camera_attention == "prope":
                projections = token_projections(self.config, self.grid, tokens, chunk)
        prepared = Prepared(
            tokens=None if tokens is None else tokens.values.to(weight),
            places=None if tokens is None else tokens.positions.cpu(),
            start=chunk.start,
            cameras=cameras,
            projections=projections,
            actions=None if chunk.actions is None else self.action_embedding(chunk.actions),
            text=self._texts(text, batch=1 if chunk.cameras is None else len(chunk.cameras.c2w)),
            memory=[None] * len(self.blocks),
        )
        return prepared if self.config.memory_attention == "joint" else self._with_cached_memory(prepared)

    def _with_cached_memory(self, prepared: Prepared) -> Prepared:
        """Clean memory tokens that do not see the targets have the same keys at every step."""
        if prepared.tokens is None or prepared.places is None:
            return prepared
        batch, count = prepared.tokens.shape[:2]
        cameras, target_cameras = _split(prepared.cameras, count)
        projections, target_projections = _split(prepared.projections, count)
        positions = self._positions(prepared.places, cameras, projections)
        modulation = self._modulation(self._time(torch.zeros(batch)))
        grouped = None if cameras is None else cameras[:, None]
        x = self._with_rays(prepared.tokens[:, None], grouped)
        memory = []
        for block, text in zip(self.blocks, prepared.text):
            skip = 1 if block is self.blocks[-1] else 0  # only the last block's keys and values are needed
            x, own = block(x, modulation=modulation, positions=positions, cameras=grouped, text=text, skip=skip)
            memory.append(own)
        return attrs.evolve(
            prepared, tokens=None, places=None, cameras=target_cameras, projections=target_projections, memory=memory
        )

    def _with_rays(self, x: Tensor, cameras: Tensor | None) -> Tensor:
        return x if self.ray_embedding is None or cameras is None else x + self.ray_embedding(cameras)

    def denoise(self, prepared: Prepared, noisy: Tensor, timestep: Tensor, taps: list[Tensor] | None = None) -> Tensor:
        if self.config.prediction == "velocity":
            return self._predict(prepared, noisy, timestep, taps)
        sigma = (timestep.to(noisy.device, torch.float32) / TIMESTEPS).view(-1, 1, 1, 1, 1)
        # The best linear estimate of a latent of unit variance. Pure noise says nothing, and so enters as zero.
        estimate = noisy * (1 - sigma) / ((1 - sigma) ** 2 + sigma**2)
        clean = self._predict(prepared, estimate, timestep, taps)
        return (noisy - clean.float()) / sigma.clamp_min(1 / TIMESTEPS)

    def _predict(self, prepared: Prepared, latents: Tensor, timestep: Tensor, taps: list[Tensor] | None) -> Tensor:
        """The transformer's output [B, L, C, H, W] for the targets' `latents`."""
        x = self.patches(latents)
        batch, frames, rows, columns, width = x.shape
        if frames not in prepared.positions:
            places = grid_positions(frames, rows, columns, prepared.start).expand(batch, -1, -1)
            if prepared.places is not None:
                places = torch.cat([prepared.places, places], 1)
            prepared.positions[frames] = self._positions(places, prepared.cameras, prepared.projections)

        # Memory tokens get the timestep alone, and each target frame its action too. Tokens are laid out in
        # the largest equal groups that never mix two of those, so modulation is per group, not per token.
        time = self._time(timestep)
        conditions = time.expand(-1, frames, -1) if prepared.actions is None else time + prepared.actions
        memory_tokens = 0 if prepared.tokens is None else prepared.tokens.shape[1]
        group = math.gcd(memory_tokens, rows * columns)
        memory_groups = memory_tokens // group
        target_frames = torch.arange(frames, device=x.device).repeat_interleave(rows * columns // group)
        condition_of_group = F.pad(target_frames + 1, (memory_groups, 0))
        modulation = self._modulation(torch.cat([time, conditions], 1))[:, condition_of_group]

        x = x.flatten(1, 3)
        if prepared.tokens is not None:
            x = torch.cat([prepared.tokens, x], 1)
        cameras = None if prepared.cameras is None else prepared.cameras.unflatten(1, (-1, group))
        x = self._with_rays(x.unflatten(1, (-1, group)), cameras)
        for block, text, memory in zip(self.blocks, prepared.text, prepared.memory):
            x, _ = block(
                x,
                modulation=modulation,
                positions=prepared.positions[frames],
                cameras=cameras,
                text=text,
                memory=memory,
                skip=memory_groups if block is self.blocks[-1] else 0,  # nothing reads the memory's rows after it
            )
            if taps is not None:
                taps.append(x[:, -len(target_frames) :].reshape(batch, frames, rows, columns, width))

        shift, scale = (self.scale_shift_table + conditions[:, :, None].float()).split(1, 2)
        x = self.proj_out(modulate(x.reshape(batch, frames, -1, width), shift, scale, self.config.eps))
        return rearrange(x, "b t (h w) (p q c) -> b t c (h p) (w q)", h=rows, p=self.config.patch, q=self.config.patch)


def _split(tensor: Tensor | None, count: int) -> tuple[Tensor | None, Tensor | None]:
    """The rows of the first `count` tokens, and of the rest."""
    return (None, None) if tensor is None else (tensor[:, :count], tensor[:, count:])
