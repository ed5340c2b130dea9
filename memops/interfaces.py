"""The classes that plugins derive from. Those of memories and codecs have files of their own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import attrs
from torch import Tensor, nn
from typing_extensions import Self

from .codec import Codec
from .component import Component
from .files.storage import load_strictly
from .memory import Embed, LatentShape, MemoryOperator, Size
from .values import Cameras, Tokens

__all__ = [
    "Backbone",
    "Chunk",
    "Codec",
    "Embed",
    "Estimate",
    "Estimator",
    "Evidence",
    "LatentShape",
    "MemoryOperator",
    "Objective",
    "Size",
    "Teacher",
]


@attrs.frozen(eq=False)
class Chunk:
    """What is known of the frames to generate. `first` and `newest` are cameras of the history."""

    cameras: Cameras | None = None
    actions: Tensor | None = None
    first: Cameras | None = None
    newest: Cameras | None = None
    start: int = 0
    """The time position of the first target: the memory's budget in frames."""


class Backbone(Component, nn.Module, ABC):
    """A flow-matching denoiser that attends to memory tokens. It is its own `Embed`."""

    width: int
    """A token's channels."""

    def __init__(self, config: Any, *, latent_shape: LatentShape, base: str | None = None) -> None:
        super().__init__()
        self.config, self.latent_shape, self.base = config, latent_shape, base

    @classmethod
    def initial(cls, config: Any, *, latent_shape: LatentShape, base: str | None = None) -> Self:
        """The backbone that training starts from. Override this to load the pretrained `base`."""
        return cls(config, latent_shape=latent_shape, base=base)

    @classmethod
    def restored(
        cls, config: Any, weights: Mapping[str, Tensor], where: object, *, latent_shape: LatentShape, base: str | None
    ) -> Self:
        """The backbone whose `stored()` gave `weights`."""
        backbone = cls(config, latent_shape=latent_shape, base=base)
        load_strictly(backbone, weights, where)
        return backbone

    def stored(self) -> dict[str, Tensor]:
        """The weights that a checkpoint holds."""
        return self.state_dict()

    def repeated_blocks(self) -> Sequence[nn.Module]:
        """The modules to shard, recompute and compile one by one."""
        return ()

    def self_attention_layers(self) -> Sequence[nn.Module]:
        """List the modules in which targets meet the memory's tokens through `attend`, so that `look` can watch."""
        return ()

    def encode_text(self, captions: Sequence[str]) -> list[Tensor] | None:
        """An embedding [tokens, channels] a caption, or None for a backbone that reads no text."""
        return None

    @abstractmethod
    def patches(self, latents: Tensor) -> Tensor:
        """See `Embed`."""

    @abstractmethod
    def cameras(self, cameras: Cameras, origin: Cameras) -> Tensor:
        """See `Embed`."""

    @abstractmethod
    def prepare(self, tokens: Tokens | None, text: Tensor | None, chunk: Chunk) -> Any:
        """Everything that stays the same over a chunk's denoising steps."""

    @abstractmethod
    def denoise(self, prepared: Any, noisy: Tensor, timestep: Tensor, taps: list[Tensor] | None = None) -> Tensor:
        """The velocity (noise minus clean) for `noisy` [B, L, C, H, W] at `timestep` [B] in [0, 1000].

        Each layer's target activations [B, L, h, w, d] are appended to `taps`.
        """


class Teacher(Component, nn.Module, ABC):
    """A frozen model whose features of a frame are the target of an objective."""

    licence: ClassVar[str] = "not stated"
    """Of its weights, for `list` to show."""
    needs_depth: ClassVar[bool] = False
    """Whether it must be given the frames' depth."""
    grid: Size
    """The rows and columns of its features."""
    width: int
    """Their channels."""

    def __init__(self, config: Any, *, size: Size) -> None:
        super().__init__()
        self.config, self.size = config, size

    @abstractmethod
    def forward(self, pixels: Tensor, cameras: Cameras, depth: Tensor | None = None) -> Tensor:
        """Features [B, T, h, w, c] of pixels [B, T, 3, H, W] in [0, 1] and z-depth [B, T, H, W] in metres.

        The grid covers the whole frame evenly.
        """


@attrs.frozen(eq=False)
class Evidence:
    """What one training step shows an objective.

    `cameras` and the teacher's `features` [B, T, h, w, c] are those of the frames that the objective asked for.
    `activations` has each backbone layer's target tokens [B, L, h, w, d], if it asked for the targets.
    """

    memory: Tokens
    origin: Cameras
    cameras: Cameras
    features: Tensor | None
    activations: Sequence[Tensor] = ()


class Objective(Component, nn.Module, ABC):
    """A training-only loss. It is never built for a rollout."""

    frames: ClassVar[Literal["history", "target"]] = "history"
    """Whose features it needs: one random history frame's, or the targets'."""
    needs_teacher: ClassVar[bool] = True
    """Without one, `grid` is (0, 0), `channels` is 0, and the evidence has no `features`."""

    def __init__(self, config: Any, *, width: int, grid: Size, channels: int) -> None:
        super().__init__()
        self.config = config

    @abstractmethod
    def forward(self, evidence: Evidence) -> Tensor:
        """The weighted loss, a scalar."""

    def predict(self, evidence: Evidence) -> Tensor:
        """Predict the teacher's features [B, T, h, w, c] without reading them.

        An objective that defines this is saved beside the checkpoint, and `look` shows its prediction.
        """
        raise NotImplementedError


@attrs.frozen(eq=False)
class Estimate:
    """The cameras of a video (a batch of one), and z-depth [T, h, w] in their scale if it was estimated."""

    cameras: Cameras
    depth: Tensor | None = None


class Estimator(Component, ABC):
    """Recovers cameras, and perhaps depth, from video alone."""

    gives_depth: ClassVar[bool] = True
    """Whether its estimates can have `depth`."""
    reference_poses: ClassVar[str | None] = None
    """The COLMAP file, in a clip's folder, that holds this estimator's own poses of the true video."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def __call__(self, frames: Iterable[Tensor], intrinsics: Tensor) -> Estimate:
        """From uint8 frames [H, W, 3]. The normalised `intrinsics` [4] may be ignored."""
