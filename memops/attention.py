"""The one attention function, and Wan's rotary positions."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import MemopsError, one_line

Backend = Literal["auto", "xformers", "sdpa"]
_ROTARY_BASE = 10000


@functools.cache
def _xformers(device: torch.device) -> Callable[..., Tensor] | str:
    """xformers' attention if it runs on this device, or else why not."""
    try:
        from xformers.ops import memory_efficient_attention

        probe = torch.zeros(1, 8, 1, 32, device=device, dtype=torch.float16)
        memory_efficient_attention(probe, probe, probe)
    except Exception as error:  # a build without kernels imports, then fails in many ways
        return one_line(error)[:120]
    return memory_efficient_attention


def attend(q: Tensor, k: Tensor, v: Tensor, backend: Backend = "auto") -> Tensor:
    """Unmasked softmax attention over [B, N, heads, head width].

    `auto` takes xformers for half precision on a GPU where it works, and SDPA otherwise.
    """
    q, k = q.to(v.dtype), k.to(v.dtype)
    suits = v.is_cuda and v.dtype != torch.float32 and not torch.compiler.is_compiling()
    if backend == "xformers" or (backend == "auto" and suits):
        kernel = _xformers(v.device)
        if not isinstance(kernel, str):
            return kernel(q, k, v)
        if backend == "xformers":
            raise MemopsError(
                f"xformers has no attention for {v.device} ({kernel}). It needs a CUDA GPU and a build for "
                "your torch: pip install xformers from PyTorch's own index, or set attention=sdpa."
            )
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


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
