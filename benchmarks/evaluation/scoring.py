"""The scores of one video, streamed, and cached on its content and the settings."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memops import MemopsError
from memops.errors import one_line
from memops.storage import read_json, write_json

from ..datasets import video
from ..datasets.clip import Clip, file_digest, fingerprint
from ..experiment.progress import say
from ..experiment.settings import Settings
from ..training.cache import weights_identity
from .metrics import pixels
from .metrics.perceptual import MIND_DINO, Dino, Lpips
from .metrics.ssim import ssim
from .motion import STILL, Motion

Distance = Callable[[Tensor, Tensor], Tensor]
_STILL_BELOW = 1.5
"""Grey levels of mean difference from the first frame, which compression alone stays under."""
_OFFICIAL_BATCH = 100


def is_still(frames: Iterable[Tensor]) -> bool:
    small = (video.resize(frame, (48, 64)).float() for frame in frames)
    first = next(small)
    differences = (float((frame - first).abs().mean()) for frame in small)
    return next(differences, _STILL_BELOW) < _STILL_BELOW and all(gap < _STILL_BELOW for gap in differences)


def check_length(path: Path, clip: Clip, count: int) -> int:
    """How many frames a prediction has, if they can be the `count` that follow the clip's mark."""
    found = video.probe(path).frames if path.exists() else 0
    if found < count:
        remedy = "Generate it whole, or give all clips one --horizon." if found else "Generate it."
        raise MemopsError(f"{path}: clip '{clip.name}' has {found} predicted frames, and needs {count}. {remedy}")
    if found == len(clip) != count:
        raise MemopsError(
            f"{path}: clip '{clip.name}' has {found} predicted frames, as many as with its context, and needs "
            f"{count}. A prediction starts at mark_time."
        )
    return found


class Scorer:
    def __init__(self, settings: Settings, folder: Path, device: torch.device) -> None:
        self.config, self.folder, self.device = settings.score, folder, device
        self.motion = Motion(settings, self._cached)
        self.missing: dict[str, str] = {}
        self.distances = self._load_distances()

    def _load_distances(self) -> dict[str, Distance]:
        """The frame metrics that were asked for and can be computed. `missing` gets the reasons for the others."""
        config = self.config
        makers: dict[str, Callable[[], Distance]] = {
            "mse": lambda: pixels.mse,
            "psnr": lambda: pixels.psnr,
            "ssim": lambda: ssim,
            "lpips": lambda: Lpips.pretrained(config.download, self.device),
            "dino": lambda: Dino(config.dino_model, config.download, self.device),
        }
        found = {}
        for metric in (name for name in makers if name in config.metrics):
            stand_in = metric == "dino" and config.dino_model != MIND_DINO
            name = f"dino[{config.dino_model}]" if stand_in else metric
            try:
                distance, blank = makers[metric](), torch.zeros(1, 3, *self._size, device=self.device)
                distance(blank, blank)
                found[name] = distance
            except MemopsError as error:
                self.missing[name] = one_line(error)
        return found

    def warn(self) -> None:
        """Say now which metrics will be null, before hours are spent."""
        reasons = dict(self.missing)
        for part, choice in self.motion.choices.items():
            try:
                self.motion.estimator(choice)
            except MemopsError as error:
                reasons[f"the scores of {part}"] = one_line(error)
        for name, reason in reasons.items():
            say(f"note: {name} will be null. {reason}")

    @property
    def _size(self) -> tuple[int, int]:
        assert self.config.size is not None
        return self.config.size

    def _cached(self, key: object, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self.folder / f"{fingerprint(key)}.json"
        if not path.exists():
            write_json(path, compute(), indent=None)
        return read_json(path)

    @torch.no_grad()
    def _per_frame(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> dict[str, list[float]]:
        values: dict[str, list[float]] = {name: [] for name in self.distances}
        batch = max((2**23 if self.device.type == "cuda" else 2**17) // (self._size[0] * self._size[1]), 1)
        for group in video.groups(pairs, batch) if values else ():
            a, b = (
                torch.stack([pixels.fitted(frame, self._size, self.config.fit, self.device) for frame in side])
                for side in zip(*group)
            )
            for name, distance in self.distances.items():
                values[name] += [float(f"{value:.7g}") for value in distance(a, b).tolist()]
        return values

    def _frame_scores(self, key: object, path: Path, count: int, pairs: Iterable[Any]) -> dict[str, Any]:
        dino = weights_identity(self.config.dino_model)
        found = self._cached(
            (key, count, list(self.distances), self._size, self.config.fit, dino),
            lambda: {"per_frame": self._per_frame(pairs), "still": is_still(video.read(path, 0, count))},
        )
        return found | {"frames": count}

    def _averaged(self, scores: dict[str, Any], empty: str) -> dict[str, Any]:
        metrics = {name: sum(v) / len(v) if v else None for name, v in scores["per_frame"].items()}
        missing = {name: empty for name, value in metrics.items() if value is None}
        return scores | {"metrics": metrics | dict.fromkeys(self.missing), "missing": missing | self.missing}

    def against_truth(self, path: Path, clip: Clip) -> dict[str, Any]:
        """A clip's entry in a row."""
        count, digest = self.config.frames(len(clip) - clip.mark), file_digest(path)
        check_length(path, clip, count)
        pairs = zip(video.read(path, 0, count), clip.pixels(None, clip.mark, clip.mark + count))
        scores = self._frame_scores((digest, clip.digest), path, count, pairs)
        if self.config.official_frames:
            scores["frames"] = kept = (count - 1) // _OFFICIAL_BATCH * _OFFICIAL_BATCH
            scores["per_frame"] = {name: values[:kept] for name, values in scores["per_frame"].items()}
        scores = self._averaged(scores, "MIND's evaluator drops every frame of it. Leave out --official-frames.")
        moved = self.motion.score(digest, lambda n: video.read(path, 0, n), clip, scores["still"])
        joined = {key: scores[key] | moved.pop(key) for key in ("metrics", "missing")}
        return {"name": clip.name} | scores | joined | moved

    def against_itself(self, path: Path, name: str) -> dict[str, Any]:
        """The mirror test: the first half of a video against its second half reversed."""
        count = video.probe(path).frames
        if count < 2:
            raise MemopsError(f"{path}: has 1 frame, and the mirror test needs a path and its reverse")

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            with video.spilled(video.read(path, count - count // 2, count)) as later:
                yield from zip(video.read(path, 0, count // 2), map(later, reversed(range(count // 2))))

        scores = self._frame_scores((file_digest(path), "mirror"), path, count, pairs())
        if scores["still"]:
            scores["per_frame"] = {name: [] for name in scores["per_frame"]}
        return {"name": name} | self._averaged(scores, STILL)
