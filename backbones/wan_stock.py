"""Our Wan backbone, run on the layers of a user's `WanTransformer3DModel` as they are at each call."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from typing_extensions import Self

from memops import MemopsError
from memops.config import structure
from memops.interfaces import LatentShape
from memops.nn.transfer import upload

from . import wan_hooks, wan_pipeline
from .wan import Wan
from .wan_block import Rows, SelfAttention, Text, Visit, run_block, steered
from .wan_conditions import WanConfig
from .wan_positions import Attention, Positions

_HALF_TYPES = (torch.bfloat16, torch.float16)
_BORROWED = ("patch_embedding", "condition_embedder", "blocks", "scale_shift_table", "proj_out")
_ADAPTER_STATE = ("scaling", "active_adapters", "disable_adapters", "merged_adapters")


def check_plain(transformer: Any) -> None:
    """Refuse a model that does more than diffusers' own `forward`, which would be silently skipped."""
    stock_class = wan_pipeline.diffusers_class("WanTransformer3DModel")
    kind = type(transformer).__name__
    if not isinstance(transformer, stock_class):
        raise MemopsError(f"attach takes a WanTransformer3DModel or its pipeline, not a {kind}")
    if type(transformer).forward is not stock_class.forward:
        raise MemopsError(f"{kind} has a forward of its own, which a memory would replace. Use create_operator in it.")


@functools.cache
def _warn_of_processor(kind: type) -> None:
    if not kind.__module__.startswith("diffusers."):
        logging.getLogger("memops").warning(
            "while a memory is aimed, its attention runs in place of your %s. "
            "To choose a kernel, use the transformer's set_attention_backend.",
            kind.__name__,
        )


