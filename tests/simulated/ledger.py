"""Counts the simulated device's bytes and FLOPs. Its tensors hold no values, so any size costs the same."""

import torch

from benchmarks.training.counting import Tally, flops_of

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


class Ledger(Tally):
    """An engine for `computed_by`.

    Whatever is read back from the device is made up: tensors are zero, numbers one, and conditions true.
    """

    device = torch.device("meta")

    def __init__(self):
        super().__init__()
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
            return rules.map_tensors(self.enter, func(*args, **kwargs))

        # torch works out most sizes in slow Python, and every block of a model asks for the same ones.
        key = (func, _described(args), _described(list(kwargs.items())))
        if key not in self._known:
            result = traits.kernel(*args, **kwargs)
            self._known[key] = result, flops_of(func, args, kwargs, result)
        result, flops = self._known[key]
        self.flops += flops
        return rules.map_tensors(lambda tensor: self.enter(_allocate_like(tensor)), result)
