"""Generation by a causal model, a block at a time, under a cache policy."""

from collections import deque
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from .. import seeds
from ..errors import MemopsError
from ..kv import CachePolicy
from ..nn.transfer import upload
from ..scale import Ruler
from ..values import Cameras
from . import sampler
from .model import CausalModel


@attrs.frozen(eq=False)
class _Written:
    """A block in the cache: the index of its first latent, and its latents [B, L, C, H, W] on the host."""

    start: int
    latents: Tensor
    observed: bool
    depth: Tensor | None = None

    @property
    def end(self) -> int:
        return self.start + self.latents.shape[1]


class CausalRollout:
    """One batch of videos of a causal model: `observe` any real latents, then `step` to generate.

        model = CausalModel.from_pretrained("starter:causal")
        rollout = CausalRollout(model, create_policy("sink", budget=4))
        rollout.observe(context, context_cameras)
        latents = rollout.step(next_cameras)

    Latents are [B, T, C, H, W], and return on the host. Cameras have any unit. `text` [B, tokens, channels] is for
    a model that reads captions. A latent's noise depends on `seed`, `clip` and its index alone; give a seed for
    each video, or all get the same noise. `length`, the latents in all, lets an unbounded cache be allocated once.

    To give a caption, pass `text=model.backbone.encode_text([caption])[0][None]`, and call `step` without cameras.
    """

    def __init__(
        self,
        model: CausalModel,
        policy: CachePolicy,
        *,
        seed: int | Sequence[int] = 0,
        clip: str = "",
        text: Tensor | None = None,
        length: int | None = None,
    ) -> None:
        self.model, self.clip = model, clip
        self.seeds = [seed] if isinstance(seed, int) else list(seed)
        self.cache = model.backbone.new_cache(policy, length=length, seed=self.seeds[0])
        """The `KVCache`: its `start` counts the latents so far, and it tells its bytes and what was attended to."""
        self.estimates: list[Tensor] = []
        """The latest generated block's clean estimate after each step, on the model's device."""
        self._batch = len(self.seeds) if len(self.seeds) > 1 else None
        self._ruler = Ruler(model.config.pace, reads_depth=False)
        self._cameras: Cameras | None = None
        self._recent: deque[_Written] = deque()
        """The blocks that a new caption may have written again."""
        self._texts: Sequence[object] | None = None
        if text is not None:
            self._read(text)

    def observe(self, latents: Tensor, cameras: Cameras | None = None, depth: Tensor | None = None) -> None:
        """Add real latents to the history, block by block. `depth` [B, T, H, W] is for a policy that needs it."""
        self._add(latents, cameras, observed=True, depth=depth)

    def replay(self, latents: Tensor, cameras: Cameras | None = None) -> None:
        """Go on as if `step` had just returned `latents`, with one pass in place of the sampler's steps."""
        self._add(latents, cameras, observed=False)

    @torch.no_grad()
    def step(
        self, cameras: Cameras | None = None, *, noise: Tensor | None = None, instead: Tensor | None = None
    ) -> Tensor:
        """Generate the next block, of one latent for each camera if there are any, and add it to the history.

        `noise` is [steps, B, L, C, H, W]. With `instead`, those latents join the history in the block's place.
        """
        count = self.model.config.block if cameras is None else len(cameras)
        self._extend_path(cameras, count)
        self._batch = self._batch or (1 if noise is None else noise.shape[1])
        start, shape = self.cache.start, (self._batch, count, *self.model.codec.latent_shape)
        sigmas = self.model.config.sampler.sigmas(is_first=start == 0)
        noise = self._noise(start, count, len(sigmas)) if noise is None else noise
        for name, tensor, wanted in (("noise", noise, (len(sigmas), *shape)), ("instead", instead, shape)):
            if tensor is not None and tensor.shape != wanted:
                raise MemopsError(f"{name} must have shape {list(wanted)}, not {list(tensor.shape)}")

        velocity = self._begin(shape)
        self.estimates = sampler.estimates(velocity, upload(noise, self.model.device), sigmas)
        latents = self.estimates[-1].cpu()
        if not latents.isfinite().all():
            raise MemopsError(f"the model returned NaN or infinity at latent {start}")
        self._commit(velocity, _Written(start, (latents if instead is None else instead.cpu()).clone(), False))
        return latents

    @torch.no_grad()
    def change_text(self, text: Tensor) -> None:
        """Read another caption from the next block on. As the policy says, recent latents are written again with it."""
        self._read(text)
        start = self.cache.change_caption()
        stale = [block for block in self._recent if block.end > start]
        self._recent = deque(self._before(start))
        for block in stale:
            kept = max(start - block.start, 0)
            depth = None if block.depth is None else block.depth[:, kept:]
            self._write(_Written(block.start + kept, block.latents[:, kept:], block.observed, depth))

    def _before(self, start: int) -> list[_Written]:
        """Cut the recent blocks off at latent `start`."""
        return [
            attrs.evolve(block, latents=block.latents[:, : start - block.start])
            for block in self._recent
            if block.start < start
        ]

    @torch.no_grad()
    def _read(self, text: Tensor) -> None:
        channels = self.model.backbone.config.text_width
        if not channels:
            raise MemopsError("this model reads no caption")
        if text.ndim != 3 or text.shape[2] != channels:
            raise MemopsError(f"text must have shape [B, tokens, {channels}], not {list(text.shape)}")
        self._require_batch(len(text), "text")
        self._texts = self.model.backbone.texts(text, len(text))

    def _require_batch(self, batch: int, what: str) -> None:
        if self._batch not in (None, batch):
            raise MemopsError(f"this rollout has {self._batch} videos, and the {what} {batch}")
        self._batch = batch

    def _extend_path(self, cameras: Cameras | None, count: int) -> None:
        """Add the cameras of the next `count` latents, in metres, to those of the whole video."""
        if (cameras is not None) != self.model.has_cameras:
            raise MemopsError("this model needs cameras" if cameras is None else "this model reads no cameras")
        if cameras is None:
            return
        if len(cameras) != count or not count:
            raise MemopsError(f"give a camera for each latent, not {len(cameras)} for {count}")
        cameras.check()
        self._require_batch(len(cameras.c2w), "cameras")
        self._ruler = self._ruler.after(cameras)
        earlier = [self._cameras.take(slice(self.cache.start))] if self._cameras else []
        self._cameras = Cameras.cat([*earlier, self._ruler.cameras(cameras)])

    def _noise(self, start: int, count: int, steps: int) -> Tensor:
        def draw(seed: int, latent: int) -> Tensor:
            generator = seeds.generator(seed, self.clip, latent, "noise")
            return torch.randn(steps, *self.model.codec.latent_shape, generator=generator, device="cpu")

        videos = [torch.stack([draw(seed, start + offset) for offset in range(count)], 1) for seed in self.seeds]
        assert self._batch is not None
        return torch.stack(videos, 1).expand(-1, self._batch, -1, -1, -1, -1)

    @torch.no_grad()
    def _add(self, latents: Tensor, cameras: Cameras | None, *, observed: bool, depth: Tensor | None = None) -> None:
        shape = tuple(self.model.codec.latent_shape)
        if latents.shape[2:] != shape or not latents.numel() or not latents.is_floating_point():
            found = f"{latents.dtype} {list(latents.shape)}"
            raise MemopsError(f"latents must be floats [B, T ≥ 1, {str(shape)[1:-1]}], not {found}")
        if not latents.isfinite().all():
            raise MemopsError("the latents hold NaN or infinity")
        self._require_batch(len(latents), "latents")
        count = latents.shape[1]
        self._extend_path(cameras, count)
        if depth is not None and self._ruler.unit is not None:
            depth = depth / self._ruler.unit.to(depth)[:, None, None, None]

        # A short block goes first, so that the newest is whole. What `step` made was one block.
        size = self.model.config.block if observed else count
        ends = list(range(count % size or size, count + 1, size))
        for first, end in zip([0, *ends], ends):
            own = latents[:, first:end].to("cpu", torch.float32, copy=True)
            self._write(_Written(self.cache.start, own, observed, None if depth is None else depth[:, first:end]))

    def _begin(self, shape: Sequence[int]) -> Callable[[Tensor, float], Tensor]:
        if self._texts is None:
            self._texts = self.model.backbone.texts(None, shape[0])
        cameras = self._cameras and self._cameras.take(slice(self.cache.start + shape[1]))
        return self.model.backbone.begin(self.cache, shape, self._texts, cameras)

    def _write(self, block: _Written) -> None:
        self._commit(self._begin(block.latents.shape), block)

    def _commit(self, velocity: Callable[[Tensor, float], Tensor], block: _Written) -> None:
        """Run the clean block once more, without noise: that pass gives the keys and values that are kept."""
        velocity(upload(block.latents, self.model.device), 0.0)
        self.cache.commit(block.latents, observed=block.observed, depth=block.depth)
        self._recent.append(block)
        while self._recent[0].end <= block.end - self.cache.policy.budget:
            self._recent.popleft()
