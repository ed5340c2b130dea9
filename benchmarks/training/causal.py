"""Train the small causal model that every cache policy shares, by teacher forcing.

A step takes a few runs of blocks from one clip. Each block is estimated from a past that is drawn for it alone, so
the model learns to use whatever a policy gives it, and has been trained with none of them.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from memops import Cameras, Frames, seeds
from memops.causal.model import CausalModel, Pasts
from memops.causal.sampler import FewSteps
from memops.config import between

from . import optimisers
from .config import TrainConfig

_RUNS, _RUN_BLOCKS = 5, 5
_PAST_SIZES = (2, 4, 4, 4, 6, 6, 8, 8, 16, 32)
"""How many past latents a step's blocks attend to."""
_MOST_NEWEST = 3
_LONGEST_ABSENCE = 1200
"""The most latents that a step pretends to lie between two of its runs."""
_SCALE_JITTER = 0.3
"""The largest logarithm of the factor on a clip's distances, whose unit a rollout only estimates."""
_METRES_A_RADIAN = 3.0
# The share of the steps that have each variation.
_SINGLE_LATENTS, _PARTIAL_LATENTS, _LOWER_NOISE = 0.1, 0.2, 0.15
_RENUMBERED, _STRETCHED = 0.25, 0.25


@attrs.frozen
class CausalTraining:
    """The recipe of `starter:causal`."""

    steps: int = between(4000, 1)
    """Steps of the optimiser, of one clip each."""
    clips: int = between(800, 1)
    """How many training clips of the suite it sees."""
    mixture: Literal["blind", "rules"] = "blind"
    """How a block's past is drawn. `blind`: up to three of the newest latents, and the rest at random, whatever
    their cameras. `rules`: a third each the newest, the first and the newest, and the nearest by camera."""
    own_history: float = between(0.3, 0, 1)
    """The share of steps in which the later blocks of the past are the model's own estimates."""
    seed: int = 0


class Draws:
    """One step's random choices."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator)

    def chance(self, share: float) -> bool:
        return bool(self.uniform() < share)


def _blocks(clip: Frames, block: int, draw: Draws) -> tuple[Tensor, Cameras]:
    """Take runs of blocks [M, L, C, H, W] in other colours, with cameras [M, L] whose times are their indices."""
    size = 1 if draw.chance(_SINGLE_LATENTS) else block
    count = len(clip) // size
    length = min(_RUN_BLOCKS * block // size, count)
    chosen = (draw.below(count - length + 1, _RUNS, 1) + torch.arange(length)).unique()
    index = size * chosen[:, None] + torch.arange(size)

    colours = torch.randperm(3, generator=draw.generator)
    c2w = clip.cameras.c2w[0, index]
    c2w[..., :3, 3] *= (_SCALE_JITTER * (2 * draw.uniform() - 1)).exp()
    return clip.latents[0, index][:, :, colours].float(), Cameras(c2w, clip.cameras.intrinsics[0, index], index)


def _blind_costs(ages: Tensor, cameras: Cameras, draw: Draws) -> Tensor:
    is_newest = ages <= draw.below(_MOST_NEWEST + 1, len(ages), 1)
    return draw.uniform(*ages.shape) - is_newest.float()


def _rule_costs(ages: Tensor, cameras: Cameras, draw: Draws) -> Tensor:
    places = torch.cat([cameras.positions, _METRES_A_RADIAN * cameras.rotations[..., 2]], -1).float()
    distances = torch.cdist(places[:, -1], places.flatten(0, 1))
    with_first = ages.float().index_fill(1, torch.tensor([0]), 0)
    rules = torch.stack([ages.float(), with_first, distances.masked_fill(ages == 1, -1)])
    return rules[draw.below(len(rules), len(ages)), torch.arange(len(ages))]


_COSTS = {"blind": _blind_costs, "rules": _rule_costs}
"""By mixture: from each latent's place in order before each block [M, M·L], how little that block wants it."""


