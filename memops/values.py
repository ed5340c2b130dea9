"""What travels between a codec, a memory and a backbone. Every tensor has a batch axis."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from typing_extensions import Self

from .errors import MemopsError
from .guards import checks
from .nn.transfer import upload

Index = slice | Tensor | Sequence[int]
Concatenate = Callable[[Sequence[Tensor]], Tensor]


def _expect(name: str, tensor: Tensor, *shape: int | str) -> None:
    if not isinstance(tensor, Tensor):
        raise MemopsError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.ndim != len(shape) or any(isinstance(n, int) and n != m for n, m in zip(shape, tensor.shape)):
        raise MemopsError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")


def take(tensor: Tensor, index: Index) -> Tensor:
    """Index axis 1 by a slice, by [K] indices for the whole batch, or by [B, K] indices."""
    if isinstance(index, slice):
        return tensor[:, index]
    index = upload(index if isinstance(index, Tensor) else torch.tensor(index, device="cpu"), tensor.device)
    return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], index]


class _Series:
    """A frozen value whose fields all have shape [B, T, ...]."""

    __match_args__: tuple[str, ...]
    """The fields' names, as attrs lists them. torch.compile cannot trace attrs' own functions."""

    def _fill(self, **fields: object) -> None:
        """For `__init__`, which is written out because torch.compile cannot trace the one that attrs generates."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        fields: dict[str, Any] = {}
        for name in self.__match_args__:
            if (value := getattr(self, name)) is not None:
                fields[name] = value._map(change) if isinstance(value, _Series) else change(value)
        return type(self)(**fields)

    def take(self, index: Index) -> Self:
        """The entries at a slice, at [K] indices, or at [B, K] indices."""
        return self._map(lambda tensor: take(tensor, index))

    def clone(self) -> Self:
        """A copy that shares no memory with this one. Gradients flow through it."""
        return self._map(torch.clone)

    def cpu(self) -> Self:
        """The same values on the host."""
        return self._map(_on_host)

    @classmethod
    def cat(cls, parts: Sequence[Self], dim: int = 1) -> Self:
        """Join along time, or with `dim=0` along the batch.

        Depth, sources and tokens' cameras are kept if any part has them. Actions are kept if all parts do.
        """
        return cls._join(cls._completed(parts, dim), lambda tensors: torch.cat(list(tensors), dim))

    @classmethod
    def _completed(cls, parts: Sequence[Self], dim: int) -> Sequence[Self]:
        """Fill in the fields that only some parts have, and that joining must not lose."""
        return parts

    @classmethod
    def _join(cls, parts: Sequence[Self], concatenate: Concatenate) -> Self:
        fields: dict[str, Any] = {}
        for name in cls.__match_args__:
            values = [getattr(part, name) for part in parts]
            if all(value is not None for value in values):
                nested = isinstance(values[0], _Series)
                fields[name] = values[0]._join(values, concatenate) if nested else concatenate(values)
        return cls(**fields)


