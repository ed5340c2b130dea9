"""Run diffusers' own `WanTransformerBlock` with cameras, per-frame modulation and an attention of the caller's choice.

The block's `forward` is diffusers', so its hooks work: offloading, casting, adapters and step caches. We supply two
attention processors. They get what they need as a `Visit`, through the arguments that the block hands on unread.

diffusers modulates each item of a batch as a whole. So tokens travel as [B, G, n, d], in groups that share a
modulation, and the groups are folded into the batch. The processors unfold them, and attend across all of a video.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SelfAttention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values [B, N, heads, head width] to the mixed values, one for each query.

Queries and keys are normalised, and not yet rotated. It decides on positions, and on what else is attended to.
"""


class KeysValues(NamedTuple):
    """Each is [B, N, heads, head width]."""

    keys: Tensor
    values: Tensor


Text = Tensor | KeysValues | None
"""What one block reads of a caption: its embedding [B, T, d], or the block's keys and values of it, or nothing."""


class Rows(NamedTuple):
    """Groups of `tokens` [B, G, n, d], with each group's `modulation` [B, G, 6, d]."""

    tokens: Tensor
    modulation: Tensor


@attrs.frozen(eq=False, kw_only=True)
class Visit:
    """What the processors need in one call of a `block`, on a `batch` of videos."""

    block: Any
    batch: int
    attention: SelfAttention
    text: Text
    text_attention: SelfAttention
    cameras: Tensor | None
    """Features [B, G, n, c]. Their `camera_proj` is added after self-attention."""
    camera_proj: nn.Module | None
    passive: Rows | None
    """Rows that give keys and values, ahead of the others', and are not updated."""


def run_block(rows: Rows, visit: Visit) -> Tensor:
    """Call a block that `steer` has changed, and return the updated tokens [B, G, n, d]."""
    updated = visit.block(rows.tokens.flatten(0, 1), visit, rows.modulation.flatten(0, 1), visit)
    return updated.unflatten(0, (visit.batch, -1))


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    """Normalise each token in float32, then scale and shift it."""
    return torch.addcmul(shift, F.layer_norm(x.float(), x.shape[-1:], eps=eps), 1 + scale).type_as(x)


def text_keys(attn: Any, text: Tensor) -> KeysValues:
    """Project an embedded caption [B, T, d] with a block's `attn2`."""
    if getattr(attn, "fused_projections", False):
        keys, values = attn.to_kv(text).chunk(2, -1)
    else:
        keys, values = attn.to_k(text), attn.to_v(text)
    return KeysValues(_heads(attn, attn.norm_k(keys)), _heads(attn, values))


def text_norm(block: nn.Module) -> Any:
    """Give the block's true `norm2`, which `steer` hides."""
    return block._modules["norm2"]


def _heads(attn: Any, x: Tensor) -> Tensor:
    return x.unflatten(-1, (attn.heads, -1))


def _output(attn: Any, mixed: Tensor, shape: torch.Size) -> Tensor:
    projection, _ = attn.to_out  # the second is a dropout, which Wan leaves at zero
    return projection(mixed.reshape(shape))


def _as_attention_input(block: Any, rows: Rows) -> Tensor:
    """Modulate passive rows as the block does the others ahead of self-attention: [B, G·n, d]."""
    modulation = block.scale_shift_table + rows.modulation.float()
    shift, scale = modulation[:, :, 0:1], modulation[:, :, 1:2]
    return modulate(rows.tokens, shift, scale, block.norm1.eps).flatten(1, 2)


class _TokensProcessor:
    """The processor of `attn1`. Its arguments have diffusers' names, which older versions read from `__call__`."""

    def __call__(
        self,
        attn: Any,
        x: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: None = None,
        rotary_emb: Any = None,
    ) -> Tensor:
        visit: Visit = rotary_emb
        active = every = x.reshape(visit.batch, -1, x.shape[-1])
        if visit.passive is not None:
            every = torch.cat([_as_attention_input(visit.block, visit.passive), active], 1)
        if getattr(attn, "fused_projections", False):
            q, k, v = attn.to_qkv(every).chunk(3, -1)
            q = q[:, -active.shape[1] :]
        else:
            q, k, v = attn.to_q(active), attn.to_k(every), attn.to_v(every)
        mixed = visit.attention(_heads(attn, attn.norm_q(q)), _heads(attn, attn.norm_k(k)), _heads(attn, v))
        return _output(attn, mixed, x.shape)


def _camera_term(visit: Visit) -> Tensor | None:
    if visit.camera_proj is None or visit.cameras is None:
        return None
    return visit.camera_proj(visit.cameras.flatten(0, 1))


class _TextProcessor:
    """The processor of `attn2`, which also adds the cameras.

    They enter between the two attentions, where diffusers' block has no step. So `x` arrives without its norm,
    which is applied here, after the cameras.
    """

    def __call__(
        self,
        attn: Any,
        x: Tensor,
        encoder_hidden_states: Any = None,
        attention_mask: None = None,
        rotary_emb: None = None,
    ) -> Tensor:
        visit: Visit = encoder_hidden_states
        assert visit.text is not None
        cameras = _camera_term(visit)
        if cameras is not None:
            x = x + cameras
        normed = text_norm(visit.block)(x.float()).type_as(x).reshape(visit.batch, -1, x.shape[-1])
        keys, values = text_keys(attn, visit.text) if isinstance(visit.text, Tensor) else visit.text
        mixed = visit.text_attention(_heads(attn, attn.norm_q(attn.to_q(normed))), keys, values)
        read = _output(attn, mixed, x.shape)
        return read if cameras is None else read + cameras


def _cameras_alone(hidden_states: Tensor, encoder_hidden_states: Visit, *_: None) -> Tensor | int:
    """Stand in for `attn2` in a block that reads no text."""
    cameras = _camera_term(encoder_hidden_states)
    return 0 if cameras is None else cameras


def _unchanged(x: Tensor) -> Tensor:
    return x


def steer(block: Any) -> None:
    """Make a block take its arguments from `run_block`, and no longer from diffusers' transformer.

    An instance's own attributes hide its layers from `forward`, while its weights keep their names.
    """
    vars(block.attn1)["processor"] = _TokensProcessor()
    vars(block)["norm2"] = _unchanged
    if "attn2" in block._modules:
        vars(block.attn2)["processor"] = _TextProcessor()
    else:
        vars(block)["attn2"] = _cameras_alone


@contextmanager
def steered(block: Any) -> Iterator[None]:
    """`steer` a block of someone else's model, and put it back as it was."""
    processors = block.attn1.processor, block.attn2.processor
    steer(block)
    try:
        yield
    finally:
        del vars(block)["norm2"]
        block.attn1.processor, block.attn2.processor = processors
