"""A key/value cache that any causal model's attention layers can call."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from ..errors import MemopsError
from ..nn.attention import attend
from ..scale import Ruler
from ..values import Cameras, Frames
from .latent_store import LatentStore
from .policy import CachePolicy
from .rotation import Shift, shift_in_time
from .store import Attention, Block, Store, allocate
from .token_store import TokenStore
from .views import Held, Usage

DEFAULT_PACE = 0.2
"""The metres from one latent to the next: a walk, at four frames a latent."""
GROWTH = 1.5
"""By how much an unbounded cache of unknown length grows when it is full."""


def _item(cameras: Cameras, index: int) -> Cameras:
    return Cameras(*(field[index : index + 1] for field in (cameras.c2w, cameras.intrinsics, cameras.times)))


class KVCache:
    """The keys and values of a batch of videos that are generated block by block, kept as a `policy` decides.

        cache = KVCache(create_policy("sink", budget=9))
        for block in video:
            cache.begin(latents=3)
            ...  # in each pass and layer: mixed = cache.attend(layer, q, k, v)
            cache.commit()

    Queries, keys and values are [B, tokens, heads, head width], rotated to their own time, which starts at
    `cache.start`. Each pass overwrites the block's keys and values, and the last one stays. All decisions, copies
    and waits for the device are in `begin` and `commit`. Videos in a batch never affect each other.

    `shift(keys, by)` moves keys in time, for a policy that renumbers; the default suits Wan's rotary positions. With
    None, keys are never changed, and the host applies the `times` that `read` gives. `length` is the video's length
    in latents, if known, so that an unbounded cache is allocated once. Cameras of any unit are rescaled so that their
    usual step is `pace` metres; None takes them as metres.

    `attention` replaces the kernel, as for a mask of your own. A policy that renumbers moves keys from a copy of the
    originals, which counts in its bytes. No gradient passes through the cache.
    """

    def __init__(
        self,
        policy: CachePolicy,
        *,
        shift: Shift | None = shift_in_time,
        attention: Callable[[Tensor, Tensor, Tensor], Tensor] = attend,
        length: int | None = None,
        pace: float | None = DEFAULT_PACE,
        seed: int = 0,
    ) -> None:
        if not isinstance(policy, CachePolicy):
            raise MemopsError(f"KVCache takes a policy, as create_policy(name) or MyPolicy() returns, not {policy!r}")
        policy.check()
        self.policy, self.shift, self.attention, self.length, self.seed = policy, shift, attention, length, seed
        self.start = 0
        """The index of the block's first latent: how many latents have been committed."""
        self._ruler = Ruler(pace, reads_depth=False)
        self._stores: list[Store] = []
        self._new_caption = False
        self._block: Block | None = None
        self._first: dict[int, tuple[Tensor, Tensor]] = {}
        """The first block's keys and values, by layer. They tell how large the buffers must be."""
        self._written: dict[int, list[Attention]] = {}

    @torch.no_grad()
    def begin(self, latents: int, *, cameras: Cameras | None = None, text_keys: Sequence[Tensor] | None = None) -> None:
        """Start a block of `latents` latents: let the policy choose, gather its choice, and free the rest.

        `cameras` has one for each latent of the block. `text_keys` has each layer's cross-attention keys of the
        caption, [B, L, heads, head width]. Each is needed only if the policy says so.
        """
        name = type(self.policy).__name__
        if self._block is not None:
            raise MemopsError("KVCache.begin was called twice. Call commit() after each block's last pass.")
        if latents < 1:
            raise MemopsError(f"a block must have at least one latent, not {latents}")
        if self.policy.needs_text and text_keys is None:
            raise MemopsError(f"the policy {name} needs a caption, and this model has none")
        if self.policy.needs_cameras:
            if cameras is None:
                raise MemopsError(f"the policy {name} needs cameras, and this model has none")
            if len(cameras) != latents:
                raise MemopsError(f"a block of {latents} latents needs as many cameras, not {len(cameras)}")
            self._ruler = self._ruler.after(cameras)
        block = Block(
            start=self.start,
            latents=latents,
            seed=self.seed,
            new_caption=self._new_caption,
            cameras=self._ruler.cameras(cameras) if cameras is not None and self.policy.needs_cameras else None,
            text_keys=text_keys if self.policy.needs_text else None,
        )
        for store, own in zip(self._stores, self._blocks(block)):
            store.begin(own)
            if store.filled + latents > store.capacity:
                store.reserve(self._capacity(store.filled, latents))
        self._block, self._new_caption = block, False

    def _blocks(self, block: Block) -> list[Block]:
        """Split a block of the batch into one for each video."""
        videos = range(len(self._stores))
        if videos and block.cameras is not None and len(block.cameras.c2w) != len(videos):
            raise MemopsError(f"the cache has {len(videos)} videos, and the cameras {len(block.cameras.c2w)}")
        return [
            attrs.evolve(
                block,
                cameras=None if block.cameras is None else _item(block.cameras, video),
                text_keys=block.text_keys and [keys.expand(len(videos), -1, -1, -1)[video] for keys in block.text_keys],
            )
            for video in videos
        ]

    def _capacity(self, filled: int, block: int) -> int:
        """Choose how many latents a buffer holds, when `filled` and a `block` must fit."""
        needed = filled + block
        known = self.length is not None and self.length >= self.start + block
        if not self.policy.bounded:
            return max(self.length or 0, needed) if known else int(GROWTH * needed)
        most = self.policy.budget + block
        return max(min(most, self.length or 0), needed) if known else most

    def _open_block(self, method: str) -> Block:
        if self._block is None:
            raise MemopsError(f"call KVCache.begin before {method}")
        return self._block

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Write the block's keys and values in a layer, and return its attention over the past and itself."""
        # A compiled block would be compiled again for each layer and each length of the past.
        run = torch.compiler.disable(self._attend) if torch.compiler.is_compiling() else self._attend
        return run(layer, q, k, v)

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        visible = self._write(layer, k, v, q, None)
        if not visible:
            return self.attention(q, k, v)
        mixed = [self.attention(own, keys[None], values[None]) for own, (keys, values) in zip(q.split(1), visible)]
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)

    def read(self, layer: int) -> list[Held]:
        """Return each video's past in a layer, for a host that attends by itself. The first block gets no entries."""
        self._open_block("read")
        return [store.held(layer) for store in self._stores]

    def write(
        self, layer: int, k: Tensor, v: Tensor, queries: Tensor | None = None, seen_keys: Sequence[Tensor] | None = None
    ) -> None:
        """Write the block's keys and values in a layer, for a host that attends by itself.

        A policy may score tokens by the block's `queries`. If the host changes keys as it reads them, `seen_keys` has
        each video's as those queries met them: the past, in the order of `read`, and then the block.
        """
        self._write(layer, k, v, queries, seen_keys)

    def _write(
        self, layer: int, k: Tensor, v: Tensor, queries: Tensor | None, seen_keys: Sequence[Tensor] | None
    ) -> list[tuple[Tensor, Tensor]]:
        self._check_shapes(layer, k, v)
        k, v = k.detach(), v.detach()
        self._written[layer] = [
            Attention(None if queries is None else queries[video], None if seen_keys is None else seen_keys[video])
            for video in range(len(k) if self.policy.scores_tokens else 0)
        ]
        if not self._stores:
            self._first[layer] = (k, v)
        return [store.write(layer, keys, values) for store, keys, values in zip(self._stores, k, v)]

    def _check_shapes(self, layer: int, k: Tensor, v: Tensor) -> None:
        latents = self._open_block("attend or write").latents
        if k.ndim != 4 or k.shape != v.shape or k.shape[1] % latents:
            raise MemopsError(
                f"keys and values must both be [B, tokens, heads, head width], with the tokens of {latents} whole "
                f"latents, not {list(k.shape)} and {list(v.shape)}"
            )
        if self._stores:
            store = self._stores[0]
            expected = (len(self._stores), latents * store.tokens_a_latent, *store.buffer.shape[3:])
            if k.shape != expected or not 0 <= layer < len(store.buffer):
                raise MemopsError(
                    f"this cache has {len(store.buffer)} layers with keys of shape {list(expected)}, and layer {layer} "
                    f"wrote {list(k.shape)}. Another batch or resolution needs a new KVCache."
                )

    @torch.no_grad()
    def commit(self, latents: Tensor | None = None, *, observed: bool = False, depth: Tensor | None = None) -> None:
        """End the block: the keys and values of its last pass join the past.

        Only policies with cameras read the rest: the block's `latents` [B, T, C, H, W], whether it was `observed` and
        not generated, and its `depth` [B, T, H, W] in the cameras' unit.
        """
        block = self._open_block("commit")
        layers = len(self._stores[0].buffer) if self._stores else max(self._written, default=0) + 1
        if missing := sorted(set(range(layers)) - self._written.keys()):
            raise MemopsError(f"layer {missing[0]} wrote nothing in this block. Number the layers 0, 1, 2, ...")
        if self.policy.needs_latents and latents is None:
            raise MemopsError(f"the policy {type(self.policy).__name__} reads the latents: pass them to commit")
        if not self._stores:
            self._allocate(block)
        for video, (store, own) in enumerate(zip(self._stores, self._blocks(block))):
            attention = [self._written[layer][video] for layer in range(layers) if self._written[layer]]
            frames = self._frames(own, video, latents, observed=observed, depth=depth)
            store.commit(own, frames, attention)
        self.start, self._block, self._written = block.end, None, {}

    def _allocate(self, block: Block) -> None:
        """Make each video's store, and move the first block into it."""
        if len({v.shape for _, v in self._first.values()}) > 1:
            raise MemopsError("every layer's keys must have the same shape. Give each kind of layer a KVCache.")
        like = self._first[0][1]
        videos, tokens, *head_shape = like.shape
        size = tokens // block.latents
        shape = (len(self._first), 2, self._capacity(0, block.latents) * size, *head_shape)
        self._stores = [self._store(allocate(like, *shape), size) for _ in range(videos)]
        while self._first:
            layer, (k, v) = self._first.popitem()
            for store, keys, values in zip(self._stores, k, v):
                store.write(layer, keys, values)

    def _store(self, buffer: Tensor, tokens_a_latent: int) -> Store:
        kind = TokenStore if self.policy.scores_tokens else LatentStore
        return kind(self.policy, buffer, tokens_a_latent, self.shift)

    def _frames(
        self, block: Block, video: int, latents: Tensor | None, *, observed: bool, depth: Tensor | None
    ) -> Frames | None:
        """Describe one video's block on the host, with no more than the policy needs."""
        if block.cameras is None:
            return None
        own = slice(video, video + 1)
        content = torch.empty(1, block.latents, 0, 0, 0, device="cpu")
        if latents is not None and self.policy.needs_latents:
            content = latents[own].cpu()
        metres = None
        if depth is not None and self.policy.needs_depth:
            metres = depth[own].cpu() / (1.0 if self._ruler.unit is None else float(self._ruler.unit[video]))
        flags = torch.full((1, block.latents), observed, device="cpu")
        return Frames(content, block.cameras, observed=flags, depth=metres).numbered(block.start)

    def _require_no_block(self, method: str) -> None:
        if self._block is not None:
            raise MemopsError(f"call KVCache.{method} between blocks: after commit, and before begin")

    @torch.no_grad()
    def change_caption(self) -> int:
        """Forget the recent latents, but never the sink, and return the new `start`.

        The host then writes the latents from there on again, with the new caption. They are at most `budget`.
        """
        self._require_no_block("change_caption")
        self._new_caption = True
        if self.policy.recaches and self._stores:
            self.start = max(store.rewindable(self.start) for store in self._stores)
            for store in self._stores:
                store.rewind(self.start)
        return self.start

    def attended(self) -> list[list[int]]:
        """List, for each video, the past latents that the last block attends to, in any layer or head."""
        return [store.attended() for store in self._stores]

    def usage(self) -> list[Usage]:
        """Count, for each video, the tokens that the last block attends to and the bytes held."""
        return [store.usage() for store in self._stores]

    @property
    def device_bytes(self) -> int:
        """The bytes allocated on the model's device, for the whole batch."""
        return sum(video.device_bytes for video in self.usage())

    @property
    def host_bytes(self) -> int:
        """The bytes of the archive and the cameras, for the whole batch."""
        return sum(video.host_bytes for video in self.usage())

    def state(self) -> dict[str, Any]:
        """Return a tree of tensors from which `load_state` continues. It holds views: save it before the next block."""
        self._require_no_block("state")
        videos = [
            {
                "buffer": store.buffer[:, :, : store.filled * store.tokens_a_latent],
                "tokens_a_latent": store.tokens_a_latent,
                "capacity": store.capacity,
                **store.state(),
            }
            for store in self._stores
        ]
        return {
            "policy": self._identity(),
            "start": self.start,
            "new_caption": self._new_caption,
            "ruler": attrs.asdict(self._ruler, recurse=False),
            "videos": videos,
        }

    def _identity(self) -> str:
        return f"{type(self.policy).__name__} with a budget of {self.policy.budget}"

    def load_state(self, state: dict[str, Any]) -> None:
        """Continue from a copy of what `state` returned, with each tensor on the device where it is."""
        if state["policy"] != self._identity():
            raise MemopsError(f"the saved cache is of {state['policy']}, and this one of {self._identity()}")
        self.start, self._new_caption, self._ruler = state["start"], state["new_caption"], Ruler(**state["ruler"])
        self._stores, self._block, self._first, self._written = [], None, {}, {}
        for saved in state["videos"]:
            store = self._store(saved["buffer"], saved["tokens_a_latent"])
            store.load_state(saved)
            store.reserve(saved["capacity"])  # which copies all that a block changes in place
            self._stores.append(store)
