"""The training loop."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

from memops import MemopsError, seeds
from memops.learner import Learner

from . import optimisers as optimising
from . import snapshot, stopping
from .cluster import Cluster, autocast
from .config import TrainConfig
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


Watcher = Callable[[Record, dict[str, float]], None]
"""Called in every process after each step, with that step's losses. It may add to the record."""


def micro_batches(config: TrainConfig, cluster: Cluster) -> list[range]:
    """This process's share of the global batch, as ranges of sample numbers."""
    if config.batch % cluster.size:
        raise MemopsError(f"train.batch={config.batch} does not split among {cluster.size} processes")
    share = config.batch // cluster.size
    own = range(cluster.rank * share, (cluster.rank + 1) * share)
    return [own[start : start + config.micro_batch] for start in range(0, share, config.micro_batch)]


def _gradients(module: nn.Module, learner: Learner, samples: Samples, step: int, cluster: Cluster) -> Counter[str]:
    """Accumulate a step's gradients, and return this process's part of each mean loss."""
    config, totals = samples.config, Counter[str]()
    features = {str(objective.frames) for objective in learner.objectives.values() if objective.needs_teacher}
    parts = micro_batches(config, cluster)
    for part in parts:
        torch.manual_seed(seeds.derive(samples.seed, step, part.start))  # for plugins with dropout
        defer = part is not parts[-1] and hasattr(module, "no_sync")
        with module.no_sync() if defer else nullcontext():  # type: ignore[operator]
            with autocast(cluster.device, config.bfloat16):
                losses = module(samples.batch(step, part, features))
            loss = sum(losses.values()) * len(part) * cluster.size / config.batch
            loss.backward()
        totals.update({name: loss.item() * len(part) / config.batch for name, loss in losses.items()})
    return totals


def train(learner: Learner, samples: Samples, cluster: Cluster, path: Path, watch: Watcher) -> Record:
    """Train to the last step, from the snapshot at `path` if there is one."""
    config = samples.config
    module = cluster.prepare(learner.train(), config)
    optimisers = optimising.build(learner, config)
    record = Record(**snapshot.resume(path, learner, optimisers, cluster))
    window = max(config.steps // _CURVE_POINTS, 1)
    last_saved = time.monotonic()

    with stopping.when_ready() as stop_asked:
        for step in range(record.step, config.steps):
            began = time.monotonic()
            try:
                own_losses = _gradients(module, learner, samples, step, cluster)
            except MemopsError as error:
                raise MemopsError(f"memory '{learner.model.config.memory.name}', step {step}: {error}") from error
            save_due = began - last_saved >= config.save_every
            must_stop, must_save, *means = cluster.sum([stop_asked.is_set(), save_due, *own_losses.values()])
            norm = nn.utils.clip_grad_norm_(
                learner.parameters(), _MAX_GRADIENT_NORM, foreach=cluster.device.type != "mps"
            )
            if not math.isfinite(sum(means) + float(norm)):
                raise MemopsError(f"the loss or its gradient is not finite at step {step}. Lower the learning rate.")
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * config.rate(step)
                optimiser.step()
                optimiser.zero_grad()

            losses = dict(zip(own_losses, means))
            record.add(losses, window)
            record.seconds += time.monotonic() - began
            watch(record, losses)
            if must_stop or must_save or record.step == config.steps:
                snapshot.save(path, learner, optimisers, attrs.asdict(record), cluster)
                last_saved = time.monotonic()
            if must_stop:
                raise KeyboardInterrupt
    return record
