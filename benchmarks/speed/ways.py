"""One piece of work, done by us, by stock diffusers and in the GIM-World release's way.

All have the same random weights, and compute the same function: the memory's tokens are the patches of some frames,
and the camera and action layers are zero. So stock diffusers, given those frames before the targets, must agree.
Each function here builds its own model, so that a peak of memory is that way's alone.
"""

from collections.abc import Callable
from typing import Any, Literal

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memops import Chunk, Tokens, WorldModel, create_policy
from memops.causal.model import CausalConfig, CausalModel
from memops.causal.rollout import CausalRollout
from memops.config import Choice
from memops.model import ModelConfig
from memops.nn.attention import Backend, attend
from memops.nn.flow import TIMESTEPS
from memops.registry import configure, create

from ..training import acceleration, optimisers
from ..training.config import TrainConfig
from . import baseline
from .workloads import Size, Workload, backbone_settings, walk

Way = Literal["ours", "stock", "release"]
_CHANNELS, _VAE_STRIDE, _PATCH, _TEXT_TOKENS = 16, 8, 2, 512
_BLOCK, _PAST, _CAUSAL_STEPS = 3, 9, 4
"""LongLive's block and window, in latents, and its denoising steps."""
_LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]


@attrs.frozen
class Job:
    """The call to time. Its result must agree with the other ways', unless a `witness` is given in its place."""

    call: Callable[[], Tensor]
    witness: Tensor | None = None


