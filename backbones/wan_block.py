"""One of diffusers' Wan blocks, run with cameras, per-frame modulation and reusable keys."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memops.attention import attend
from memops.layers import CameraLinear

from .wan_conditions import WanConfig
from .wan_positions import Positions

KeysValues = tuple[Tensor, Tensor]


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x.float(), x.shape[-1:], eps=eps), 1 + scale).type_as(x)


class Block(nn.Module):
    """Adopts the layers of a `WanTransformerBlock` under their own names."""

    def __init__(self, stock: Any, config: WanConfig) -> None:
        super().__init__()
        self.attn1, self.ffn, self.scale_shift_table = stock.attn1, stock.ffn, stock.scale_shift_table
        self.attn2: Any = stock.attn2 if config.text_width else None
        self.norm2: Any = stock.norm2 if config.text_width else None
        self.eps, self.attention = stock.norm1.eps, config.attention
        self.camera_proj: CameraLinear | None = None
        if config.cameras != "none":
            self.camera_proj = CameraLinear(config.width, frequencies=config.ray_frequencies)

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), -1, self.attn1.heads, x.shape[-1] // self.attn1.heads)

    def _queries(self, attn: Any, x: Tensor) -> Tensor:
        return self._heads(attn.norm_q(attn.to_q(x)))

    def _keys_values(self, attn: Any, x: Tensor) -> KeysValues:
        return self._heads(attn.norm_k(attn.to_k(x))), self._heads(attn.to_v(x))

    def text_keys(self, text: Tensor) -> KeysValues:
        return self._keys_values(self.attn2, text)

    def _read_text(self, x: Tensor, text: Tensor | KeysValues) -> Tensor:
        q = self._queries(self.attn2, self.norm2(x))
        k, v = self.text_keys(text) if isinstance(text, Tensor) else text
        return self.attn2.to_out[0](attend(q, k, v, self.attention).reshape(x.shape))

    def forward(
        self,
        x: Tensor,
        *,
        modulation: Tensor,
        positions: Positions,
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
        modulation = self.scale_shift_table + modulation.float()
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = modulation.split(1, 2)
        normed = modulate(x, shift, scale, self.eps)
        k, v = self._keys_values(self.attn1, normed)
        k, v = positions.keys(k), positions.values(v)
        own = (k, v)
        if skip == x.shape[1]:
            return x[:, skip:], own
        if memory is not None:
            k, v = torch.cat([memory[0], k], 1), torch.cat([memory[1], v], 1)
        if skip:
            positions = positions.after(skip * x.shape[2])
            x, normed = x[:, skip:], normed[:, skip:]
            _, _, gate, ffn_shift, ffn_scale, ffn_gate = modulation[:, skip:].split(1, 2)

        q = positions.queries(self._queries(self.attn1, normed))
        mixed = positions.outputs(attend(q, k, v, self.attention))
        x = torch.addcmul(x, self.attn1.to_out[0](mixed.reshape(x.shape)), gate).type_as(x)
        if self.camera_proj is not None and cameras is not None:
            x = x + self.camera_proj(cameras[:, skip:])
        if self.attn2 is not None and text is not None:
            x = x + self._read_text(x, text)
        update = self.ffn(modulate(x, ffn_shift, ffn_scale, self.eps))
        return torch.addcmul(x, update, ffn_gate).type_as(x), own
