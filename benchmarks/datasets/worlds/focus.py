"""The pixels that a task is about. Each function gives a mask [H, W] for every frame from the mark on."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import visibility
from ..clip import Clip
from .rendering import Rendering


def focused(clip: Clip, question: str, masks: Callable[..., Iterator[Tensor]], **more: Any) -> Clip:
    """Give the clip its task's `question`, and `masks(footage, mark, **more)` as its focus."""
    return attrs.evolve(clip, question=question, focus=functools.partial(masks, clip.footage, clip.mark, **more))


@functools.lru_cache(maxsize=128)  # every row of a run asks for the same masks
def _sighted(footage: Rendering, mark: int, start: int, stop: int) -> Tensor:
    """[T, 2, h, w]: whether frames `start` to `stop` saw a pixel's surface; whether most that faced it did not."""
    depth = footage.depth_at(visibility.GRID, footage.info.frames)
    witnesses = footage.cameras.take(slice(start, stop))
    masks = []
    for frame in range(mark, len(depth)):
        points = visibility.surface_points(footage.cameras.take([frame]), depth[frame : frame + 1])
        faced, seen = visibility.sights(witnesses, depth[start:stop], points.view(-1, 3))
        masks.append(torch.stack([seen.any(0), 2 * seen.sum(0) < faced.sum(0)]))
    return torch.stack(masks).unflatten(2, visibility.GRID)


def _enlarged(masks: Tensor, footage: Rendering) -> Iterator[Tensor]:
    for mask in masks:
        yield F.interpolate(mask[None, None].byte(), footage.info.size, mode="nearest-exact")[0, 0].bool()


def seen_before(footage: Rendering, mark: int, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
    """Surface that the context showed, or its frames `start` to `stop`."""
    return _enlarged(_sighted(footage, mark, start, mark if stop is None else stop)[:, 0], footage)


def often_hidden(footage: Rendering, mark: int) -> Iterator[Tensor]:
    """Surface that the context showed, but that was hidden from most of the frames that faced it."""
    return _enlarged(_sighted(footage, mark, 0, mark).all(1), footage)
