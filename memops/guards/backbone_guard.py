"""Lend a backbone to a memory, and see that it comes back unchanged."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import MemopsError
from ..values import Cameras


def _marks(backbone: nn.Module) -> dict[str, object]:
    """Something for each weight and layer that changes when it does."""
    marks: dict[str, object] = {}
    for name, tensor in (*backbone.named_parameters(), *backbone.named_buffers()):
        values = tensor.detach()
        values = values.to_local() if hasattr(values, "to_local") else values  # a shard, under FSDP
        # Edits through `data` leave the version as it was, so the values are read too.
        version = None if tensor.is_inference() else tensor._version
        total = None if values.is_meta else repr((values.sum().item(), values.abs().sum().item()))
        marks[name] = (id(tensor), tensor.requires_grad, version, total)
    for name, layer in backbone.named_modules():
        hooks = len(layer._forward_hooks) + len(layer._forward_pre_hooks)
        marks[name or "its attributes"] = (hooks, {key: id(value) for key, value in vars(layer).items()})
    return marks


class Loan:
    """The `Embed` that one call of a memory's `method` gets: `with Loan(backbone, "read") as embed`.

    `patches` and `cameras` cannot change the backbone, and cost nothing more. A memory may look at the rest too,
    to start from its weights; the backbone is then compared before and after.
    """

    def __init__(self, backbone: Any, method: str) -> None:
        self._backbone, self._method = backbone, method
        self._before: dict[str, object] | None = None

    def patches(self, latents: Tensor) -> Tensor:
        return self._backbone.patches(latents)

    def cameras(self, cameras: Cameras, origin: Cameras) -> Tensor:
        return self._backbone.cameras(cameras, origin)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_backbone":  # `copy` asks before there is a backbone
            raise AttributeError(name)
        value = getattr(self._backbone, name)
        if self._before is None and not isinstance(value, int | float | str | tuple | torch.device):
            self._before = _marks(self._backbone)
        return value

    def __enter__(self) -> "Loan":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        if self._before is None or failure is not None:
            return
        after = _marks(self._backbone)
        for name in self._before | after:
            if self._before.get(name) != after.get(name):
                raise MemopsError(
                    f"{self._method} changed the backbone ({name}), which must be the same for every memory. "
                    "Copy what you need from it."
                )
