"""Inputs of any size for a training step and a rollout. All of them are on the host."""

import math

import torch

from memops import Cameras, Frames
from memops.nn.learner import Batch

_TURN_A_FRAME = math.radians(5)
_RADIUS = 2.0
_DEPTH = 3.0


def circling(count, start=0):
    """Cameras that walk round a circle, and so keep coming back."""
    with torch.device("cpu"):
        times = torch.arange(start, start + count)
        yaw = _TURN_A_FRAME * times
        c2w = torch.eye(4).repeat(count, 1, 1)
        c2w[:, 0, 0] = c2w[:, 2, 2] = yaw.cos()
        c2w[:, 0, 2], c2w[:, 2, 0] = yaw.sin(), -yaw.sin()
        c2w[:, 0, 3], c2w[:, 2, 3] = -_RADIUS * yaw.cos(), _RADIUS * yaw.sin()
        return Cameras.from_c2w(c2w, times=times)


def frames(count, shape, start=0, blank=False):
    """Observed frames with depth and actions. `blank` latents cost no time to draw."""
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(start)
        size = (1, count, *shape)
        return Frames(
            latents=torch.zeros(()).expand(size) if blank else torch.randn(size, generator=generator),
            cameras=circling(count, start),
            actions=torch.randint(3, (1, count, 4), generator=generator),
            depth=torch.full((1, count, *shape[1:]), _DEPTH),
        )


def batch(history, chunk, features=None, text=None):
    """One training sample: `chunk` targets that follow `history`."""
    target = frames(chunk, history.latents.shape[2:], start=len(history))
    return Batch(
        history=history,
        target=target,
        noise=target.latents.flip(1),
        level=torch.tensor([0.5], device="cpu"),
        probe=history.cameras.take([0]),
        features=features or {},
        text=text,
        read_seed=0,
    )
