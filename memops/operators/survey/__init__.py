"""Our memory for buildings, long absences, change and poor poses. It guesses the targets, as `sweep` does."""

import attrs
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ...config import between
from ...interfaces import Embed, LatentShape, MemoryOperator
from ...nn.layers import like, without_autocast
from ...nn.transfer import upload
from ...values import Cameras, Frames, Tokens
from .correction import DepthCorrection
from .fusion import DOUBTS, Views, blend, find_surface
from .keyframes import ages, choose_neighbours, choose_views, most_novel
from .stereo import estimate_depth
from .warp import Warp

_VALUES_A_PASS = 2**23
"""Targets and keyframes are worked through in groups whose largest tensor has about this many values."""
_HELD_OUT = 8
"""Its own loss hides this many of the newest observed frames, and guesses the last of them."""
_LOSS_WEIGHT, _SMALL_ERROR = 0.05, 0.02
"""That loss is the logarithm of the squared error, so that no hopeless guess outweighs the rest."""


@attrs.frozen
class SurveyConfig:
    bank: int = between(256, 2)
    """The most keyframes that it holds."""
    views: int = between(8, 1, 64)
    """How many of them a guess is made from."""
    depths: int = between(12, 1, 128)
    """How many depths are tried on each ray."""
    near: float = between(0.8, 1e-3)
    """The nearest depth that is tried, in metres."""
    neighbours: int = between(2, 1, 16)
    """How many frames a view is matched with, to find its depth."""
    visibility: bool = True
    """Estimate each view's depth, and use it only for the points that it sees."""
    prefer_newer: bool = True
    """Seek out the newest sights, and let them overrule older ones that disagree."""
    novelty: bool = True
    """A full bank drops the frame that adds least. Without this it drops the oldest."""
    doubt: bool = True
    """Tell the backbone how sure each token is."""
    learn_depth: bool = True
    """Train a small network to correct the depth that is found on each ray."""


def _at(cameras: Cameras, clips: Tensor, index: Tensor) -> Cameras:
    """[N, S] cameras, at `index` [N, S] in the batch items `clips` [N]."""
    return Cameras(*(field[clips[:, None], index] for field in attrs.astuple(cameras, recurse=False)))


