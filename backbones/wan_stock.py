"""Our Wan backbone, run on the layers of a user's `WanTransformer3DModel` as they are at each call."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memops import MemopsError
from memops.config import structure
from memops.interfaces import LatentShape

from . import wan_pipeline
from .wan import Wan
from .wan_conditions import WanConfig

_HALF_TYPES = (torch.bfloat16, torch.float16)


def check_plain(transformer: Any, leftover_of: type) -> None:
    """Refuse a model that does more than diffusers' own `forward`, which would be silently skipped."""
    stock_class = wan_pipeline.diffusers_class("WanTransformer3DModel")
    kind = type(transformer).__name__
    if not isinstance(transformer, stock_class):
        raise MemopsError(f"attach takes a WanTransformer3DModel, such as pipe.transformer, not a {kind}")
    if type(transformer).forward is not stock_class.forward:
        raise MemopsError(f"{kind} has a forward of its own, which a memory would replace. Use create_operator in it.")
    # What a detached memory leaves under another's wrapper only passes calls through.
    forward = transformer.forward
    is_leftover = isinstance(getattr(forward, "__self__", None), leftover_of)
    if getattr(forward, "__func__", None) is not stock_class.forward and not is_leftover:
        raise MemopsError(
            "this model's forward is already wrapped, as offloading and accelerate's prepare do. Attach before those."
        )


def _members(module: nn.Module) -> dict[str, nn.Module | nn.Parameter]:
    return dict(module.named_children()) | dict(module.named_parameters(recurse=False))


class Borrowed:
    """`backbone` shares every layer of `transformer`, and has `new_layers` of its own."""

    def __init__(self, transformer: Any, settings: Mapping[str, Any], latent_shape: LatentShape) -> None:
        config = structure(settings, WanConfig, "backbone")
        if config.lora_rank:
            raise MemopsError("lora_rank would change your model for good. Use its own add_adapter instead.")
        config = wan_pipeline.with_sizes_of(transformer, config, latent_shape[0], where="the transformer")
        self.transformer = transformer
        # With a base, even an unnamed one, the new layers start at zero.
        self.backbone = Wan(config, latent_shape=latent_shape, base="", stock=transformer)

        self.new_layers = nn.ModuleDict()
        self._shared: list[tuple[nn.Module, nn.Module, str]] = []
        self._sort_members(self.backbone, transformer, prefix="")
        for number, (ours, theirs) in enumerate(zip(self.backbone.blocks, transformer.blocks)):
            self._sort_members(ours, theirs, prefix=f"block{number}_")
        for block in self.backbone.repeated_blocks():
            self.recompute_when_asked(block)

    def _sort_members(self, ours: nn.Module, theirs: nn.Module, prefix: str) -> None:
        for name, member in _members(ours).items():
            if member is getattr(theirs, name, None):
                self._shared.append((ours, theirs, name))
            elif member is not self.backbone.blocks:
                self.new_layers[prefix + name] = member  # type: ignore[assignment]

    def recompute_when_asked(self, block: nn.Module) -> None:
        """Let the model's `enable_gradient_checkpointing` govern one of our blocks."""
        block.forward = functools.partial(self._run_block, block.forward)

    def _run_block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.transformer.gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    @contextmanager
    def running(self, lora_scale: float = 1.0) -> Iterator[None]:
        """Ready `backbone` for one call, with the model's present layers, mode and precision."""
        from diffusers.utils import scale_lora_layers, unscale_lora_layers

        for ours, theirs, name in self._shared:  # loading an adapter or weights can replace a layer
            setattr(ours, name, getattr(theirs, name))
        self.backbone.training = self.transformer.training

        weight = self.transformer.patch_embedding.weight
        with ExitStack() as stack:
            # diffusers keeps some layers of a half-precision model in float32, and so are ours.
            if weight.dtype in _HALF_TYPES:
                stack.enter_context(torch.autocast(weight.device.type, weight.dtype))
            if lora_scale != 1:
                scale_lora_layers(self.transformer, lora_scale)
                stack.callback(unscale_lora_layers, self.transformer, lora_scale)
            yield
