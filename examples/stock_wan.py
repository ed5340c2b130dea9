"""A memory in diffusers' own Wan: attach it, train it, generate with `WanPipeline`, save it, and take it out.

The model is tiny and random, and so are the clips, so nothing is downloaded and nothing is worth watching. For the real
one, use WanPipeline.from_pretrained("Wan-AI/Wan2.1-T2V-1.3B-Diffusers"), a SIZE of (480, 832), and your own latents.
Run: python examples/stock_wan.py
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor

from memops import Cameras, Frames, attach

SIZE = (32, 48)
LATENT_SHAPE = (16, SIZE[0] // 8, SIZE[1] // 8)
TEXT_WIDTH = 32
HISTORY, CHUNK = 8, 2  # in latent frames
VIDEO_FRAMES = 1 + 4 * (CHUNK - 1)


def tiny_pipeline() -> WanPipeline:
    transformer = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=24, text_dim=TEXT_WIDTH, freq_dim=16, ffn_dim=64, num_layers=2
    )
    vae = AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = FlowMatchEulerDiscreteScheduler(shift=5.0)
    return WanPipeline(tokenizer=None, text_encoder=None, transformer=transformer, vae=vae, scheduler=scheduler)


def walking_forward(start: int, count: int) -> Cameras:
    steps = torch.arange(start, start + count)
    c2w = torch.eye(4).repeat(count, 1, 1)  # camera-to-world, OpenCV axes, metres
    c2w[:, 2, 3] = 0.25 * steps
    return Cameras.from_c2w(c2w, times=steps)


def flow_loss(transformer: WanTransformer3DModel, clean: Tensor, text: Tensor) -> Tensor:
    """Wan's usual loss, for latents [B, C, T, H, W]. It knows nothing of the memory."""
    noise, sigma = torch.randn_like(clean), torch.rand(1)
    velocity = transformer(torch.lerp(clean, noise, sigma), 1000 * sigma, text).sample
    return F.mse_loss(velocity, noise - clean)


def main(steps: int = 20, out: Path = Path("memory.safetensors")) -> None:
    torch.manual_seed(0)
    pipe = tiny_pipeline()
    text = torch.zeros(1, 8, TEXT_WIDTH)
    latents = torch.randn(1, HISTORY + CHUNK, *LATENT_SHAPE)
    history = Frames(latents[:, :HISTORY], walking_forward(0, HISTORY))

    pipe.transformer.requires_grad_(False)  # leave this out to train Wan too
    attached = attach(pipe.transformer, "gim", size=SIZE, memory_frames=2, keep=6)

    optimiser = torch.optim.AdamW(attached.parameters(), lr=1e-3)
    for _ in range(steps):
        attached.forget()
        attached.observe(history)
        attached.aim(walking_forward(HISTORY, CHUNK))
        flow_loss(pipe.transformer, latents[:, HISTORY:].transpose(1, 2), text).backward()
        optimiser.step()
        optimiser.zero_grad()
    attached.save(out)

    attached.forget()
    attached.observe(history)
    for start in (HISTORY, HISTORY + CHUNK):
        cameras = walking_forward(start, CHUNK)
        attached.aim(cameras)
        chunk = pipe(
            prompt_embeds=text,
            height=SIZE[0],
            width=SIZE[1],
            num_frames=VIDEO_FRAMES,
            num_inference_steps=4,
            guidance_scale=1.0,
            output_type="latent",
        ).frames
        attached.observe(Frames(chunk.transpose(1, 2), cameras, observed=torch.zeros(1, CHUNK, dtype=torch.bool)))
        print(f"generated latents {start} to {start + CHUNK - 1} from {len(attached.tokens)} memory tokens")

    attached.detach()
    print(f"the memory is in {out}, and the model is diffusers' own again")


if __name__ == "__main__":
    main()
