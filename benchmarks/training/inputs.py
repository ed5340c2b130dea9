"""Builds the codec and the teacher, and turns clips into what a model is given, through the cache."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import attrs
from torch import Tensor

from memops import Backbone, Codec, Estimator, Frames, MemopsError, Teacher, create_teacher, seeds
from memops.config import Choice
from memops.errors import one_line
from memops.files.storage import read_tensors, write_tensors
from memops.interfaces import Size
from memops.registry import create

from ..datasets.clip import Clip, latent_count
from ..provenance.fingerprints import fingerprint
from ..support.damaged_files import read_or_discard
from ..support.messages import log
from .arrays import Array
from .cache import Cache


@contextmanager
def _blaming(component: str) -> Iterator[None]:
    """Name the component in any error of the block."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the system's own, such as a full disk
        raise MemopsError(f"{component}: {one_line(error)}") from error


def build_codec(choice: Choice, size: Size, base: str | None, checkpoint: Path | None) -> Codec:
    """Build a codec, with the weights that the `checkpoint` folder has for it."""
    with seeds.seeded("codec"):
        codec = create("codec", choice.name, choice.config, size=size, base=base)
    if checkpoint and (path := checkpoint / "codec.safetensors").exists():
        codec.restore(read_tensors(path)[0], path)
    return codec


@attrs.frozen(eq=False, slots=False, kw_only=True)
class Inputs:
    """`depth_estimator` is None where a memory that needs depth gets the clips' own."""

    cache: Cache
    codec_name: str
    teacher: Choice | None = None
    depth_estimator: Choice | None = None

    @property
    def codec(self) -> Codec:
        return self.cache.codec

    @property
    def _fitted_codec(self) -> Path:
        return self.cache.folder / "codecs" / f"{fingerprint(self.cache.key('codec'), self.codec.size)}.safetensors"

    def fit_codec(self, clips: Sequence[Clip]) -> None:
        """Fit a codec that learns, unless its weights are cached. Call `restore_codec` afterwards."""
        if read_or_discard(self._fitted_codec, read_tensors) is None:
            log.info("fitting the codec on the train clips")
            self.codec.fit([functools.partial(clip.pixels, self.codec.size) for clip in clips])
            write_tensors(self._fitted_codec, self.codec.stored())

    def restore_codec(self) -> None:
        self.codec.restore(read_tensors(self._fitted_codec)[0], self._fitted_codec)

    def build_teacher(self) -> Teacher | None:
        """Its weights load on first use, and are freed with it."""
        if self.teacher is None:
            return None
        return create_teacher(self.teacher.name, size=self.codec.size, **self.teacher.config)

    def features(self, clip: Clip, teacher: Teacher) -> Array:
        assert self.teacher is not None
        with _blaming(f"teacher '{self.teacher.name}'"):
            return self.cache.features(clip, teacher)

    def latents(self, clip: Clip, frames: int) -> Array:
        with _blaming(f"codec '{self.codec_name}', clip '{clip.name}'"):
            return self.cache.latents(clip, frames)

    @functools.cached_property
    def _depth_estimator(self) -> Estimator | None:
        choice = self.depth_estimator
        return None if choice is None else create("estimator", choice.name, choice.config)

    def depth(self, clip: Clip, frames: int) -> Array:
        with _blaming(f"the depth of clip '{clip.name}'"):
            return self.cache.depth(clip, frames, self._depth_estimator)

    def text(self, clip: Clip, backbone: Backbone) -> Tensor | None:
        """Return the caption's embedding [1, tokens, channels], if the backbone reads text."""
        texts = self.cache.texts([clip], backbone)
        return None if texts is None else texts[0][:][None]

    def context(self, clip: Clip, with_depth: bool = False, donor: Clip | None = None) -> Frames:
        """Return what a model observes of a clip. With a `donor`, that clip's pictures stand at this one's cameras."""
        source, stride = donor or clip, self.codec.stride
        latents = self.latents(source, source.mark)[:]
        places = [place % len(latents) for place in range(latent_count(clip.mark, stride))]
        depth = self.depth(source, source.mark)[:][places][None] if with_depth else None
        return attrs.evolve(clip.with_latents(latents[places], 0, stride), depth=depth)
