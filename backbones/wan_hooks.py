"""Live beside the hooks that diffusers and accelerate put on a model, to offload it or to cast it.

Both wrap a module's `forward`, and neither has a public way to reach beneath its wrapper, or to leave one submodule
alone. All that depends on their internals is in this file.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from memops import MemopsError

_GROUP_HOOKS = ("group_offloading", "layer_execution_tracker", "lazy_prefetch_group_offloading")


def _diffusers_hook(module: nn.Module, name: str) -> Any:
    registry = vars(module).get("_diffusers_hook")
    return registry and registry.get_hook(name)


def _offload_group(module: nn.Module) -> Any:
    """Give the group of weights that diffusers brings in for this module's call, if it does."""
    hook = _diffusers_hook(module, _GROUP_HOOKS[0])
    return hook and hook.group


def _onload(group: Any) -> None:
    group.onload_()
    if group.stream is not None:
        group.stream.synchronize()


def _forward_slots(module: nn.Module) -> list[tuple[Any, str]]:
    """List, as (owner, attribute), where a module and its wrappers keep the function that they call."""
    slots: list[tuple[Any, str]] = [(module, "forward"), (module, "_old_forward")]
    for reference in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        slots += [(reference, "forward"), (reference, "original_forward")]
    return [(owner, name) for owner, name in slots if getattr(owner, name, None) is not None]


def stock_forward(module: nn.Module) -> Callable[..., Any]:
    """Give the `forward` of a module's class, bound to it."""
    return type(module).forward.__get__(module)


def innermost_forward(module: nn.Module, leftover_of: type) -> Callable[..., Any]:
    """Find what does the work beneath all hooks: the class's `forward`, or a method left by a `leftover_of`."""
    for owner, name in _forward_slots(module):
        forward = getattr(owner, name)
        if forward == stock_forward(module) or isinstance(getattr(forward, "__self__", None), leftover_of):
            return forward
    raise MemopsError(
        "this model's forward is wrapped by something other than offloading, such as accelerate's prepare. "
        "Attach before that."
    )


def replace_forward(module: nn.Module, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Put `new` wherever the module or its hooks would call `old`."""
    for owner, name in _forward_slots(module):
        if getattr(owner, name) == old:
            setattr(owner, name, new)


def execution_device(model: Any) -> torch.device:
    """Give the device that a model computes on, wherever its weights rest."""
    if group := _offload_group(model):
        return torch.device(group.onload_device)
    if model.scale_shift_table.is_meta:  # as accelerate leaves it
        hooks = (vars(layer).get("_hf_hook") for layer in model.modules())
        if found := next((hook for hook in hooks if getattr(hook, "execution_device", None) is not None), None):
            return torch.device(found.execution_device)
    return model.scale_shift_table.device


@contextmanager
def root_weights(model: nn.Module) -> Iterator[None]:
    """Bring in the weights that group offloading brings in for a call of the whole model."""
    group = _offload_group(model)
    if group:
        _onload(group)
    try:
        yield
    finally:
        if group:
            group.offload_()


def reclaim(added: nn.Module) -> None:
    """Take the layers of `added` back from any offloading, for good.

    Offloading brings weights in around `forward`, but a memory uses its weights in `write` and `read`.
    """
    for layer in added.modules():
        if "_hf_hook" in vars(layer):
            from accelerate.hooks import remove_hook_from_module

            remove_hook_from_module(layer)
        if group := _offload_group(layer):
            _onload(group)
            for name in _GROUP_HOOKS:
                vars(layer)["_diffusers_hook"].remove_hook(name, recurse=False)
        if _diffusers_hook(layer, "layerwise_casting"):
            raise MemopsError(
                "layerwise casting has rounded the memory's own weights. Cast with the transformer's method "
                "enable_layerwise_casting, which leaves them out, or cast before you attach."
            )


def check_not_on_disk(added: nn.Module, model: nn.Module) -> None:
    """Refuse weights that exist only during the model's calls."""
    group = _offload_group(model)
    if group and getattr(group, "offload_to_disk_path", None) and any(member is added for member in group.modules):
        raise MemopsError(
            "the memory's weights are offloaded to disk with the model's. Save and load them before offloading, or "
            "offload with the transformer's method enable_group_offload, which leaves them out."
        )


def versions(module: nn.Module) -> list[int]:
    """Count the edits that torch has seen to each of a module's weights."""
    return [0 if weight.is_inference() else weight._version for weight in module.parameters()]
