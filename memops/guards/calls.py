"""What is checked of the calls to a memory, and of what they return."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

from ..errors import MemopsError
from ..values import Cameras, Frames, Tokens
from .checks import check_finite_poses

if TYPE_CHECKING:
    from ..memory import MemoryOperator

_EMPTY = "the history is empty. Write at least one frame before the first read."


def _leaves(state: Any) -> Iterator[Any]:
    if isinstance(state, (dict, list, tuple)):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _leaves(part)
    else:
        yield state


def _batches(state: Any) -> Iterator[int]:
    """Yield the batch size of each value type in a state. A bare tensor could have any layout."""
    for leaf in _leaves(state):
        if isinstance(leaf, Frames):
            yield len(leaf.latents)
        elif isinstance(leaf, Cameras):
            yield len(leaf.c2w)


def _written(state: Any) -> int:
    """Count the frames that wrote a state, by the note on its frames, or else by the highest index that it holds."""
    count = 0
    for leaf in _leaves(state):
        if isinstance(leaf, Frames) and leaf.written is not None:
            return leaf.written
        if isinstance(leaf, Frames) and len(leaf):
            count = max(count, int(leaf.indices().max()) + 1)
        elif isinstance(leaf, Tokens) and leaf.source is not None and len(leaf):
            count = max(count, int(leaf.source.max()) + 1)
    return count


def _with_count(state: Any, written: int) -> Any:
    """Note the history's length on a state's frames, since a memory may have dropped the newest."""
    if isinstance(state, Frames):
        return attrs.evolve(state, written=written)
    if type(state) is dict:
        return {key: _with_count(part, written) for key, part in state.items()}
    if type(state) in (list, tuple):
        return type(state)(_with_count(part, written) for part in state)
    return state


def _check_poses(cameras: Cameras) -> None:
    if not torch.compiler.is_compiling():  # reading values would end the graph
        check_finite_poses(cameras.c2w)


def _check_batch(state: Any, batch: int, what: str) -> None:
    held = None
    for held in _batches(state):
        if held == batch:
            return
    if held is not None:
        raise MemopsError(f"the history has a batch of {held}, and the {what} a batch of {batch}")


def _check_frames(frames: Any, memory: "MemoryOperator") -> None:
    if not isinstance(frames, Frames):
        raise MemopsError(f"write takes memops.Frames, not {type(frames).__name__}")
    _check_poses(frames.cameras)
    shape = tuple(frames.latents.shape[2:])
    if shape != tuple(memory.latent_shape):
        raise MemopsError(f"this memory was built for latents of shape {tuple(memory.latent_shape)}, not {shape}")
    if memory.needs_depth and frames.depth is None and frames.observed.any():
        raise MemopsError(
            f"the memory {type(memory).__name__} needs depth, and these observed frames have none. "
            "Give Frames(depth=...) as [B, T, h, w], in metres."
        )


def check_target(target: Any) -> None:
    if not isinstance(target, Cameras):
        raise MemopsError(f"the targets must be memops.Cameras, not {type(target).__name__}")
    if not len(target):
        raise MemopsError("there are no target cameras. Give at least one.")
    _check_poses(target)


def _check_token_shapes(tokens: Any, memory: "MemoryOperator", batch: int) -> None:
    if not isinstance(tokens, Tokens):
        raise MemopsError(f"read returned {type(tokens).__name__}, not memops.Tokens")
    if len(tokens) > memory.budget:
        raise MemopsError(f"read returned {len(tokens)} tokens, over the budget of {memory.budget}")
    if len(tokens.values) != batch or tokens.values.shape[2] != memory.width:
        raise MemopsError(
            f"read returned values {list(tokens.values.shape)}, not [{batch}, N, {memory.width}] "
            "as the targets' batch and the backbone's width ask"
        )


def check_tokens(tokens: Any, memory: "MemoryOperator", batch: int) -> Tokens:
    """Return what `read` returned, if the backbone can use it.

    Values on a GPU are not read, which would wait for it. NaN there shows in the loss or the latents.
    """
    _check_token_shapes(tokens, memory, batch)
    if tokens.values.device.type == "cpu":
        check_finite_tokens(tokens)
    return tokens


def check_finite_tokens(tokens: Tokens) -> None:
    if not (tokens.values.isfinite().all() and tokens.positions.isfinite().all()):
        raise MemopsError("read returned NaN or infinity")


def check_losses(losses: Any) -> dict[str, Tensor]:
    """What `losses` returned, if training can add it up and log it."""
    if not isinstance(losses, Mapping):
        raise MemopsError(f"losses returned {type(losses).__name__}, not a dict of scalar tensors by name")
    for name, loss in losses.items():
        if not isinstance(name, str) or name in ("flow", "step"):
            raise MemopsError(f"{name!r} cannot name a memory's loss. Use any text but 'flow' and 'step'.")
        if not isinstance(loss, Tensor) or loss.ndim:
            raise MemopsError(f"the loss '{name}' must be a scalar tensor. Take its mean.")
    return dict(losses)


def _checked_write(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def checked(self: "MemoryOperator", state: Any, frames: Frames, *args: Any, **kwargs: Any) -> Any:
        if type(self).write is not checked:  # a subclass may hand `super().write` whatever it likes
            return write(self, state, frames, *args, **kwargs)
        _check_frames(frames, self)
        _check_batch(state, len(frames.latents), "new frames")
        if not len(frames):
            if state is None:
                raise MemopsError(_EMPTY)
            return state
        written = frames.written
        if written is None:  # otherwise they come from an outer memory, and have their indices
            start = _written(state)
            written = start + len(frames)
            frames = attrs.evolve(frames.numbered(start), written=written)
        return _with_count(write(self, state, frames, *args, **kwargs), written)

    return checked


def _checked_read(read: Callable[..., Tokens]) -> Callable[..., Tokens]:
    @functools.wraps(read)
    def checked(self: "MemoryOperator", state: Any, target: Cameras, *args: Any, **kwargs: Any) -> Tokens:
        if type(self).read is not checked:
            return read(self, state, target, *args, **kwargs)
        check_target(target)
        _check_batch(state, len(target.c2w), "targets")
        try:
            tokens = read(self, state, target, *args, **kwargs)
        except Exception as error:
            # Only now, since a memory that keeps nothing has such a state by right.
            if state is None or (isinstance(state, Frames) and not len(state)):
                raise MemopsError(_EMPTY) from error
            raise
        _check_token_shapes(tokens, self, len(target.c2w))
        return tokens

    return checked


def check_calls(cls: "type[MemoryOperator]") -> None:
    """Put the checks around a class's `write` and `read`, so that they hold whoever calls, and in any memory."""
    for name, add_checks in (("write", _checked_write), ("read", _checked_read)):
        method = getattr(cls, name)
        # An inherited method that has them stays inherited, or it would hide that of a later base class.
        if getattr(method, "checked", None) is not method and not getattr(method, "__isabstractmethod__", False):
            checked: Any = add_checks(method)
            checked.checked = checked
            setattr(cls, name, checked)