def _double(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.cpu()


def _broadcast(name: str, values: Tensor, *shape: int) -> Tensor:
    try:
        return values.expand(shape)
    except RuntimeError:
        raise MemopsError(f"{name} of shape {list(values.shape)} do not fit cameras that need {list(shape)}") from None


@attrs.frozen(eq=False, init=False)
class Cameras(_Series):
    """Pinhole cameras, in float64 on the host.

    c2w: [B, T, 4, 4] camera-to-world, in metres, with OpenCV axes (x right, y down, z forward).
    intrinsics: [B, T, 4] as (fx / W, fy / H, cx / W, cy / H), so that resizing a frame changes nothing.
    times: [B, T] in any unit.
    """

    c2w: Tensor
    intrinsics: Tensor
    times: Tensor

    def __init__(self, c2w: Any, intrinsics: Any, times: Any) -> None:
        self._fill(c2w=_double(c2w), intrinsics=_double(intrinsics), times=_double(times))
        _expect("Cameras.c2w", self.c2w, "B", "T", 4, 4)
        _expect("Cameras.intrinsics", self.intrinsics, *self.c2w.shape[:2], 4)
        _expect("Cameras.times", self.times, *self.c2w.shape[:2])

    def __len__(self) -> int:
        return self.c2w.shape[1]

    @classmethod
    def from_c2w(cls, matrices: Any, intrinsics: Any = None, times: Any = None) -> "Cameras":
        """Cameras from [B, T, 4, 4] or [T, 4, 4] matrices.

        `intrinsics` and `times` broadcast. By default the view is 90° wide at 16:9, and times are 0, 1, 2, ...
        The result is checked, as by `check`.
        """
        c2w = _double(matrices)
        c2w = c2w[None] if c2w.ndim == 3 else c2w
        _expect("matrices", c2w, "B", "T", 4, 4)
        lens = _double((0.5, 8 / 9, 0.5, 0.5) if intrinsics is None else intrinsics)
        if lens.shape[-1:] != (4,):
            raise MemopsError("intrinsics must end in (fx / W, fy / H, cx / W, cy / H), not be a 3×3 matrix")
        batch, count = c2w.shape[:2]
        clock = _double(torch.arange(count, device="cpu") if times is None else times)
        cameras = cls(c2w, _broadcast("intrinsics", lens, batch, count, 4), _broadcast("times", clock, batch, count))
        cameras.check()
        return cameras

    def check(self) -> None:
        """Raise a `MemopsError` that names the first camera with an impossible pose, lens or time.

        It refuses matrices that are scaled, mirrored, transposed or not finite, and intrinsics that are zero or in
        pixels. Poses rounded to two decimals pass. It cannot tell world-to-camera matrices, or OpenGL's axes, from the
        right ones.
        """
        checks.check_poses(self.c2w.detach())
        checks.check_intrinsics(self.intrinsics.detach())
        checks.check_times(self.times.detach())

    @property
    def positions(self) -> Tensor:
        """[B, T, 3]"""
        return self.c2w[..., :3, 3]

    @property
    def rotations(self) -> Tensor:
        """[B, T, 3, 3], whose columns are the right, down and forward directions."""
        return self.c2w[..., :3, :3]

    def relative_to(self, origin: "Cameras") -> "Cameras":
        """These cameras in the frame of one camera a batch item."""
        moved = torch.cat([self.rotations, (self.positions - origin.positions)[..., None]], -1)
        c2w = torch.cat([origin.rotations.mT @ moved, self.c2w[..., 3:, :]], -2)
        return Cameras(c2w, self.intrinsics, self.times)


@attrs.frozen(eq=False, init=False)
class Frames(_Series):
    """Latent frames with their cameras.

    latents: [B, T, C, H, W].
    actions: [B, T, 4] codes for (ws, ad, ud, lr): 0 idle, 1 forward, left, up or left, 2 the opposite.
    observed: [B, T], false for frames that the model generated.
    depth: [B, T, H, W] z-depth in metres at each latent cell, and 0 where it is unknown.
    source: [B, T], each frame's index in the whole history; None stands for 0, 1, 2, ... `take` and `cat` keep it.
    written: how many frames that history has had. It is set on what a memory's `write` gets and returns.

    To change one field, use `attrs.evolve(frames, latents=...)`, since a new `Frames` counts from 0.
    """

    latents: Tensor
    cameras: Cameras
    actions: Tensor | None
    observed: Tensor
    depth: Tensor | None
    source: Tensor | None
    written: int | None = attrs.field(kw_only=True)

    def __init__(
        self,
        latents: Tensor,
        cameras: Cameras,
        actions: Tensor | None = None,
        observed: Any = attrs.NOTHING,
        depth: Tensor | None = None,
        source: Tensor | None = None,
        *,
        written: int | None = None,
    ) -> None:
        if not isinstance(cameras, Cameras):
            raise MemopsError(f"Frames.cameras must be memops.Cameras, not {type(cameras).__name__}")
        batch, count = cameras.times.shape
        if observed is attrs.NOTHING:
            observed = torch.ones(batch, count, dtype=torch.bool, device="cpu")
        _expect("Frames.latents", latents, batch, count, "C", "H", "W")
        _expect("Frames.observed", observed, batch, count)
        if actions is not None:
            _expect("Frames.actions", actions, batch, count, 4)
        if depth is not None:
            _expect("Frames.depth", depth, batch, count, "h", "w")
        if source is not None:
            _expect("Frames.source", source, batch, count)
            source = _on_host(source)
        self._fill(latents=latents, cameras=cameras, actions=actions, observed=_on_host(observed), depth=depth)
        self._fill(source=source, written=written)

    def __len__(self) -> int:
        return self.latents.shape[1]

    def indices(self) -> Tensor:
        """[B, T]: each frame's index in the whole history. That is `source`, or else 0, 1, 2, ..."""
        if isinstance(self.source, Tensor):  # torch 2.4 miscompiles `is not None` here
            return self.source
        return torch.arange(len(self), device="cpu").expand(len(self.latents), -1)

    def numbered(self, start: int | Tensor = 0) -> "Frames":
        """Give these frames the indices from `start` on, which may be [B, 1]."""
        source = start + torch.arange(len(self), device="cpu").expand(len(self.latents), -1)
        return Frames(self.latents, self.cameras, self.actions, self.observed, self.depth, source)

    def next_index(self) -> int | Tensor:
        """Find the index of the frame that follows this history, as a number or as [B, 1]."""
        if self.written is not None:
            return self.written
        if isinstance(self.source, Tensor) and len(self):
            return self.source.amax(1, keepdim=True) + 1
        return len(self)

    def take(self, index: Index) -> "Frames":
        """Pick the frames at a slice, at [K] indices, or at [B, K] indices. They keep their place in the history."""
        whole = self if isinstance(self.source, Tensor) else self.numbered()
        return whole._map(lambda tensor: take(tensor, index))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        mapped = super()._map(change)
        mapped._fill(written=self.written)
        return mapped

    @classmethod
    def _join(cls, parts: Sequence[Self], concatenate: Concatenate) -> Self:
        joined = super()._join(parts, concatenate)
        counts = [part.written for part in parts if part.written is not None]
        joined._fill(written=max(counts) if len(counts) == len(parts) else None)
        return joined

    @classmethod
    def _completed(cls, parts: Sequence["Frames"], dim: int) -> Sequence["Frames"]:
        """Depth is 0 in the parts that have none, and frames without indices follow the part before them."""
        depth = next((part.depth for part in parts if part.depth is not None), None)
        has_sources = any(isinstance(part.source, Tensor) for part in parts)
        completed: list[Frames] = []
        for part in parts:
            if depth is not None and part.depth is None:
                part = attrs.evolve(part, depth=depth.new_zeros(*part.observed.shape, *depth.shape[2:]))
            if has_sources and not isinstance(part.source, Tensor):
                part = part.numbered(completed[-1].next_index() if completed and dim else 0)
            completed.append(part)
        return completed


@attrs.frozen(eq=False, init=False)
class Tokens(_Series):
    """What a memory hands the backbone.

    values: [B, N, d].
    positions: [B, N, 3] as float (time, row, column). With a budget of M frames, targets start at time M.
    cameras: N cameras, the one that each token was seen from.
    source: [B, N], each token's index in the history, or -1.
    has_camera: [B, N], false where a token's entry in `cameras` only fills the place. None means that all have one.

    `cat` of a summary and of selected frames keeps the frames' cameras and sources. The summary's tokens get a source
    of -1, and `has_camera` false.
    """

    values: Tensor
    positions: Tensor
    cameras: Cameras | None
    source: Tensor | None
    has_camera: Tensor | None

    def __init__(
        self,
        values: Tensor,
        positions: Tensor,
        cameras: Cameras | None = None,
        source: Tensor | None = None,
        has_camera: Tensor | None = None,
    ) -> None:
        self._fill(values=values, positions=positions, cameras=cameras, source=source, has_camera=has_camera)
        _expect("Tokens.values", self.values, "B", "N", "d")
        _expect("Tokens.positions", self.positions, *self.values.shape[:2], 3)
        times = None if self.cameras is None else self.cameras.times
        for name, tensor in (("cameras", times), ("source", self.source), ("has_camera", self.has_camera)):
            if tensor is not None:
                _expect(f"Tokens.{name}", tensor, *self.values.shape[:2])

    def __len__(self) -> int:
        return self.values.shape[1]

    @classmethod
    def _completed(cls, parts: Sequence["Tokens"], dim: int) -> Sequence["Tokens"]:
        """A part without sources gets -1. One without cameras gets stand-ins, which `has_camera` marks."""
        known = next((part.cameras for part in parts if part.cameras), None)
        is_mixed = known is not None and any(part.cameras is None or part.has_camera is not None for part in parts)
        has_sources = any(part.source is not None for part in parts)
        completed = []
        for part in parts:
            shape = part.values.shape[:2]
            cameras, source, has_camera = part.cameras, part.source, part.has_camera
            if is_mixed and has_camera is None:
                has_camera = torch.full(shape, cameras is not None, device="cpu")
            if known is not None and cameras is None:
                cameras = _stand_ins(known, *shape)
            if has_sources:
                source = torch.full(shape, -1, device="cpu") if source is None else source.cpu()
            completed.append(Tokens(part.values, part.positions, cameras, source, has_camera))
        return completed

    @classmethod
    def from_grid(
        cls, values: Tensor, start: float = 0, cameras: Cameras | None = None, source: Tensor | None = None
    ) -> "Tokens":
        """Whole frames of tokens [B, T, h, w, d], at times from `start`; a camera and a source a frame."""
        batch, frames, rows, columns, _ = values.shape
        frame = torch.arange(frames, device="cpu").repeat_interleave(rows * columns)
        source = torch.full((1, frames), -1, device="cpu") if source is None else source.cpu()
        return cls(
            values.flatten(1, 3),
            grid_positions(frames, rows, columns, start).expand(batch, -1, -1),
            None if cameras is None else cameras.take(frame),
            source.expand(batch, -1)[:, frame],
        )


def _stand_ins(cameras: Cameras, batch: int, count: int) -> Cameras:
    """Repeat the last of `cameras` as [batch, count], so that a model which ignores `has_camera` sees a near one."""
    items = torch.arange(batch, device="cpu").clamp_max(len(cameras.c2w) - 1)
    return cameras._map(lambda tensor: tensor[items, -1:].expand(-1, count, *tensor.shape[2:]))


def grid_positions(frames: int, rows: int, columns: int, start: float = 0) -> Tensor:
    """[frames · rows · columns, 3] float (time, row, column)."""
    axes = (torch.arange(n, dtype=torch.float32, device="cpu") for n in (frames, rows, columns))
    positions = torch.cartesian_prod(*axes)
    positions[:, 0] += start
    return positions
