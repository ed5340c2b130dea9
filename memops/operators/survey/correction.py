"""A small network that corrects the hand-set rule for how likely each depth of a ray is."""

import torch
from torch import Tensor, nn

from .stereo import COARSE_REACH, FINE_REACH, box_mean

CLUES = 5
"""At each depth: the views' mismatch, how much they hide it, see past it and miss it, and whether one is alone."""
_SCALES, _PLACE_FEATURES, _HIDDEN = 3, 4, 16
_GAIN = 3.0
"""Scales the belief that goes in and the correction that comes out, so that both matter within a few hundred steps."""
_USUAL_MISMATCH = -4.0
"""About the logarithm of the views' mismatch on a surface."""


class DepthCorrection(nn.Module):
    """It sees no latent, only how the views agree and where the point is. It starts at zero."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(_SCALES * CLUES + _PLACE_FEATURES, _HIDDEN)
        self.out = nn.Linear(_HIDDEN, 1, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, logits: Tensor, clues: Tensor) -> Tensor:
        """What to add to the rule's `logits` [N, D, H, W], given its `clues` [N, CLUES, D, H, W]."""
        _, depths, rows, _ = logits.shape
        relative = clues - clues.mean(2, keepdim=True)
        nearness = torch.linspace(-1, 1, depths, device=logits.device).view(-1, 1, 1)
        height = torch.linspace(-1, 1, rows, device=logits.device).view(-1, 1)
        best_mismatch = (clues[:, 0].amin(1, keepdim=True) - _USUAL_MISMATCH) / 2
        place = torch.stack(torch.broadcast_tensors(nearness, height, _GAIN * logits.softmax(1), best_mismatch), 1)

        features = torch.cat([relative, box_mean(relative, FINE_REACH), box_mean(relative, COARSE_REACH), place], 1)
        hidden = self.hidden(features.movedim(1, -1).to(self.hidden.weight)).relu()
        return _GAIN * self.out(hidden)[..., 0].to(logits)