@attrs.frozen
class Bench:
    """Makes the jobs of one size. Training uses LoRA if `lora_rank` is above 0."""

    size: Size
    device: torch.device
    lora_rank: int = 0

    @property
    def tokens(self) -> int:
        """Of the memory and the targets together."""
        _, height, width = self._latent_shape
        return 2 * self.size.frames * height * width // _PATCH**2

    @property
    def _latent_shape(self) -> tuple[int, int, int]:
        return _CHANNELS, self.size.pixels[0] // _VAE_STRIDE, self.size.pixels[1] // _VAE_STRIDE

    @property
    def _half(self) -> torch.dtype:
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    def _random(self, *shape: int, seed: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def _latents(self, count: int, seed: int) -> Tensor:
        return self._random(1, count, *self._latent_shape, seed=seed)

    def _text(self) -> Tensor:
        return self._random(1, _TEXT_TOKENS, self.size.text_width, seed=0)

    def _stock(self) -> Any:
        from diffusers import WanTransformer3DModel

        own = backbone_settings(self.size)
        torch.manual_seed(0)
        with self.device:
            return WanTransformer3DModel(
                num_attention_heads=own["heads"],
                attention_head_dim=own["width"] // own["heads"],
                text_dim=own["text_width"],
                ffn_dim=own["ffn_width"],
                num_layers=own["layers"],
            )

    def _stock_for_inference(self, compiled: bool) -> Any:
        """Give it the types that `from_pretrained` would."""
        stock = self._stock().eval()
        kept = set(stock._keep_in_fp32_modules)
        weights = {name: weight for name, weight in stock.state_dict().items() if kept.isdisjoint(name.split("."))}
        halves = {name: weight.to(self._half) for name, weight in weights.items()}
        stock.load_state_dict(halves, strict=False, assign=True)
        return _compiled(stock) if compiled else stock

    def _ours(self, lora_rank: int = 0) -> WorldModel:
        settings = backbone_settings(self.size) | {"lora_rank": lora_rank}
        config = ModelConfig(
            backbone=Choice("wan", settings),
            codec=Choice("wan"),
            memory=Choice("recent"),
            size=self.size.pixels,
            memory_frames=self.size.frames,
        )
        kind, options = configure("backbone", "wan", settings)
        wan = kind(options, latent_shape=self._latent_shape, base="", stock=self._stock()).to(self.device)
        return WorldModel(config, create("codec", "wan", {}, size=config.size), wan)

    def _denoiser(self, way: Way, model: Any, reuse: bool) -> Callable[[Tensor], Tensor]:
        """Give the function from noisy targets to their velocity. With `reuse`, ours prepares only once."""
        frames, text = self.size.frames, self._text()
        past, timestep = self._latents(frames, seed=1), torch.tensor([500.0], device=self.device)
        if way == "stock":
            return lambda noisy: _stock_velocity(model, torch.cat([past, noisy], 1), timestep, text)[:, frames:]

        wan, cameras, actions = model.backbone, walk(frames), torch.ones(1, frames, 4, dtype=torch.long)
        origin = cameras.take([0])
        with torch.no_grad():
            tokens = Tokens.from_grid(wan.patches(past))
        if way == "release":
            poses = wan.cameras(cameras, origin).flatten(2).to(self.device)
            return lambda noisy: baseline.velocity(wan, tokens.values, noisy, timestep, poses, actions, text)

        chunk = Chunk(cameras, actions, origin, origin, start=frames)
        once = wan.prepare(tokens, text, chunk) if reuse else None
        return lambda noisy: wan.denoise(once or wan.prepare(tokens, text, chunk), noisy, timestep)

    def denoising_step(self, way: Way, compiled: bool) -> Job:
        model = self._stock_for_inference(compiled) if way == "stock" else self._ours()
        ours = acceleration.inference(model, self.device, bfloat16=True, compiled=compiled)
        with ours if way == "ours" else torch.no_grad():
            denoise, noisy = self._denoiser(way, model, reuse=True), self._latents(self.size.frames, seed=2)

        def step() -> Tensor:
            with acceleration.autocast(self.device, bfloat16=way == "ours"), torch.no_grad():
                return denoise(noisy)

        return Job(step)

    def training_step(self, way: Way, compiled: bool) -> Job:
        """Run the denoiser forward and backward, recomputing its blocks, and then AdamW. Give the input's gradient."""
        config = TrainConfig(learning_rate=0.0, compile=compiled)
        model = self._stock_for_training(compiled) if way == "stock" else self._ours(self.lora_rank)
        if way == "ours":
            acceleration.ready_for_training(model, config, self.device)
        denoise = self._denoiser(way, model.train(), reuse=False)
        (optimiser,) = optimisers.build(model, config)
        noisy, wanted = self._latents(self.size.frames, seed=2), self._latents(self.size.frames, seed=3)

        def step() -> Tensor:
            inputs = noisy.clone().requires_grad_()
            with acceleration.autocast(self.device, bfloat16=way != "release"):
                velocity = denoise(inputs)
            F.mse_loss(velocity.float(), wanted).backward()
            optimiser.step()
            optimiser.zero_grad()
            assert inputs.grad is not None
            return inputs.grad

        return Job(step)

    def _stock_for_training(self, compiled: bool) -> Any:
        stock = self._stock()
        if self.lora_rank:
            from peft import LoraConfig

            stock.add_adapter(LoraConfig(r=self.lora_rank, lora_alpha=self.lora_rank, target_modules=_LORA_TARGETS))
        stock.enable_gradient_checkpointing()
        return _compiled(stock) if compiled else stock

    @torch.no_grad()
    def causal_block(self, way: Way, compiled: bool) -> Job:
        """Generate a block after a full window. The witness is the first block's first velocity.

        diffusers has no cache for Wan, so its way is to run the whole window at each step.
        """
        noise, text = self._latents(_BLOCK, seed=2), self._text()
        if way == "stock":
            stock, window = self._stock_for_inference(compiled=False), self._latents(_PAST + _BLOCK, seed=1)
            timestep = torch.tensor([float(TIMESTEPS)], device=self.device)
            witness = _stock_velocity(stock, noise, timestep, text)
            stock = _compiled(stock) if compiled else stock  # only now, so that there is one shape to compile

            @torch.no_grad()
            def recompute_window() -> Tensor:
                return torch.cat([_stock_velocity(stock, window, timestep, text) for _ in range(_CAUSAL_STEPS)])

            return Job(recompute_window, witness)

        config = CausalConfig(backbone=backbone_settings(self.size), codec=Choice("wan"), size=self.size.pixels)
        with torch.device("meta"):
            model = CausalModel(config)
        model.backbone.load_state_dict(self._stock().state_dict(), assign=True)
        with acceleration.inference(model, self.device, bfloat16=True, compiled=compiled):  # type: ignore[arg-type]
            rollout = CausalRollout(model, create_policy("window", budget=_PAST), text=text)
            rollout.step(noise=noise.expand(_CAUSAL_STEPS, *noise.shape))
            witness = noise - rollout.estimates[0]
            rollout.observe(self._latents(_PAST, seed=1))

        def step() -> Tensor:
            with acceleration.autocast(self.device, bfloat16=True):
                return rollout.step()

        return Job(step, witness)

    def encoder(self, way: Way, compiled: bool) -> Job:
        """Read GIM's memory from a full history."""
        torch.manual_seed(0)
        work = Workload(attrs.evolve(self.size, layers=1), str(self.device))

        @torch.no_grad()
        def read() -> Tensor:
            with acceleration.autocast(self.device, bfloat16=way == "ours"):
                return work.encoder() if way == "ours" else work.baseline_encoder()

        return Job(read)

    def attention(self, backend: Backend) -> Job:
        """Run one layer's self-attention."""
        heads = backbone_settings(self.size)["heads"]
        q, k, v = self._random(3, 1, self.tokens, heads, self.size.width // heads, seed=0).to(self._half)
        return Job(lambda: attend(q, k, v, backend))


def _compiled(stock: nn.Module) -> nn.Module:
    """Compile each block, as diffusers' `compile_repeated_blocks` does."""
    for block in stock.get_submodule("blocks").children():
        block.compile()
    return stock


def _stock_velocity(stock: Any, latents: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
    dtype = stock.patch_embedding.weight.dtype
    return stock(latents.transpose(1, 2).to(dtype), timestep, text.to(dtype)).sample.transpose(1, 2)
