"""Where CUDA differs from a CPU: what it refuses, and which fused kernels it has."""

import functools
from collections.abc import Callable

import attrs
import torch

aten = torch.ops.aten

_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FILLS = {aten.fill_, aten.masked_fill, aten.masked_fill_}
# A CPU normalises bfloat16 input with float32 weights, and CUDA does not.
_NORMS = {aten.native_layer_norm, aten.native_group_norm}


@attrs.frozen
class Traits:
    """What is asked of an operation at every call."""

    kernel: Callable
    """What computes it away from CUDA."""
    writes: bool
    reshapes_in_place: bool
    is_view: bool


@functools.cache
def traits(func):
    kernel = func
    if func.name() == "aten::_fused_rms_norm":
        kernel = _fused_rms_norm
    if func.name() == "aten::_fused_rms_norm_backward":
        kernel = torch._decomp.decomposition_table[func]
    return Traits(
        kernel=kernel,
        writes=func._schema.is_mutable,
        reshapes_in_place=torch.Tag.inplace_view in func.tags,
        is_view=func.is_view or func is aten._unsafe_view.default,
    )


def map_tensors(change, value):
    """`value`, with each tensor in it changed. torch's own tree_map would take most of the simulator's time."""
    if type(value) in (list, tuple):
        return type(value)([map_tensors(change, item) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def check(func, args, kwargs, on_host):
    """Raise what CUDA would, for an operation that involves the device. `on_host` are its other tensors."""
    operation = func.overloadpacket
    if operation in _COPIES:
        return
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' ({func})")
    if operation in _NORMS and len({arg.dtype for arg in args if isinstance(arg, torch.Tensor)}) > 1:
        raise RuntimeError(f"expected weights of the input's type, {args[0].dtype} ({func})")
    if on_host and "device" not in kwargs:  # a factory such as zeros_like reads only the shape
        _check_mixing(func, args, on_host)


def _check_mixing(func, args, on_host):
    """Host tensors may be indices into the device's, or single numbers in an elementwise operation."""
    operation = func.overloadpacket
    first_on_host = any(tensor is args[0] for tensor in on_host)
    if operation in _INDEXING:
        if first_on_host:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in args[1])]
    takes_numbers = torch.Tag.pointwise in func.tags or operation in _INDEXING | _FILLS or "_foreach" in func.name()
    writes_to_host = first_on_host and traits(func).writes
    if writes_to_host or any(tensor.ndim or not takes_numbers for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({func})")


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Attention that never holds its N × N scores. On a device that it does not know, torch would hold them."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    inputs = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value)]
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(*inputs, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _fused_rms_norm(x, shape, weight, eps):
    axes = tuple(range(-len(shape), 0))
    scale = (x.float().square().mean(axes, keepdim=True) + (eps or torch.finfo(torch.float32).eps)).rsqrt()
    normed = x.float() * scale
    return (normed if weight is None else normed * weight.float()).to(x.dtype), scale
