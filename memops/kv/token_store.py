"""The cache of one video, for a policy that scores tokens. Its choices are made on the device."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from ..errors import MemopsError
from ..values import Frames
from .policy import CachePolicy
from .rotation import Shift
from .store import KEYS, VALUES, Attention, Block, Store, allocate, resized
from .views import Candidates, Held, Usage


def _moves(kept: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Pair the holes among the first `count` tokens with the `kept` [N, H] tokens after them.

    Returns (to, from), each [moves, H]. How many there are would take a wait for the device, so the most that there
    can be are returned, and the needless ones move a token to its own place.
    """
    most = min(count, len(kept) - count)
    holes = kept[:count].byte().argsort(dim=0, stable=True)[:most]
    movers = count + (~kept[count:]).byte().argsort(dim=0, stable=True)[:most]
    return holes, torch.where(kept.gather(0, movers), movers, holes)


def _move(tokens: Tensor, to: Tensor, source: Tensor) -> None:
    """Copy entries of `tokens` [N, heads, d] in place, by indices [moves, heads or 1]."""
    to, source = (index[..., None].expand(-1, *tokens.shape[1:]) for index in (to, source))
    tokens.scatter_(0, to, tokens.gather(0, source))


class TokenStore(Store):
    """`ids` [layers, tokens, H] names each token of the buffer, as its latent × tokens a latent + its cell.

    Where the policy renumbers, `unmoved` [layers, tokens, heads, d] has the keys as they were written.
    """

    def __init__(self, policy: CachePolicy, buffer: Tensor, tokens_a_latent: int, shift: Shift | None) -> None:
        super().__init__(policy, buffer, tokens_a_latent, shift)
        layers, _, tokens, *head_shape = buffer.shape
        self.ids = allocate(buffer.new_empty(0, dtype=torch.long), layers, tokens, 1)
        moves_keys = policy.renumber and shift is not None
        self.unmoved = allocate(buffer, layers, tokens, *head_shape) if moves_keys else None
        self.count = 0
        self.end = 0
        self.whole = 0
        """How many of the newest latents are known to have all their tokens."""
        self.attended_ids = self.ids[:, :0]

    @property
    def filled(self) -> int:
        return self.count

    def reserve(self, latents: int) -> None:
        super().reserve(latents)
        size, filled = latents * self.tokens_a_latent, self.count * self.tokens_a_latent
        self.ids = resized(self.ids, 1, size, filled)
        self.unmoved = None if self.unmoved is None else resized(self.unmoved, 1, size, filled)

    def begin(self, block: Block) -> None:
        self.attended_ids = self.ids[:, : self.count * self.tokens_a_latent].clone()

    def commit(self, block: Block, frames: Frames | None, attention: Sequence[Attention]) -> None:
        size = self.tokens_a_latent
        written = slice(self.count * size, (self.count + block.latents) * size)
        self.ids[:, written] = torch.arange(block.start * size, block.end * size, device=self.ids.device)[:, None]
        if self.unmoved is not None:
            self.unmoved[:, written] = self.buffer[:, KEYS, written]
        self.count, self.end, self.whole = self.count + block.latents, block.end, self.whole + block.latents
        if self.count > self.policy.budget:
            self._evict(block, attention)

    def _evict(self, block: Block, attention: Sequence[Attention]) -> None:
        name, version = type(self.policy).__name__, self.buffer._version
        scores = [self._scores(layer, block, seen) for layer, seen in enumerate(attention)]
        if self.buffer._version != version:
            raise MemopsError(f"{name}.score changed the cache's keys or values in place. Work on a copy.")
        if not self.buffer.is_meta and torch.stack([layer.isnan().any() for layer in scores]).any():
            raise MemopsError(f"{name}.score returned NaN for the block at latent {block.start}")
        heads = max(layer.shape[1] for layer in scores)
        if heads > self.ids.shape[2]:
            self.ids = allocate(self.ids, *self.ids.shape[:2], heads).copy_(self.ids)
        self._keep([self._best(layer, worth) for layer, worth in enumerate(scores)], self.policy.budget)
        self.whole = min(self.whole, self.policy.recent)

    def _scores(self, layer: int, block: Block, attention: Attention) -> Tensor:
        """Ask the policy for one layer's scores [N, heads or 1], and check their shape."""
        held = self.held(layer)
        if attention.keys is not None:
            held = attrs.evolve(held, keys=attention.keys)
        candidates = Candidates(
            **attrs.asdict(held, recurse=False),
            layer=layer,
            end=block.end,
            tokens_a_latent=self.tokens_a_latent,
            seed=block.seed,
            queries=attention.queries,
            text_keys=None if block.text_keys is None else block.text_keys[layer],
        )
        scores, (count, heads, _) = self.policy.score(candidates), held.values.shape
        name = type(self.policy).__name__
        if not isinstance(scores, Tensor) or scores.shape not in ((count,), (count, 1), (count, heads)):
            found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise MemopsError(f"{name}.score must return a tensor [{count}] or [{count}, {heads}], not {found}")
        if scores.device != self.buffer.device:
            raise MemopsError(f"{name}.score returned scores on {scores.device}. Make them on tokens.keys.device.")
        return scores.reshape(count, -1).to(torch.promote_types(scores.dtype, torch.float32))

    def _best(self, layer: int, scores: Tensor) -> Tensor:
        """Mark the tokens [N, H] that stay."""
        ids = self.ids[layer, : len(scores)]
        latents = ids // self.tokens_a_latent
        protected = (latents < self.policy.sink) | (latents >= self.end - self.policy.recent)
        worth = torch.where(protected, torch.inf, scores.nan_to_num())  # which makes the policy's infinities finite
        newest_first = ids.argsort(dim=0, descending=True)
        ranks = worth.gather(0, newest_first).argsort(dim=0, descending=True, stable=True)
        best = newest_first.gather(0, ranks[: self.policy.budget * self.tokens_a_latent])
        return torch.zeros_like(protected).scatter_(0, best, True)

    def _keep(self, kept: Sequence[Tensor], latents: int) -> None:
        """Leave only each layer's `kept` tokens, which are `latents` latents' worth."""
        count = latents * self.tokens_a_latent
        for layer, marks in enumerate(kept):
            to, source = _moves(marks, count)
            keys = self.buffer[layer, KEYS] if self.unmoved is None else self.unmoved[layer]
            for tokens in (keys, self.buffer[layer, VALUES], self.ids[layer, ..., None]):
                _move(tokens, to, source)
            if self.unmoved is not None and self.shift is not None:
                ids = self.ids[layer, :count]
                by = self._times(ids) - ids // self.tokens_a_latent
                self.buffer[layer, KEYS, :count] = self.shift(keys[:count], by)
        self.count = latents

    def _times(self, ids: Tensor) -> Tensor:
        """Give each token its time position. Renumbering packs a latent's worth of tokens into each, up to `end`."""
        if not self.policy.renumber:
            return ids // self.tokens_a_latent
        newer = ids.argsort(dim=0, descending=True).argsort(dim=0)
        return self.end - 1 - newer // self.tokens_a_latent

    def rewindable(self, end: int) -> int:
        return min(max(end - self.whole, self.policy.sink), end)

    def rewind(self, start: int) -> None:
        forgotten = self.end - start
        self.end, self.whole = start, self.whole - forgotten
        ids = self.ids[:, : self.count * self.tokens_a_latent]
        self._keep(list(ids < start * self.tokens_a_latent), self.count - forgotten)

    def held(self, layer: int) -> Held:
        size = self.tokens_a_latent
        past, ids = self.buffer[layer, :, : self.count * size], self.ids[layer, : self.count * size]
        return Held(keys=past[KEYS], values=past[VALUES], latents=ids // size, cells=ids % size, times=self._times(ids))

    def attended(self) -> list[int]:
        return (self.attended_ids // self.tokens_a_latent).unique().tolist()

    def usage(self) -> Usage:
        tensors = (self.buffer, self.ids, self.attended_ids, self.unmoved)
        device_bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        return Usage(tokens=self.attended_ids.shape[1], device_bytes=device_bytes, host_bytes=0)

    def state(self) -> dict[str, Any]:
        count = self.count * self.tokens_a_latent
        return {
            "ids": self.ids[:, :count],
            "unmoved": None if self.unmoved is None else self.unmoved[:, :count],
            "attended": self.attended_ids,
            "counts": (self.count, self.end, self.whole),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.ids, self.unmoved, self.attended_ids = state["ids"], state["unmoved"], state["attended"]
        self.count, self.end, self.whole = state["counts"]
