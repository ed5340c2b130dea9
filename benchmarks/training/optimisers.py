"""AdamW, and Muon for the small presets."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from .config import TrainConfig

_MOMENTUM = 0.95


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of [n, rows ≤ columns] towards 1, by five Newton-Schulz steps."""
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, but in float32 and batched by shape: its bfloat16 products crawl on most CPUs."""

    def __init__(self, parameters: list[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        updates = torch._foreach_lerp(gradients, momenta, _MOMENTUM)  # Nesterov's

        alike: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for weight, update in zip(weights, updates):
            alike[weight.shape].append((weight, update))
        for (rows, columns), pairs in alike.items():
            stacked = torch.stack([update for _, update in pairs])
            stacked = orthogonalise(stacked.mT.contiguous()).mT if rows > columns else orthogonalise(stacked)
            rate = group["lr"] * max(rows / columns, 1) ** 0.5
            torch._foreach_sub_([weight for weight, _ in pairs], stacked.contiguous().unbind(), alpha=rate)


def build(learner: nn.Module, config: TrainConfig) -> list[torch.optim.Optimizer]:
    """With `muon_rate`, Muon takes the hidden matrices of every module alike, and AdamW the rest."""
    hidden = {
        id(module.weight)
        for name, module in learner.named_modules()
        if config.muon_rate
        and isinstance(module, nn.Linear)
        and min(module.weight.shape) >= 32
        and (".blocks." in name or not name.startswith("model.backbone"))
    }
    trained = [parameter for parameter in learner.parameters() if parameter.requires_grad]
    rest = [parameter for parameter in trained if id(parameter) not in hidden]
    fused = config.parallel != "fsdp"
    optimisers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(rest, lr=config.learning_rate, betas=(0.9, 0.99), weight_decay=0.01, fused=fused)
    ]
    if matrices := [parameter for parameter in trained if id(parameter) in hidden]:
        optimisers.append(Muon(matrices, lr=config.muon_rate))
    return optimisers