class BorrowedWan(Wan):
    """Calls the layers of `transformer`, hooks and all, and changes none. Its own weights are the `new_layers`."""

    transformer: Any

    @classmethod
    def of(cls, transformer: Any, settings: Mapping[str, Any], latent_shape: LatentShape) -> Self:
        config = structure(settings, WanConfig, "backbone")
        if config.lora_rank:
            raise MemopsError("lora_rank would change your model for good. Use its own add_adapter instead.")
        config = wan_pipeline.with_sizes_of(transformer, config, latent_shape[0], where="the transformer")
        # With a base, even an unnamed one, the new layers start at zero.
        return cls(config, latent_shape=latent_shape, base="", stock=transformer)

    def _adopt(self, stock: Any) -> None:
        vars(self)["transformer"] = stock  # not as a submodule
        self.camera_proj = nn.ModuleList(self._new_camera_layer() for _ in stock.blocks)  # type: ignore[misc]

    def __getattr__(self, name: str) -> Any:
        # Looked up at each use, since loading an adapter or offloading can replace a layer.
        return getattr(self.transformer, name) if name in _BORROWED else super().__getattr__(name)

    def new_layers(self) -> nn.ModuleDict:
        """Gather the camera and action layers, under the names that saved files have."""
        layers = {"action_embedding": self.action_embedding, "ray_embedding": self.ray_embedding}
        layers |= {f"block{number}_camera_proj": layer for number, layer in enumerate(self.camera_proj)}  # type: ignore[misc]
        return nn.ModuleDict({name: layer for name, layer in layers.items() if layer is not None})

    @property
    def device(self) -> torch.device:
        return self.action_embedding.atom_embedding.weight.device

    @contextmanager
    def running(self, lora_scale: float = 1.0) -> Iterator[None]:
        """Ready the layers for one call, in the model's present precision."""
        from diffusers.utils import scale_lora_layers, unscale_lora_layers

        kind: type = type(self._processor())
        _warn_of_processor(kind)
        dtype = self._input_type(self.patch_embedding)
        with ExitStack() as stack:
            # diffusers keeps some layers of a half-precision model in float32, and so are ours.
            if dtype in _HALF_TYPES:
                stack.enter_context(torch.autocast(self.device.type, dtype))
            if lora_scale != 1:
                scale_lora_layers(self.transformer, lora_scale)
                stack.callback(unscale_lora_layers, self.transformer, lora_scale)
            yield

    def recomputed_when_asked(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` as the model's `enable_gradient_checkpointing` says."""
        if self.transformer.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(function, *args, use_reentrant=False, **kwargs)
        return function(*args, **kwargs)

    def patches(self, latents: Tensor) -> Tensor:
        latents = upload(latents, self.device, self._input_type(self.patch_embedding))
        return rearrange(self.patch_embedding(latents.transpose(1, 2)), "b d t h w -> b t h w d")

    def patch_stamp(self) -> object:
        """Give a value that changes when the patch embedding is edited, or its adapters are switched or scaled."""
        layer = self.patch_embedding
        return wan_hooks.versions(layer), repr([getattr(layer, name, None) for name in _ADAPTER_STATE])

    def _input_type(self, layer: Any) -> torch.dtype:
        is_packed = layer.weight.dtype.itemsize == 1  # in float8, or quantised
        return self.transformer.dtype if is_packed else layer.weight.dtype

    def _may_reuse_text_keys(self) -> bool:
        return False  # each call brings its own text, and an offloaded block's weights exist only inside its call

    def _may_skip_rows(self) -> bool:
        return False  # step caches subtract one block's output from another's

    def _camera_layer(self, layer: int, block: Any) -> nn.Module | None:
        return self.camera_proj[layer]

    def _run_block(self, rows: Rows, visit: Visit) -> Tensor:
        if visit.cameras is not None and self._parallel_config() is not None:
            visit = attrs.evolve(visit, cameras=self._share(visit.cameras))
        return self.recomputed_when_asked(_run_steered, rows, visit)

    def _processor(self) -> Any:
        return self.blocks[0].attn1.processor

    def _kernel(self, parallel_config: Any = None) -> SelfAttention:
        """Give the kernel that `set_attention_backend` or `enable_parallelism` asked for, or else ours."""
        backend = getattr(self._processor(), "_attention_backend", None)
        if backend is None and parallel_config is None:
            return super()._kernel()
        return functools.partial(_diffusers_attention, backend=backend, parallel_config=parallel_config)

    # Under context parallelism, diffusers' hooks give each process its share of every group at the first block,
    # and gather the shares at `proj_out`. Cameras and positions must be shared out alike.

    def _parallel_config(self) -> Any:
        return getattr(self._processor(), "_parallel_config", None)

    def _share(self, grouped: Tensor) -> Tensor:
        """Take this process's share of [B, G, n, ...]."""
        mesh = self._parallel_config().context_parallel_config._flattened_mesh
        if grouped.shape[2] % mesh.size():
            raise MemopsError(
                f"context parallelism cannot share groups of {grouped.shape[2]} tokens among {mesh.size()} processes. "
                "Their number must divide both a frame's tokens and the memory's."
            )
        return grouped.chunk(mesh.size(), 2)[mesh.get_local_rank()]

    def _through_blocks(
        self, rows: Rows, attention: Sequence[Any], texts: Sequence[Text], cameras: Tensor | None, **options: Any
    ) -> Tensor:
        if (parallel_config := self._parallel_config()) is not None:
            if self.config.memory_attention != "joint":
                raise MemopsError("context parallelism needs memory_attention=joint")
            groups = rows.tokens.shape[1:3]
            parts = (part for part in attention[0].positions if part is not None)
            shared = Positions(*(self._share(part.unflatten(1, groups)).flatten(1, 2) for part in parts))
            attention = [Attention(shared, self._kernel(parallel_config))] * len(attention)
        return super()._through_blocks(rows, attention, texts, cameras, **options)


def _run_steered(rows: Rows, visit: Visit) -> Tensor:
    with steered(visit.block):
        return run_block(rows, visit)


def _diffusers_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    given = {name: value for name, value in options.items() if value is not None}
    return dispatch_attention_fn(q.to(v.dtype), k.to(v.dtype), v, **given)
