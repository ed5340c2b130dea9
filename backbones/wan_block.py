"""One of diffusers' Wan blocks, run with cameras, per-frame modulation and reusable keys."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memops.attention import Backend, attend, rotate
from memops.layers import CameraLinear

KeysValues = tuple[Tensor, Tensor]


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x.float(), x.shape[-1:], eps=eps), 1 + scale).type_as(x)


class Block(nn.Module):
    """Adopts the layers of a `WanTransformerBlock` under their own names."""

    def __init__(self, stock: Any, *, cameras: bool, text: bool, attention: Backend) -> None:
        super().__init__()
        self.attn1, self.ffn, self.scale_shift_table = stock.attn1, stock.ffn, stock.scale_shift_table
        self.attn2: Any = stock.attn2 if text else None
        self.norm2: Any = stock.norm2 if text else None
        self.eps, self.attention = stock.norm1.eps, attention
        self.camera_proj = CameraLinear(self.scale_shift_table.shape[-1]) if cameras else None

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), -1, self.attn1.heads, x.shape[-1] // self.attn1.heads)

    def _keys_values(self, attn: Any, x: Tensor) -> KeysValues:
        return self._heads(attn.norm_k(attn.to_k(x))), self._heads(attn.to_v(x))

    def text_keys(self, text: Tensor) -> KeysValues:
        return self._keys_values(self.attn2, text)

    def forward(
        self,
        x: Tensor,
        modulation: Tensor,
        table: Tensor,
        cameras: Tensor | None,
        text: Tensor | KeysValues | None,
        memory: KeysValues | None = None,
        skip: int = 0,
    ) -> tuple[Tensor, KeysValues]:
        """The updated tokens, and their self-attention keys and values.

        x is [B, G, n, d]: groups of tokens that share a `modulation` [B, G, 6, d]. `cameras` is [B, G, n, 12].
        The tokens also attend to the keys and values in `memory`. The first `skip` groups are attended to,
        but neither updated nor returned.
        """
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + modulation.float()).split(1, 2)
        normed = modulate(x, shift, scale, self.eps)
        k, v = self._keys_values(self.attn1, normed)
        own = k, v = rotate(k, table), v
        if skip == x.shape[1]:
            return x[:, skip:], own
        if memory is not None:
            k, v = torch.cat([memory[0], k], 1), torch.cat([memory[1], v], 1)
        if skip:
            table = table[:, skip * x.shape[2] :]
            x, normed, gate, ffn_shift, ffn_scale, ffn_gate = (
                y[:, skip:] for y in (x, normed, gate, ffn_shift, ffn_scale, ffn_gate)
            )

        q = rotate(self._heads(self.attn1.norm_q(self.attn1.to_q(normed))), table)
        x = torch.addcmul(x, self.attn1.to_out[0](attend(q, k, v, self.attention).reshape(x.shape)), gate).type_as(x)
        if self.camera_proj is not None and cameras is not None:
            x = x + self.camera_proj(cameras[:, skip:])
        if self.attn2 is not None and self.norm2 is not None and text is not None:
            q = self._heads(self.attn2.norm_q(self.attn2.to_q(self.norm2(x))))
            k, v = self.text_keys(text) if isinstance(text, Tensor) else text
            x = x + self.attn2.to_out[0](attend(q, k, v, self.attention).reshape(x.shape))
        return torch.addcmul(x, self.ffn(modulate(x, ffn_shift, ffn_scale, self.eps)), ffn_gate).type_as(x), own
