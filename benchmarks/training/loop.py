"""The training loop."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from memops import MemopsError, seeds
from memops.learner import Learner

from . import optimisers as optimising
from . import snapshot, stopping
from .cluster import Cluster
from .config import TrainConfig
from .samples import Samples

_CURVE_POINTS = 50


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
    features = {str(objective.frames) for objective in learner.objectives.values()}
    half = config.bfloat16 and cluster.device.type == "cuda"
    parts = micro_batches(config, cluster)
    for part in parts:
        torch.manual_seed(seeds.derive(samples.seed, step, part.start))  # for plugins with dropout
        defer = part is not parts[-1] and hasattr(module, "no_sync")
        with module.no_sync() if defer else nullcontext():  # type: ignore[operator]
            with torch.autocast(cluster.device.type, torch.bfloat16, enabled=half):
                losses = module(samples.batch(step, part, features))
            cluster.accelerator.backward(sum(losses.values()) * len(part) * cluster.size / config.batch)
        totals.update({name: loss.item() * len(part) / config.batch for name, loss in losses.items()})
    return totals


def train(
    learner: Learner, samples: Samples, cluster: Cluster, path: Path, report: Callable[[int], None]
) -> dict[str, Any]:
    """Train to the last step, from the snapshot at `path` if there is one. Returns the curve and the time."""
    config = samples.config
    module = cluster.prepare(learner.train(), config)
    optimisers = optimising.build(learner, config)
    record: dict[str, Any] = {"step": 0, "seconds": 0.0, "curve": []}
    if path.exists():
        record = snapshot.load(path, learner, optimisers)
    window, saved = max(config.steps // _CURVE_POINTS, 1), time.monotonic()

    with stopping.when_ready() as asked:
        for step in range(record["step"], config.steps):
            began = time.monotonic()
            try:
                losses = _gradients(module, learner, samples, step, cluster)
            except MemopsError as error:
                raise MemopsError(f"memory '{learner.model.config.memory.name}', step {step}: {error}") from error
            stop, due, *means = cluster.sum([asked.is_set(), began - saved >= config.save_every, *losses.values()])
            norm = nn.utils.clip_grad_norm_(learner.parameters(), 1.0, foreach=True)
            if not math.isfinite(sum(means) + float(norm)):
                raise MemopsError(f"the loss or its gradient is not finite at step {step}. Lower the learning rate.")
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * config.rate(step)
                optimiser.step()
                optimiser.zero_grad()

            if step % window == 0:
                record["curve"].append(dict.fromkeys(losses, 0.0))
            point = record["curve"][-1]
            for name, mean in zip(losses, means):
                point[name] += (mean - point[name]) / (step % window + 1)
            point["step"] = record["step"] = step + 1
            record["seconds"] += time.monotonic() - began
            report(step + 1)
            if stop or due or step + 1 == config.steps:
                snapshot.save(path, learner, optimisers, record, cluster)
                saved = time.monotonic()
            if stop:
                raise KeyboardInterrupt
    return record
