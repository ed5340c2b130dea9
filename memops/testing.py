"""Check that a memory keeps the contract of `MemoryOperator`."""

import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import attrs
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from . import seeds
from .config import structure
from .errors import MemopsError, one_line
from .files.state import flatten, unflatten
from .files.storage import load_strictly
from .guards.backbone_guard import Loan
from .guards.calls import check_losses, check_tokens
from .guards.weights import alike, check_restorable
from .interfaces import Evidence, MemoryOperator
from .kv.checking import check_policy
from .nn.patch_embed import PatchEmbed
from .registry import create_objective, registry
from .values import Cameras, Frames, Tokens

__all__ = ["check_operator", "check_policy"]

_WIDTH, _LATENT, _GRID, _SLOTS = 48, (4, 8, 12), (4, 6), 4
_TEACHER_WIDTH = 8
_ROUNDING = 1e-3
_COPY = 0.02
"""A token this near to a patch's own is a copy of it. Those of two random patches are about 5 apart."""


def _cameras(length: int, seed: int) -> Cameras:
    """A batch of one, along a path that turns and drifts."""
    steps = (torch.rand(length, 4, generator=seeds.generator("path", seed), dtype=torch.float64) - 0.3).cumsum(0)
    c2w = torch.eye(4, dtype=torch.float64).repeat(length, 1, 1)
    c2w[:, :3, :3] = torch.from_numpy(Rotation.from_euler("y", steps[:, :1].numpy()).as_matrix())
    c2w[:, :3, 3] = 0.1 * steps[:, 1:]
    return Cameras.from_c2w(c2w)


def _targets(clips: tuple[int, ...] = (0,), count: int = 2) -> Cameras:
    return Cameras.cat([_cameras(count, 100 + clip) for clip in clips], 0)


def _generated(frames: Frames) -> Frames:
    return attrs.evolve(frames, observed=torch.zeros_like(frames.observed), depth=None)


def _same(a: Tokens, b: Tokens, tolerance: float = 0.0) -> bool:
    pairs = ((a.values, b.values), (a.positions, b.positions))
    return all(x.shape == y.shape and torch.allclose(x, y, rtol=tolerance, atol=tolerance) for x, y in pairs)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise MemopsError(fault)


def _within(indices: Tensor | None, length: int) -> bool:
    return indices is None or bool(((indices >= -1) & (indices < length)).all())


class _Trial:
    """A new memory, called as a model calls it. Each call is watched for edits of what it was given."""

    def __init__(self, cls: type[MemoryOperator], config: Any) -> None:
        self.cls, self.config = cls, config
        with seeds.seeded("check"):
            self.embed = PatchEmbed(_WIDTH, _LATENT)
            self.memory = self.build()

    def build(self) -> MemoryOperator:
        return self.cls(self.config, width=_WIDTH, latent_shape=_LATENT, budget=_SLOTS * _GRID[0] * _GRID[1]).eval()

    def call(self, method: str, *after: object, **inputs: Any) -> Any:
        """The method, of `inputs`, then the embedding (which `sources` does not get), then `after`."""
        before = {name: unflatten(*flatten(value)) for name, value in inputs.items()}
        with Loan(self.embed, method) as embed:
            lent = () if method == "sources" else (embed,)
            result = getattr(self.memory, method)(*inputs.values(), *lent, *after)
        for name, value in inputs.items():
            _require(alike(before[name], value), f"{method} changed its `{name}` in place. Work on a copy.")
        return result

    def walk(self, length: int, clip: int = 0) -> Frames:
        """Random observed frames. Their depth, for a memory that needs it, is 1 to 4 m, and a tenth is unknown."""
        generator = seeds.generator("walk", clip)
        latents = torch.randn(1, length, *_LATENT, generator=generator)
        actions = torch.randint(3, (1, length, 4), generator=generator)
        metres, chance = torch.rand(2, 1, length, *_LATENT[1:], generator=generator)
        depth = (1 + 3 * metres) * (chance > 0.1) if self.memory.needs_depth else None
        return Frames(latents, _cameras(length, clip), actions, depth=depth)

    def write(self, frames: Frames, state: Any = None) -> Any:
        return self.call("write", state=state, frames=frames.clone())

    def read(self, state: Any, target: Cameras | None = None) -> Tokens:
        target = target or _targets()
        tokens = self.call("read", seeds.generator("read"), state=state, target=target)
        return check_tokens(tokens, self.memory, len(target.c2w))

    def losses(self, state: Any, history: Frames, tokens: Tokens) -> dict[str, Tensor]:
        """The memory's own losses, and its objectives' against a random teacher."""
        losses = check_losses(self.call("losses", state=state, history=history))
        for name in self.memory.objectives:
            taught = registry().find("objective", name).needs_teacher
            grid, channels = (_GRID, _TEACHER_WIDTH) if taught else ((0, 0), 0)
            objective = create_objective(name, width=_WIDTH, grid=grid, channels=channels)
            cameras = history.cameras.take([0]) if objective.frames == "history" else _targets()
            features = torch.randn(1, len(cameras), *grid, channels) if taught else None
            activations = [torch.randn(1, len(cameras), *_GRID, _WIDTH)] if objective.frames == "target" else []
            losses[name] = objective(Evidence(tokens, history.cameras.take([-1]), cameras, features, activations))
        return losses


