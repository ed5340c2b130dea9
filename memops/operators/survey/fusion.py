"""A guess at one target from several views: find the surface on each ray, then blend the views that see it."""

import attrs
import torch
from torch import Tensor

from .correction import DepthCorrection
from .stereo import depth_logits
from .warp import Sights, Warp

# What is taken off the logarithm of a view's weight.
_MOVE_COST, _TURN_COST = 1.6, 0.5
"""For a metre from the target, and for a turn of 60°."""
_GENERATED_COST = 3.0
_AGE_COST = 0.2
"""Times the logarithm of its age in frames."""
_BLEND_SHARPNESS = 1.5
"""Blending favours the best views this much more than matching does."""

# Whether a view sees a point.
_TOLERANCE, _RELATIVE_TOLERANCE = 0.04, 0.1
"""How far off a view's inverse depth may be, beside its own standard deviation."""
_HIDDEN_MARGIN, _EMPTY_MARGIN = 1.2, 2.0
"""A point is half hidden this many tolerances behind a view's surface, and half in empty space this many before it."""
_HIDDEN_STEEPNESS = 3.0
_LEAST_VISIBLE = 0.02

# What a depth costs.
_LEAST_COST = 0.004
"""Views that disagree by less than this, squared, are as good as equal."""
_LONE_COST, _LONE_WEIGHT = 0.05, 0.5
"""The disagreement that is assumed where one view alone sees a point, and how much that counts."""
_UNSEEN_COST = 0.5
_COARSE_WEIGHT = 2.0
_QUANTILES = 3
"""How many depths of each ray are blended, so that an unsure one blurs."""

# Blending.
_CHANGE = 0.15
"""Two views whose latents differ by more than this, squared, show different things."""
_STALE_COST = 2.0
"""For each newer view that does."""
_SOON = 10.0
"""A view this many frames newer counts half as much as a far newer one."""
_OUTLIER = 0.3
"""A view this far from the others' mean, squared, counts half."""
_BORDER_WEIGHT, _USUAL_WEIGHT = 0.002, 0.0005
"""What stands in where no view sees a point: a view's border, and the usual latent."""

DOUBTS = 4
"""The views' disagreement; whether none sees the surface, or no observed one; and the spread of its depth."""


@attrs.frozen(eq=False)
class Views:
    """S views for each of N targets."""

    latents: Tensor
    """[N, S, C, H, W]"""
    depth: Tensor | None
    """[N, S, 2, H, W] from `estimate_depth`. Without it, every view sees all that it faces."""
    warp: Warp
    moved: Tensor
    """[N, S], as are those below: metres from the target."""
    turned: Tensor
    generated: Tensor
    ages: Tensor | None
    """Without them, no view is newer than another."""

    def log_weights(self) -> Tensor:
        """[N, S, 1, 1, 1, 1], of which the largest is 0."""
        cost = _MOVE_COST * self.moved + _TURN_COST * self.turned + _GENERATED_COST * self.generated
        if self.ages is not None:
            cost = cost + _AGE_COST * self.ages.log1p()
        return (cost.amin(1, keepdim=True) - cost)[..., None, None, None, None]

    def look(self, inverse: Tensor, mode: str) -> tuple[Sights, Tensor, Tensor]:
        """The latents at these inverse depths; whether a view's surface hides each point; whether it lies beyond."""
        if self.depth is None:
            sights = self.warp.look(self.latents, inverse, mode)
            return sights, torch.zeros_like(sights.inside), torch.zeros_like(sights.inside)
        sights = self.warp.look(torch.cat([self.latents, self.depth], 2), inverse, mode)
        latents, surface, deviation = sights.values.split([self.latents.shape[2], 1, 1], 2)
        tolerance = _TOLERANCE + deviation.abs() + _RELATIVE_TOLERANCE * surface.abs()
        ahead = ((sights.inverse - surface) / tolerance).clamp(-20, 20)
        hidden = (_HIDDEN_STEEPNESS * (-ahead - _HIDDEN_MARGIN)).sigmoid()
        empty = (ahead - _EMPTY_MARGIN).sigmoid()
        return attrs.evolve(sights, values=latents), hidden, empty


