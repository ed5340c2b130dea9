"""Precision, recomputation and compilation, applied from outside the model."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memops import Backbone, WorldModel


def recompute_blocks(model: WorldModel) -> None:
    """From now on, the backward pass computes each block's activations again, instead of holding them."""
    for block in (*model.backbone.repeated_blocks(), *model.memory.repeated_blocks()):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def autocast(device: torch.device, bfloat16: bool) -> AbstractContextManager[Any]:
    """bfloat16 on a CUDA GPU. Other devices stay in float32."""
    return torch.autocast("cuda", torch.bfloat16) if bfloat16 and device.type == "cuda" else nullcontext()


def cast_blocks(backbone: Backbone) -> None:
    """The blocks' matrices become bfloat16 once, which autocast would do at every call."""
    for block in backbone.repeated_blocks():
        for layer in block.modules():
            if type(layer) is nn.Linear:
                layer.to(torch.bfloat16)


@contextmanager
def inference(model: WorldModel, device: torch.device, bfloat16: bool, compiled: bool) -> Iterator[None]:
    """Move, cast and compile the model in place; disable gradients inside the block."""
    model.eval().to(device)
    if bfloat16 and device.type == "cuda":
        cast_blocks(model.backbone)
    for block in model.backbone.repeated_blocks():
        if compiled and block._compiled_call_impl is None:  # one compilation serves all of the blocks
            block.compile()
    with torch.no_grad(), autocast(device, bfloat16):
        yield
