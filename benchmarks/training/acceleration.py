"""Precision, recomputation and compilation, applied from outside the model."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memops import Backbone, WorldModel

from .config import TrainConfig


def recompute_blocks(model: WorldModel) -> None:
    """Make the backward pass compute each block's activations again, instead of holding them."""
    for block in (*model.backbone.repeated_blocks(), *model.memory.repeated_blocks()):
        block.forward = functools.partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def autocast(device: torch.device, bfloat16: bool) -> AbstractContextManager[Any]:
    """Compute in bfloat16 on a CUDA GPU. Other devices stay in float32."""
    return torch.autocast("cuda", torch.bfloat16) if bfloat16 and device.type == "cuda" else nullcontext()


def _matrices(backbone: Backbone) -> list[nn.Linear]:
    """List the blocks' plain linear layers, which autocast runs in bfloat16."""
    return [layer for block in backbone.repeated_blocks() for layer in block.modules() if type(layer) is nn.Linear]


def cast_blocks(backbone: Backbone) -> None:
    """Round the blocks' matrices to bfloat16 once, as autocast would at every call."""
    for layer in _matrices(backbone):
        layer.to(torch.bfloat16)


def cast_frozen_blocks(backbone: Backbone) -> None:
    """Do the same for matrices that are neither trained nor saved, such as those under LoRA. It halves them."""
    stored = backbone.stored()
    kept = {id(weight) for name, weight in backbone.named_parameters() if weight.requires_grad or name in stored}
    for layer in _matrices(backbone):
        if not any(id(weight) in kept for weight in layer.parameters()):
            layer.to(torch.bfloat16)


def compile_blocks(backbone: Backbone) -> None:
    """Compile each block in place. One compilation serves all of them."""
    for block in backbone.repeated_blocks():
        if block._compiled_call_impl is None:
            block.compile()


def ready_for_training(model: WorldModel, config: TrainConfig, device: torch.device) -> None:
    """Cast, recompute and compile the model in place, as `config` asks."""
    if config.bfloat16 and device.type == "cuda" and config.parallel != "fsdp":  # a shard has one type
        cast_frozen_blocks(model.backbone)
    if config.recompute:
        recompute_blocks(model)
    if config.compile:
        compile_blocks(model.backbone)


@contextmanager
def inference(model: WorldModel, device: torch.device, bfloat16: bool, compiled: bool) -> Iterator[None]:
    """Move, cast and compile the model in place; disable gradients inside the block."""
    model.eval().to(device)
    if bfloat16 and device.type == "cuda":
        cast_blocks(model.backbone)
    if compiled:
        compile_blocks(model.backbone)
    with torch.no_grad(), autocast(device, bfloat16):
        yield