def _histories(trial: _Trial) -> None:
    for length, count in ((1, 1), (2, 2), (5, 5), (37, 2), (300, 3)):
        try:
            state, target = trial.write(trial.walk(length)), _targets(count=count)
            tokens = trial.read(state, target)
            sources = trial.call("sources", state=state, target=target, tokens=tokens)
        except MemopsError as error:
            raise MemopsError(f"with {length} frames and {count} targets, {error}") from error
        except Exception as error:
            fault = f"with {length} frames and {count} targets, {one_line(error)}. Handle any length from 1."
            raise MemopsError(fault) from error
        _require(
            _within(tokens.source, length),
            f"with {length} frames, Tokens.source is outside the history. Use its indices, or -1.",
        )
        shaped = sources is None or (isinstance(sources, Tensor) and sources.ndim == 2 and len(sources) == 1)
        _require(
            shaped and _within(sources, length),
            f"with {length} frames, sources must return None, or indices [B, K] in the history, with -1 as padding.",
        )


def _copied_frames(tokens: Tokens, patches: Tensor) -> Tensor:
    """Find, for each of N tokens, the frame of `patches` [T, h, w, d] that it is a plain copy from, or -1."""
    distance, nearest = torch.cdist(tokens.values[0].float(), patches.flatten(0, 2)).min(1)
    return (nearest // (patches.shape[1] * patches.shape[2])).where(distance < _COPY, -1)


def _places(trial: _Trial) -> None:
    """Tokens that are a frame's own must name that frame and keep its camera, also once a bank has dropped frames."""
    walk, target = trial.walk(300), _targets()
    with mock.patch.object(trial.memory, "select", wraps=trial.memory.select) as select:
        state = trial.write(walk.take(slice(280)))
        for start in range(280, len(walk), 5):
            state = trial.write(walk.take(slice(start, start + 5)), state)
        tokens = trial.read(state, target)
    frames = _copied_frames(tokens, trial.embed.patches(walk.latents)[0])
    is_copy = frames >= 0
    frames = frames[is_copy]
    if not len(frames):
        return

    advice = "Keep the frames that write gets with Frames.cat and take, and name them by their indices()."
    if tokens.source is not None:
        for named, frame in zip(tokens.source[0, is_copy].tolist(), frames.tolist()):
            _require(named in (-1, frame), f"Tokens.source calls frame {frame} of the history {named}. {advice}")
    sources = trial.call("sources", state=state, target=target, tokens=tokens)
    if sources is not None and (sources >= 0).any():
        _require(torch.isin(frames, sources).all(), f"sources leaves out a frame that the tokens hold. {advice}")

    lost = (
        "the selected frames have lost their cameras. Join tokens with Tokens.cat, and change them with attrs.evolve."
    )
    _require(tokens.cameras is not None or not select.called, lost)


def _determinism(trial: _Trial) -> None:
    first, second = (trial.read(trial.write(trial.walk(12))) for _ in range(2))
    _require(
        _same(first, second), "two equal calls differ. Draw only from `generator`, and keep no state on the module."
    )


def _batch_independence(trial: _Trial) -> None:
    clips = (0, 1)
    together = trial.read(trial.write(Frames.cat([trial.walk(12, clip) for clip in clips], 0)), _targets(clips))
    apart = [trial.read(trial.write(trial.walk(12, clip)), _targets((clip,))) for clip in clips]
    _require(
        _same(together, Tokens.cat(apart, 0), _ROUNDING),
        "a clip's tokens depend on its batch. Reduce over no batch axis; share random draws across it.",
    )


def _state_round_trip(trial: _Trial) -> None:
    walk = trial.walk(14)
    state, later = trial.write(walk.take(slice(12))), _generated(walk.take(slice(12, None)))
    copy = unflatten(*flatten(state))
    _require(
        _same(trial.read(trial.write(later, state)), trial.read(trial.write(later, copy))),
        "a copy of the state continues differently. Keep all of it in what write returns.",
    )


def _checkpoint(trial: _Trial) -> None:
    with seeds.seeded("restored"):
        loaded = trial.build()
    check_restorable(trial.memory, loaded)
    wanted = trial.read(trial.write(trial.walk(40)))
    load_strictly(loaded, trial.memory.state_dict(), "the saved memory")
    trial.memory = loaded
    _require(
        _same(wanted, trial.read(trial.write(trial.walk(40)))),
        "it reads differently once it is saved and loaded. Keep what it depends on in parameters and buffers.",
    )


def _gradients(trial: _Trial, bfloat16: bool = False) -> None:
    trial.memory.train()
    history = trial.walk(100)
    with torch.enable_grad():
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            state = trial.write(history)
            tokens = trial.read(state)
            losses = trial.losses(state, history, tokens)
        _require(
            tokens.values.requires_grad,
            "the tokens have no gradient. Build them from embed.patches, and do not detach them.",
        )
        for name, loss in losses.items():
            _require(loss.isfinite(), f"the loss '{name}' is NaN or infinite.")
            _require(loss.requires_grad, f"the loss '{name}' has no gradient. Do not detach what it should train.")
        probe = torch.randn(tokens.values.shape, generator=seeds.generator("probe"))
        sum(losses.values(), (tokens.values * probe).sum()).backward()
    for name, parameter in trial.memory.named_parameters():
        _require(
            not parameter.requires_grad or (parameter.grad is not None and parameter.grad.isfinite().all()),
            f"the parameter {name} gets no finite gradient. Use it in write, read or losses, or remove it.",
        )


def _short_losses(trial: _Trial) -> None:
    """Training may draw a history of any length, and a mean over no frames is NaN."""
    for length in (1, 2, 5):
        history = trial.walk(length)
        for name, loss in check_losses(trial.call("losses", state=trial.write(history), history=history)).items():
            _require(loss.isfinite(), f"with {length} frames, the loss '{name}' is NaN or infinite.")


def _short_writes(trial: _Trial) -> None:
    walk, state = trial.walk(40), None
    for start in range(0, len(walk), 3):
        state = trial.write(walk.take(slice(start, start + 3)), state)
    if not _same(trial.read(trial.write(walk)), trial.read(state), _ROUNDING):
        warnings.warn(
            f"{trial.cls.__name__}: one long write and many short ones give different tokens. Training writes a "
            "history at once, and a rollout chunk by chunk, so make them agree unless the difference is meant.",
            stacklevel=3,
        )


_CHECKS: dict[str, Callable[[_Trial], None]] = {
    "histories": _histories,
    "places": _places,
    "determinism": _determinism,
    "batch independence": _batch_independence,
    "state round trip": _state_round_trip,
    "checkpoint": _checkpoint,
    "losses": _short_losses,
    "gradients": _gradients,
    "bfloat16 autocast": lambda trial: _gradients(trial, bfloat16=True),
    "short writes": _short_writes,
}


def check_operator(operator: str | type[MemoryOperator], **config: Any) -> None:
    """Raise an AssertionError that lists what a memory, given by name or class, must fix.

    The memory must:

    - read histories of 1 to 300 frames within the budget, and name only frames that exist;
    - give a selected frame's tokens that frame's camera, and its index in the whole history;
    - leave its state, its inputs and the backbone as they were;
    - give the same tokens twice, whatever else is in the batch;
    - go on the same from a copy of its state, and from a checkpoint saved after `setup`;
    - give finite losses, and a gradient to every parameter, under bfloat16 autocast too.

    It warns if one long write and many short ones differ. Training writes a history at once, and a rollout writes it
    chunk by chunk, so they should agree unless the memory differs by design.
    """
    cls = registry().find("operator", operator) if isinstance(operator, str) else operator
    if not (isinstance(cls, type) and issubclass(cls, MemoryOperator)):
        raise MemopsError("check_operator takes a registered name or a subclass of MemoryOperator")
    settings: Any = structure(config, cls.Config, cls.__name__)
    faults: dict[str, str] = {}  # each fault, and the first check that met it
    with torch.device("cpu"), seeds.seeded("check"), torch.no_grad():
        for name, check in _CHECKS.items():
            trial = _Trial(cls, settings)  # a new one, so that no fault causes another
            try:
                trial.call("setup")
            except Exception as error:
                faults[one_line(error)] = "setup"
                break
            try:
                check(trial)
            except Exception as error:
                faults.setdefault(one_line(error), name)
    if faults:
        lines = [f"- {name}: {fault}" for fault, name in faults.items()]
        raise AssertionError("\n".join([f"{cls.__name__} breaks the memory contract:", *lines]))
