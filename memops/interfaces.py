"""The classes that plugins derive from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol

import attrs
import torch
from torch import Tensor, nn
from typing_extensions import Self

from .component import Component
from .errors import MemopsError
from .storage import load_strictly
from .values import Cameras, Frames, Index, Tokens, take

LatentShape = tuple[int, int, int]
Size = tuple[int, int]


class Embed(Protocol):
    """The backbone's input layers, lent to a memory."""

    def patches(self, latents: Tensor) -> Tensor:
        """[B, T, C, H, W], from any device, as tokens [B, T, h, w, d] on the backbone's."""

    def cameras(self, cameras: Cameras, origin: Cameras) -> Tensor:
        """Features [B, T, h or 1, w or 1, 12] relative to `origin`, one camera a batch item."""


def patch_grid(embed: Embed, latent_shape: LatentShape) -> Size:
    """The rows and columns of one frame's tokens."""
    # Not under no_grad: autocast would cache the weights that it cast here, and their gradient would be lost.
    rows, columns = embed.patches(torch.zeros(1, 1, *latent_shape, device="cpu")).shape[2:4]
    return rows, columns


class MemoryOperator(Component, nn.Module, ABC):
    """Turns a history of any length into at most `budget` tokens.

    The state is a tree of tensors and value types that lives outside the module. It starts as None, and
    neither method may change it in place.
    """

    objectives: ClassVar[tuple[str, ...]] = ()
    """The training-only losses that this memory has by default."""
    needs_depth: ClassVar[bool] = False
    """Whether observed frames must come with `depth`. Other memories are never given it."""

    def __init__(self, config: Any, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__()
        self.config, self.width, self.latent_shape, self.budget = config, width, latent_shape, budget

    def setup(self, embed: Embed) -> None:
        """Initialise from the backbone, once, before training."""

    def write(self, state: Any, frames: Frames, embed: Embed) -> Any:
        """The state after seeing `frames`. By default it is all the frames so far."""
        return frames if state is None else Frames.cat([state, frames])

    @abstractmethod
    def read(self, state: Any, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        """At most `budget` tokens for generating what the `target` cameras see."""

    def losses(self, state: Any, history: Frames, embed: Embed) -> Mapping[str, Tensor]:
        """The memory's own weighted training losses by name, each a scalar. `state` is what `history` wrote."""
        return {}

    def sources(self, state: Any, target: Cameras, tokens: Tokens) -> Tensor | None:
        """Indices [B, K] of the history frames that `tokens`, read for `target`, drew on; -1 is padding.

        By default they are those in `tokens.source`. None says that the memory cannot name them.
        """
        return tokens.source

    def repeated_blocks(self) -> Sequence[nn.Module]:
        """The modules whose activations training may recompute, one by one, instead of holding them."""
        return ()

    def grid(self, embed: Embed) -> tuple[int, int, int]:
        """The budget as whole frames of tokens: (frames, rows, columns)."""
        rows, columns = patch_grid(embed, self.latent_shape)
        if self.budget < rows * columns:
            raise MemopsError(f"a budget of {self.budget} tokens is less than one frame of {rows * columns}")
        return self.budget // (rows * columns), rows, columns

    def select(self, frames: Frames, index: Index, embed: Embed) -> Tokens:
        """The tokens of some frames, with their cameras, placed in order just before the targets."""
        places = torch.arange(len(frames), device="cpu")[index.cpu() if isinstance(index, Tensor) else index]
        chosen = frames.take(places)
        values = embed.patches(chosen.latents)
        start = self.budget // (values.shape[2] * values.shape[3]) - len(chosen)
        return Tokens.from_grid(values, start, chosen.cameras, take(frames.indices(), places))

    def keep_ends(self, state: Frames | None, frames: Frames, *, newest: int, first: int = 0) -> Frames:
        """For a bounded `write`: of `state` and then `frames`, the `first` few and the `newest`, at least one.

        The result's `source` has their indices in the whole history, and `select` passes those on.
        """
        if newest < 1 or first < 0:
            raise MemopsError(f"keep_ends needs newest ≥ 1 and first ≥ 0, not {newest} and {first}")
        source = torch.arange(len(frames), device="cpu").expand(len(frames.latents), -1)
        if state is None:
            history = attrs.evolve(frames, source=source)
        else:
            known = state.indices()
            later = attrs.evolve(frames, source=known[:, -1:] + 1 + source)
            history = Frames.cat([attrs.evolve(state, source=known), later])
        places = torch.arange(len(history), device="cpu")
        return history.take(places[(places < first) | (places >= len(history) - newest)])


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


class Codec(Component, ABC):
    """Streams between uint8 frames [H, W, 3] and normalised latents [C, h, w].

    The first latent covers one frame, and each later one `stride` frames.
    """

    stride: ClassVar[int] = 1
    lead_in: ClassVar[int] = 1
    """How many earlier latents the decoder should see before those to show."""
    latents_are_images: ClassVar[bool] = False
    """Whether a latent's three channels are colours, so that training may recolour them."""
    needs_fitting: ClassVar[bool] = False
    """Whether `fit` must run before anything is encoded."""
    latent_shape: LatentShape

    def __init__(self, config: Any, *, size: Size, base: str | None = None) -> None:
        self.config, self.size, self.base = config, size, base
        self.device = torch.device("cpu")

    def fit(self, videos: Sequence[Callable[[], Iterable[Tensor]]]) -> None:
        """Learn from the training clips, each a function that gives its frames. Afterwards `stored` is cached."""
        return None

    def stored(self) -> dict[str, Tensor]:
        """The weights that a checkpoint holds. By default, those of every module and tensor that the codec has."""
        weights = {}
        for name, part in self._weighted_parts().items():
            if isinstance(part, Tensor):
                weights[name] = part
            else:
                weights |= part.state_dict(prefix=f"{name}.")
        return weights

    def restore(self, weights: Mapping[str, Tensor], where: object) -> None:
        """Take back the weights that `stored` gave. `where` names their origin in errors."""
        holder = nn.Module()
        for name, part in self._weighted_parts().items():
            if isinstance(part, Tensor):
                holder.register_buffer(name, part.data)
            else:
                holder.add_module(name, part)
        load_strictly(holder, weights, where)

    def _weighted_parts(self) -> dict[str, nn.Module | Tensor]:
        parts = dict(vars(self))
        if isinstance(self, nn.Module):
            parts |= self._modules | self._parameters | self._buffers
        return {name: part for name, part in parts.items() if isinstance(part, nn.Module | Tensor)}

    @abstractmethod
    def encode(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        """Frames that do not complete a latent are dropped."""

    @abstractmethod
    def decode(self, latents: Iterable[Tensor]) -> Iterator[Tensor]: ...


class Teacher(Component, nn.Module, ABC):
    """A frozen model whose features of a frame are the target of an objective."""

    licence: ClassVar[str] = "not stated"
    needs_depth: ClassVar[bool] = False
    grid: Size
    width: int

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
    """A training-only loss. It is never built for inference, nor saved in a checkpoint."""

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


@attrs.frozen(eq=False)
class Estimate:
    """The cameras of a video (a batch of one), and z-depth [T, h, w] in their scale if it was estimated."""

    cameras: Cameras
    depth: Tensor | None = None


class Estimator(Component, ABC):
    """Recovers cameras, and perhaps depth, from video alone."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def __call__(self, frames: Iterable[Tensor], intrinsics: Tensor) -> Estimate:
        """From uint8 frames [H, W, 3]. The normalised `intrinsics` [4] may be ignored."""
