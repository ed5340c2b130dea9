"""The training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor, nn

from memops import MemopsError, seeds
from memops.nn.learner import Learner
from memops.nn.transfer import upload

from . import optimisers as optimising
from . import snapshot, stopping
from .acceleration import autocast
from .batches import Batches
from .config import TrainConfig
from .processes import Cluster
from .samples import Samples

_CURVE_POINTS = 50
_MAX_GRADIENT_NORM = 1.0
_READ_SECONDS = 1.0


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
        """Take note of each step in turn, with its losses. On a GPU this comes up to a second late."""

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


def _seed(device: torch.device, seed: int) -> None:
    """Seed the host and this device. `torch.manual_seed` spends a millisecond on the kinds that are not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


@attrs.frozen(eq=False)
class _Unread:
    """A finished step whose figures are still on the device."""

    terms: list[tuple[str, float]]
    """The name of each loss of each micro-batch, and that micro-batch's share of the batch."""
    values: Tensor
    """Those losses, and then the gradient's norm."""


class _Training:
    """One model's training, from the snapshot at `path` if there is one.

    Reading a loss makes the host wait for a GPU. So `record` follows `steps_done` about once a second, and always
    before anything is saved or validated.
    """

    def __init__(self, learner: Learner, samples: Samples, cluster: Cluster, path: Path, watcher: Watcher) -> None:
        self.learner, self.samples, self.cluster, self.path, self.watcher = learner, samples, cluster, path, watcher
        self.config = samples.config
        self.module = cluster.prepare(learner.train(), self.config)
        self.optimisers = optimising.build(learner, self.config)
        self.weights = list(learner.parameters())
        self.record = Record(**snapshot.resume(path, learner, self.optimisers, cluster))
        self.saved_step, self.saved_at = self.record.step, time.monotonic()

        on_gpu = cluster.device.type != "cpu"
        features = {str(objective.frames) for objective in learner.objectives.values() if objective.needs_teacher}
        self.batches = Batches(samples, micro_batches(self.config, cluster), features, ahead=on_gpu)
        # Several processes read at every step, since their clocks would not agree on when.
        self.read_every = _READ_SECONDS if on_gpu and cluster.size == 1 else 0.0
        self.unread: list[_Unread] = []
        self.unread_since = time.monotonic()

    @property
    def steps_done(self) -> int:
        return self.record.step + len(self.unread)

    def save(self) -> None:
        self._read_losses()
        if self.saved_step != self.record.step:
            snapshot.save(self.path, self.learner, self.optimisers, attrs.asdict(self.record), self.cluster)
            self.saved_step, self.saved_at = self.record.step, time.monotonic()

    def _add_gradients(self, number: int) -> dict[str, Tensor]:
        """Run micro-batch `number` forward and backward, and return its losses."""
        config, step, part = self.config, self.steps_done, self.batches.parts[number]
        _seed(self.cluster.device, seeds.derive(self.samples.seed, step, part.start))  # for plugins with dropout
        defer = part is not self.batches.parts[-1] and hasattr(self.module, "no_sync")
        with self.module.no_sync() if defer else nullcontext():  # type: ignore[operator]
            with autocast(self.cluster.device, config.bfloat16):
                losses = self.module(self.batches.take(step, number))
            total: Any = sum(losses.values())
            (total * len(part) * self.cluster.size / config.batch).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _accumulate(self, stop_if_asked: Callable[[], None]) -> list[dict[str, Tensor]]:
        """Add up a step's gradients, and return each micro-batch's losses.

        A step that is given up leaves no trace. Only buffers, such as running means, have changed by then.
        """
        learner, losses = self.learner, []
        buffers = {name: buffer.clone() for name, buffer in learner.named_buffers()}
        try:
            for number in range(len(self.batches.parts)):
                stop_if_asked()  # torchrun waits 30 s after SIGTERM, and a full-size step takes longer
                losses.append(self._add_gradients(number))
        except (_Stopped, torch.cuda.OutOfMemoryError) as error:
            for name, buffer in learner.named_buffers():
                buffer.detach().copy_(buffers[name])
            if not isinstance(error, _Stopped) and self.cluster.size == 1:  # other processes would not join in
                self.save()
            raise
        except MemopsError as error:
            self._read_losses()  # an earlier step's NaN would be the true cause
            raise MemopsError(f"{self._memory}, step {self.steps_done}: {error}") from error
        return losses

    @property
    def _memory(self) -> str:
        return f"memory '{self.learner.model.config.memory.name}'"

    def step(self, stop_if_asked: Callable[[], None]) -> None:
        config, began = self.config, time.monotonic()
        if not self.unread:
            self.unread_since = began
        losses = self._accumulate(stop_if_asked)
        norm: Any = nn.utils.clip_grad_norm_(self.weights, _MAX_GRADIENT_NORM)
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * config.rate(self.steps_done)
            optimiser.step()
            optimiser.zero_grad()

        terms = [(name, len(part) / config.batch) for part, own in zip(self.batches.parts, losses) for name in own]
        values = [loss for own in losses for loss in own.values()]
        values.append(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        self.unread.append(_Unread(terms, torch.stack([upload(value, norm.device, torch.float32) for value in values])))

        if time.monotonic() - self.unread_since >= self.read_every:
            self._read_losses()
        save_due = began - self.saved_at >= config.save_every
        if any(self.cluster.sum([save_due])) or self.steps_done == config.steps:
            self.save()

    def _read_losses(self) -> None:
        """Bring the record up to date, with one read from the device, and stop at the first step that went wrong."""
        unread, self.unread = self.unread, []
        if not unread:
            return
        values = iter(torch.cat([step.values for step in unread]).tolist())
        self.record.seconds += time.monotonic() - self.unread_since
        for step in unread:
            own: dict[str, float] = defaultdict(float)
            for name, share in step.terms:
                own[name] += next(values) * share
            losses = dict(zip(own, self.cluster.sum(list(own.values()))))
            if not math.isfinite(sum(losses.values()) + next(values)):
                raise MemopsError(
                    f"{self._memory}: the loss or its gradient is not finite at step {self.record.step}. "
                    "Lower the learning rate, or see whether the memory's tokens hold NaN."
                )
            self.record.add(losses, window=max(self.config.steps // _CURVE_POINTS, 1))
            self.watcher.note(self.record, losses)

    def validate_if_due(self, stop_if_asked: Callable[[], None]) -> None:
        """Save the step first, so that a signal need not wait. A resumed run validates it again."""
        if self.watcher.is_due(attrs.evolve(self.record, step=self.steps_done)):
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
            while training.steps_done < samples.config.steps:
                training.step(stop_if_asked)
                training.validate_if_due(stop_if_asked)
            stop_if_asked()
        except _Stopped:
            training.save()
            raise KeyboardInterrupt from None
    return training.record