class Survey(MemoryOperator):
    """Stereo that knows what each keyframe could see, and that newer sights are right, over a bounded bank.

    It is our own. Each view's depth comes from stereo with its neighbours in time. A network of 336 weights, which sees
    no latent, corrects how likely each depth is. That network learns from the loss `guess`, which needs no true depth.
    It starts at zero, so an untrained `survey` follows a rule whose constants suit rooms a few metres wide.
    """

    Config = SurveyConfig

    def __init__(self, config: SurveyConfig, *, width: int, latent_shape: LatentShape, budget: int) -> None:
        super().__init__(config, width=width, latent_shape=latent_shape, budget=budget)
        self.doubt = nn.Linear(DOUBTS, width, bias=False) if config.doubt else None
        if self.doubt is not None:
            nn.init.zeros_(self.doubt.weight)
        self.correction = DepthCorrection() if config.learn_depth else None

    def write(self, state: Frames | None, frames: Frames, embed: Embed) -> Frames:
        frames = attrs.evolve(frames, actions=None)
        size = self.config.bank
        bank = self.keep_ends(state, frames, newest=size + len(frames) if self.config.novelty else size)
        return bank.take(most_novel(bank, size)) if len(bank) > size else bank

    def _planes(self, device: torch.device) -> Tensor:
        """Inverse depths [1, D, 1, 1]: the middles of equal slabs, from infinity to `near`."""
        middles = torch.arange(self.config.depths, device=device, dtype=torch.float32) + 0.5
        return middles.view(1, -1, 1, 1) / self.config.depths / self.config.near

    def _group(self, views: int) -> int:
        """How many targets or keyframes, each with this many views, one pass takes."""
        channels, height, width = self.latent_shape
        return max(_VALUES_A_PASS // (views * self.config.depths * channels * height * width), 1)

    def _depth(self, bank: Frames, index: Tensor, device: torch.device) -> Tensor:
        """[B, K, 2, H, W] for the keyframes at `index` [B, K]. One that several targets share is matched once."""
        neighbours = choose_neighbours(bank, index, self.config.neighbours)
        clips = torch.arange(len(index), device="cpu")[:, None].expand_as(index)
        rows = torch.cat([clips[..., None], index[..., None], neighbours], -1)
        distinct, place = rows.flatten(0, 1).unique(dim=0, return_inverse=True)
        maps = []
        for group in distinct.split(self._group(self.config.neighbours)):
            clip, frames = group[:, 0], group[:, 1:]
            latents = upload(bank.latents[clip[:, None], frames], device, torch.float32)
            cameras = _at(bank.cameras, clip, frames)
            warp = Warp.between(cameras.take(slice(1)), cameras.take(slice(1, None)), latents)
            maps.append(estimate_depth(latents[:, 0], latents[:, 1:], warp, self._planes(device)))
        return torch.cat(maps)[upload(place, device)].unflatten(0, index.shape)

    def guess(self, bank: Frames, target: Cameras, index: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """Latents [B, L, C, H, W] and doubts [B, L, DOUBTS, H, W] for the targets, from the views `index` [B, L, S]."""
        batch, targets, count = index.shape
        depth = None
        if self.config.visibility:
            depth = self._depth(bank, index.flatten(1), device).unflatten(1, (targets, count))

        results = []
        for group in torch.arange(batch * targets, device="cpu").split(self._group(count)):
            clip, time = group // targets, group % targets
            frames = index[clip, time]
            latents = upload(bank.latents[clip[:, None], frames], device, torch.float32)
            camera, cameras = _at(target, clip, time[:, None]), _at(bank.cameras, clip, frames)
            views = Views(
                latents=latents,
                depth=None if depth is None else depth.flatten(0, 1)[upload(group, device)],
                warp=Warp.between(camera, cameras, latents),
                moved=like((cameras.positions - camera.positions).norm(dim=-1), latents),
                turned=like((cameras.rotations - camera.rotations)[..., 2].norm(dim=-1), latents),
                generated=like(~bank.observed[clip[:, None], frames], latents),
                ages=like(ages(bank)[clip[:, None], frames], latents) if self.config.prefer_newer else None,
            )
            surface = find_surface(views, self._planes(device), self.correction)
            results.append(blend(views, surface))
        guess, doubts = (torch.cat(parts).unflatten(0, (batch, targets)) for parts in zip(*results))
        return guess, doubts

    def _views(self, bank: Frames, target: Cameras, only_observed: bool = False) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return choose_views(bank, target, self.config.views, self.config.prefer_newer, only_observed)

    def losses(self, state: Frames, history: Frames, embed: Embed) -> dict[str, Tensor]:
        """Guess the newest observed keyframe from far older ones. A training target is too easy: it has neighbours."""
        if self.correction is None:
            return {}
        age = ages(state)
        target = state.take((state.indices() * state.observed).argmax(1, keepdim=True))
        older = attrs.evolve(state, observed=state.observed & (age >= _HELD_OUT))
        index = self._views(older, target.cameras, only_observed=True)
        weight = self.correction.out.weight
        with without_autocast(weight):
            guess, _ = self.guess(older, target.cameras, index, weight.device)

        error = (guess - like(target.latents, guess)).square().mean((1, 2, 3, 4))
        had_enough_views = like(older.observed.gather(1, index[:, 0]).all(1), error)
        return {"guess": _LOSS_WEIGHT * (had_enough_views * (error / _SMALL_ERROR).log1p()).mean()}

    def read(self, state: Frames, target: Cameras, embed: Embed, generator: torch.Generator) -> Tokens:
        slots, rows, columns = self.grid(embed)
        device = embed.patches(state.latents[:1, :1]).device
        count = min(len(target), slots)
        times = [(2 * i + 1) * len(target) // (2 * count) for i in range(count)]
        target = target.take(times)
        index = self._views(state, target)
        with torch.no_grad(), torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
            guess, doubts = self.guess(state, target, index, device)

        values = embed.patches(guess)
        if self.doubt is not None:
            doubts = F.adaptive_avg_pool2d(doubts.flatten(0, 1), (rows, columns))
            values = values + self.doubt(rearrange(doubts, "(b l) c h w -> b l h w c", l=count).to(self.doubt.weight))
        source = state.indices().gather(1, index[..., 0])
        # Each guess takes the position of the target that it is a guess at.
        guesses = [
            Tokens.from_grid(values[:, i : i + 1], slots + time, target.take([i]), source[:, i : i + 1])
            for i, time in enumerate(times)
        ]
        return Tokens.cat(guesses)

    def sources(self, state: Frames, target: Cameras, tokens: Tokens) -> Tensor:
        """Every view of every guess."""
        assert tokens.cameras is not None
        corners = (tokens.positions[0, :, 1:] == 0).all(-1).nonzero()[:, 0]
        return state.indices().gather(1, self._views(state, tokens.cameras.take(corners)).flatten(1))
