"""The class that codecs derive from."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from .component import Component
from .errors import MemopsError
from .files.storage import load_strictly
from .memory import LatentShape, Size


def _weights_in(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, nn.Module):
        yield from value.state_dict(prefix=f"{name}.").items()
    elif isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _weights_in(f"{name}.{key}", part)


class Codec(Component, ABC):
    """Streams between uint8 frames [H, W, 3] and normalised latents [C, h, w].

    The first latent covers one frame, and each later one `stride` frames.
    """

    stride: ClassVar[int] = 1
    """How many frames each latent after the first covers."""
    lead_in: ClassVar[int] = 1
    """How many earlier latents the decoder should see before those to show."""
    latents_are_images: ClassVar[bool] = False
    """Whether a latent's three channels are colours, so that training may recolour them."""
    needs_fitting: ClassVar[bool] = False
    """Whether `fit` must run before anything is encoded."""
    latent_shape: LatentShape
    """A latent's channels, height and width."""

    def __init__(self, config: Any, *, size: Size, base: str | None = None) -> None:
        self.config, self.size, self.base = config, size, base
        self.device = torch.device("cpu")

    @abstractmethod
    def encode(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        """Frames that do not complete a latent are dropped.

        Start with `frames = self.checked_frames(frames)`.
        """

    @abstractmethod
    def decode(self, latents: Iterable[Tensor]) -> Iterator[Tensor]:
        """One frame for the first latent, and `stride` for each later one."""

    def checked_frames(self, frames: Iterable[Any], *, any_size: bool = False) -> Iterator[Tensor]:
        """For `encode`: tensors, arrays or images as uint8 tensors [H, W, 3], or an error.

        They must be of the codec's `size`, or with `any_size` all of one size.
        """
        size = None if any_size else tuple(self.size)
        for number, frame in enumerate(frames):
            pixels = frame if isinstance(frame, Tensor) else np.array(frame, order="C")
            shape = tuple(pixels.shape)
            if pixels.dtype != (torch.uint8 if isinstance(pixels, Tensor) else np.uint8):
                raise MemopsError(
                    f"frame {number} is {pixels.dtype}, and must be uint8 from 0 to 255. "
                    "For floats in [0, 1], multiply by 255 and round."
                )
            if len(shape) != 3 or shape[2] != 3:
                raise MemopsError(f"frame {number} has shape {list(shape)}, and must be RGB, channels last: [H, W, 3]")
            size = size or shape[:2]
            if shape[:2] != size:
                raise MemopsError(f"frame {number} has a height and width of {shape[:2]}, not {size}. Resize it.")
            yield pixels if isinstance(pixels, Tensor) else torch.from_numpy(pixels)

    def fit(self, videos: Sequence[Callable[[], Iterable[Tensor]]]) -> None:
        """Learn from the training clips, each a function that gives its frames. Afterwards `stored` is cached."""
        return None

    def stored(self) -> dict[str, Tensor]:
        """The weights that a checkpoint holds. By default, those of every module and tensor that the codec has.

        What a `functools.cached_property` loads is left out, since it can be loaded again.
        """
        return self._weights()

    def restore(self, weights: Mapping[str, Tensor], where: object) -> None:
        """Take back the weights that `stored` gave. `where` names their origin in errors."""
        for name, tensor in weights.items():
            if "." not in name and getattr(self, name, None) is None:  # `fit` made it
                setattr(self, name, tensor.clone())
        if weights.keys() - self._weights().keys():  # a codec may build its network on first use
            blank = torch.zeros(*self.size, 3, dtype=torch.uint8, device="cpu")
            list(self.decode(self.encode([blank])))

        holder = nn.Module()  # its buffers are our tensors, under names that may hold no dot
        for name, tensor in self._weights().items():
            holder.register_buffer(f"codec/{name.replace('.', '/')}", tensor.data)
        load_strictly(holder, {f"codec/{name.replace('.', '/')}": weights[name] for name in weights}, where)

    def _weights(self) -> dict[str, Tensor]:
        weights = dict(self.state_dict()) if isinstance(self, nn.Module) else {}
        for name, value in vars(self).items():
            cached = isinstance(getattr(type(self), name, None), functools.cached_property)
            if not cached and name not in ("_modules", "_parameters", "_buffers"):
                weights.update(_weights_in(name, value))
        return weights
