"""A memory, a data set and a metric of your own, and their table. Run: python examples/own_benchmark.py [STEPS]"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import Tensor

import memops
from memops import harness

VIEWS_A_TURN = 12


class Ring(harness.Dataset):
    """A camera that turns twice inside a ring of random colours. The second turn is to be generated."""

    splits = ("train", "validation", "mem_test")

    def clips(self, split, options):
        count = 64 if split == "train" else 8
        return [self.clip(f"{split}-{number}", options.size) for number in range(count)]

    def clip(self, name: str, size: tuple[int, int]) -> harness.Clip:
        height, width = size
        colours = torch.rand(1, 3, 1, 8, generator=memops.seeds.generator(name))
        ring = (255 * F.interpolate(colours, (height, 4 * width))[0]).byte().permute(1, 2, 0)
        shifts = [view * 4 * width // VIEWS_A_TURN for view in range(2 * VIEWS_A_TURN)]
        frames = torch.stack([ring.roll(-shift, 1)[:, :width] for shift in shifts])

        yaw = 2 * math.pi * torch.arange(len(frames)) / VIEWS_A_TURN
        c2w = torch.eye(4).repeat(len(frames), 1, 1)
        c2w[:, 0, 0] = c2w[:, 2, 2] = yaw.cos()
        c2w[:, 0, 2], c2w[:, 2, 0] = yaw.sin(), -yaw.sin()
        return harness.Clip.from_frames(name, frames, memops.Cameras.from_c2w(c2w), mark=VIEWS_A_TURN)


class Facing(memops.MemoryOperator):
    """For each target, the one frame that faced most nearly the same way."""

    def read(self, state, target, embed, generator):
        alike = target.rotations[..., 2] @ state.cameras.rotations[..., 2].mT  # [B, targets, history]
        return self.select(state, alike.argmax(-1)[:, : self.grid(embed)[0]], embed)


class ColourError(harness.Metric):
    """How far a frame's mean colour is from the truth's, in grey levels."""

    title, digits, higher = "Colour error", 1, False

    def measure(self, frames) -> Tensor:
        return 255 * (frames.predicted - frames.truth).mean((2, 3)).abs().mean(1)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    results = harness.run(memory=[Facing, "recent"], data=Ring, metrics=["psnr", ColourError], steps=steps)
    print(results)
    print(f"Open {results.folder / 'report.html'}")
