"""Counts the bytes and FLOPs of tensors on torch's meta device, which have sizes and no values."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

aten = torch.ops.aten


def flops_of(operation: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Of matrix products, convolutions and attention. A multiply and an add count as two."""
    kind = operation.overloadpacket
    if kind is aten._scaled_dot_product_flash_attention_for_cpu:
        return sdpa_flop_count(*(tensor.shape for tensor in args[:3]))
    if kind is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        return sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4]))
    return flop_registry[kind](*args, **kwargs, out_val=result) if kind in flop_registry else 0


class Tally:
    """`live` and `peak` are the bytes of the tensors that were entered, while they last."""

    def __init__(self) -> None:
        self.live = self.peak = self.flops = 0
        self._storages: set[int] = set()

    def enter(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            self._storages.add(id(storage))
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        return tensor

    def _release(self, identity: int, size: int) -> None:
        self._storages.remove(identity)
        self.live -= size


class _Counter(TorchDispatchMode):
    """Whatever is read back from the device is made up: tensors are zero, numbers one, and conditions true."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return args[0].new_ones((), device="cpu").item()
        if func is aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        result = func(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_meta]
        is_new = not func.is_view and not func._schema.is_mutable
        for tensor in outputs if is_new else ():
            self.tally.enter(tensor)
        if outputs:
            self.tally.flops += flops_of(func, args, kwargs, result)
        return result


@contextmanager
def _fused_attention() -> Iterator[None]:
    """On the meta device torch would hold every attention weight, which a GPU's kernel never does."""
    plain = F.scaled_dot_product_attention

    def fused(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]

    F.scaled_dot_product_attention = fused  # type: ignore[assignment]
    try:
        yield
    finally:
        F.scaled_dot_product_attention = plain


@contextmanager
def counted() -> Iterator[Tally]:
    """The tally of the meta tensors that the block makes."""
    tally = Tally()
    with _fused_attention(), _Counter(tally):
        yield tally
