"""What one chunk costs: its seconds over several repeats, and its FLOPs, which no busy machine changes."""

import time
from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from memops import Rollout, WorldModel

from ..training.counting import flops_of
from . import generation
from .videos import ChunkNote

_FEWEST_REPEATS, _MOST_REPEATS = 3, 15
_ENOUGH_SECONDS = 0.5
"""After the fewest repeats, no more are begun once they have taken this long."""


class _Flops(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.total += flops_of(func, args, kwargs or {}, result)
        return result


def count_flops(work: Callable[[], object]) -> int:
    """Do the work, and count its matrix products, convolutions and attention. It must not be compiled."""
    with _Flops() as counter:
        work()
    return counter.total


def _second_chunk(model: WorldModel, order: generation.Order, seed: int) -> tuple[Rollout, tuple[Any, Any]]:
    """Roll out up to the order's second chunk, if it has one: the first also pays for reading the context."""
    clip, stride = order.clip, model.codec.stride
    rollout = Rollout(model, seed=seed, clip=clip.name, text=order.text)
    rollout.observe(order.context)
    *before, span = generation.chunks(clip.mark, order.count, stride, model.config.chunk)[:2]
    for earlier in before:
        rollout.step(*clip.conditions(*earlier, stride))
    return rollout, clip.conditions(*span, stride)


def chunk_flops(model: WorldModel, order: generation.Order, seed: int) -> int:
    rollout, conditions = _second_chunk(model, order, seed)
    return count_flops(lambda: rollout.step(*conditions))


def chunk_repeats(model: WorldModel, order: generation.Order, seed: int) -> list[ChunkNote]:
    """Time one chunk several times, each from a copy of the same state. Call it once the model is warm."""
    rollout, conditions = _second_chunk(model, order, seed)
    repeats: list[ChunkNote] = []
    while len(repeats) < _MOST_REPEATS:
        if len(repeats) >= _FEWEST_REPEATS and sum(repeat.seconds for repeat in repeats) > _ENOUGH_SECONDS:
            break
        twin = rollout.fork()
        began = time.perf_counter()
        twin.step(*conditions)
        repeats.append(ChunkNote(len(twin.tokens or ()), [], time.perf_counter() - began, twin.backbone_seconds))
    return repeats
