"""diffusers' Wan2.1 transformer, with memory tokens, cameras and actions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from typing_extensions import Self

from memops import Backbone, Cameras, Chunk, MemopsError, Tokens
from memops.files.storage import load_strictly
from memops.geometry import cell_centres
from memops.interfaces import LatentShape
from memops.nn.attention import RMSNorm, attend
from memops.nn.flow import TIMESTEPS
from memops.nn.layers import BEARING, without_autocast
from memops.nn.transfer import upload
from memops.values import grid_positions

from . import wan_pipeline, wan_positions
from .wan_block import KeysValues, Rows, SelfAttention, Text, Visit, modulate, run_block, steer, text_keys
from .wan_conditions import ActionEmbedding, CameraLayer, WanConfig, camera_features, token_cameras, token_projections
from .wan_groups import Groups
from .wan_positions import Attention, Positions

_NEW_LAYERS = ("camera_proj", "ray_embedding", "action_embedding", "lora_")
_NEW_OUTPUTS = ("camera_proj", "ray_embedding", "action_embedding.proj.3")


@attrs.frozen(eq=False)
class Layout:
    """Where the memory's N tokens and the targets' are. It depends on no weight."""

    places: Tensor | None
    """The memory's (time, row, column) [B, N, 3], on the host."""
    start: int
    """The time of the first target."""
    cameras: Tensor | None
    """Features [B, N + L·h·w, 12] of the memory, then the targets."""
    projections: Tensor | None
    """PRoPE's matrices [B, N + L·h·w, 4, 4] of the same, on the host."""
    positions: dict[int, Positions] = attrs.field(factory=dict, init=False)
    """Made at the first step, by the number of target frames."""


@attrs.frozen(eq=False)
class Prepared:
    """What stays the same over a chunk's denoising steps."""

    tokens: Tensor | None
    """The memory [B, N, d], if it is to be denoised with the targets."""
    layout: Layout
    actions: Tensor | None
    """Their embedding [B, L, d]."""
    texts: Sequence[Text]
    memory: Sequence[KeysValues | None]
    """Each block's keys and values of the memory, if it is cached."""


