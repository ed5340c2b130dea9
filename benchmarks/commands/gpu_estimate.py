"""What a run would need of one GPU, from a step and a chunk that are counted and not computed."""

import warnings

import attrs
import torch
from torch import Tensor

from memops import Frames, Rollout, WorldModel
from memops.errors import one_line
from memops.guards.isolation import isolated
from memops.model import ModelConfig
from memops.nn.learner import Batch, Learner
from memops.registry import configure

from ..datasets.clip import Clip, latent_count
from ..evaluation import generation
from ..experiment.run_state import Experiment
from ..support.messages import log
from ..training.acceleration import cast_blocks, recompute_blocks
from ..training.counting import counted

GB = 10**9
_FLOPS_AN_HOUR = 10**12 * 3600
"""At one TFLOP/s."""
_TRAINING_COPIES = 3
"""A weight that is trained also has a gradient and two moments."""
_SOME_DEPTH = 4.0


@attrs.frozen
class Need:
    """The peak on the device, and the FLOPs of the whole stage."""

    peak_bytes: int
    flops: int


def _without_values(experiment: Experiment, config: ModelConfig) -> WorldModel:
    kind, settings = configure("backbone", config.backbone.name, config.backbone.config)
    config = attrs.evolve(config, sampler=attrs.evolve(config.sampler, steps=1))
    with torch.device("meta"):
        backbone = kind(settings, latent_shape=experiment.codec.latent_shape)
        model = WorldModel(config, experiment.codec, backbone)
    with warnings.catch_warnings(), counted():
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        model.memory.setup(backbone)
    return model


def _weights(model: WorldModel) -> list[Tensor]:
    return [*model.backbone.parameters(), *model.memory.parameters()]


def _compute_in_half(model: WorldModel, bfloat16: bool) -> None:
    """The meta device has no autocast, but half weights give activations of the same size."""
    for part in (model.backbone, model.memory) if bfloat16 else ():
        part.to(torch.bfloat16)


def _blank_frames(experiment: Experiment, clip: Clip, count: int, batch: int = 1) -> Frames:
    """With the clip's cameras, since what a memory computes may depend on them."""
    codec = experiment.codec
    frames = clip.with_latents(torch.zeros(()).expand(count, *codec.latent_shape), 0, codec.stride)
    depth = torch.tensor(_SOME_DEPTH).expand(1, count, *codec.latent_shape[1:])
    frames = attrs.evolve(frames, depth=depth)
    return frames if batch == 1 else Frames.cat([frames] * batch, 0)


def training(experiment: Experiment, config: ModelConfig) -> Need:
    """Every sample is counted at the longest history."""
    train, chunk, model = experiment.spec.train, config.chunk, _without_values(experiment, config)
    clip = max(experiment.train_clips, key=len)
    length = latent_count(len(clip), experiment.codec.stride) - chunk
    length, size = min(length, train.max_history or length), min(train.micro_batch, train.batch)
    frames = _blank_frames(experiment, clip, length + chunk, size)
    history, target = frames.take(slice(length)), frames.take(slice(length, None))
    batch = Batch(history, target, target.latents, torch.ones(size), history.cameras.take([0]), {}, None, read_seed=0)

    trained = sum(weight.nbytes for weight in _weights(model) if weight.requires_grad)
    held = sum(weight.nbytes for weight in _weights(model)) + _TRAINING_COPIES * trained
    _compute_in_half(model, train.bfloat16)
    for weight in _weights(model):
        weight.grad = torch.empty_like(weight) if weight.requires_grad else None
    if train.recompute:
        recompute_blocks(model)
    with counted() as tally, torch.enable_grad():
        torch.stack(list(Learner(model, {}).train()(batch).values())).sum().backward()
    return Need(held + tally.peak, tally.flops * train.steps * train.batch // size)


def generating(experiment: Experiment, config: ModelConfig) -> Need:
    """Every chunk is counted at the end of the longest clip."""
    spec, stride, model = experiment.spec, experiment.codec.stride, _without_values(experiment, config).eval()
    clips = [clip for clips in experiment.splits.tests.values() for clip in clips]
    counts = {clip: spec.score.frames(len(clip) - clip.mark) for clip in clips}
    chunks = sum(len(generation.chunks(clip.mark, counts[clip], stride, config.chunk)) for clip in clips)
    clip = max(clips, key=lambda clip: clip.mark + counts[clip])
    frames = _blank_frames(experiment, clip, latent_count(clip.mark + counts[clip], stride))
    length = max(len(frames) - config.chunk, 1)
    target = frames.cameras.take(slice(-config.chunk, None))

    if spec.train.bfloat16:
        cast_blocks(model.backbone)
    held = sum(weight.nbytes for weight in _weights(model))
    _compute_in_half(model, spec.train.bfloat16)
    with counted() as tally:
        rollout = Rollout(model)
        rollout.observe(frames.take(slice(length)))
        flops = []
        for steps in (1, 2):
            model.config = attrs.evolve(model.config, sampler=attrs.evolve(model.config.sampler, steps=steps))
            tally.flops = 0
            rollout.fork().step(target)
            flops.append(tally.flops)
    a_step = flops[1] - flops[0]
    passes = config.sampler.steps * (1 if config.sampler.guidance == 1 else 2)
    return Need(held + tally.peak, chunks * (flops[0] + (passes - 1) * a_step))


def _in_words(stage: str, need: Need, tflops: float) -> str:
    return f"{stage} {need.peak_bytes / GB:.1f} GB for {need.flops / tflops / _FLOPS_AN_HOUR:,.1f} hours"


def report(experiment: Experiment, start: ModelConfig) -> None:
    """A line for each memory. `start` has the backbone's sizes."""
    spec = experiment.spec
    log.info(
        f"estimates for one GPU at an assumed {spec.run.tflops:g} TFLOP/s (run.tflops), counted and not measured. "
        "The codec, teacher, objectives, metrics and CUDA itself come on top:"
    )
    for name, memory in {row.name: row.memory for row in experiment.plan.rows if row.memory}.items():
        config = attrs.evolve(start, memory=memory)
        try:
            with isolated():
                needs = {"training": training(experiment, config)} if spec.train.steps else {}
                needs["generating"] = generating(experiment, config)
        except Exception as error:  # a plugin may need values where it gets only sizes
            log.info(f"  {name}: no estimate ({one_line(error)})")
        else:
            log.info(f"  {name}: {', '.join(_in_words(stage, need, spec.run.tflops) for stage, need in needs.items())}")
