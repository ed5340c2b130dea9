"""GIM and its geometry loss inside a small world model that is not Wan, and needs no diffusers.

The world is a camera that turns inside a ring of random colours. Run: python examples/own_world_model.py
"""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

import memops

WIDTH, SHAPE, PATCH, GRID = 48, (3, 4, 8), 4, (1, 2)
VIEWS = 8


def clips(batch: int) -> memops.Frames:
    """One full turn in each of `batch` new rings. The latents are simply pixels in [0, 1]."""
    ring = F.interpolate(torch.rand(batch, 3, 1, 4), (SHAPE[1], 4 * SHAPE[2]))
    pixels = torch.stack([ring.roll(-4 * i, -1)[..., : SHAPE[2]] for i in range(VIEWS)], 1)
    yaw = 2 * math.pi * torch.arange(VIEWS) / VIEWS
    c2w = torch.eye(4).repeat(batch, VIEWS, 1, 1)
    c2w[..., 0, 0] = c2w[..., 2, 2] = yaw.cos()
    c2w[..., 0, 2], c2w[..., 2, 0] = yaw.sin(), -yaw.sin()
    return memops.Frames(pixels, memops.Cameras.from_c2w(c2w))


class Model(nn.Module):
    """Draws a view by attending from its rays to the memory."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = memops.PatchEmbed(WIDTH, SHAPE, PATCH)
        self.memory = memops.create_operator("gim", width=WIDTH, latent_shape=SHAPE, budget=8, keep=6, stride=1)
        self.memory.setup(self.embed)
        self.rays, self.out = nn.Linear(12, WIDTH), nn.Linear(WIDTH, 3 * PATCH**2)
        self.position = nn.Linear(3, WIDTH)
        self.decoder = nn.TransformerDecoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)

    def forward(self, history: memops.Frames, target: memops.Cameras) -> tuple[Tensor, memops.Tokens]:
        state = self.memory.write(None, history, self.embed)
        tokens = self.memory.read(state, target, self.embed, torch.Generator())
        # Cameras and positions live on the host, wherever the model is.
        rays = self.embed.cameras(target, history.cameras.take([-1])).to(tokens.values)
        remembered = tokens.values + self.position(tokens.positions.to(tokens.values))
        patches = self.out(self.decoder(self.rays(rays).flatten(1, 3), remembered))
        return rearrange(patches, "b (h w) (c p q) -> b 1 c (h p) (w q)", h=GRID[0], p=PATCH, q=PATCH), tokens


def main(steps: int = 400) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model().to(device)
    teacher = memops.create_teacher("colour", size=SHAPE[1:], grid=GRID)
    geometry = memops.create_objective("geometry", width=WIDTH, grid=GRID, channels=teacher.width, head_width=32)
    geometry.to(device)
    optimiser = torch.optim.AdamW([*model.parameters(), *geometry.parameters()], lr=3e-3)
    for _ in range(steps):
        history = clips(16)
        target, probe = (history.take(torch.randint(VIEWS, (16, 1))) for _ in range(2))
        drawn, tokens = model(history, target.cameras)
        features = teacher(probe.latents, probe.cameras)
        evidence = memops.Evidence(tokens, history.cameras.take([-1]), probe.cameras, features)
        loss = F.mse_loss(drawn, target.latents.to(device)) + geometry(evidence)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    with torch.no_grad():  # the head and the teacher are no longer needed
        history = clips(256)
        target = history.take(torch.randint(VIEWS, (256, 1)))
        truth = target.latents.to(device)
        own = F.mse_loss(model(history, target.cameras)[0], truth)
        other = F.mse_loss(model(clips(256), target.cameras)[0], truth)
    print(f"error with the clip's own memory: {own:.4f}; with another clip's: {other:.4f}")


if __name__ == "__main__":
    main()
