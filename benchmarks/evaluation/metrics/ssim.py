"""torchmetrics' default SSIM (an 11×11 Gaussian of σ 1.5, reflected borders), by banded matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Compared, Metric
from .pixels import check_pair

_TAPS, _BLOCK = 11, 16
_HALO = _TAPS - 1
_CACHED_VALUES = 4096
_C1, _C2 = 0.01**2, 0.03**2


def _band(images: Tensor) -> Tensor:
    """[block + halo, block]: each column is the Gaussian, one row lower than the last."""
    taps = (-((torch.arange(_TAPS, dtype=torch.float64) - _HALO / 2) / 1.5).square() / 2).softmax(0)
    return torch.stack([F.pad(taps, (i, _BLOCK - 1 - i)) for i in range(_BLOCK)], 1).to(images.dtype).to(images.device)


def _strip(a: Tensor, b: Tensor, band: Tensor, width: int) -> Tensor:
    """The sum of SSIM over padded strips [planes, rows + halo, a multiple of the block]."""
    rows = a.shape[1] - _HALO
    # The moments of a + b and a - b give SSIM from four filtered maps, where those of a and b take five.
    maps = a.new_empty(4, *a.shape)
    torch.add(a, b, out=maps[0])
    torch.sub(a, b, out=maps[1])
    level = maps[0, :, rows // 2].mean(-1)[:, None, None]
    maps[0] -= level  # or the variance would be a small difference of large numbers
    torch.square(maps[:2], out=maps[2:])
    blocks = (band[: rows + _HALO, :rows].T @ maps).view(-1, _BLOCK)
    # Along a row, each block needs its own values and the first of the next. What spills over is padding.
    blurred = blocks @ band[:_BLOCK]
    blurred[:-1].addmm_(blocks[1:, :_HALO], band[_BLOCK:])
    means, squares = blurred.view(2, 2, len(a), rows, -1)
    spread_sum, spread_gap = squares.addcmul_(means, means, value=-1)
    means[0] += level
    mean_sum, mean_gap = means.square_()
    mean_sum += 2 * _C1
    spread_sum += 2 * _C2
    above = (mean_sum - mean_gap).mul_(spread_sum - spread_gap)
    return above.div_(mean_sum.add_(mean_gap).mul_(spread_sum.add_(spread_gap)))[..., :width].sum((1, 2))


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """[N] for images [N, C, H, W] in [0, 1]. A CPU takes them in strips that stay in its cache."""
    check_pair(a, b)
    count, channels, height, width = a.shape
    spare = -(width + _HALO) % _BLOCK
    group = max(_CACHED_VALUES // (width + _HALO), 1) if a.device.type == "cpu" else count * channels
    band, totals = _band(a), []
    for pair in zip(a.flatten(0, 1).split(group), b.flatten(0, 1).split(group)):
        x, y = (F.pad(planes, (_HALO // 2,) * 4, mode="reflect") for planes in pair)
        strips = []
        for top in range(0, height, _BLOCK):
            rows = slice(top, top + _BLOCK + _HALO)
            strips.append(_strip(F.pad(x[:, rows], (0, spare)), F.pad(y[:, rows], (0, spare)), band, width))
        totals.append(torch.stack(strips).cpu().double().sum(0))
    return torch.cat(totals).view(count, channels).mean(1) / (height * width)


class Ssim(Metric):
    """The structural similarity."""

    title = "SSIM"

    def measure(self, frames: Compared) -> Tensor:
        return ssim(frames.predicted, frames.truth)