def _times(seen: Tensor, is_past: Tensor, cameras: Cameras, draw: Draws) -> Tensor:
    """Number each block's past as policies do: as it is, without gaps, or as after long absences."""
    kind = draw.uniform()
    if kind < _RENUMBERED:
        return -1 - seen.masked_fill(~is_past, -1).argsort(1, descending=True).argsort(1)
    times = cameras.times.flatten().long()
    if kind < _RENUMBERED + _STRETCHED:
        opens_run = F.pad(times.diff() > 1, (1, 0))
        times = times + (opens_run * _LONGEST_ABSENCE ** draw.uniform(len(times))).long().cumsum(0)
    return times[seen] - times.view_as(cameras.times)[:, :1]


def draw_pasts(cameras: Cameras, tokens: int, mixture: str, draw: Draws) -> Pasts:
    """Draw what each block attends to. A latent has so many `tokens`."""
    blocks, size = cameras.times.shape
    ages = size * torch.arange(blocks)[:, None] - torch.arange(blocks * size)
    costs = _COSTS[mixture](ages, cameras, draw).masked_fill(ages < 1, torch.inf)
    count = min(_PAST_SIZES[int(draw.below(len(_PAST_SIZES)))], blocks * size)
    costs, seen = costs.topk(count, largest=False)

    visible = costs.isfinite()[..., None].expand(-1, -1, tokens)
    if draw.chance(_PARTIAL_LATENTS):  # as a policy that scores tokens leaves them
        visible = visible & (draw.uniform(*visible.shape) < 2 * draw.uniform(blocks, count, 1))
    return Pasts(seen, _times(seen, costs.isfinite(), cameras, draw), visible)


def _loss(model: CausalModel, clip: Frames, config: CausalTraining, draw: Draws) -> Tensor:
    truth, cameras = _blocks(clip, model.config.block, draw)
    rows, columns = model.backbone.grid

    def estimate(history: Tensor, sigmas: Tensor) -> Tensor:
        noise = torch.randn(truth.shape, generator=draw.generator)
        noisy = truth.lerp(noise, sigmas.view(-1, 1, 1, 1, 1))
        pasts = draw_pasts(cameras, rows * columns, config.mixture, draw)
        return model.backbone.teacher_forced(history, cameras, noisy=noisy, sigmas=sigmas, pasts=pasts)

    history, sigmas = truth, torch.ones(len(truth))
    if draw.chance(config.own_history):
        mark = 1 + int(draw.below(len(truth)))
        with torch.no_grad():
            history = torch.cat([truth[:mark], estimate(truth, sigmas)[mark:]])
    if draw.chance(_LOWER_NOISE):  # so that the model can also be sampled in several steps
        levels = torch.tensor(FewSteps().sigmas()[1:])
        sigmas = levels[draw.below(len(levels), len(truth))]
    return F.mse_loss(estimate(history, sigmas), truth)


def train(
    model: CausalModel,
    clips: Sequence[Frames],
    config: CausalTraining,
    report: Callable[[int, str], None] = lambda step, status: None,
) -> None:
    """Train `model` in place, on the CPU, on clips whose cameras are in metres. `report` hears of each step."""
    rates = TrainConfig(steps=config.steps, learning_rate=3e-3, muon_rate=0.01, warmup=0.02, decay=0.5)
    steppers = optimisers.build(model.backbone, rates)
    model.train()
    average = 0.0
    for step in range(config.steps):
        draw = Draws(seeds.generator(config.seed, "causal", step))
        loss = _loss(model, clips[int(draw.below(len(clips)))], config, draw)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for stepper in steppers:
            stepper.param_groups[0]["lr"] = stepper.defaults["lr"] * rates.rate(step)
            stepper.step()
            stepper.zero_grad()
        average += (loss.item() - average) / min(step + 1, 200)
        report(step + 1, f"loss {average:.3f}")
    model.eval()
