"""The class that outside world models derive from, and what they are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from memops import Cameras
from memops.component import Component
from memops.interfaces import Size

from ...datasets.video import MAX_FRAMES


@attrs.frozen(eq=False, kw_only=True)
class Shot:
    """One video to make, already at the model's size, frame rate and length. `len(shot)` is its number of frames."""

    name: str
    """The clip's."""
    context: Tensor
    """uint8 [T, H, W, 3]: the frames that the video starts with. For a model that takes one image, T is 1."""
    cameras: Cameras
    """A camera for every frame of the video, the context's first, in the clip's own coordinates."""
    actions: Tensor
    """[F, 4]: the keys that lead to each frame, as MIND's codes (ws, ad, ud, lr)."""
    fps: float
    caption: str
    """Empty where the clip has none."""
    seed: int
    """For the model's noise. It depends on the clip and on `--seed`, and is below 2³¹."""
    folder: Path
    """An empty folder for this video's scratch files. It is removed on success, and kept after a failure."""

    def __len__(self) -> int:
        return len(self.cameras)

    @property
    def size(self) -> Size:
        """The frames' (height, width)."""
        return self.context.shape[1], self.context.shape[2]

    @property
    def image(self) -> Image.Image:
        """The last frame of the context."""
        return Image.fromarray(self.context[-1].numpy())

    @property
    def c2w(self) -> np.ndarray:
        """Camera-to-world matrices [F, 4, 4] of which the first is the identity, in metres with OpenCV's axes."""
        return self.cameras.relative_to(self.cameras.take([0])).c2w[0].numpy()

    @property
    def intrinsics(self) -> np.ndarray:
        """[F, 4]: (fx, fy, cx, cy) in the frames' pixels."""
        return self.cameras.intrinsics[0].numpy() * np.tile(self.size[::-1], 2)


class VideoModel(Component, ABC):
    """A world model that memops does not train. Declare what it takes, and define `generate`.

    memops resizes the context, resamples the path to `fps`, pads it to one of `lengths`, and undoes all that on the
    video. The declarations may be set in `__init__`, which must stay cheap: load weights in `setup`.
    """

    size: Size | None = None
    """The (height, width) of its frames. By default, the clip's."""
    fps: float | None = None
    """Its frames a second. By default, the clip's."""
    lengths: range = range(2, MAX_FRAMES + 1)
    """The numbers of frames that its videos may have, with the context. `range(9, 962, 8)` is 8k + 1, up to 961."""
    context_frames: int | None = 1
    """The most frames that it can be given to start from. None is any number."""
    label: str = ""
    """What tables call it. By default, its registered name with the settings that were changed."""

    def __init__(self, config: Any = None) -> None:
        self.config = self.Config() if config is None else config

    def weights(self) -> Sequence[str | Path]:
        """List the files, folders and hub ids that its videos rest on. When one changes, they are made again."""
        return ()

    def setup(self, device: torch.device) -> None:
        """Load its weights. This is called once, and only if a video has to be made."""

    @abstractmethod
    def generate(self, shot: Shot) -> Iterable[Any]:
        """Give a frame for each of the shot's cameras, the context's first, as uint8 [H, W, 3] or as PIL images."""
