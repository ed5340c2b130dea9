"""Latents, depth, teacher features and text embeddings: computed once, and keyed on content and provenance."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from pathlib import Path

import attrs
import torch
from torch import Tensor

from memops import Backbone, Codec, Estimator, MemopsError, Ruler, Teacher

from ..datasets import visibility
from ..datasets.clip import Clip, first_frames, latent_count
from ..datasets.video import groups
from ..provenance.fingerprints import fingerprint
from .arrays import Array, stored_shape
from .depth import estimated_depth

DEFAULT_CAPTION = "A video rendered in Unreal Engine."
"""The GIM-World release's, for clips that have none."""
_TEACHER_PIXELS, _TEACHER_FRAMES = 2**21, 64
"""The most that a teacher is shown at once."""
_FARTHEST_DEPTH = 6e4
"""float16 holds no more."""


@attrs.frozen
class Cache:
    """`key` gives the digest of what has a role, such as "codec". A teacher sees poses and depths at `pace`."""

    folder: Path
    codec: Codec
    key: Callable[[str], str | None]
    pace: float | None = None

    def _path(self, kind: str, *key: object) -> Path:
        # Pretrained parts run in half precision on a GPU, so the kind of device is in every key.
        return self.folder / kind / f"{fingerprint(key, self.codec.device.type)}.npy"

    def _array(self, kind: str, key: object, shape: tuple[int, ...]) -> Array:
        return Array(self._path(kind, key, self.key("data set"), shape), shape)

    def latent_array(self, clip: Clip, frames: int) -> Array:
        shape = (latent_count(frames, self.codec.stride), *self.codec.latent_shape)
        return self._array("latents", (clip.footage.digest, self.key("codec"), self.codec.size), shape)

    def latents(self, clip: Clip, frames: int) -> Array:
        """The latents of the clip's first `frames` frames. No later frame is read."""
        return self.latent_array(clip, frames).fill(lambda: self.codec.encode(clip.pixels(self.codec.size, 0, frames)))

    def depth(self, clip: Clip, frames: int, estimator: Estimator | None) -> Array:
        """[latents, h, w] for the first `frames` frames: the clip's own, or else the `estimator`'s."""
        count, size = latent_count(frames, self.codec.stride), self.codec.latent_shape[1:]
        chosen = first_frames(count, self.codec.stride)

        def rows() -> Tensor:
            if estimator is not None:
                return estimated_depth(estimator, clip, chosen, size).clamp_max(_FARTHEST_DEPTH)
            known = visibility.depth_maps(clip, frames, size)
            assert known is not None
            return known[chosen].clamp_max(_FARTHEST_DEPTH)

        return self._array("depth", (clip.digest, self.key("depth"), self.codec.stride), (count, *size)).fill(rows)

    def feature_array(self, clip: Clip, teacher: Teacher) -> Array:
        shape = (latent_count(len(clip), self.codec.stride), *teacher.grid, teacher.width)
        key = (clip.digest, self.codec.stride, self.key("teacher"), teacher.size)
        return self._array("features", key if self.pace is None else (*key, self.pace), shape)

    def features(self, clip: Clip, teacher: Teacher) -> Array:
        """The teacher's features of each latent's first frame."""
        array = self.feature_array(clip, teacher)
        return array.fill(lambda: self._taught(clip, teacher, array.shape))

    @torch.no_grad()
    def _taught(self, clip: Clip, teacher: Teacher, shape: tuple[int, ...]) -> Iterator[Tensor]:
        device = self.codec.device
        wanted = set(first_frames(shape[0], self.codec.stride).tolist())
        depths = clip.footage.depth()
        ruler = Ruler(self.pace).after(clip.cameras)
        unit = 1.0 if ruler.unit is None or ruler.unit.isinf() else float(ruler.unit)
        frames = enumerate(zip(clip.pixels(teacher.size), repeat(None) if depths is None else depths))
        chosen = ((number, *frame) for number, frame in frames if number in wanted)
        batch = min(max(_TEACHER_PIXELS // math.prod(teacher.size), 1), _TEACHER_FRAMES)
        for group in groups(chosen, batch):
            numbers, pixels, depth = zip(*group)
            images = torch.stack(pixels).to(device).permute(0, 3, 1, 2)[None] / 255
            known = None if depths is None else _at_size(torch.stack(depth), teacher.size)[None].to(device) / unit
            features = teacher.to(device)(images, ruler.cameras(clip.cameras.take(list(numbers))), known)
            expected = (1, len(group), *shape[1:])
            if features.shape != expected or not features.half().isfinite().all():
                raise MemopsError(
                    f"teacher {type(teacher).__name__} returned {list(features.shape)} for clip '{clip.name}': "
                    f"it must return finite {list(expected)}, as its grid and width say"
                )
            yield from features[0]

    def texts(self, clips: Sequence[Clip], backbone: Backbone) -> list[Array] | None:
        """Each clip's caption embedding, or None if the backbone reads no text."""
        if backbone.encode_text([]) is None:
            return None
        captions = [clip.caption or DEFAULT_CAPTION for clip in clips]
        paths = {caption: self._path("text", self.key("backbone"), caption) for caption in captions}
        shapes = {caption: stored_shape(path) for caption, path in paths.items()}
        new = [caption for caption, shape in shapes.items() if shape is None]
        for caption, embedding in zip(new, backbone.encode_text(new) or ()):
            shapes[caption] = Array(paths[caption], tuple(embedding.shape)).fill(embedding.unbind).shape
        return [Array(paths[caption], shapes[caption] or ()) for caption in captions]


def _at_size(depth: Tensor, size: tuple[int, int]) -> Tensor:
    """Depth [T, h, w] at `size`, without blending across edges."""
    if depth.shape[1:] == size:
        return depth
    return torch.nn.functional.interpolate(depth[None].float(), size, mode="nearest-exact")[0]
