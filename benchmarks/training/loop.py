"""The training loop."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

import attrs
import torch
from torch import nn

from memops import MemopsError, seeds
from memops.learner import Learner

from . import optimisers as optimising
from . import snapshot, stopping
from .acceleration import autocast
from .config import TrainConfig
from .processes import Cluster
from .samples import Samples

_CURVE_POINTS = 50
_MAX_GRADIENT_NORM = 1.0


@attrs.define
class Record:
    """What training has done so far. `curve` has mean losses, and `validation` scores, each with its "step"."""

    step: int = 0
    seconds: float = 0.0
    curve: list[dict[str, Any]] = attrs.field(factory=list)
    validation: list[dict[str, Any]] = attrs.field(factory=list)
    weights: str | None = None
    """The digest of the checkpoint, once that is saved."""

    def add(self, losses: dict[str, float], window: int) -> None:
        """Count one more step, whose losses join the running mean of its `window` of steps."""
        place = self.step % window
        if place == 0:
            self.curve.append({})
        point = self.curve[-1]
        for name, loss in losses.items():
            mean = point.get(name, 0.0)
            point[name] = mean + (loss - mean) / (place + 1)
        self.step += 1
        point["step"] = self.step


class Watcher(Protocol):
    """What follows training. Every process calls it."""

    def note(self, record: Record, losses: dict[str, float]) -> None:
        """After each step, with that step's losses."""

    def is_due(self, record: Record) -> bool:
        """Whether the record's latest step has yet to be validated."""

    def validate(self, record: Record) -> None:
        """Add to `record.validation`. It may take minutes, and be interrupted."""


class _Stopped(Exception):
    """Every process has agreed to stop, at the last whole step."""


def micro_batches(config: TrainConfig, cluster: Cluster) -> list[range]:
    """This process's share of the global batch, as ranges of sample numbers."""
    if config.batch % cluster.size:
        raise MemopsError(f"train.batch={config.batch} does not split among {cluster.size} processes")
    share = config.batch // cluster.size
    own = range(cluster.rank * share, (cluster.rank + 1) * share)
    return [own[start : start + config.micro_batch] for start in range(0, share, config.micro_batch)]


def _gradients(
    module: nn.Module,
    learner: Learner,
    samples: Samples,
    step: int,
    cluster: Cluster,
    stop_if_asked: Callable[[], None],
) -> Counter[str]:
    """Accumulate a step's gradients, and return this process's part of each mean loss."""
    config, totals = samples.config, Counter[str]()
    features = {str(objective.frames) for objective in learner.objectives.values() if objective.needs_teacher}
    parts = micro_batches(config, cluster)
    for part in parts:
        stop_if_asked()  # torchrun waits 30 s after SIGTERM, and a full-size step takes longer
        torch.manual_seed(seeds.derive(samples.seed, step, part.start))  # for plugins with dropout
        defer = part is not parts[-1] and hasattr(module, "no_sync")
        with module.no_sync() if defer else nullcontext():  # type: ignore[operator]
            with autocast(cluster.device, config.bfloat16):
                losses = module(samples.batch(step, part, features))
            total: Any = sum(losses.values())
            loss = total * len(part) * cluster.size / config.batch
            loss.backward()
        totals.update({name: loss.item() * len(part) / config.batch for name, loss in losses.items()})
    return totals


class _Training:
    """One model's training, from the snapshot at `path` if there is one."""

    def __init__(self, learner: Learner, samples: Samples, cluster: Cluster, path: Path, watcher: Watcher) -> None:
        self.learner, self.samples, self.cluster, self.path, self.watcher = learner, samples, cluster, path, watcher
        self.config = samples.config
        self.module = cluster.prepare(learner.train(), self.config)
        self.optimisers = optimising.build(learner, self.config)
        self.record = Record(**snapshot.resume(path, learner, self.optimisers, cluster))
        self.saved_step, self.saved_at = self.record.step, time.monotonic()

    def save(self) -> None:
        if self.saved_step != self.record.step:
            snapshot.save(self.path, self.learner, self.optimisers, attrs.asdict(self.record), self.cluster)
            self.saved_step, self.saved_at = self.record.step, time.monotonic()

    def _accumulate(self, stop_if_asked: Callable[[], None]) -> Counter[str]:
        """A step that is given up leaves no trace. Only buffers, such as running means, have changed by then."""
        learner, step = self.learner, self.record.step
        buffers = {name: buffer.clone() for name, buffer in learner.named_buffers()}
        try:
            return _gradients(self.module, learner, self.samples, step, self.cluster, stop_if_asked)
        except _Stopped:
            for name, buffer in learner.named_buffers():
                buffer.detach().copy_(buffers[name])
            raise
        except MemopsError as error:
            raise MemopsError(f"memory '{learner.model.config.memory.name}', step {step}: {error}") from error

    def step(self, stop_if_asked: Callable[[], None]) -> None:
        config, record, began = self.config, self.record, time.monotonic()
        own_losses = self._accumulate(stop_if_asked)
        save_due = began - self.saved_at >= config.save_every
        must_save, *means = self.cluster.sum([save_due, *own_losses.values()])
        norm = nn.utils.clip_grad_norm_(self.learner.parameters(), _MAX_GRADIENT_NORM)
        if not math.isfinite(sum(means) + float(norm)):
            raise MemopsError(f"the loss or its gradient is not finite at step {record.step}. Lower the learning rate.")
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * config.rate(record.step)
            optimiser.step()
            optimiser.zero_grad()

        losses = dict(zip(own_losses, means))
        record.add(losses, window=max(config.steps // _CURVE_POINTS, 1))
        record.seconds += time.monotonic() - began
        self.watcher.note(record, losses)
        if must_save or record.step == config.steps:
            self.save()

    def validate_if_due(self, stop_if_asked: Callable[[], None]) -> None:
        """The step is saved first, so a signal need not wait. A resumed run validates it again."""
        if self.watcher.is_due(self.record):
            self.save()
            stop_if_asked()
            with stopping.at_once():
                self.watcher.validate(self.record)


def train(learner: Learner, samples: Samples, cluster: Cluster, path: Path, watcher: Watcher) -> Record:
    """Train to the last step. A signal waits for one micro-batch at most, and the last whole step is saved."""
    training = _Training(learner, samples, cluster, path, watcher)
    with stopping.when_ready() as stop_asked:

        def stop_if_asked() -> None:
            if any(cluster.sum([stop_asked.is_set()])):
                raise _Stopped

        try:
            training.validate_if_due(stop_if_asked)
            while training.record.step < samples.config.steps:
                training.step(stop_if_asked)
                training.validate_if_due(stop_if_asked)
            stop_if_asked()
        except _Stopped:
            training.save()
            raise KeyboardInterrupt from None
    return training.record
