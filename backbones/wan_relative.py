"""Cameras for a cache: they enter self-attention when a token is read, relative to the block that reads it.

A cached key cannot know the cameras that will read it, and an origin fixed at the first frame fails on long walks.
So what is cached holds no camera. A reader turns each key and value by the bearing at which it would see that
token, and adds a linear function of the token's ray. Turning values lets attention shift a patch by less than its
own width, as a phase shifts a wave.
"""

from collections.abc import Callable, Sequence

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memops import Cameras, MemopsError
from memops.causal.model import Pasts
from memops.geometry import CAMERA_FEATURES, cell_centres, ray_features
from memops.kv import Held, KVCache
from memops.nn.attention import attend, rotate
from memops.nn.layers import BEARING, DIRECTION
from memops.nn.transfer import upload

Grid = tuple[int, int]
KeysValues = tuple[Tensor, Tensor]
_RAY_FREQUENCIES = (2.5, 5.0)
_NEARNESS_METRES = (0.5, 2.0, 8.0)
_FEATURES = CAMERA_FEATURES + 2 * 6 * len(_RAY_FREQUENCIES) + len(_NEARNESS_METRES)
# The radians that each pair of channels turns for a unit of time, and of the bearing's x, y and z.
_KEY_FREQUENCIES = ((1.0, 0.2, 0.04, 0.004), (1.5, 3.0, 6.0, 9.0), (3.0, 6.0, 9.0), (1.5, 3.0))
_VALUE_FREQUENCIES = ((), (3.0, 6.0, 9.0, 12.0), (3.0, 6.0, 9.0), ())
_LEAST_HEAD_WIDTH = 2 * sum(map(len, _KEY_FREQUENCIES))


def features(cameras: Cameras, origin: Cameras, grid: Grid) -> Tensor:
    """Describe each token's ray [B, T, h·w, F] as seen from `origin`: its features, their waves, and its nearness."""
    rays = ray_features(cameras, origin, cell_centres(*grid))
    vectors = torch.cat([rays[..., DIRECTION], rays[..., BEARING]], -1)
    angles = torch.cat([frequency * vectors for frequency in _RAY_FREQUENCIES], -1)
    distance = (cameras.positions - origin.positions).norm(dim=-1).float()[..., None, None]
    nearness = (-distance / distance.new_tensor(_NEARNESS_METRES)).exp().expand(*rays.shape[:3], -1)
    return torch.cat([rays, angles.sin(), angles.cos(), nearness], -1)


