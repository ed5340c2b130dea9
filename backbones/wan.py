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
from memops.attention import rotary
from memops.geometry import cell_centres
from memops.interfaces import LatentShape
from memops.layers import CameraLinear
from memops.storage import load_strictly
from memops.values import grid_positions

from . import wan_pipeline
from .wan_block import Block, KeysValues, modulate
from .wan_conditions import ActionEmbedding, WanConfig, camera_features, token_cameras

_NEW_LAYERS = ("camera_proj", "ray_embedding", "action_embedding", "lora_")


@attrs.frozen(eq=False)
class Prepared:
    """A chunk's constants. `tokens` is the memory if it is to be denoised with the targets."""

    tokens: Tensor | None
    positions: Tensor | None
    chunk: Chunk
    cameras: Tensor | None
    actions: Tensor | None
    text: Sequence[Tensor | KeysValues | None]
    memory: Sequence[KeysValues | None]
    tables: dict[int, Tensor] = attrs.field(factory=dict)


class Wan(Backbone):
    """Wan2.1, at any size. Its layers are diffusers' own, under diffusers' names."""

    Config = WanConfig

    def __init__(
        self, config: WanConfig, *, latent_shape: LatentShape, base: str | None = None, stock: Any = None
    ) -> None:
        super().__init__(config, latent_shape=latent_shape, base=base)
        if latent_shape[1] % config.patch or latent_shape[2] % config.patch:
            raise MemopsError(f"latents of {latent_shape[1:]} do not split into patches of {config.patch}")
        self.width, self.grid = (config.width, (latent_shape[1] // config.patch, latent_shape[2] // config.patch))
        stock = stock or wan_pipeline.build_transformer(config, latent_shape[0])
        self.patch_embedding, self.condition_embedder = stock.patch_embedding, stock.condition_embedder
        self.proj_out, self.scale_shift_table = stock.proj_out, stock.scale_shift_table
        if not config.text_width:
            del self.condition_embedder.text_embedder
        self.blocks = nn.ModuleList(
            Block(block, cameras=config.cameras != "none", text=config.text_width > 0, attention=config.attention)
            for block in stock.blocks
        )
        self.action_embedding = ActionEmbedding(config.width)
        # Rays also enter with the patches, so that the first attention can already match tokens by them.
        self.ray_embedding = CameraLinear(config.width) if config.cameras == "rays" else None
        if base is not None:  # the new layers start silent, and leave the pretrained output as it was
            for name, parameter in self.named_parameters():
                if any(part in name for part in ("camera_proj", "ray_embedding", "action_embedding.proj.3")):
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
        whole = not self.config.lora_rank
        return {k: v for k, v in self.state_dict().items() if whole or any(part in k for part in _NEW_LAYERS)}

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
        """[B, 1, d]. The sinusoids are taken in float32, where close timesteps still differ."""
        waves = self.condition_embedder.timesteps_proj(timestep.to(self.scale_shift_table.device, torch.float32))
        return self.condition_embedder.time_embedder(waves.to(self.scale_shift_table.dtype))[:, None]

    def _modulation(self, e: Tensor) -> Tensor:
        return self.condition_embedder.time_proj(F.silu(e)).unflatten(-1, (6, -1))

    def _table(self, positions: Tensor) -> Tensor:
        return rotary(positions, self.width // self.config.heads).to(self.scale_shift_table.device)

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
        cameras = None if cameras is None else cameras.to(weight.device)
        actions = None if chunk.actions is None else self.action_embedding(chunk.actions)
        texts = self._texts(text, 1 if chunk.cameras is None else len(chunk.cameras.c2w))
        memory: list[KeysValues | None] = [None] * len(self.blocks)
        if tokens is None:
            return Prepared(None, None, chunk, cameras, actions, texts, memory)
        x, positions = tokens.values.to(weight), tokens.positions.cpu()
        if self.config.memory_attention == "joint":
            return Prepared(x, positions, chunk, cameras, actions, texts, memory)

        # Clean memory tokens that do not see the targets have the same keys at every step.
        own, cameras = (None, None) if cameras is None else (cameras[:, None, : len(tokens)], cameras[:, len(tokens) :])
        x = self._with_rays(x[:, None], own)
        modulation, table = self._modulation(self._time(torch.zeros(len(x)))), self._table(positions)
        for i, block in enumerate(self.blocks):
            x, memory[i] = block(x, modulation, table, own, texts[i], None, int(i == len(self.blocks) - 1))
        return Prepared(None, None, chunk, cameras, actions, texts, memory)

    def _with_rays(self, x: Tensor, cameras: Tensor | None) -> Tensor:
        return x if self.ray_embedding is None or cameras is None else x + self.ray_embedding(cameras)

    def denoise(self, prepared: Prepared, noisy: Tensor, timestep: Tensor, taps: list[Tensor] | None = None) -> Tensor:
        x = self.patches(noisy)
        batch, frames, rows, columns, width = x.shape
        if frames not in prepared.tables:
            positions = grid_positions(frames, rows, columns, prepared.chunk.start).expand(batch, -1, -1)
            if prepared.positions is not None:
                positions = torch.cat([prepared.positions, positions], 1)
            prepared.tables[frames] = self._table(positions)

        # Memory tokens get the timestep alone, and each target frame its action too. Tokens are laid out in
        # the largest equal groups that never mix two of those, so modulation is per group, not per token.
        tau = self._time(timestep)
        e = tau.expand(-1, frames, -1) if prepared.actions is None else tau + prepared.actions
        count = 0 if prepared.tokens is None else prepared.tokens.shape[1]
        size = math.gcd(count, rows * columns)
        skip = count // size
        which = torch.arange(1, frames + 1, device=x.device).repeat_interleave(rows * columns // size)
        modulation = self._modulation(torch.cat([tau, e], 1))[:, F.pad(which, (skip, 0))]
        x = x.flatten(1, 3) if prepared.tokens is None else torch.cat([prepared.tokens, x.flatten(1, 3)], 1)
        cameras = None if prepared.cameras is None else prepared.cameras.unflatten(1, (-1, size))
        x = self._with_rays(x.unflatten(1, (-1, size)), cameras)

        for block, text, memory in zip(self.blocks, prepared.text, prepared.memory):
            last = block is self.blocks[-1]  # nothing reads the memory's rows after it
            x, _ = block(x, modulation, prepared.tables[frames], cameras, text, memory, skip if last else 0)
            if taps is not None:
                taps.append(x[:, -len(which) :].reshape(batch, frames, rows, columns, width))

        shift, scale = (self.scale_shift_table + e[:, :, None].float()).split(1, 2)
        x = self.proj_out(modulate(x.reshape(batch, frames, -1, width), shift, scale, self.config.eps))
        return rearrange(x, "b t (h w) (p q c) -> b t c (h p) (w q)", h=rows, p=self.config.patch, q=self.config.patch)
