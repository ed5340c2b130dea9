"""Put a cache policy into a causal transformer that knows nothing of memops: the Llama of transformers.

World models that predict a video token by token are often Llamas. This one is small and has random weights. None of
its source changes, and the lines marked `# memops` are all that the policy costs.

Run: python examples/kv_cache.py
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, LlamaConfig, LlamaModel
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import memops

TOKENS = 8  # in a frame
CODES = 64


def small_llama() -> LlamaModel:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    return LlamaModel(LlamaConfig(vocab_size=CODES, initializer_range=0.2, **sizes)).eval()


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Let each of a frame's tokens see the past and the tokens up to itself. All are [B, tokens, heads, width]."""
    visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril(k.shape[1] - q.shape[1])
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), visible).transpose(1, 2)


def turn_later(model: LlamaModel, keys: Tensor, frames: Tensor) -> Tensor:
    """Move keys [N, heads, width] by `frames` [N, 1], with Llama's own rotary positions."""
    cos, sin = model.rotary_emb(keys, frames * TOKENS)
    return apply_rotary_pos_emb(keys, keys, cos[:, 0], sin[:, 0])[1]


@torch.no_grad()
def run(model: LlamaModel, video: Tensor, policy: memops.CachePolicy) -> tuple[Tensor, memops.KVCache]:
    """Pass a video of codes [B, frames × TOKENS] through the model, a frame at a time."""
    cache = memops.KVCache(policy, attention=causal_attention, shift=lambda k, by: turn_later(model, k, by))  # memops

    def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:  # memops
        return cache.attend(layer.layer_idx, *(x.transpose(1, 2) for x in (q, k, v))), None  # memops

    AttentionInterface.register("memops", attend)  # memops
    model.config._attn_implementation = "memops"  # memops

    outputs = []
    for frame, places in zip(video.split(TOKENS, 1), torch.arange(video.shape[1]).split(TOKENS)):
        cache.begin(latents=1)  # memops
        outputs.append(model(frame, position_ids=places[None], use_cache=False).last_hidden_state)
        cache.commit()  # memops
    return torch.cat(outputs, 1), cache


def main() -> None:
    model = small_llama()
    video = torch.randint(CODES, (1, 40 * TOKENS))
    for name in ("full", "window", "sink", "uniform", "rolling-sink", "deep-forcing"):
        _, cache = run(model, video, memops.create_policy(name, budget=6))
        frames = cache.attended()[0]
        seen = frames if len(frames) <= 8 else f"{len(frames)} frames"
        print(f"{name}: {cache.device_bytes / 1000:.0f} kB; the last frame attended to {seen}")


if __name__ == "__main__":
    main()
