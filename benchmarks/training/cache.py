"""Latents, teacher features and text embeddings: computed once, keyed on content and settings, memory-mapped."""

import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from memops import Backbone, Codec, MemopsError, Teacher
from memops.config import unstructure
from memops.registry import registry
from memops.storage import atomic

from ..datasets.clip import Clip, file_digest, fingerprint, first_frames, latent_count
from ..datasets.video import groups

DEFAULT_CAPTION = "A video rendered in Unreal Engine."
"""The GIM-World release's, for clips that have none."""


@functools.lru_cache(maxsize=128)  # each holds a file open
def _mapped(path: Path) -> np.ndarray:
    return np.load(path, mmap_mode="r", allow_pickle=False)


@attrs.frozen
class Array:
    """A float16 array on disk."""

    path: Path
    shape: tuple[int, ...]

    @property
    def missing_bytes(self) -> int:
        return 0 if self.path.exists() else 2 * math.prod(self.shape)

    def fill(self, rows: Callable[[], Iterable[Tensor]]) -> "Array":
        """Write the rows one at a time, unless the file is there."""
        if not self.path.exists():
            with atomic(self.path) as draft, draft.open("wb") as file:
                header = {"descr": "<f2", "fortran_order": False, "shape": self.shape}
                np.lib.format.write_array_header_1_0(file, header)
                for _, row in zip(range(self.shape[0]), rows(), strict=True):
                    file.write(row.half().cpu().numpy().tobytes())
        return self

    def __getitem__(self, index: slice) -> Tensor:
        return torch.from_numpy(_mapped(self.path)[index].astype(np.float32))


def weights_identity(source: str | None) -> object:
    """A hub id as it is. A folder by samples of its files, since hashing many gigabytes takes minutes."""
    if source is None or not Path(source).is_dir():
        return source
    paths = sorted(chain(*(Path(source).rglob(f"*.{kind}") for kind in ("json", "safetensors"))))
    return fingerprint([(path.name, _sample(path, path.stat().st_mtime_ns)) for path in paths])


@functools.cache
def _sample(path: Path, _modified: int) -> str:
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(size // 256, 2**16)):
            file.seek(start)
            digest.update(file.read(2**16))
    return f"{size} {digest.hexdigest()}"


def plugin_source(cls: type) -> str | None:
    """A hash of the file that defines a plugin's component, so that an edit to it is noticed. None for a built-in."""
    entries = (entry for kind in registry().entries.values() for entry in kind.values())
    outside = any(entry.target is cls and entry.origin != "built-in" for entry in entries)
    return file_digest(Path(path)) if outside and (path := inspect.getsourcefile(cls)) else None


def _identity(component: Codec | Teacher) -> object:
    settings = unstructure(component.config)
    source = getattr(component, "base", None) or settings.get("model")
    name = type(component).__qualname__ + (plugin_source(type(component)) or "")
    return name, settings, component.size, weights_identity(source)


@attrs.frozen
class Cache:
    folder: Path
    codec: Codec

    def _array(self, kind: str, key: object, *shape: int) -> Array:
        return Array(self.folder / kind / f"{fingerprint(key, shape)}.npy", shape)

    def latent_array(self, clip: Clip, frames: int) -> Array:
        count = latent_count(frames, self.codec.stride)
        return self._array("latents", (clip.footage.digest, _identity(self.codec)), count, *self.codec.latent_shape)

    def latents(self, clip: Clip, frames: int) -> Array:
        """The latents of the clip's first `frames` frames. No later frame is read."""
        return self.latent_array(clip, frames).fill(lambda: self.codec.encode(clip.pixels(self.codec.size, 0, frames)))

    def feature_array(self, clip: Clip, teacher: Teacher) -> Array:
        key, count = ((clip.digest, self.codec.stride, _identity(teacher)), latent_count(len(clip), self.codec.stride))
        return self._array("features", key, count, *teacher.grid, teacher.width)

    def features(self, clip: Clip, teacher: Teacher) -> Array:
        """The teacher's features of each latent's first frame."""
        array = self.feature_array(clip, teacher)
        wanted = set(first_frames(array.shape[0], self.codec.stride).tolist())
        device = self.codec.device

        @torch.no_grad()
        def rows() -> Iterator[Tensor]:
            depths = clip.footage.depth()
            either: Iterable[Any] = depths or repeat(None)
            frames = enumerate(zip(clip.pixels(teacher.size), either))
            chosen = ((i, *frame) for i, frame in frames if i in wanted)
            for group in groups(chosen, min(max(2**21 // math.prod(teacher.size), 1), 64)):
                index, pixels, depth = zip(*group)
                images = torch.stack(pixels).to(device).permute(0, 3, 1, 2)[None] / 255
                known = torch.stack(depth)[None].to(device) if depths else None
                features = teacher.to(device)(images, clip.cameras.take(list(index)), known)
                if features.shape != (1, len(group), *array.shape[1:]) or not features.half().isfinite().all():
                    raise MemopsError(
                        f"teacher {type(teacher).__name__} returned {list(features.shape)} for clip '{clip.name}': "
                        f"it must return finite {[1, len(group), *array.shape[1:]]}, as its grid and width say"
                    )
                yield from features[0]

        return array.fill(rows)

    def texts(self, clips: Sequence[Clip], backbone: Backbone) -> list[Array] | None:
        """Each clip's caption embedding, or None if the backbone reads no text."""
        if backbone.encode_text([]) is None:
            return None
        captions = [clip.caption or DEFAULT_CAPTION for clip in clips]
        key = (
            type(backbone).__qualname__,
            weights_identity(backbone.base),
            getattr(backbone.config, "text_tokens", None),
        )
        paths = {caption: self._array("text", (key, caption)).path for caption in captions}
        new = [caption for caption, path in paths.items() if not path.exists()]
        for caption, embedding in zip(new, backbone.encode_text(new) or ()):
            Array(paths[caption], tuple(embedding.shape)).fill(embedding.unbind)
        return [Array(paths[caption], _mapped(paths[caption]).shape) for caption in captions]
