"""What can be seen of training while it runs: its losses, a validation score, and sample rollouts."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from memops import WorldModel

from ..datasets import video
from ..datasets.clip import Clip
from ..evaluation import generation
from ..evaluation.metrics.pixels import psnr
from ..planning.rows import PlannedRow
from ..training.acceleration import autocast
from ..training.loop import Record
from ..training.trackers import Trackers
from .run_state import Experiment

_STRIP_FRAMES = 8


def _strip(comparison: Tensor) -> np.ndarray:
    """A few evenly spaced frames of a video [T, H, W, 3], side by side."""
    chosen = torch.linspace(0, len(comparison) - 1, _STRIP_FRAMES).round().long()
    return torch.cat(list(comparison[chosen]), 1).numpy()


class Monitor:
    """A training loop's `Watcher`. `current_model` gives the main process the weights so far; all must call it."""

    def __init__(
        self,
        experiment: Experiment,
        row: PlannedRow,
        current_model: Callable[[], WorldModel | None],
        progress: Callable[..., None],
        trackers: Trackers,
    ) -> None:
        self.experiment, self.row, self.current_model = experiment, row, current_model
        self.progress, self.trackers = progress, trackers
        steps, times = experiment.spec.train.steps, experiment.spec.monitor.times
        self.due = {math.ceil(steps * number / times) for number in range(1, times + 1)}

    def note(self, record: Record, losses: dict[str, float]) -> None:
        self.trackers.numbers({f"loss/{name}": loss for name, loss in losses.items()}, record.step)
        if not self.is_due(record):
            self._show(record)

    def is_due(self, record: Record) -> bool:
        is_done = any(point["step"] == record.step for point in record.validation)
        return record.step in self.due and bool(self.experiment.splits.monitored) and not is_done

    def validate(self, record: Record) -> None:
        model = self.current_model()
        with self.experiment.cluster.together():
            if self.experiment.cluster.is_main:
                assert model is not None
                self._validate(model, record)
        self._show(record)

    def _show(self, record: Record) -> None:
        words = [f"{name} {loss:.3g}" for name, loss in record.curve[-1].items() if name != "step"]
        if record.validation:
            words.append(f"validation {record.validation[-1]['psnr']:.2f} dB")
        self.progress(record.step, ", ".join(words))

    def _order(self, model: WorldModel, clip: Clip) -> generation.Order:
        experiment = self.experiment
        count = min(len(clip) - clip.mark, experiment.spec.monitor.frames)
        context = experiment.inputs.context(clip, self.row.needs_depth)
        return generation.Order(clip, context, count, experiment.inputs.text(clip, model.backbone))

    def _rollouts(self, model: WorldModel) -> Iterator[tuple[Clip, Tensor, Tensor]]:
        """Each clip, with its generated and its true frames, both uint8 [T, H, W, 3]."""
        experiment, codec = self.experiment, self.experiment.codec
        for clips in video.groups(experiment.splits.monitored, experiment.spec.run.batch):
            orders = [self._order(model, clip) for clip in clips]
            with autocast(experiment.cluster.device, experiment.spec.train.bfloat16):
                made = generation.generate(model, orders, seed=self.row.seed)
            for clip, order, own in zip(clips, orders, made):
                frames = generation.decode(codec, order.context.latents[0], own.latents, clip.mark, order.count)
                truth = clip.pixels(codec.size, clip.mark, clip.mark + order.count)
                yield clip, torch.stack(list(frames)), torch.stack(list(truth))

    @torch.no_grad()
    def _validate(self, model: WorldModel, record: Record) -> None:
        folder = self.row.home(self.experiment.out) / "validation" / f"step-{record.step}"
        scores, strips = [], []
        model.eval()
        for clip, generated, truth in self._rollouts(model):
            scores.append(float(psnr(generated.movedim(3, 1) / 255, truth.movedim(3, 1) / 255).mean()))
            comparison = torch.cat([truth, generated], 1)
            video.write(folder / f"{clip.name}.mp4", comparison, clip.fps, preview=True)
            strips.append(_strip(comparison))
        model.train()
        record.validation.append({"step": record.step, "psnr": fmean(scores)})
        self.trackers.numbers({"validation/psnr": fmean(scores)}, record.step)
        self.trackers.pictures("validation/truth above, rollout below", np.stack(strips), record.step)
