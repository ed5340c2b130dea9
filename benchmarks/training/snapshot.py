"""Everything that training resumes from, in one safetensors file that any number of processes can load."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from memops import MemopsError
from memops.files.storage import read_tensors, write_tensors

from ..support.damaged_files import read_or_discard
from .processes import Cluster, placed_like


def _changing(learner: nn.Module) -> dict[str, Tensor]:
    return {k: v for k, v in learner.named_parameters() if v.requires_grad} | dict(learner.named_buffers())


def save(
    path: Path, learner: nn.Module, optimisers: Sequence[torch.optim.Optimizer], notes: Any, cluster: Cluster
) -> None:
    tensors = {}
    for name, parameter in _changing(learner).items():
        tensors[name] = parameter.detach()
        for optimiser in optimisers:  # by name: a parameter that was never used has no state
            tensors |= {f"{name}/{key}": value for key, value in optimiser.state.get(parameter, {}).items()}
    tensors = cluster.unsharded(tensors)
    with cluster.together():
        if cluster.is_main:
            write_tensors(path, tensors, notes)


@torch.no_grad()
def resume(path: Path, learner: nn.Module, optimisers: Sequence[torch.optim.Optimizer], cluster: Cluster) -> Any:
    """Restore the weights and optimisers, and return the notes. Without a whole snapshot, the notes are empty."""
    with cluster.together():
        if cluster.is_main:
            read_or_discard(path, read_tensors)
    if not path.exists():
        return {}
    tensors, notes = read_tensors(path)
    parameters = _changing(learner)
    if {k: v.shape for k, v in tensors.items() if "/" not in k} != {k: v.shape for k, v in parameters.items()}:
        raise MemopsError(f"{path}: holds another model's weights. Restore the code, or use a new --out.")
    owner = {id(p): optimiser for optimiser in optimisers for p in optimiser.param_groups[0]["params"]}
    for full_name, tensor in sorted(tensors.items()):
        name, _, key = full_name.partition("/")
        parameter = parameters[name]
        if not key:
            parameter.copy_(placed_like(parameter, tensor))
        elif key == "step":  # only the fused AdamW counts on the device
            optimiser = owner[id(parameter)]
            device = parameter.device if optimiser.defaults["fused"] else "cpu"
            optimiser.state[parameter][key] = tensor.to(device, copy=True)
        else:
            owner[id(parameter)].state[parameter][key] = placed_like(parameter, tensor)
    return notes
