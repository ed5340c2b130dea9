"""A memory's model and a cache policy's, driven in one way: a chunk at a time, by `walk` and `look`."""

import copy
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from memops import CachePolicy, CausalModel, CausalRollout, Frames, MemopsError, Rollout, WorldModel
from memops.causal.model import is_causal
from memops.files import hub
from memops.memory import patch_grid

from ..training.cache import DEFAULT_CAPTION
from .causal_setup import Setup

NO_SOURCE = -1


class Player(ABC):
    """One history of a model. Its latents are of a batch of one, and each covers one frame."""

    name: str
    folder: Path
    model: Any
    chunk: int
    needs_depth: bool
    rollout: Any
    unsampled_passes = 0
    """How many of a step's last passes through the backbone make no picture."""

    @abstractmethod
    def start(self, context: Frames, seed: int = 0) -> None:
        """Forget all, and observe the `context`."""

    @abstractmethod
    def step(self, target: Frames) -> Frames:
        """Generate the latents for the cameras and actions of `target`."""

    @abstractmethod
    def replay(self, generated: Frames) -> None:
        """Go on as if `step` had just returned these frames."""

    @abstractmethod
    def in_use(self) -> list[int]:
        """List the frames of the history that the latest chunk drew on."""

    @abstractmethod
    def key_ids(self, layer: int) -> Tensor:
        """During a step, number the past tokens that lead a layer's keys: [N, 1 or heads]."""

    @abstractmethod
    def tokens(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """After a step, return each token's frame in the history or `NO_SOURCE`, and its (time, row, column)."""

    def fork(self) -> "Player":
        """Return an independent player with the same past and the same model."""
        return copy.deepcopy(self, {id(self.model): self.model, id(self.model.backbone): self.model.backbone})

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of a frame's tokens."""
        return patch_grid(self.model.backbone, self.model.codec.latent_shape)

    def _text(self) -> Tensor | None:
        texts = self.model.backbone.encode_text([DEFAULT_CAPTION])
        return texts[0][None] if texts else None


class MemoryPlayer(Player):
    def __init__(self, model: WorldModel, folder: Path) -> None:
        self.model, self.folder, self.name = model, folder, model.config.memory.name
        self.chunk, self.needs_depth = model.config.chunk, model.memory.needs_depth

    def start(self, context: Frames, seed: int = 0) -> None:
        self.rollout = Rollout(self.model, seed=seed, text=self._text())
        self.rollout.observe(context)

    def step(self, target: Frames) -> Frames:
        return self.rollout.step(target.cameras, target.actions)

    def replay(self, generated: Frames) -> None:
        self.rollout.replay(generated)

    def in_use(self) -> list[int]:
        sources = self.rollout.sources
        return [] if sources is None else sources[sources >= 0].unique().tolist()

    def key_ids(self, layer: int) -> Tensor:
        return torch.arange(len(self.rollout.tokens))[:, None]

    def tokens(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        read = self.rollout.tokens
        sources = torch.full_like(ids, NO_SOURCE) if read.source is None else read.source[0, ids].cpu()
        return sources, read.positions[0, ids].cpu().float()


class PolicyPlayer(Player):
    unsampled_passes = 1  # the clean pass, which writes the cache

    def __init__(self, model: CausalModel, folder: Path, name: str, policy: CachePolicy) -> None:
        self.model, self.folder, self.name, self.policy = model, folder, f"policy:{name}", policy
        self.chunk, self.needs_depth = model.config.block, policy.needs_depth

    def start(self, context: Frames, seed: int = 0) -> None:
        self.rollout = CausalRollout(self.model, self.policy, seed=seed, text=self._text())
        self.rollout.observe(context.latents, context.cameras, context.depth)

    def step(self, target: Frames) -> Frames:
        latents = self.rollout.step(target.cameras)
        return attrs.evolve(target, latents=latents, observed=torch.zeros_like(target.observed))

    def replay(self, generated: Frames) -> None:
        self.rollout.replay(generated.latents, generated.cameras)

    def in_use(self) -> list[int]:
        return self.rollout.cache.attended()[0]

    def key_ids(self, layer: int) -> Tensor:
        (held,), (rows, columns) = self.rollout.cache.read(layer), self.grid
        return (held.latents * rows * columns + held.cells).cpu()

    def tokens(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = self.grid
        latents, cells = ids // (rows * columns), ids % (rows * columns)
        return latents, torch.stack([latents, cells // columns, cells % columns], 1).float()


def load(checkpoint: str | Path, policy: Any = None) -> Player:
    """Load a checkpoint on the CPU. A causal model takes a `policy`, and has a default one."""
    folder = hub.locate(checkpoint)
    player: Player
    if is_causal(folder):
        setup = Setup(checkpoint, {"device": "cpu"})
        named = setup.policy(policy)
        if lack := setup.lack(named.policy) or (None if setup.model.has_cameras else "this model reads no cameras"):
            raise MemopsError(f"{checkpoint} cannot run the policy {named.name} here: {lack}")
        player = PolicyPlayer(setup.model, folder, named.name, named.policy)
    elif policy is not None:
        raise MemopsError(f"{checkpoint}: has a memory, so it takes no --policy. Use starter:causal.")
    else:
        player = MemoryPlayer(WorldModel.from_pretrained(folder), folder)
    if player.model.codec.stride != 1:
        raise MemopsError(f"{checkpoint}: its codec packs several frames in a latent. Use a model of a cpu preset.")
    return player