class Wan(Backbone):
    """Wan2.1, at any size. Its layers are diffusers' own, under diffusers' names.

    It takes them from `stock`, a `WanTransformer3DModel`, which cannot be called afterwards.
    """

    Config = WanConfig

    def __init__(
        self, config: WanConfig, *, latent_shape: LatentShape, base: str | None = None, stock: Any = None
    ) -> None:
        super().__init__(config, latent_shape=latent_shape, base=base)
        if latent_shape[1] % config.patch or latent_shape[2] % config.patch:
            raise MemopsError(f"latents of {latent_shape[1:]} do not split into patches of {config.patch}")
        self.width = config.width
        self.grid = (latent_shape[1] // config.patch, latent_shape[2] // config.patch)
        self._adopt(stock or wan_pipeline.build_transformer(config, latent_shape[0]))
        self.action_embedding = ActionEmbedding(config.width)
        # Rays also enter with the patches, so that the first attention can already match tokens by them.
        self.ray_embedding = self._new_camera_layer() if config.cameras == "rays" else None
        if base is not None:  # new layers start at zero, so the pretrained output is unchanged
            for name, parameter in self.named_parameters():
                if any(part in name for part in _NEW_OUTPUTS):
                    nn.init.zeros_(parameter)
        if config.lora_rank:
            wan_pipeline.add_lora(self.blocks, config.lora_rank)
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(any(part in name for part in _NEW_LAYERS))

    def _adopt(self, stock: Any) -> None:
        """Make the layers of `stock` ours, and give each block a camera layer."""
        self.patch_embedding, self.condition_embedder = stock.patch_embedding, stock.condition_embedder
        self.proj_out, self.scale_shift_table = stock.proj_out, stock.scale_shift_table
        self.blocks = stock.blocks
        if not self.config.text_width:
            del self.condition_embedder.text_embedder
        for block in self.blocks:
            if not self.config.text_width:
                del block.attn2, block.norm2
            for attn in (layer for layer in block.children() if hasattr(layer, "norm_q")):
                attn.norm_q, attn.norm_k = RMSNorm.adopt(attn.norm_q), RMSNorm.adopt(attn.norm_k)
            block.camera_proj = self._new_camera_layer()
            steer(block)

    def _new_camera_layer(self) -> CameraLayer | None:
        if self.config.cameras == "none":
            return None
        return CameraLayer(self.width, frequencies=self.config.ray_frequencies)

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

    def self_attention_layers(self) -> Sequence[nn.Module]:
        return [block.attn1 for block in self.blocks]

    def encode_text(self, captions: Sequence[str]) -> list[Tensor] | None:
        if not self.config.text_width:
            return None
        return wan_pipeline.encode_text(self.base, captions, self.config, self.device)

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self.scale_shift_table.device

    def patches(self, latents: Tensor) -> Tensor:
        # The convolution's stride is its kernel, so it is a matrix product, which is far faster.
        weight, p = self.patch_embedding.weight, self.config.patch
        latents = upload(latents, weight.device, weight.dtype)
        cells = rearrange(latents, "b t c (h p) (w q) -> b t h w (c p q)", p=p, q=p)
        return F.linear(cells, weight.flatten(1), self.patch_embedding.bias)

    def cameras(self, cameras: Cameras, origin: Cameras) -> Tensor:
        features = camera_features(self.config, cameras, origin, cell_centres(*self.grid))
        return features.unflatten(2, self.grid if self.config.cameras == "rays" else (1, 1))

    def positions(self, places: Tensor, cameras: Tensor | None = None, projections: Tensor | None = None) -> Positions:
        """Encode (time, row, column) `places` [B, N, 3] for self-attention, with cameras if the config says so."""
        head_width = self.width // self.config.heads
        if projections is not None:
            return wan_positions.by_projection(places, projections, head_width, self.device)
        if cameras is not None and self.config.camera_attention == "bearing":
            return wan_positions.by_bearing(places, cameras[..., BEARING], head_width, self.device)
        return wan_positions.by_grid(places, head_width, self.device)

    def texts(self, text: Tensor | None, batch: int) -> list[Text]:
        """Give what each block reads of a caption [B, T, text width]. In `eval`, that is its keys and values."""
        if not self.config.text_width:
            return [None] * len(self.blocks)
        if text is None:
            text = torch.zeros(batch, self.config.text_tokens, self.config.text_width, device=self.device)
        embedded = self.condition_embedder.text_embedder(self._as_input(text))
        if self._may_reuse_text_keys():
            return [text_keys(block.attn2, embedded) for block in self.blocks]
        return [embedded] * len(self.blocks)

    def _may_reuse_text_keys(self) -> bool:
        # In training there is one step a chunk, and a sharded block's weights exist only inside its call.
        return not self.training

    def _as_input(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.device, self.scale_shift_table.dtype)

    def lay_out(self, tokens: Tokens | None, chunk: Chunk) -> Layout:
        """Work out the places and cameras of the memory's tokens and of the targets."""
        tokens = tokens or None
        cameras = token_cameras(self.config, self.grid, tokens, chunk)
        projections = None
        if cameras is not None and self.config.camera_attention == "prope":
            projections = token_projections(self.config, self.grid, tokens, chunk)
        return Layout(
            places=None if tokens is None else tokens.positions.cpu(),
            start=chunk.start,
            cameras=None if cameras is None else upload(cameras, self.device),
            projections=projections,
        )

    def prepare(
        self, tokens: Tokens | None, text: Tensor | None, chunk: Chunk, layout: Layout | None = None
    ) -> Prepared:
        """See `Backbone`. A `layout` that `lay_out` gave for the same tokens and chunk is used again."""
        prepared = Prepared(
            tokens=self._as_input(tokens.values) if tokens else None,
            layout=layout or self.lay_out(tokens, chunk),
            actions=None if chunk.actions is None else self.action_embedding(chunk.actions),
            texts=self.texts(text, batch=1 if chunk.cameras is None else len(chunk.cameras.c2w)),
            memory=[None] * len(self.blocks),
        )
        return prepared if self.config.memory_attention == "joint" else self._with_cached_memory(prepared)

    def _with_cached_memory(self, prepared: Prepared) -> Prepared:
        """Run the memory alone: clean tokens that do not see the targets have the same keys at every step."""
        layout = prepared.layout
        if prepared.tokens is None or layout.places is None:
            return prepared
        batch, count = prepared.tokens.shape[:2]
        cameras, target_cameras = _split(layout.cameras, count)
        projections, target_projections = _split(layout.projections, count)
        positions = self.positions(layout.places, cameras, projections)
        recorders = [Attention(positions, self._kernel(), record=True) for _ in self.blocks]

        groups = Groups.of(memory_tokens=count, frame_tokens=self.grid[0] * self.grid[1])
        modulation = self._modulation(self._time(torch.zeros(batch, device=self.device)))
        rows = Rows(groups.cut(prepared.tokens), groups.spread(modulation))
        # Only the last block's keys and values are needed, so it updates as few rows as it can.
        unused = self._through_blocks(rows, recorders, prepared.texts, cameras, wanted=1)
        memory = [recorder.recorded for recorder in recorders]
        if unused.requires_grad and memory[-1] is not None:  # FSDP gathers a block for backward at its output alone
            memory[-1] = KeysValues(*(part + 0 * unused.sum().to(part) for part in memory[-1]))

        targets = Layout(None, layout.start, target_cameras, target_projections)
        return attrs.evolve(prepared, tokens=None, layout=targets, memory=memory)

    def denoise(self, prepared: Prepared, noisy: Tensor, timestep: Tensor, taps: list[Tensor] | None = None) -> Tensor:
        positions = self._positions_with_targets(prepared.layout, noisy)
        predict = functools.partial(
            self._predict,
            attention=[Attention(positions, self._kernel(), earlier=memory) for memory in prepared.memory],
            texts=prepared.texts,
            cameras=prepared.layout.cameras,
            actions=prepared.actions,
            memory=prepared.tokens,
            taps=taps,
        )
        return self._as_velocity(predict, noisy, timestep)

    def velocity(
        self,
        noisy: Tensor,
        timesteps: Tensor,
        *,
        attention: Sequence[SelfAttention],
        texts: Sequence[Text],
        cameras: Tensor | None = None,
        actions: Tensor | None = None,
    ) -> Tensor:
        """Give the velocity of `noisy` [B, L, C, H, W], of any size, with no memory tokens and the caller's attention.

        `timesteps` is [B], or [B, L]. `attention` and `texts` have an entry for each block. `cameras` has features
        [B, L·h·w, 12] on the device, and `actions` codes [B, L, 4].
        """
        if self.blocks[0]._compiled_call_impl is not None:  # a cache's state would be compiled anew for each layer
            attention = [torch.compiler.disable(function) for function in attention]
        embedded = None if actions is None else self.action_embedding(actions)
        predict = functools.partial(self._predict, attention=attention, texts=texts, cameras=cameras, actions=embedded)
        return self._as_velocity(predict, noisy, timesteps)

    def _positions_with_targets(self, layout: Layout, noisy: Tensor) -> Positions:
        batch, frames, _, height, width = noisy.shape
        if frames not in layout.positions:
            rows, columns = height // self.config.patch, width // self.config.patch
            places = grid_positions(frames, rows, columns, layout.start).expand(batch, -1, -1)
            if layout.places is not None:
                places = torch.cat([layout.places, places], 1)
            layout.positions[frames] = self.positions(places, layout.cameras, layout.projections)
        return layout.positions[frames]

    def _as_velocity(self, predict: Callable[[Tensor, Tensor], Tensor], noisy: Tensor, timesteps: Tensor) -> Tensor:
        timesteps = upload(timesteps, self.device, torch.float32)
        if self.config.prediction == "velocity":
            return predict(noisy, timesteps)
        sigma = (timesteps / TIMESTEPS).view(len(timesteps), -1, 1, 1, 1).to(noisy.device)
        # The best linear estimate of a latent of unit variance. Pure noise says nothing, and so enters as zero.
        estimate = noisy * (1 - sigma) / ((1 - sigma) ** 2 + sigma**2)
        clean = predict(estimate, timesteps)
        return (noisy - clean.float()) / sigma.clamp_min(1 / TIMESTEPS)

    def _predict(
        self,
        latents: Tensor,
        timesteps: Tensor,
        *,
        attention: Sequence[SelfAttention],
        texts: Sequence[Text],
        cameras: Tensor | None,
        actions: Tensor | None,
        memory: Tensor | None = None,
        taps: list[Tensor] | None = None,
    ) -> Tensor:
        """Give the transformer's output [B, L, C, H, W] for `latents`, which follow the `memory`'s tokens."""
        targets = self.patches(latents)
        _, frames, height, width, _ = targets.shape
        x = targets.flatten(1, 3) if memory is None else torch.cat([memory, targets.flatten(1, 3)], 1)
        groups = Groups.of(memory_tokens=0 if memory is None else memory.shape[1], frame_tokens=height * width)

        # Memory tokens get the timestep alone, and each target frame its action too.
        time = self._time(timesteps)
        conditions = time.expand(-1, frames, -1) if actions is None else time + actions
        modulation = self._modulation(torch.cat([time[:, :1], conditions], 1))

        outputs: list[Tensor] | None = None if taps is None else []
        rows = Rows(groups.cut(x), groups.spread(modulation))
        x = self._through_blocks(rows, attention, texts, cameras, wanted=frames * groups.of_a_frame, outputs=outputs)
        if taps is not None and outputs is not None:
            taps.extend(output.reshape(targets.shape) for output in outputs)

        shift, scale = (self.scale_shift_table + groups.spread_frames(conditions)[:, :, None].float()).split(1, 2)
        cells = self.proj_out(modulate(x, shift, scale, self.config.eps).flatten(0, 1))
        cells = cells.reshape(*targets.shape[:-1], -1)
        return rearrange(cells, "b t h w (p q c) -> b t c (h p) (w q)", p=self.config.patch, q=self.config.patch)

    def _through_blocks(
        self,
        rows: Rows,
        attention: Sequence[SelfAttention],
        texts: Sequence[Text],
        cameras: Tensor | None,
        *,
        wanted: int,
        outputs: list[Tensor] | None = None,
    ) -> Tensor:
        """Run every block, and return the last `wanted` groups. `outputs` gets them after each block."""
        x, modulation = rows
        kernel = self._kernel()
        if cameras is not None:
            cameras = cameras.unflatten(1, x.shape[1:3])
            if self.ray_embedding is not None:
                cameras = self.ray_embedding.expanded(cameras)
                x = x + self.ray_embedding(cameras)
        for layer, (block, attend_to_tokens, text) in enumerate(zip(self.blocks, attention, texts, strict=True)):
            passive = None
            if layer == len(texts) - 1 and wanted < x.shape[1] and self._may_skip_rows():
                passive = Rows(x[:, :-wanted], modulation[:, :-wanted])
                x, modulation = x[:, -wanted:], modulation[:, -wanted:]
                cameras = None if cameras is None else cameras[:, -wanted:]
            visit = Visit(
                block=block,
                batch=len(x),
                attention=attend_to_tokens,
                text=text,
                text_attention=kernel,
                cameras=cameras,
                camera_proj=self._camera_layer(layer, block),
                passive=passive,
            )
            x = self._run_block(Rows(x, modulation), visit)
            if outputs is not None:
                outputs.append(x[:, -wanted:])
        return x[:, -wanted:]

    def _may_skip_rows(self) -> bool:
        """Say whether the last block may leave out the rows that nothing reads after it."""
        return True

    def _camera_layer(self, layer: int, block: Any) -> nn.Module | None:
        return block.camera_proj

    def _run_block(self, rows: Rows, visit: Visit) -> Tensor:
        return run_block(rows, visit)

    def _kernel(self) -> SelfAttention:
        return functools.partial(attend, backend=self.config.attention)

    def _time(self, timesteps: Tensor) -> Tensor:
        """Embed [B] as [B, 1, d], or [B, L] as [B, L, d].

        As in Wan's own code, autocast is off, so that close timesteps still differ.
        """
        embedder = self.condition_embedder
        with without_autocast(timesteps):
            waves = embedder.timesteps_proj(timesteps.flatten())
            embedded = embedder.time_embedder(waves.to(self._input_type(embedder.time_embedder.linear_1)))
        return embedded.unflatten(0, (len(timesteps), -1))

    def _modulation(self, conditions: Tensor) -> Tensor:
        """Project [B, G, d] to the blocks' shifts, scales and gates [B, G, 6, d]."""
        layer = self.condition_embedder.time_proj
        with without_autocast(conditions):
            return layer(F.silu(conditions).to(self._input_type(layer))).unflatten(-1, (6, -1))

    def _input_type(self, layer: Any) -> torch.dtype:
        return layer.weight.dtype


def _split(tensor: Tensor | None, count: int) -> tuple[Tensor | None, Tensor | None]:
    """Give the rows of the first `count` tokens, and of the rest."""
    return (None, None) if tensor is None else (tensor[:, :count], tensor[:, count:])
