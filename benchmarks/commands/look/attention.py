"""Measure a chunk's attention to its memory, and check it by taking tokens away."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import attrs
import torch
from torch import Tensor

from memops import Frames, MemopsError
from memops.nn import attention

from ..players import Player

REMOVED_SHARE = 0.25
Watch = Callable[[int, Tensor, Tensor], Tensor | None]
"""Is shown a layer's number, queries and keys, and may return a mask."""


@attrs.frozen(eq=False, kw_only=True)
class Attended:
    """What a chunk of L frames, from frame `start`, attended to among N tokens of its memory."""

    start: int
    latents: Tensor
    """[L, C, H, W]: what it generated."""
    weights: Tensor
    """[L, N]: each frame's attention, as a mean over its tokens, the heads, the layers and the denoising steps.

    What a row lacks of 1 went to the chunk itself.
    """
    sources: Tensor
    """[N]: the frame of the history that each token came from, or -1 if it draws on many."""
    positions: Tensor
    """[N, 3]: each token's (time, row, column)."""
    in_use: list[int]
    """The frames that the memory says it drew on."""
    change_without_most: float
    """The mean squared change of the latents when the most attended quarter of the tokens is hidden."""
    change_without_least: float
    """The same for the least attended quarter."""


@contextmanager
def _watching(player: Player, watch: Watch) -> Iterator[None]:
    """Within this, `watch` sees the backbone's self-attention, and no other."""
    layers = player.model.backbone.self_attention_layers()
    if not layers:
        raise MemopsError("this backbone does not say where it attends. Define its self_attention_layers.")

    def watch_layer(number: int, *_: object) -> None:
        attention.watcher.set(lambda queries, keys: watch(number, queries, keys))

    def stop(*_: object) -> None:
        attention.watcher.set(None)

    with ExitStack() as hooks:
        hooks.callback(stop)
        for number, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(watch_layer, number)))
            hooks.enter_context(layer.register_forward_hook(stop))
        yield


def measure(player: Player, target: Frames) -> tuple[Frames, Tensor, Tensor]:
    """Take a step. Return its frames, the ids [N] of the tokens that it could see, and its weights [L, N] on them."""
    rows, columns = player.grid
    own = len(target) * rows * columns
    calls: list[tuple[Tensor, Tensor]] = []

    def record(layer: int, queries: Tensor, keys: Tensor) -> None:
        ids = player.key_ids(layer)
        if keys.shape[1] == len(ids) + own:  # or else it is the memory's pass over itself
            logits = torch.einsum("qhc,khc->qkh", queries[0, -own:].float(), keys[0].float()) / keys.shape[-1] ** 0.5
            by_frame = logits.softmax(1)[:, : len(ids)].unflatten(0, (len(target), -1)).mean(1)  # [L, N, heads]
            calls.append((ids.expand(-1, keys.shape[2]).flatten(), by_frame.flatten(1) / keys.shape[2]))

    with _watching(player, record):
        made = player.step(target)
    sampling = calls[: len(calls) - player.unsampled_passes * len(player.model.backbone.self_attention_layers())]
    ids, places = torch.cat([ids for ids, _ in sampling]).unique(return_inverse=True)
    shares = torch.cat([shares for _, shares in sampling], 1)
    return made, ids, torch.zeros(len(target), len(ids)).index_add_(1, places, shares) / len(sampling)


def without(player: Player, target: Frames, hidden: Tensor) -> Frames:
    """Take a step in which no layer can attend to the tokens with the `hidden` ids."""

    def mask(layer: int, queries: Tensor, keys: Tensor) -> Tensor:
        ids = player.key_ids(layer)
        visible = torch.ones(keys.shape[2], keys.shape[1], dtype=torch.bool)
        visible[:, : len(ids)] = ~torch.isin(ids, hidden).T
        return visible[None, :, None]

    with _watching(player, mask):
        return player.step(target)


def attended(player: Player, target: Frames, start: int) -> Attended:
    """Take a step, and on copies of the player the same step without some of its tokens."""
    before = player.fork()
    made, ids, weights = measure(player, target)
    ranked, count = ids[weights.mean(0).argsort()], max(round(REMOVED_SHARE * len(ids)), 1)
    least, most = (
        float((without(before.fork(), target, hidden).latents - made.latents).square().mean())
        for hidden in (ranked[:count], ranked[-count:])
    )
    sources, positions = player.tokens(ids)
    return Attended(
        start=start,
        latents=made.latents[0],
        weights=weights,
        sources=sources,
        positions=positions,
        in_use=player.in_use(),
        change_without_most=most,
        change_without_least=least,
    )
