"""Counts each built-in memory's peak GPU memory and FLOPs at a preset's full size, on the simulated device.

Run: python -m tests.simulated.count [--preset paper] [--memory gim ssm] [--history 1088]
"""

import argparse
import gc
import warnings
from unittest import mock

import attrs
import torch

from benchmarks.planning.presets import PRESETS
from benchmarks.training.acceleration import inference, ready_for_training
from benchmarks.training.config import TrainConfig
from memops import Rollout, WorldModel, create_objective, create_teacher
from memops.config import Choice, structure
from memops.model import ModelConfig
from memops.nn.flow import Sampler
from memops.nn.learner import Learner
from memops.operators import MEMORIES
from memops.registry import configure, create

from . import scenes
from .device import CUDA, computed_by, missing, simulated_gpu
from .ledger import Ledger

MIND_LATENTS = 1088
"""The history of a MIND clip of three minutes."""
GB, TERA = 10**9, 10**12


@attrs.frozen
class Cost:
    peak_bytes: int
    flops: int


class Bench:
    """A preset's backbone on the simulated device, to which each memory is added in turn."""

    def __init__(self, preset, history, ledger):
        self.tree, self.ledger = PRESETS[preset], ledger
        self.sampler = structure(self.tree.get("sampler", {}), Sampler, "sampler")
        parts = {part: {"name": "wan", "config": self.settings(part, "wan")} for part in ("backbone", "codec")}
        unused = {"memory": {"name": ""}, "base": None}
        self.config = structure(self.tree["model"] | parts | unused, ModelConfig, "model")

        self.codec = create("codec", "wan", self.config.codec.config, size=self.config.size)
        kind, settings = configure("backbone", "wan", self.config.backbone.config)
        with torch.device("meta"):
            self.backbone = kind(settings, latent_shape=self.codec.latent_shape)
        self.backbone.to_empty(device=CUDA)
        self.history = scenes.frames(history, self.codec.latent_shape, blank=True)
        self.text = torch.zeros(1, settings.text_tokens, settings.text_width)

    def settings(self, section, name):
        own = {key: value for key, value in self.tree.get(section, {}).items() if key != "name"}
        return self.tree.get(f"{section} {name}", {}) | own

    def model(self, memory):
        # One denoising step needs as much memory as fifty.
        sampler = attrs.evolve(self.sampler, steps=1)
        config = attrs.evolve(self.config, memory=Choice(memory, self.settings("memory", memory)), sampler=sampler)
        with torch.device("meta"):
            model = WorldModel(config, self.codec, self.backbone)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*to a meta parameter")  # only the sizes matter
            model.memory.setup(self.backbone)
        model.memory.to_empty(device=CUDA)
        return model

    def learner_and_batch(self, model):
        name = self.tree["teacher"]["name"]
        teacher = create_teacher(name, size=self.config.size, **self.settings("teacher", name))
        sizes = {"width": self.backbone.width, "grid": teacher.grid, "channels": teacher.width}
        objectives = {
            objective: create_objective(objective, **sizes, **self.settings("objective", objective)).to(CUDA)
            for objective in model.memory.objectives
        }
        features = {"history": torch.zeros(1, 1, *teacher.grid, teacher.width)}
        return Learner(model, objectives).train(), scenes.batch(self.history, self.config.chunk, features, self.text)

    def start_counting(self):
        gc.collect()  # the previous memory
        self.ledger.restart()

    def training_step(self, memory):
        """One sample, while earlier samples' gradients and AdamW's two moments are held."""
        learner, batch = self.learner_and_batch(self.model(memory))
        for block in self.backbone.repeated_blocks():
            vars(block).pop("forward", None)  # the previous memory's recomputation
        ready_for_training(learner.model, structure(self.tree.get("train", {}), TrainConfig, "train"), CUDA)
        trained = [weight for weight in learner.parameters() if weight.requires_grad]
        for weight in trained:
            weight.grad = torch.empty_like(weight)
        moments = 2 * sum(weight.nbytes for weight in trained)

        self.start_counting()
        with torch.autocast(CUDA.type, torch.bfloat16):
            losses = learner(batch)
        sum(losses.values()).backward()
        learner.zero_grad()
        return Cost(self.ledger.peak + moments, self.ledger.flops)

    def chunk(self, memory):
        """The peak includes writing the history, and the FLOPs do not. It leaves the backbone unfit for training."""
        model, step_flops = self.model(memory), []

        def counted(*args, denoise=self.backbone.denoise):
            before = self.ledger.flops
            velocity = denoise(*args)
            step_flops.append(self.ledger.flops - before)
            return velocity

        with (
            inference(model, CUDA, bfloat16=True, compiled=False),
            mock.patch.object(self.backbone, "denoise", counted),
        ):
            self.start_counting()
            rollout = Rollout(model, text=self.text)
            rollout.observe(self.history)
            writing = self.ledger.flops
            rollout.step(scenes.circling(self.config.chunk, start=len(self.history)))
        other_steps = (self.sampler.steps - 1) * sum(step_flops)
        return Cost(self.ledger.peak, self.ledger.flops - writing + other_steps)


def count(preset, memories=tuple(MEMORIES), history=MIND_LATENTS, chunks=True):
    """The costs of a training step, and of a chunk, each by memory. Call it within `simulated_gpu`."""
    with computed_by(Ledger()) as ledger:
        bench = Bench(preset, history, ledger)
        steps = {memory: bench.training_step(memory) for memory in memories}
        return steps, {memory: bench.chunk(memory) for memory in memories if chunks}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", default="paper", choices=["paper", "gpu"])
    parser.add_argument("--memory", nargs="+", default=list(MEMORIES), choices=list(MEMORIES))
    parser.add_argument("--history", type=int, default=MIND_LATENTS, help="in latent frames")
    args = parser.parse_args()
    if reason := missing():
        parser.exit(1, f"cannot simulate a GPU: {reason}\n")

    with simulated_gpu():
        steps, chunks = count(args.preset, args.memory, args.history)
    print("| Memory | Training, GB | TFLOP a sample | Generating, GB | TFLOP a chunk |")
    print("|---|--:|--:|--:|--:|")
    for memory in args.memory:
        cells = [f"{cost.peak_bytes / GB:.1f} | {cost.flops / TERA:,.0f}" for cost in (steps[memory], chunks[memory])]
        print(f"| `{memory}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
