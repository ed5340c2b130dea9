"""Revisit consistency: whether a video shows a place as it did on its own first visit."""

import functools
from collections.abc import Callable
from statistics import fmean
from typing import Any

import attrs
import torch
from torch import Tensor

from memops import MemopsError, seeds
from memops.config import between

from ...datasets.clip import Revisit
from ..config import ScoreConfig
from ..revisits import r2m
from ..revisits.detail import Detail
from ..revisits.following import IGNORES_PATH, path_following
from ..scores import ClipScores, Distances, PairScores
from .base import Column, Revisited, RevisitMetric
from .perceptual import Dino, Lpips
from .pixels import fitted

CONSISTENCY, PATH_FOLLOWING = "consistency", "path_following"
NETWORKS = {"revisit_lpips": "LPIPS", "revisit_dino": "DINO"}
"""The keys of the distances between a return and its first visit, with their networks' names."""
_LEAST_ROOM = 0.1
"""Where another place looks almost the same, no lead over it earns the full score."""
_DIGITS = 5
_NOTE = (
    "Each model starts from one image, and invents the rest. Consistency compares each return to a place with the "
    "video's own first visit: 1 is a perfect memory. Forgetting, standing still, blurring and replaying get about 0."
)
_FOLLOWING_NOTE = "Follows path is the share of the path's turning that the video makes."
_DISTANCE_NOTE = "A still or blurred video has the smallest distances of all, so they rank nothing alone."
Distance = Callable[[Tensor, Tensor], Tensor]


@attrs.frozen
class ConsistencyConfig:
    tolerance: float = between(5.0, 0, 15)
    """By how many degrees about each axis a return may miss its first visit."""