def _table(coordinates: Tensor, frequencies: Sequence[Sequence[float]], head_width: int) -> Tensor:
    """Make the rotary table of `coordinates` [..., 4]. Pairs without a frequency do not turn."""
    matrix = torch.block_diag(*(torch.tensor([axis], device="cpu") for axis in frequencies))
    angles = coordinates @ F.pad(matrix, (0, head_width // 2 - matrix.shape[1]))
    return torch.stack([angles.cos(), angles.sin()], -1)


@attrs.frozen(eq=False)
class View:
    """How a block sees N tokens: `features` [B, N, H, F], and rotary tables. H is 1 unless heads hold other tokens."""

    features: Tensor
    key_table: Tensor
    value_table: Tensor

    @classmethod
    def of(cls, features: Tensor, times: Tensor, head_width: int, device: torch.device) -> "View":
        """Build the view of tokens at `times` [B, N, H], counted from the block's first latent."""
        coordinates = torch.cat([times[..., None].float(), features[..., BEARING]], -1)
        tables = [_table(coordinates, own, head_width) for own in (_KEY_FREQUENCIES, _VALUE_FREQUENCIES)]
        return cls(*(upload(tensor, device) for tensor in (features, *tables)))

    @classmethod
    def of_block(cls, cameras: Cameras, grid: Grid, head_width: int, device: torch.device) -> "View":
        """Build a block's view of itself."""
        own = features(cameras, cameras.take([0]), grid)
        times = torch.arange(len(cameras), device="cpu")[:, None].expand(own.shape[:3])
        return cls.of(own.flatten(1, 2)[:, :, None], times.flatten(1)[..., None], head_width, device)


class CameraTerms(nn.Module):
    """One layer's camera terms. All of its tensors are [B, N, heads, head width]."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width // heads < _LEAST_HEAD_WIDTH:
            raise MemopsError(f"cameras need heads of at least {_LEAST_HEAD_WIDTH} channels, not {width // heads}")
        self.heads, self.head_width = heads, width // heads
        self.seen = nn.Linear(_FEATURES, 2 * width)
        self.seeing = nn.Linear(_FEATURES, 2 * width)

    def _terms(self, layer: nn.Linear, view: View) -> Sequence[Tensor]:
        terms = layer(view.features).unflatten(-1, (2, self.heads, -1))  # [B, N, H, 2, heads, head width]
        if terms.shape[2] == 1:
            return terms.squeeze(2).unbind(2)
        return terms.diagonal(dim1=2, dim2=4).mT.unbind(2)

    def read(self, k: Tensor, v: Tensor, view: View) -> KeysValues:
        """Turn stored keys and values into what a block with this view of them attends to."""
        key_term, value_term = self._terms(self.seen, view)
        return rotate(k + key_term, view.key_table), rotate(v + value_term, view.value_table)

    def around(self, attention: Callable[[Tensor], Tensor], q: Tensor, view: View) -> Tensor:
        """Give `attention` the block's queries with their cameras, and turn what it returns back to each token."""
        query_term, output_term = self._terms(self.seeing, view)
        mixed = attention(rotate(q + query_term, view.key_table))
        cos, sin = view.value_table.unbind(-1)
        return rotate(mixed, torch.stack([cos, -sin], -1)) + output_term


class FromCache:
    """The self-attention of the block that `cache` has begun. `cameras` are those of the whole video so far."""

    def __init__(self, layers: Sequence[CameraTerms], cache: KVCache, cameras: Cameras, grid: Grid) -> None:
        self.layers, self.cache, self.cameras, self.grid = layers, cache, cameras, grid
        self.head_width, self.device = layers[0].head_width, layers[0].seen.weight.device
        self.own = View.of_block(cameras.take(slice(cache.start, None)), grid, self.head_width, self.device)
        self._views: dict[int, tuple[Tensor, View]] = {}
        self.past = [self._read(layer) for layer in range(len(layers))]

    def _read(self, layer: int) -> list[KeysValues]:
        return [
            self.layers[layer].read(held.keys[None], held.values[None], self._view(item, held))
            for item, held in enumerate(self.cache.read(layer))
        ]

    def _view(self, item: int, held: Held) -> View:
        """Build the view of one batch item's tokens, unless the layer before held the same ones."""
        tokens = torch.stack([held.latents, held.cells, held.times]).cpu()
        if item not in self._views or not self._views[item][0].equal(tokens):
            latents, cells, times = tokens
            distinct, which = latents.unique(return_inverse=True)
            cameras = self.cameras
            own = Cameras(*(part[item, None] for part in (cameras.c2w, cameras.intrinsics, cameras.times)))
            rays = features(own.take(distinct), own.take([self.cache.start]), self.grid)[:, which, cells]
            self._views[item] = tokens, View.of(rays, times[None] - self.cache.start, self.head_width, self.device)
        return self._views[item][1]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = (list(part.split(1)) for part in self.layers[layer].read(k, v, self.own))
        for item, (past_keys, past_values) in enumerate(self.past[layer]):
            keys[item] = torch.cat([past_keys, keys[item]], 1)
            values[item] = torch.cat([past_values, values[item]], 1)

        def attention(queries: Tensor) -> Tensor:
            self.cache.write(layer, k, v, queries=queries, seen_keys=[seen[0] for seen in keys])
            # One by one, since a policy may keep another number of tokens for each item.
            return torch.cat([attend(*item) for item in zip(queries.split(1), keys, values)])

        return self.layers[layer].around(attention, q, self.own)


class TeacherForced:
    """Self-attention for training. The batch holds M clean blocks of one video, and then their M noisy copies.

    Both copies of a block attend to themselves, and to the block's past among the clean ones.
    """

    def __init__(self, layers: Sequence[CameraTerms], cameras: Cameras, grid: Grid, pasts: Pasts) -> None:
        head_width, device = layers[0].head_width, layers[0].seen.weight.device
        self.layers, self.seen, self.latents = layers, pasts.latents.to(device), cameras.times.numel()
        self.own = View.of_block(Cameras.cat([cameras, cameras], 0), grid, head_width, device)

        fields = (cameras.c2w, cameras.intrinsics, cameras.times)
        seen_from = Cameras(*(field.flatten(0, 1)[pasts.latents] for field in fields))
        rays = features(seen_from, cameras.take([0]), grid).flatten(1, 2)[:, :, None]
        times = pasts.times[..., None].expand(pasts.visible.shape).flatten(1)[..., None]
        self.past = View.of(rays, times, head_width, device)
        with_own = F.pad(pasts.visible.flatten(1), (0, self.own.features.shape[1]), value=True)
        self.mask = with_own.repeat(2, 1)[:, None, None].to(device)

    def _gather(self, tokens: Tensor) -> Tensor:
        """Pick each block's past [M, K·h·w, heads, head width] from the clean half of the batch."""
        by_latent = tokens[: len(self.seen)].reshape(self.latents, -1)
        return by_latent.index_select(0, self.seen.flatten()).view(len(self.seen), -1, *tokens.shape[2:])

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        terms = self.layers[layer]
        pairs = zip(terms.read(self._gather(k), self._gather(v), self.past), terms.read(k, v, self.own))
        keys, values = (torch.cat([past.repeat(2, 1, 1, 1), own], 1) for past, own in pairs)
        return terms.around(lambda queries: attend(queries, keys, values, mask=self.mask), q, self.own)
