"""One person's walk: the room, the path so far, and each model's rollout. What it holds is bounded."""

import copy
from collections import deque
from collections.abc import Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import Cameras, Frames

from ...datasets import steering, visibility
from ...datasets.base import VALIDATION, WorldConfig
from ...datasets.worlds import walk as walking
from ...datasets.worlds.clips import make_clip
from ...datasets.worlds.rendering import Rendering
from ...datasets.worlds.room import Room
from ..players import Player

FENCE = 2.0
"""How far from the room's centre one may walk, in metres. The crates stand beyond it."""
SAVED_FRAMES = 1000
"""The newest frames, which the saved video and path hold."""
_MOST_GENERATED, _KEPT_GENERATED = 80, 16
"""When a model's history has the first number of its own frames, it begins again with the newest few of them."""
_PACE = steering.Pace(step=walking.STEP, turn=walking.TURN, tilt=5.0)
_STEEPEST = np.sin(np.radians(15.5))
_DOWN = np.array([0.0, 1.0, 0.0])
_MOVING, _TILTING = slice(0, 2), 2


def on_map(c2w: np.ndarray) -> list[float]:
    """Return a camera's position and viewing direction as (x, z, dx, dz)."""
    return [round(float(value), 3) for value in (c2w[0, 3], c2w[2, 3], c2w[0, 2], c2w[2, 2])]


@attrs.frozen(eq=False)
class Moment:
    """One frame of a walk: its camera, the truth beside each model's frame [H, panels·W, 3], and what each used."""

    c2w: np.ndarray
    picture: Tensor
    in_use: list[list[list[float]]]


class Walk:
    """Each model has observed one look around the room. From then on it sees only its own frames."""

    @torch.no_grad()
    def __init__(self, players: Sequence[Player], seed: int = 0) -> None:
        self.players, self.size = [copy.copy(player) for player in players], players[0].model.codec.size
        clip = make_clip(WorldConfig(seed=seed), "1st", VALIDATION, 0, self.size)
        assert isinstance(clip.footage, Rendering) and isinstance(clip.footage.scene, Room)
        self.room, self.fps, self._lens = clip.footage.scene, clip.fps, clip.cameras.intrinsics[0, 0]
        self.context_path = clip.cameras.c2w[0, : clip.mark].numpy()

        self._contexts, opening = [], list(clip.pixels(None, clip.mark - 1, clip.mark))
        for player in self.players:
            codec = player.model.codec
            context = clip.with_latents(torch.stack(list(codec.encode(clip.pixels(None, 0, clip.mark)))), 0, stride=1)
            depth = visibility.depth_maps(clip, clip.mark, codec.latent_shape[1:]) if player.needs_depth else None
            self._contexts.append(attrs.evolve(context, depth=None if depth is None else depth[None]))
            player.start(self._contexts[-1])
            opening += codec.decode(context.latents[0, -1:])
        self._generated: list[list[Frames]] = [[] for _ in players]
        self.frames = 0
        self.moments = deque(
            [Moment(self.context_path[-1], torch.cat(opening, 1), [[] for _ in players])], SAVED_FRAMES
        )

    def _allowed(self, start: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the camera after one frame's keys, and those keys without any that would pass a limit."""
        codes = codes.copy()
        (wanted,) = steering.drive(start, codes[None], _PACE, _DOWN)
        if np.hypot(wanted[0, 3], wanted[2, 3]) > FENCE:
            codes[_MOVING] = 0
        if abs(wanted[1, 2]) > _STEEPEST:
            codes[_TILTING] = 0
        return steering.drive(start, codes[None], _PACE, _DOWN)[0], codes

    def _timed(self, frames: Frames, chunks_before: int) -> Frames:
        """Number a chunk's frames by its place in a model's history."""
        first = len(self.context_path) + chunks_before * len(frames)
        cameras = Cameras(frames.cameras.c2w, frames.cameras.intrinsics, first + torch.arange(len(frames))[None])
        return attrs.evolve(frames, cameras=cameras)

    def _forget_old_frames(self, number: int) -> None:
        player, generated = self.players[number], self._generated[number]
        if len(generated) * player.chunk < _MOST_GENERATED:
            return
        newest = generated[-max(_KEPT_GENERATED // player.chunk, 1) :]
        generated[:] = [self._timed(frames, place) for place, frames in enumerate(newest)]
        player.start(self._contexts[number], seed=self.frames)
        for frames in generated:
            player.replay(frames)

    def _draw(self, number: int, cameras: Cameras, actions: Tensor) -> tuple[Tensor, list[list[float]]]:
        """Have one model draw a chunk. Return its frames [L, H, W, 3], and where those that it drew on were taken."""
        self._forget_old_frames(number)
        player, generated = self.players[number], self._generated[number]
        blank = torch.zeros(1, len(cameras), *player.model.codec.latent_shape)
        made = player.step(self._timed(Frames(blank, cameras, actions), len(generated)))
        history = [*self.context_path, *(c2w for frames in generated for c2w in frames.cameras.c2w[0].numpy())]
        generated.append(made)
        pixels = torch.stack(list(player.model.codec.decode(made.latents[0])))
        return pixels, [on_map(history[frame]) for frame in player.in_use()]

    @torch.no_grad()
    def step(self, keys: str) -> list[Moment]:
        """Hold `keys`, such as "w+left" or "wait", for one chunk."""
        codes, path, pressed = steering.parse_keys(keys)[0], [self.moments[-1].c2w], []
        for _ in range(self.players[0].chunk):
            c2w, allowed = self._allowed(path[-1], codes)
            path.append(c2w)
            pressed.append(allowed)
        cameras, actions = Cameras.from_c2w(np.array(path[1:]), self._lens), torch.from_numpy(np.array(pressed))[None]

        truth, _ = self.room.render(cameras, self.size)
        drawn, in_use = zip(*(self._draw(number, cameras, actions) for number in range(len(self.players))))
        pictures = torch.cat([truth, *drawn], 2)
        moments = [Moment(c2w, picture, list(in_use)) for c2w, picture in zip(path[1:], pictures)]
        self.moments.extend(moments)
        self.frames += len(moments)
        return moments
