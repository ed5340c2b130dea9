"""Whether two modules are the same model."""

import hashlib
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from ..errors import MemopsError

_SAMPLE = 2**16
_BOOKKEEPING = frozenset(vars(nn.Module()))
_ABSENT = object()


def signature(weights: Mapping[str, Tensor]) -> str:
    """A hash that tells trained models apart, and is the same for one model in float32 and in bfloat16.

    It reads an even sample of each large tensor, so that it is quick at any size.
    """
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        if not is_lazy(tensor):
            sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLE + 1]
            digest.update(name.encode())
            digest.update(sample.to("cpu", torch.bfloat16).float().numpy().tobytes())
    return digest.hexdigest()[:24]


def alike(a: Any, b: Any) -> bool:
    """Whether two trees hold equal values. Objects with no value to compare, such as functions, count by type."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        return a.is_meta or bool(((a == b) | (a.isnan() & b.isnan())).all())
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, nn.Module):
        return alike(a.state_dict(), b.state_dict())
    if attrs.has(type(a)):
        return alike(attrs.asdict(a, recurse=False), attrs.asdict(b, recurse=False))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(alike(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    if isinstance(a, set | frozenset):
        return a == b
    return repr(a) == repr(b) if isinstance(a, int | float | str | np.generic) else True


def _outline(module: nn.Module, lazy: tuple[str, ...]) -> dict[str, Any]:
    """All that loading weights does not set: the layers, the weights' shapes, and every other attribute."""
    outline: dict[str, Any] = {}
    for path, layer in module.named_modules():
        if path in lazy:
            continue
        prefix = f"{path}." if path else ""
        outline[path] = type(layer).__qualname__
        for name, value in (vars(layer) | layer._parameters | layer._buffers).items():
            saved = name in layer._parameters or name in layer._buffers.keys() - layer._non_persistent_buffers_set
            if saved and value is not None:
                outline[prefix + name] = (tuple(value.shape), str(value.dtype))
            elif name not in _BOOKKEEPING:
                outline[prefix + name] = value
    return outline


def check_restorable(memory: nn.Module, fresh: nn.Module) -> None:
    """Refuse a memory that would be another model if its weights were loaded into a `fresh` one."""
    lazy = tuple(path for path, layer in fresh.named_modules() if isinstance(layer, LazyModuleMixin))
    ours, theirs = _outline(memory, lazy), _outline(fresh, lazy)
    for name in ours | theirs:
        if not alike(ours.get(name, _ABSENT), theirs.get(name, _ABSENT)):
            raise MemopsError(
                f"a checkpoint would lose `{name}`, which setup made or changed, or __init__ drew at random. "
                "Make every layer, parameter and buffer (register_buffer) in __init__, and only fill them in setup."
            )
