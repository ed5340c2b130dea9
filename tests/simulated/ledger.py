"""Counts the simulated device's bytes and FLOPs. Its tensors hold no values, so any size costs the same."""

import weakref

import torch
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from . import rules

aten = torch.ops.aten


def _described(value):
    """All that an operation's output sizes can depend on, as a dictionary's key."""
    if type(value) in (list, tuple):
        return tuple([_described(item) for item in value])
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return type(value), value


def _allocate_like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=Ledger.device)


def _flops(func, args, kwargs, result):
    """Of matrix products, convolutions and attention. A multiply and an add count as two."""
    operation = func.overloadpacket
    if operation is aten._scaled_dot_product_flash_attention_for_cpu:
        return sdpa_flop_count(*(tensor.shape for tensor in args[:3]))
    if operation is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        return sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4]))
    return flop_registry[operation](*args, **kwargs, out_val=result) if operation in flop_registry else 0


class Ledger:
    """An engine for `computed_by`. `live` and `peak` are in bytes.

    Whatever is read back from the device is made up: tensors are zero, numbers one, and conditions true.
    """

    device = torch.device("meta")

    def __init__(self):
        self.live = self.peak = self.flops = 0
        self._storages = set()
        self._known = {}

    def restart(self):
        """Count from now. What is live still counts."""
        self.peak, self.flops = self.live, 0

    def compute(self, func, args, kwargs):
        if func is aten._local_scalar_dense.default:
            return args[0].new_ones((), device="cpu").item()
        if func is aten._to_copy.default and kwargs.get("device", self.device) != self.device:
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=kwargs["device"])
        if func is aten.copy_.default and not args[0].is_meta:
            return args[0].zero_()

        traits = rules.traits(func)
        if traits.is_view or traits.reshapes_in_place:
            return func(*args, **kwargs)
        if traits.writes:
            return rules.map_tensors(self._enter, func(*args, **kwargs))

        # torch works out most sizes in slow Python, and every block of a model asks for the same ones.
        key = (func, _described(args), _described(list(kwargs.items())))
        if key not in self._known:
            result = traits.kernel(*args, **kwargs)
            self._known[key] = result, _flops(func, args, kwargs, result)
        result, flops = self._known[key]
        self.flops += flops
        return rules.map_tensors(lambda tensor: self._enter(_allocate_like(tensor)), result)

    def _enter(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            self._storages.add(id(storage))
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        return tensor

    def _release(self, identity, size):
        self._storages.remove(identity)
        self.live -= size
