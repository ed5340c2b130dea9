"""A memory with no weights chooses which frames stay in a causal model's key-value cache. Nothing is trained.

Causal video models such as Self-Forcing keep, for each layer, a dict with keys "k" and values "v", both
[B, tokens, heads, head width], and "local_end_index", the number of tokens in use. When it is full they drop the
oldest frames. `Keeper` lets a memory choose instead. Keys are cached with their rotary positions already applied, so a
frame keeps its place in time wherever it is stored.

The host here is one attention layer, which draws a view by looking up frames that faced the same way. The camera turns
away inside a ring of colours, and comes back. Run: python examples/kv_cache.py
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

import memops

LayerCache = dict[str, Tensor]


class Keeper:
    """Keeps at most `frames` frames in the caches of one video, chosen by a memory that selects whole frames.

    `archive` holds every frame's keys and values on the host, so that a frame can come back when the camera does.
    For Wan2.1-1.3B at 480×832 that is 0.29 GB a latent frame.
    """

    def __init__(self, memory: str, frames: int, tokens_a_frame: int) -> None:
        # Such memories choose by cameras alone, so each frame stands in as a single token of nothing.
        self.embed = memops.PatchEmbed(width=1, latent_shape=(1, 1, 1), patch=1)
        self.memory = memops.create_operator(memory, width=1, latent_shape=(1, 1, 1), budget=frames)
        if list(self.memory.parameters()):
            raise ValueError(f"{memory} has weights, so it makes tokens of its own and cannot choose frames")
        self.tokens_a_frame = tokens_a_frame
        self.state = None
        self.archive: list[list[LayerCache]] = []  # by frame, then by layer

    def remember(self, caches: list[LayerCache], cameras: memops.Cameras) -> None:
        """Call this when the host has cached the clean frames that `cameras` saw."""
        for age in range(len(cameras), 0, -1):
            start = int(caches[0]["local_end_index"]) - age * self.tokens_a_frame
            span = slice(start, start + self.tokens_a_frame)
            self.archive.append(
                [{name: layer[name][:, span].to("cpu", copy=True) for name in "kv"} for layer in caches]
            )
        frames = memops.Frames(torch.zeros(1, len(cameras), 1, 1, 1), cameras)
        self.state = self.memory.write(self.state, frames, self.embed)

    def refill(self, caches: list[LayerCache], target: memops.Cameras) -> list[int]:
        """Call this before the host denoises the frames that `target` will see. Returns the frames that it chose."""
        if self.state is None:
            return []
        tokens = self.memory.read(self.state, target, self.embed, torch.Generator().manual_seed(0))
        chosen = [frame for frame in tokens.source[0].unique().tolist() if frame >= 0]
        end = len(chosen) * self.tokens_a_frame
        for number, layer in enumerate(caches):
            for name in "kv":
                layer[name][:, :end].copy_(torch.cat([self.archive[frame][number][name] for frame in chosen], 1))
            layer["local_end_index"].fill_(end)
        return chosen


VIEWS = 12  # in a full turn
KEPT_FRAMES = 3
SHARPNESS = 100.0


def facing(view: int, time: int) -> memops.Cameras:
    yaw = 2 * math.pi * view / VIEWS
    c2w = torch.eye(4)
    c2w[0, 0] = c2w[2, 2] = math.cos(yaw)
    c2w[0, 2], c2w[2, 0] = math.sin(yaw), -math.sin(yaw)
    return memops.Cameras.from_c2w(c2w[None], times=[time])


def as_token(vector: Tensor) -> Tensor:
    return vector.float().view(1, 1, 1, 3)


def direction(camera: memops.Cameras) -> Tensor:
    return as_token(camera.rotations[0, 0, :, 2])


def append(layer: LayerCache, camera: memops.Cameras, colour: Tensor) -> None:
    end = int(layer["local_end_index"])
    layer["k"][:, end : end + 1] = direction(camera)
    layer["v"][:, end : end + 1] = as_token(colour)
    layer["local_end_index"] += 1


def draw(layer: LayerCache, camera: memops.Cameras) -> Tensor:
    end = int(layer["local_end_index"])
    keys, values = (layer[name][:, :end].transpose(1, 2) for name in "kv")
    return F.scaled_dot_product_attention(direction(camera), keys, values, scale=SHARPNESS).flatten()


def error_on_return(memory: str) -> float:
    """See a full turn, and then draw a second one."""
    ring = torch.rand(VIEWS, 3, generator=torch.Generator().manual_seed(0))
    shape = (1, KEPT_FRAMES + 1, 1, 3)  # there must be room for the kept frames and for a chunk
    layer = {"k": torch.zeros(shape), "v": torch.zeros(shape), "local_end_index": torch.tensor([0])}
    keeper = Keeper(memory, KEPT_FRAMES, tokens_a_frame=1)
    colours = []
    for time in range(2 * VIEWS):
        camera = facing(time % VIEWS, time)
        keeper.refill([layer], camera)
        colours.append(ring[time] if time < VIEWS else draw(layer, camera))
        append(layer, camera, colours[-1])
        keeper.remember([layer], camera)
    return F.mse_loss(torch.stack(colours[VIEWS:]), ring).item()


def main() -> None:
    for memory in ("recent", "context-as-memory"):
        print(f"{memory}: error {error_on_return(memory):.4f} on the second turn, with {KEPT_FRAMES} frames cached")


if __name__ == "__main__":
    main()
