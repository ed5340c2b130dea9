"""Check that a memory keeps the contract of `MemoryOperator`."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from scipy.spatial.transform import Rotation

from . import seeds
from .config import structure
from .errors import MemopsError, one_line
from .interfaces import MemoryOperator
from .model import check_tokens
from .patch_embed import PatchEmbed
from .registry import registry
from .state import flatten, unflatten
from .values import Cameras, Frames, Tokens

__all__ = ["check_operator"]

_WIDTH, _LATENT, _BUDGET = 48, (4, 8, 12), 4 * 24


def _walk(length: int, seed: int) -> Frames:
    """A batch of one: random latents along a path that turns and drifts."""
    generator = seeds.generator("walk", seed)
    steps = (torch.rand(length, 4, generator=generator, dtype=torch.float64) - 0.3).cumsum(0)
    c2w = torch.eye(4, dtype=torch.float64).repeat(length, 1, 1)
    c2w[:, :3, :3] = torch.from_numpy(Rotation.from_euler("y", steps[:, :1].numpy()).as_matrix())
    c2w[:, :3, 3] = 0.1 * steps[:, 1:]
    latents = torch.randn(1, length, *_LATENT, generator=generator)
    return Frames(latents, Cameras.from_c2w(c2w), torch.randint(3, (1, length, 4), generator=generator))


def _same(a: Tokens, b: Tokens, tolerance: float = 0.0) -> bool:
    pairs = ((a.values, b.values), (a.positions, b.positions))
    return all(x.shape == y.shape and torch.allclose(x, y, rtol=tolerance, atol=tolerance) for x, y in pairs)


@attrs.frozen
class _Checks:
    memory: MemoryOperator
    embed: PatchEmbed

    def write(self, frames: Frames, state: Any = None) -> Any:
        return self.memory.write(state, frames, self.embed)

    def read(self, state: Any, seeds_: tuple[int, ...] = (0,), targets: int = 2) -> Tokens:
        target = Cameras.cat([_walk(targets, 100 + seed).cameras for seed in seeds_], 0)
        tokens = self.memory.read(state, target, self.embed, seeds.generator("read"))
        return check_tokens(tokens, self.memory, len(seeds_))

    def histories(self) -> str | None:
        for length, targets in ((1, 1), (2, 2), (5, 5), (37, 2), (300, 3)):
            try:
                source = self.read(self.write(_walk(length, 0)), targets=targets).source
            except Exception as error:
                return f"with {length} frames and {targets} targets, {one_line(error)}. Handle any length from 1."
            if source is not None and len(source[0]) and not -1 <= source.min() <= source.max() < length:
                return f"with {length} frames, Tokens.source is outside the history. Use its indices, or -1."
        return None

    def determinism(self) -> str | None:
        if not _same(self.read(self.write(_walk(12, 0))), self.read(self.write(_walk(12, 0)))):
            return "two equal calls differ. Draw only from `generator`, and keep no state on the module."
        return None

    def batch_independence(self) -> str | None:
        together = self.read(self.write(Frames.cat([_walk(12, 0), _walk(12, 1)], 0)), (0, 1))
        apart = Tokens.cat([self.read(self.write(_walk(12, seed)), (seed,)) for seed in (0, 1)], 0)
        if not _same(together, apart, 1e-3):
            return "a clip's tokens depend on its batch. Reduce over no batch axis; share random draws across it."
        return None

    def state_round_trip(self) -> str | None:
        walk = _walk(14, 0)
        state = self.write(walk.take(slice(12)))
        copy = unflatten(*flatten(state))
        later = attrs.evolve(walk.take(slice(12, None)), observed=torch.zeros(1, 2, dtype=torch.bool))
        first = self.read(self.write(later, state))
        self.read(state)
        (before, outline), (after, outline_after) = flatten(copy), flatten(state)
        if outline != outline_after or not all(torch.equal(before[name], after[name]) for name in before):
            return "write or read changed the state in place. Return a new state."
        if not _same(first, self.read(self.write(later, copy))):
            return "a copy of the state continues differently. Keep all of it in what write returns."
        return None

    def gradients(self) -> str | None:
        with torch.enable_grad():
            values = self.read(self.write(_walk(100, 0))).values
            if not values.requires_grad:
                return "the tokens have no gradient. Build them from embed.patches, and do not detach them."
            (values * torch.randn(values.shape, generator=seeds.generator("probe"))).sum().backward()
        for name, parameter in self.memory.named_parameters():
            if parameter.requires_grad and (parameter.grad is None or not parameter.grad.isfinite().all()):
                return f"the parameter {name} gets no finite gradient. Use it in write or read, or remove it."
        return None


def check_operator(operator: str | type[MemoryOperator], **config: Any) -> None:
    """Raise an AssertionError that lists what a memory, given by name or class, must fix."""
    cls = registry().find("operator", operator) if isinstance(operator, str) else operator
    if not (isinstance(cls, type) and issubclass(cls, MemoryOperator)):
        raise MemopsError("check_operator takes a registered name or a subclass of MemoryOperator")
    with seeds.seeded("check"), torch.no_grad():
        memory = cls(structure(config, cls.Config, cls.__name__), width=_WIDTH, latent_shape=_LATENT, budget=_BUDGET)
        checks = _Checks(memory.eval(), PatchEmbed(_WIDTH, _LATENT))
        memory.setup(checks.embed)
        steps: list[Callable[[], str | None]] = [
            checks.histories,
            checks.determinism,
            checks.batch_independence,
            checks.state_round_trip,
            checks.gradients,
        ]
        faults = []
        for step in steps:
            try:
                fault = step()
            except Exception as error:
                fault = one_line(error)
            if fault:
                faults.append(f"- {step.__name__.replace('_', ' ')}: {fault}")
    if faults:
        raise AssertionError("\n".join([f"{cls.__name__} breaks the memory contract:", *faults]))
