"""Send tensors from the host to a device without making the host wait."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Give `tensor` on `device`, as `dtype` if one is named.

    A plain `to` returns only when the GPU has finished all the work queued before it. This copy is queued too.
    """
    if tensor.device.type == "cpu" and device.type == "cuda" and not torch.compiler.is_compiling():
        if not tensor.is_pinned():
            tensor = tensor.contiguous().pin_memory()
        tensor = tensor.to(device, non_blocking=True)
    return tensor.to(device, dtype)


def upload_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Give the tensors on `device`, in float32. Those on the host travel to a GPU in one copy."""
    if device.type != "cuda" or any(tensor.device.type != "cpu" for tensor in tensors):
        return [upload(tensor, device, torch.float32) for tensor in tensors]
    packed = upload(torch.cat([tensor.flatten().float() for tensor in tensors]), device)
    parts = packed.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors)]
