"""A scene built by hand, and small helpers, for the tests of memories."""

import numpy as np
import torch
from einops import rearrange
from scipy.spatial.transform import Rotation

from memops import Cameras, Frames, PatchEmbed, create_operator

SHAPE = (3, 16, 24)
HALF_WIDTH = 5.0


class Pixels(PatchEmbed):
    """An embedding whose tokens are the latents' own patches."""

    def __init__(self):
        super().__init__(48, SHAPE, 4)
        self.linear.load_state_dict({"weight": torch.eye(48), "bias": torch.zeros(48)})

    def latents(self, tokens):
        return rearrange(tokens.values, "b (t h w) (c p q) -> b t c (h p) (w q)", h=4, w=6, p=4, q=4)


def build(name, slots=4, **config):
    torch.manual_seed(0)
    return create_operator(name, width=48, latent_shape=SHAPE, budget=24 * slots, **config), Pixels()


def recall(memory, embed, frames, target):
    return memory.read(memory.write(None, frames, embed), target, embed, torch.Generator().manual_seed(0))


def write_in_pieces(memory, embed, frames, size):
    state = None
    for start in range(0, len(frames), size):
        state = memory.write(state, frames.take(slice(start, start + size)), embed)
    return state


def cameras_at(poses):
    """Level cameras, 90° wide, at (x, z, degrees to the right of the z axis)."""
    poses = np.array(poses, dtype=float)
    c2w = np.tile(np.eye(4), (len(poses), 1, 1))
    c2w[:, :3, :3] = Rotation.from_euler("y", poses[:, 2:], degrees=True).as_matrix()
    c2w[:, [0, 2], 3] = poses[:, :2]
    return Cameras.from_c2w(c2w, (0.5, 0.75, 0.5, 0.5))


def film(cameras, paint=0.0):
    """Frames, with depth, of a cube that a wall across z = 0 splits into two rooms. `paint` recolours that wall."""
    x, y = torch.meshgrid((torch.arange(24) - 11.5) / 12, (torch.arange(16) - 7.5) / 12, indexing="xy")
    rays = torch.einsum("tij,jhw->tihw", cameras.rotations[0].float(), torch.stack([x, y, torch.ones_like(x)]))
    eyes = cameras.positions[0].float()[..., None, None]
    to_cube = ((HALF_WIDTH * rays.sign() - eyes) / rays).nan_to_num(torch.inf).abs().amin(1)
    to_wall = -eyes[:, 2] / rays[:, 2]
    on_wall = (to_wall > 0) & (to_wall < to_cube)
    depth = torch.where(on_wall, to_wall, to_cube)
    waves = torch.tensor([[1.5, 0.7, 0.9], [-0.8, 1.3, 1.4], [1.1, -1.0, -1.2]])
    pattern = torch.einsum("ci,tihw->tchw", waves, eyes + depth[:, None] * rays).sin()
    latents = 0.6 * pattern + eyes[:, 2:].sign() + paint * on_wall[:, None]
    return Frames(latents[None], cameras, depth=depth[None])
