"""Generation, a chunk at a time."""

import copy
import time
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from . import checks, seeds
from .calls import check_target
from .config import differences, unstructure
from .errors import MemopsError, one_line
from .interfaces import Chunk, MemoryOperator
from .model import WorldModel
from .state import flatten, unflatten
from .storage import check_format, read_tensors, write_tensors
from .values import Cameras, Frames, Tokens
from .weights import signature

FORMAT = 2
_SAVED = ("seed", "clip", "text", "chunk", "state", "_first", "_newest")


class Rollout:
    """One history of a world model: `observe` real frames, then `step` to generate.

    Noise depends on `seed`, `clip` and the chunk's number alone. `text` [B, tokens, channels] is for backbones
    that read a caption, and is all zero if not given. The history stays on the host.
    """

    def __init__(self, model: WorldModel, *, seed: int = 0, clip: str = "", text: Tensor | None = None) -> None:
        self.model, self.seed, self.clip = model, seed, clip
        self.text = None if text is None else text.detach().clone()
        self.chunk = 0
        self.state: Any = None
        self.tokens: Tokens | None = None
        """What the memory gave for the latest chunk."""
        self.backbone_seconds = 0.0
        """How long the backbone took over the latest chunk."""
        self._read_from: tuple[Any, Cameras] | None = None
        self._idle_by_default = True
        self._first: Cameras | None = None
        self._newest: Cameras | None = None

    @torch.no_grad()
    def observe(self, frames: Frames) -> None:
        """Add frames to the history. They are copied, so their tensors may be reused."""
        self._check(frames)
        if not frames.latents.is_meta and not frames.latents.isfinite().all():
            raise MemopsError("the observed latents hold NaN or infinity")
        self._write(frames)

    @torch.no_grad()
    def step(self, cameras: Cameras, actions: Tensor | None = None, *, noise: Tensor | None = None) -> Frames:
        """Generate one latent for each camera, and add them to the history. `actions` [B, L, 4] default to idle."""
        if self._first is None:
            raise MemopsError("observe at least one frame before the first step")
        check_target(cameras)
        model, keys = self.model, (self.seed, self.clip, self.chunk)
        batch, count = cameras.times.shape
        if actions is None and self._idle_by_default:
            actions = torch.zeros(batch, count, 4, dtype=torch.long, device="cpu")
        if noise is None:
            shape = (batch, count, *model.codec.latent_shape)
            noise = torch.randn(shape, generator=seeds.generator(*keys, "noise"), device="cpu")
        frames = Frames(noise, cameras, actions, torch.zeros(batch, count, dtype=torch.bool, device="cpu"))
        self._check(frames)

        try:
            self.tokens = model.recall(self.state, cameras, seeds.generator(*keys, "read"))
            self._read_from = (self.state, cameras.clone())
            chunk = Chunk(cameras, actions, self._first, self._newest, model.config.memory_frames)
            began = time.perf_counter()
            latents = self._sample(chunk, noise.to(model.device)).cpu()  # the copy waits for a GPU
            self.backbone_seconds = time.perf_counter() - began
            if not latents.isfinite().all():
                raise MemopsError("the backbone returned NaN or infinity")
            frames = attrs.evolve(frames, latents=latents)
            self._write(frames)
        except MemopsError as error:
            where = f"memory '{model.config.memory.name}', clip '{self.clip}', chunk {self.chunk}"
            raise MemopsError(f"{where}: {error}") from error
        self.chunk += 1
        return frames

    def _check(self, frames: Frames) -> None:
        if not isinstance(frames, Frames):
            raise MemopsError(f"observe takes memops.Frames, not {type(frames).__name__}")
        latents, shape = frames.latents, tuple(self.model.codec.latent_shape)
        if latents.shape[2:] != shape or not latents.numel():
            raise MemopsError(f"latents must be [B, T ≥ 1, {str(shape)[1:-1]}], not {list(latents.shape)}")
        if not latents.is_floating_point():
            raise MemopsError(f"latents must be floats, not {latents.dtype}. Pass pixels through model.codec.encode.")
        if self._first is not None and len(latents) != len(self._first.c2w):
            raise MemopsError(f"the history has a batch of {len(self._first.c2w)}, and these cameras of {len(latents)}")
        frames.cameras.check()
        if frames.actions is not None:
            checks.check_actions(frames.actions)
        if frames.depth is not None and self.model.memory.needs_depth:
            checks.check_depth(frames.depth)

    def _write(self, frames: Frames) -> None:
        self.state = self.model.write(self.state, frames.cpu())
        self._first = self._first or frames.cameras.take([0])
        self._newest = frames.cameras.take([-1])

    def replay(self, frames: Frames) -> None:
        """Go on as if `step` had just generated `frames`, without running the backbone."""
        self.observe(attrs.evolve(frames, observed=torch.zeros_like(frames.observed), depth=None))
        self.tokens, self._read_from, self.backbone_seconds = None, None, 0.0
        self.chunk += 1

    @property
    def sources(self) -> Tensor | None:
        """Indices [B, K] of the history frames that the latest chunk drew on, or None if they are not known.

        They may repeat, and -1 is padding.
        """
        if self._read_from is None or self.tokens is None:
            return None
        state, target = self._read_from
        with torch.no_grad():
            return self.model.memory.sources(state, target.clone(), self.tokens.clone())

    def _sample(self, chunk: Chunk, noise: Tensor) -> Tensor:
        backbone, sampler = self.model.backbone, self.model.config.sampler
        prepared, blank = backbone.prepare(self.tokens, self.text, chunk), None
        if sampler.guidance != 1 and self.text is not None:
            blank = backbone.prepare(self.tokens, torch.zeros_like(self.text), chunk)

        def velocity(z: Tensor, timestep: Tensor) -> Tensor:
            v = backbone.denoise(prepared, z, timestep).float()
            return v if blank is None else backbone.denoise(blank, z, timestep).float().lerp(v, sampler.guidance)

        return sampler.sample(velocity, noise)

    def fork(self) -> "Rollout":
        """An independent rollout with the same past."""
        twin = copy.copy(self)
        twin.state = unflatten(*flatten(self.state), self.model.device)
        return twin

    def save(self, path: str | Path) -> None:
        """Write everything but the model to one safetensors file."""
        tensors, outline = flatten({name: getattr(self, name) for name in _SAVED})
        notes = {
            "format": FORMAT,
            "rollout": outline,
            "model": _identity(self.model),
            "weights": _signatures(self.model),
            "idle_by_default": self._idle_by_default,
        }
        write_tensors(Path(path), tensors, notes)

    @classmethod
    def restore(cls, model: WorldModel, path: str | Path) -> "Rollout":
        """The rollout that `save` wrote, to continue with the same model.

        A state that is only the frames as they were seen may also go on under other weights, with the same codec.
        """
        tensors, notes = read_tensors(Path(path))
        check_format(notes if isinstance(notes, dict) else {}, FORMAT, Path(path))
        rollout = cls(model)
        try:
            changed = differences(notes["model"], _identity(model))
            saved = unflatten(tensors, notes["rollout"], model.device)
            vars(rollout).update({name: saved[name] for name in _SAVED})
            # Format 1 names no weights, and a step without actions was given none at all.
            rollout._idle_by_default = notes.get("idle_by_default", False)
            if "weights" in notes:
                signatures = _signatures(model)
                shaping = ["codec"] if _is_plain_frames(rollout.state, model.memory) else list(signatures)
                changed += [f"other {part} weights" for part in shaping if notes["weights"][part] != signatures[part]]
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise MemopsError(f"{path}: not a saved rollout ({one_line(error)})") from None
        if changed:
            raise MemopsError(f"{path}: was saved from another model ({'; '.join(changed)}). Load that checkpoint.")
        return rollout


def _identity(model: WorldModel) -> dict[str, Any]:
    """What a saved state's layout depends on."""
    return unstructure({"memory": model.config.memory.name, "latent_shape": model.codec.latent_shape})


def _signatures(model: WorldModel) -> dict[str, str]:
    """What a saved state's numbers depend on."""
    return {
        "codec": signature(model.codec.stored()),
        "memory": signature(model.memory.state_dict()),
        "backbone": signature(model.backbone.stored()),
    }


def _is_plain_frames(state: Any, memory: MemoryOperator) -> bool:
    """Whether the default `write`, or `keep_ends`, made this state."""
    keeps_all = type(memory).write is MemoryOperator.write
    return state is None or (isinstance(state, Frames) and (keeps_all or state.source is not None))
