"""The one attention function, the norm of its queries and keys, and Wan's rotary positions."""

import functools
import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import MemopsError, one_line

Backend = Literal["auto", "xformers", "sdpa"]
_ROTARY_BASE = 10000
_HOPPER = (9, 0)
"""On an H100, torch's own choice of kernel was 1.7 times as fast as FlashAttention 2, which xformers may force."""
watcher: ContextVar[Callable[[Tensor, Tensor], Tensor | None] | None] = ContextVar("watcher", default=None)
"""If set, it is shown the queries and keys of each unmasked call of `attend`, and may return a mask for that call."""


def _why_not_xformers(device: torch.device, dtype: torch.dtype, head_width: int, backward: bool) -> str | None:
    """Try xformers' attention on a few tokens, and give its complaint if it has one."""
    try:
        from xformers.ops import memory_efficient_attention

        # The probe must not count among the tensors that a recomputed block saves.
        with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            probe = torch.zeros(1, 8, 1, head_width, device=device, dtype=dtype, requires_grad=backward)
            mixed = memory_efficient_attention(probe, probe, probe)
            if backward:
                mixed.sum().backward()
    except Exception as error:  # a build without kernels imports, then fails in many ways
        return one_line(error)[:120]
    return None


def _why_not_by_default(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "xformers needs a CUDA GPU"
    if dtype == torch.float32:
        return "xformers gains nothing in float32"
    if torch.cuda.get_device_capability(device) >= _HOPPER:
        return "the default on an H100 or newer"
    return None


@functools.cache
def choose_kernel(
    backend: Backend, device: torch.device, dtype: torch.dtype, head_width: int, backward: bool = False
) -> Literal["xformers", "sdpa"]:
    """Decide, once for each kind of input, whose attention runs. On a GPU, log the choice."""
    reason = None
    if backend == "sdpa":
        reason = "it was asked for"
    elif backend == "auto":
        reason = _why_not_by_default(device, dtype)
    reason = reason or _why_not_xformers(device, dtype, head_width, backward)
    if reason and backend == "xformers":
        raise MemopsError(
            f"xformers has no attention for {dtype} on {device} ({reason}). It needs a CUDA GPU: "
            "pip install 'memops[xformers]' on one, or set attention=auto."
        )
    level = logging.INFO if device.type == "cuda" else logging.DEBUG
    choice = f"torch's ({reason})" if reason else "xformers'"
    logging.getLogger("memops").log(level, "attention in %s on %s is %s", dtype, device, choice)
    return "sdpa" if reason else "xformers"


def attend(q: Tensor, k: Tensor, v: Tensor, backend: Backend = "auto", mask: Tensor | None = None) -> Tensor:
    """Compute softmax attention over [B, N, heads, head width].

    `mask` is true where a query may see a key, and broadcasts to [B, heads, queries, keys]. With a mask, or in
    compiled code, the kernel is torch's. Otherwise `choose_kernel` decides.
    """
    q, k = q.to(v.dtype), k.to(v.dtype)
    if mask is None and not torch.compiler.is_compiling() and (watch := watcher.get()):
        mask = watch(q, k)
    if mask is None and not torch.compiler.is_compiling():
        backward = q.requires_grad or k.requires_grad or v.requires_grad
        if choose_kernel(backend, v.device, v.dtype, v.shape[-1], backward) == "xformers":
            from xformers.ops import memory_efficient_attention

            return memory_efficient_attention(q, k, v)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


class RMSNorm(nn.Module):
    """`nn.RMSNorm` that keeps its fused kernel under autocast, where its weights are wider than its input."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    @classmethod
    def adopt(cls, norm: Any) -> "RMSNorm":
        """Make one that shares the weight of torch's or diffusers' norm."""
        adopted = cls(len(norm.weight), norm.eps)
        adopted.weight = norm.weight
        return adopted

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype == x.dtype == torch.float32:
            return F.rms_norm(x, weight.shape, weight, self.eps)
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return F.rms_norm(x, weight.shape, weight.to(x.dtype), self.eps)


def rotary_pairs(head_width: int) -> tuple[int, int, int]:
    """How many of a head's pairs of channels turn with time, with the row and with the column, in that order."""
    side = head_width // 6
    return head_width // 2 - 2 * side, side, side


def rotary(positions: Tensor, head_width: int) -> Tensor:
    """The (cos, sin) table [..., N, 1, head width / 2, 2] of float (time, row, column) positions [..., N, 3].

    Computed from the positions, so they may be fractions and have no upper limit.
    """
    angles = []
    for axis, pairs in enumerate(rotary_pairs(head_width)):
        exponents = torch.arange(pairs, device=positions.device).double() / pairs
        angles.append(positions[..., axis, None].double() * _ROTARY_BASE**-exponents)
    angle = torch.cat(angles, -1)[..., None, :]
    return torch.stack([angle.cos(), angle.sin()], -1).float()


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Rotate each pair of channels of [B, N, heads, head width]."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # the compiler fuses real arithmetic, but not complex
        (a, b), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(table))
    return turned.flatten(-2).type_as(x)
