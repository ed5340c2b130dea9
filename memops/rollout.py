"""Generation, a chunk at a time."""

import copy
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from . import seeds
from .config import differences, unstructure
from .errors import MemopsError, one_line
from .files.state import flatten, unflatten
from .files.storage import check_format, read_tensors, write_tensors
from .guards import checks
from .guards.calls import check_finite_tokens, check_target
from .guards.weights import signature
from .interfaces import Chunk
from .model import WorldModel
from .nn.transfer import upload
from .scale import Ruler
from .values import Cameras, Frames, Tokens, take

FORMAT = 3
_SAVED = ("seed", "clip", "text", "chunk", "state", "_first", "_newest")


@attrs.frozen(eq=False)
class _Turn:
    """A step that has begun. `noisy` has the caller's cameras; the history's `first` and `newest` are in metres."""

    noisy: Frames
    ruler: Ruler
    first: Cameras
    newest: Cameras


class Rollout:
    """One history of a world model: `observe` real frames, then `step` to generate.

    Noise depends on `seed`, `clip` and the chunk's number alone. `text` [B, tokens, channels] is for backbones
    that read a caption, and is all zero if not given. The history stays on the host.

    Poses may have any unit. It is measured from all that is observed before the first step, or else from the first
    movement after that, and then held. `unit` states it instead, as a metre's length in the poses.
    """

    def __init__(
        self, model: WorldModel, *, seed: int = 0, clip: str = "", text: Tensor | None = None, unit: float | None = None
    ) -> None:
        self.model, self.seed, self.clip = model, seed, clip
        self.text = None if text is None else text.detach().clone()
        self.chunk = 0
        self.state: Any = None
        self.tokens: Tokens | None = None
        """What the memory gave for the latest chunk."""
        self.backbone_seconds = 0.0
        """How long the backbone took over the latest chunk. A batch's time is shared equally."""
        self._read_from: tuple[Any, Cameras] | None = None
        self._idle_by_default = True
        self._first: Cameras | None = None
        self._newest: Cameras | None = None
        self._ruler = model.ruler() if unit is None else model.ruler().fixed(unit)
        self._context: tuple[Frames, ...] | None = () if unit is None and self._ruler.pace is not None else None
        """What has been observed, for as long as more of it may change the unit."""

    @torch.no_grad()
    def observe(self, frames: Frames) -> None:
        """Add frames to the history. They are copied, so their tensors may be reused."""
        self._check(frames)
        if not frames.latents.is_meta and not frames.latents.isfinite().all():
            raise MemopsError("the observed latents hold NaN or infinity")
        frames = attrs.evolve(frames, depth=frames.depth if self.model.memory.needs_depth else None).cpu()
        self._write(frames, self._ruler.after(frames.cameras, frames.depth))
        if self._context is not None:
            self._context += (frames.clone(),)

    @torch.no_grad()
    def step(self, cameras: Cameras, actions: Tensor | None = None, *, noise: Tensor | None = None) -> Frames:
        """Generate one latent for each camera, and add them to the history. `actions` [B, L, 4] default to idle."""
        turn = self._begin(cameras, actions, noise)
        return self._finish(turn, _sample([self], [turn])[0])

    @staticmethod
    @torch.no_grad()
    def step_together(rollouts: Sequence["Rollout"], paths: Sequence[tuple[Cameras, Tensor | None]]) -> list[Frames]:
        """`step` for several rollouts of one model, each with its own cameras and actions, in one backbone batch.

        Each memory is still read and written alone, so the result is that of separate steps, to rounding.
        """
        if len(paths) != len(rollouts) or len({id(rollout.model) for rollout in rollouts}) > 1:
            raise MemopsError("step_together takes rollouts of one model, and (cameras, actions) for each")
        turns = [rollout._begin(cameras, actions, None) for rollout, (cameras, actions) in zip(rollouts, paths)]
        batches = defaultdict(list)
        for number, rollout in enumerate(rollouts):
            batches[rollout._layout(turns[number].noisy)].append(number)
        latents: dict[int, Tensor] = {}
        for numbers in batches.values():
            latents.update(zip(numbers, _sample([rollouts[n] for n in numbers], [turns[n] for n in numbers])))
        return [rollout._finish(turns[number], latents[number]) for number, rollout in enumerate(rollouts)]

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except MemopsError as error:
            where = f"memory '{self.model.config.memory.name}', clip '{self.clip}', chunk {self.chunk}"
            raise MemopsError(f"{where}: {error}") from error

    def _hold_unit(self) -> None:
        """End the context. If it came in parts, measure it whole, and write it again where that changes the unit."""
        if self._context is not None and len(self._context) > 1:
            whole = Frames.cat(self._context)
            ruler = self.model.ruler().after(whole.cameras, whole.depth)
            if not ruler.agrees_with(self._ruler):
                state = None
                for part in self._context:
                    state = self.model.write(state, ruler.frames(part))
                self.state, self._ruler = state, ruler
        self._context = None

    def _begin(self, cameras: Cameras, actions: Tensor | None, noise: Tensor | None) -> _Turn:
        """Read the memory, and return the next chunk with noise for its latents."""
        if self._first is None or self._newest is None:
            raise MemopsError("observe at least one frame before the first step")
        check_target(cameras)
        keys = (self.seed, self.clip, self.chunk)
        batch, count = cameras.times.shape
        if actions is None and self._idle_by_default:
            actions = torch.zeros(batch, count, 4, dtype=torch.long, device="cpu")
        if noise is None:
            shape = (batch, count, *self.model.codec.latent_shape)
            noise = torch.randn(shape, generator=seeds.generator(*keys, "noise"), device="cpu")
        noisy = Frames(noise, cameras, actions, torch.zeros(batch, count, dtype=torch.bool, device="cpu"))
        self._check(noisy)
        with self._named_in_errors():
            self._hold_unit()
            ruler = self._ruler.after(cameras)
            target = ruler.cameras(cameras)
            self.tokens = self.model.recall(self.state, target, seeds.generator(*keys, "read"))
        self._read_from = (self.state, target.clone())
        return _Turn(noisy, ruler, first=ruler.cameras(self._first), newest=ruler.cameras(self._newest))

    def _layout(self, noisy: Frames) -> Hashable:
        """What chunks must have in common to share a batch."""
        assert self.tokens is not None
        text = None if self.text is None else self.text.shape[1:]
        return len(noisy), noisy.actions is None, len(self.tokens), self.tokens.cameras is None, text

    def _finish(self, turn: _Turn, latents: Tensor) -> Frames:
        frames = attrs.evolve(turn.noisy, latents=latents)
        with self._named_in_errors():
            if not latents.isfinite().all():
                assert self.tokens is not None
                check_finite_tokens(self.tokens)
                raise MemopsError("the backbone returned NaN or infinity")
            self._write(frames.cpu(), turn.ruler)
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

    def _write(self, frames: Frames, ruler: Ruler) -> None:
        self.state = self.model.write(self.state, ruler.frames(frames))
        self._ruler = ruler
        self._first = self._first or frames.cameras.take([0])
        self._newest = frames.cameras.take([-1])

    @torch.no_grad()
    def replay(self, frames: Frames) -> None:
        """Go on as if `step` had just generated `frames`, without running the backbone."""
        self._hold_unit()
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

    def fork(self) -> "Rollout":
        """An independent rollout with the same past."""
        twin = copy.copy(self)
        twin.state = unflatten(*flatten(self.state), self.model.device)
        return twin

    def save(self, path: str | Path) -> None:
        """Write everything but the model to one safetensors file."""
        scale = {"ruler": attrs.asdict(self._ruler), "context": self._context}
        tensors, outline = flatten({name: getattr(self, name) for name in _SAVED} | scale)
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
            # Before format 3, poses were taken to be in metres.
            rollout._ruler, rollout._context = Ruler(**saved.get("ruler", {"pace": None})), saved.get("context")
            if rollout._ruler.pace != model.ruler().pace:
                changed.append("another pace")
            # Format 1 names no weights, and a step without actions was given none at all.
            rollout._idle_by_default = notes.get("idle_by_default", False)
            if "weights" in notes:
                other = [part for part, now in _signatures(model).items() if notes["weights"][part] != now]
                if other and not changed and _is_plain_frames(rollout.state, model):
                    other = [part for part in other if part == "codec"]
                changed += [f"other {part} weights" for part in other]
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise MemopsError(f"{path}: not a saved rollout ({one_line(error)})") from None
        if changed:
            raise MemopsError(f"{path}: was saved from another model ({'; '.join(changed)}). Load that checkpoint.")
        return rollout