def _mean_and_spread(values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Over the views of `values` [N, S, C, D, H, W]: [N, C, D, H, W] and [N, 1, D, H, W]."""
    share = weight / weight.sum(1, keepdim=True)
    mean = (share * values).sum(1)
    return mean, (share * (values - mean[:, None]).square().mean(2, keepdim=True)).sum(1)


def find_surface(views: Views, planes: Tensor, correction: DepthCorrection | None) -> Tensor:
    """Equally likely inverse depths [N, Q, H, W] of the surface on each ray, from evenly spaced `planes`."""
    sights, hidden, empty = views.look(planes, "bilinear")
    prior = views.log_weights().exp()
    facing = prior * sights.inside
    weight = facing * (1 - hidden) + 1e-6
    _, spread = _mean_and_spread(sights.values, weight)
    # One view always agrees with itself, so agreement counts only as far as others share the weight.
    total = weight.sum(1)
    alone = weight.square().sum(1) / total.square()
    mismatch = (spread + _LONE_COST * _LONE_WEIGHT * alone**4) / (1 - alone + _LONE_WEIGHT * alone**4) + _LEAST_COST
    # A view objects to a point that its own surface hides, and to one in the empty space before that surface.
    asked = facing.sum(1) + 0.1
    too_far, too_near = (facing * hidden).sum(1) / asked, (facing * empty).sum(1) / asked
    unseen = (-total).exp()
    cost = mismatch.log() + too_far + too_near + _UNSEEN_COST * unseen
    logits = depth_logits(cost[:, 0], planes, _COARSE_WEIGHT)
    if correction is not None:
        logits = logits + correction(logits, torch.cat([mismatch.log(), too_far, too_near, unseen, alone], 1))
    belief = logits.softmax(1)

    # Each plane's belief is spread evenly over its slab, so a quantile may lie between planes.
    levels = (torch.arange(_QUANTILES, device=planes.device) + 0.5).view(-1, 1, 1, 1) / _QUANTILES
    before = (belief.cumsum(1) - belief)[:, None]
    slabs = ((levels - before) / (belief[:, None] + 1e-6)).clamp(0, 1).sum(2)
    return slabs * 2 * planes[:, :1]


def blend(views: Views, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """The guess [N, C, H, W] at a surface with inverse depths [N, Q, H, W], and its doubts [N, DOUBTS, H, W]."""
    sights, hidden, empty = views.look(inverse, "bicubic")
    seeing = sights.inside * ((1 - hidden) * (1 - empty) + _LEAST_VISIBLE)
    log_weights = _BLEND_SHARPNESS * views.log_weights()
    if views.ages is not None:
        log_weights = log_weights - _STALE_COST * _contradicted(views, sights.values.mean(3), seeing.mean(3))
    weight = (seeing + _BORDER_WEIGHT) * log_weights.softmax(1)
    mean, _ = _mean_and_spread(sights.values, weight)
    weight = weight / (1 + (sights.values - mean[:, None]).square().mean(2, keepdim=True) / _OUTLIER)
    mean, spread = _mean_and_spread(sights.values, weight)

    # Where no view sees the surface, the best guess is the usual latent at that height in the picture.
    unknown = _USUAL_WEIGHT / (weight.sum(1) + _USUAL_WEIGHT)
    usual = views.latents.mean((1, 4), keepdim=True).transpose(1, 2)
    guess = (mean + unknown * (usual - mean)).mean(2)

    observed = (seeing * (1 - views.generated[..., None, None, None, None])).sum(1)
    doubts = torch.cat([(spread + 1e-6).sqrt(), unknown, (-observed).exp()], 1).mean(2)
    return guess, torch.cat([doubts, inverse[:, -1:] - inverse[:, :1]], 1)


def _contradicted(views: Views, latents: Tensor, seeing: Tensor) -> Tensor:
    """[N, S, 1, 1, H, W]: how many newer observed views see something else in the place of each view's `latents`."""
    assert views.ages is not None
    difference = (latents[:, :, None] - latents[:, None]).square().mean(3)  # [N, S, S, H, W]
    differs = difference.square() / (difference.square() + _CHANGE**2)
    later = (views.ages[:, :, None] - views.ages[:, None]).clamp_min(0)
    newer = later / (later + _SOON) * (1 - views.generated[:, None])
    return (newer[..., None, None] * differs * seeing[:, None, :, 0]).sum(2)[:, :, None, None]
