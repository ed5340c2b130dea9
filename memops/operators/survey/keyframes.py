"""Which frames stay in the bank, and which of them a guess is made from."""

import torch
from einops import rearrange
from torch import Tensor

from ...geometry import cell_centres, project, unproject
from ...values import Cameras, Frames

_METRES_A_RADIAN = 2.0
"""In the bank, moving this far counts as much as turning by about a radian."""
_GENERATED_WORTH = 0.1
"""A generated frame must be ten times as far from the others to stay."""

_PROBES, _PROBE_DEPTH = (3, 6), 3.0
"""Views are chosen to cover a grid of points this many metres in front of the target."""
_NEED_MET = 0.5
"""The share of a point's need that each chosen view of it meets."""
_MOVE_COST, _TURN_COST, _GENERATED_COST = 1.6, 0.25, 3.0
"""What a metre from the target, a turn of 60° and being generated take off the logarithm of a view's merit."""
_LAST_RESORT_COST = 1e6
_AGE_COST, _YOUNG = 1.5, 8
"""Every other pick also pays this for the logarithm of its age in frames, plus `_YOUNG`."""

_BASELINE = 0.5
"""The best distance in metres between a keyframe and a neighbour that it is matched with."""
_NEIGHBOUR_TURN_COST, _NEIGHBOUR_TIME_COST = 3.0, 0.5


def most_novel(frames: Frames, count: int) -> Tensor:
    """Ascending indices [B, count]. Frames arrive one by one, and each pushes out the one that adds least.

    That is the frame nearest in pose to another that replaces it: an observed frame replaces older and generated
    ones, and a generated frame only older generated ones. So a place keeps its newest sight, however old.
    """
    cameras = frames.cameras.relative_to(frames.cameras.take([0]))
    poses = torch.cat([cameras.positions / _METRES_A_RADIAN, cameras.rotations[..., 2]], -1)
    kept = []
    for clip_poses, observed in zip(poses, frames.observed):
        rank = torch.arange(len(frames), device="cpu") + len(frames) * observed
        worth = torch.where(observed, 1.0, _GENERATED_WORTH)
        bank = torch.arange(count, device="cpu")
        for newest in range(count, len(frames)):
            distance = torch.cdist(clip_poses[bank], clip_poses[torch.cat([bank, bank.new_tensor([newest])])])
            ranks = torch.cat([rank[bank], rank[newest, None]])
            novelty = distance.masked_fill(ranks <= rank[bank, None], torch.inf).amin(1)
            leaving = int(((novelty + 1e-3) * worth[bank]).argmin())
            bank = torch.cat([bank[:leaving], bank[leaving + 1 :], bank.new_tensor([newest])])
        kept.append(bank)
    return torch.stack(kept)


def choose_views(bank: Frames, target: Cameras, count: int, prefer_newer: bool, only_observed: bool = False) -> Tensor:
    """Indices [B, L, S] of up to `count` views for each target, by greedy cover of points in front of it.

    With `only_observed`, any other frame is chosen only when no observed one is left.
    """
    origin = bank.cameras.take([-1])
    cameras, target = bank.cameras.relative_to(origin), target.relative_to(origin)
    probes = target.positions[:, :, None] + _PROBE_DEPTH * unproject(target, cell_centres(*_PROBES))
    _, sees = project(cameras, probes.flatten(1, 2)[:, None].float())
    sees = rearrange(sees.float(), "b t (l p) -> b l t p", l=len(target))

    moved = torch.cdist(target.positions, cameras.positions)
    turned = torch.cdist(target.rotations[..., 2], cameras.rotations[..., 2])
    generated_cost = _LAST_RESORT_COST if only_observed else _GENERATED_COST
    cost = _MOVE_COST * moved + _TURN_COST * turned + generated_cost * ~bank.observed[:, None]
    age_cost = _AGE_COST * (ages(bank) + _YOUNG).log()[:, None]

    need = torch.ones_like(sees[:, :, 0])
    picks = []
    for turn in range(min(count, len(bank))):
        cover = (sees @ need[..., None])[..., 0] + 1e-2  # never 0, so that cost still ranks blind views
        merit = cover.log() - cost
        if prefer_newer and turn % 2:
            merit = merit - age_cost
        pick = merit.argmax(-1, keepdim=True)
        picks.append(pick)
        cost = cost.scatter(-1, pick, torch.inf)
        need = need * (1 - _NEED_MET * sees.take_along_dim(pick[..., None], 2)[:, :, 0])
    return torch.cat(picks, -1)


def ages(bank: Frames) -> Tensor:
    """[B, T]: how many frames before the newest observed one each was seen. Later ones count as 0."""
    newest = (bank.indices() * bank.observed).amax(1, keepdim=True)
    return (newest - bank.indices()).clamp_min(0)


def choose_neighbours(bank: Frames, index: Tensor, count: int) -> Tensor:
    """Indices [B, K, M] of the frames to match those at `index` [B, K] with: near in time, and a step aside."""
    views = bank.cameras.take(index)
    moved = torch.cdist(views.positions, bank.cameras.positions)
    turned = torch.cdist(views.rotations[..., 2], bank.cameras.rotations[..., 2])
    apart = (bank.indices().gather(1, index)[..., None] - bank.indices()[:, None]).abs()
    cost = (moved / _BASELINE + 0.01).log().abs() + _NEIGHBOUR_TURN_COST * turned.square()
    cost = cost + _NEIGHBOUR_TIME_COST * apart.log1p() + _GENERATED_COST * ~bank.observed[:, None]
    return cost.topk(min(count, len(bank)), largest=False).indices
