"""The metrics that compare frames, all in one pass over a video."""

import copy
import math
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from memops import MemopsError
from memops.errors import one_line
from memops.guards.isolation import isolated

from ..datasets import video
from ..datasets.clip import Clip
from ..provenance.fingerprints import fingerprint
from ..provenance.parts import Part
from ..training.arrays import Array
from .config import ScoreConfig
from .controls import context_mean
from .metrics.base import Compared, Metric
from .metrics.pixels import fitted
from .score_cache import Measurements

_PIXELS_AT_ONCE = {"cpu": 2**17}
_PIXELS_AT_ONCE_ON_A_GPU = 2**23
_SIGNIFICANT_DIGITS = 7


@attrs.frozen(eq=False)
class Loaded:
    """A metric that is ready, with the key of its column."""

    key: str
    metric: Metric
    part: Part


def _rounded(values: Tensor) -> list:
    if values.ndim > 1:
        return [_rounded(row) for row in values]
    return [float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for value in values.tolist()]


def measured(metric: Metric, frames: Compared) -> list:
    """What a metric gives for some frames, checked. It gets its own copy of them."""
    own = copy.deepcopy(frames)
    with isolated(), torch.no_grad():
        values = metric.measure(own)
    count = len(frames.predicted)
    if not isinstance(values, Tensor) or values.ndim not in (1, 2) or len(values) != count:
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise MemopsError(f"measure must return a tensor [{count}] for {count} frames, not {found}")
    if not values.isfinite().all():
        raise MemopsError("measure returned NaN or infinity")
    return _rounded(values.cpu())


@attrs.frozen
class FrameScorer:
    """`folder` keeps the mean of each clip's context."""

    config: ScoreConfig
    device: torch.device
    folder: Path
    data_source: str | None

    @property
    def size(self) -> tuple[int, int]:
        assert self.config.size is not None
        return self.config.size

    def _fitted(self, frame: Tensor) -> Tensor:
        return fitted(frame, self.size, self.config.fit, self.device)

    def _context_mean(self, clip: Clip) -> Tensor:
        path = self.folder / f"{fingerprint(clip.digest, self.data_source)}.npy"
        stored = Array(path, (*clip.footage.info.size, 3)).fill(lambda: context_mean(clip, None))
        return self._fitted(stored[:].byte())

    def _focus(self, clip: Clip) -> Iterator[Tensor]:
        assert clip.focus is not None
        for mask in clip.focus():
            mask = F.interpolate(mask[None, None].float(), clip.footage.info.size, mode="nearest-exact")[0, 0]
            picture = (255 * mask).byte()[..., None].expand(-1, -1, 3).contiguous()
            yield self._fitted(picture)[0] > 0.5

    def _batches(
        self, pairs: Iterable[tuple[Tensor, Tensor]], clip: Clip | None, metrics: list[Metric]
    ) -> Iterator[Compared]:
        with_mean = clip is not None and any(metric.needs_context for metric in metrics)
        with_focus = clip is not None and any(metric.needs_focus for metric in metrics)
        mean = self._context_mean(clip) if clip and with_mean else None
        masks = self._focus(clip) if clip and with_focus else repeat(None)
        pixels = _PIXELS_AT_ONCE.get(self.device.type, _PIXELS_AT_ONCE_ON_A_GPU)
        for group in video.groups(zip(pairs, masks), max(pixels // math.prod(self.size), 1)):
            predicted = torch.stack([self._fitted(pair[0]) for pair, _ in group])
            truth = torch.stack([self._fitted(pair[1]) for pair, _ in group])
            focus = torch.stack([mask for _, mask in group if mask is not None]) if with_focus else None
            yield Compared(predicted, truth, mean, focus)

    def fill(
        self, known: Measurements, wanted: list[Loaded], pairs: Iterable[tuple[Tensor, Tensor]], clip: Clip | None
    ) -> dict[str, str]:
        """Measure what is not `known` yet. Returns, by key, why any metric failed; that costs the others nothing."""
        values: dict[Loaded, list] = {loaded: [] for loaded in wanted if loaded.part.key not in known}
        failures = {}
        for frames in self._batches(pairs, clip, [loaded.metric for loaded in values]) if values else ():
            for loaded in list(values):
                try:
                    values[loaded] += measured(loaded.metric, frames)
                except Exception as error:
                    failures[loaded.key] = f"metric {loaded.part.name}: {one_line(error)}"
                    del values[loaded]
        for loaded, found in values.items():
            known[loaded.part.key] = found
        return failures