class Consistency(RevisitMetric):
    """How like its own first visit a video is when the camera comes back, and how well it follows the path.

    For each of a clip's three to five pairs of a first visit and a return:

    - Frames are shrunk to 64 pixels wide and reduced to their edges and texture. What all frames share is taken away.
    - The likeness R compares the return with the first visit, at the best alignment within `tolerance` degrees.
    - C is the return's best likeness to any frame that looks elsewhere. The pair gets (R - C) / (1 - C).
    - That is scaled down by the sharpness, if either frame has much less detail than the start image.
    - It is also scaled down if the video ignores its path, since a place that never left the view proves no memory.

    A row "forgets after" the time out of view at which a step down best fits its pairs, if its consistency at least
    halves there for every kind of return. A place's time out of view is that of the middle of its view.

    Revisit LPIPS and Revisit DINO are the pairs' plain distances, with no alignment. DINO's is 1 minus the cosine of
    the image tokens of `score.dino_model`, which for outside models is DINOv2-base. Results have R2M-Bench's scores of
    them as `revisit_lpips_gain`, `revisit_dino_nmr` and so on.
    """

    Config = ConsistencyConfig

    def weights(self, score: ScoreConfig) -> str:
        return score.dino_model

    def columns(self, name: str, score: ScoreConfig) -> dict[str, Column]:
        dino_note = f"Revisit DINO is 1 minus the cosine of the image tokens of {score.dino_model}."
        return {
            CONSISTENCY: Column("Consistency", digits=2, higher=True, note=_NOTE),
            PATH_FOLLOWING: Column("Follows path", digits=2, higher=True, note=_FOLLOWING_NOTE),
            "revisit_lpips": Column("Revisit LPIPS", digits=3, higher=False, note=_DISTANCE_NOTE, pays_stillness=True),
            "revisit_dino": Column("Revisit DINO", digits=3, higher=False, note=dino_note, pays_stillness=True),
        }

    def setup(self, score: ScoreConfig, device: torch.device) -> None:
        assert score.size is not None
        self._fitted = functools.partial(fitted, size=score.size, fit=score.fit, device=device)
        self._networks: dict[str, Distance] = {}
        self._lacks: dict[str, MemopsError] = {}
        loaders: dict[str, Callable[[], Distance]] = {
            "revisit_lpips": lambda: Lpips.pretrained(score.download, device),
            "revisit_dino": lambda: Dino(score.dino_model, score.download, device).of_whole_images,
        }
        blank = torch.zeros(1, 3, *score.size, device=device)
        for key, load in loaders.items():
            try:
                network = load()
                network(blank, blank)
                self._networks[key] = network
            except MemopsError as error:
                self._lacks[key] = error

    def lacks(self) -> dict[str, MemopsError]:
        return self._lacks

    def _pair(self, detail: Detail, video: Revisited, revisit: Revisit, obeys: float) -> dict[str, float]:
        clip = video.clip
        first, again = revisit.first - clip.mark, revisit.again - clip.mark
        likeness = detail.likeness(again, self.config.tolerance)
        forward = clip.cameras.rotations[0, clip.mark : clip.mark + video.count, :, 2]
        half_a_view = torch.atan(0.5 / detail.lens[0])
        elsewhere = forward @ forward[again] < half_a_view.cos()
        alike, chance = float(likeness[first]), float((likeness * elsewhere).max())
        lead = max(alike - chance, 0) / max(1 - chance, _LEAST_ROOM)
        sharpness = float(detail.sharpness[first] * detail.sharpness[again])
        found = {"likeness": alike, "chance": chance, "sharpness": sharpness, "consistency": lead * sharpness * obeys}
        return {name: round(value, _DIGITS) for name, value in found.items()}

    def _measure(self, video: Revisited) -> dict[str, Any]:
        clip = video.clip
        (start,) = clip.pixels(None, clip.mark - 1, clip.mark)
        detail = Detail.of(video.footage.frames(0, video.count), start, clip.cameras.intrinsics[0, clip.mark])
        following = path_following(detail, clip.cameras.rotations[0, clip.mark : clip.mark + video.count])
        obeys = min(following / IGNORES_PATH, 1)
        pairs = [self._pair(detail, video, revisit, obeys) for revisit in video.revisits]
        return {"following": round(following, _DIGITS), "pairs": pairs}

    def _distances(self, video: Revisited, network: Distance) -> list[float | None]:
        """Average a distance over the revisits, over R2M-Bench's baseline pairs, and over its short pairs."""
        clip = video.clip
        revisits = [(revisit.first - clip.mark, revisit.again - clip.mark) for revisit in video.revisits]
        rotations = clip.cameras.rotations[0, clip.mark : clip.mark + video.count]
        sets = [revisits, *r2m.other_pairs(revisits, rotations, seeds.derive(clip.name))]
        wanted = {number for pairs in sets for pair in pairs for number in pair}
        numbered = enumerate(video.footage.frames(0, max(wanted) + 1))
        frames = {number: self._fitted(frame)[None] for number, frame in numbered if number in wanted}
        return [fmean(float(network(frames[a], frames[b])) for a, b in pairs) if pairs else None for pairs in sets]

    def add(self, scores: ClipScores, video: Revisited) -> None:
        marked = [attrs.asdict(revisit) for revisit in video.revisits]
        found = video.cached((CONSISTENCY, marked), lambda: self._measure(video))
        scores.pairs = [
            PairScores(**revisit, seconds=float(revisit["away"] / video.clip.fps), **pair)
            for revisit, pair in zip(marked, found["pairs"])
        ]
        scores.metrics[CONSISTENCY] = fmean(pair.consistency for pair in scores.pairs)
        scores.metrics[PATH_FOLLOWING] = found["following"]
        scores.ignores_path = found["following"] < IGNORES_PATH

        distances = {}
        for key, network in self._networks.items():
            measure = functools.partial(self._distances, video, network)
            revisit, baseline, short = video.cached((key, marked, video.clip.name), measure)
            scores.metrics[key] = revisit
            if baseline is not None:
                distances[key] = Distances(video.revisits[0].kind, revisit, baseline, short)
        scores.distances = distances or None
        for key, lack in self._lacks.items():
            scores.leave_out([key], str(lack))
