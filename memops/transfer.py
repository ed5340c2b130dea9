"""Send tensors from the host to a device without making the host wait."""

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