def _sample(rollouts: Sequence[Rollout], turns: Sequence[_Turn]) -> Sequence[Tensor]:
    """The clean latents of each rollout's noisy chunk, from one batch."""
    model, began = rollouts[0].model, time.perf_counter()
    backbone, sampler = model.backbone, model.config.sampler
    noisy = Frames.cat([turn.ruler.frames(turn.noisy) for turn in turns], 0)
    tokens = Tokens.cat([rollout.tokens for rollout in rollouts if rollout.tokens is not None], 0)
    first = Cameras.cat([turn.first for turn in turns], 0)
    newest = Cameras.cat([turn.newest for turn in turns], 0)
    chunk = Chunk(noisy.cameras, noisy.actions, first, newest, model.config.memory_frames)
    texts = [rollout.text for rollout in rollouts if rollout.text is not None]
    text = torch.cat(texts) if texts else None

    with rollouts[0]._named_in_errors():
        prepared, blank = backbone.prepare(tokens, text, chunk), None
        if sampler.guidance != 1 and text is not None:
            blank = backbone.prepare(tokens, torch.zeros_like(text), chunk)

        def velocity(z: Tensor, timestep: Tensor) -> Tensor:
            v = backbone.denoise(prepared, z, timestep).float()
            return v if blank is None else backbone.denoise(blank, z, timestep).float().lerp(v, sampler.guidance)

        latents = sampler.sample(velocity, upload(noisy.latents, model.device)).cpu()  # the copy waits for a GPU
    for rollout in rollouts:
        rollout.backbone_seconds = (time.perf_counter() - began) / len(rollouts)
    return [part.clone() for part in latents.split([len(turn.noisy.latents) for turn in turns])]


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


@torch.no_grad()
def _is_plain_frames(state: Any, model: WorldModel) -> bool:
    """Tell whether a state is only frames as they were seen: writing those frames then leaves their latents alone."""
    if not isinstance(state, Frames):
        return state is None
    if model.memory.needs_depth and state.depth is None:
        return False
    again = model.write(None, state)
    return isinstance(again, Frames) and torch.equal(again.latents, take(state.latents, again.indices()))
