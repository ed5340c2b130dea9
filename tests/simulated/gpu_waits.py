"""A training step waits for the GPU at most once, and a denoising step never."""

import attrs
import pytest
import torch
from helpers import small_model

from benchmarks.datasets.clip import Clip
from benchmarks.training import loop
from benchmarks.training.config import TrainConfig
from benchmarks.training.processes import Cluster
from benchmarks.training.samples import Encoded, Samples
from memops import MemopsError, Rollout, attach, create_objective, list_operators
from memops.nn.learner import Learner
from memops.nn.transfer import upload, upload_together

from . import scenes
from .traffic import watched

FRAMES, GRID, CHANNELS = 30, (2, 3), 5


@pytest.mark.parametrize(
    ("call", "waits", "uploads"),
    [
        (lambda host, device: (device * 2 + torch.tensor(1.0)).sum(), 0, 0),
        (lambda host, device: device.sum().item(), 1, 0),
        (lambda host, device: bool(device.any()), 1, 0),
        (lambda host, device: device.cpu(), 1, 0),
        (lambda host, device: device[device > 0], 1, 0),
        (lambda host, device: host.to(device), 1, 1),
        (lambda host, device: host.to(device.device, non_blocking=True), 1, 1),
        (lambda host, device: device.new_tensor([1.0, 2.0]), 1, 1),
        (lambda host, device: device[host.long()], 1, 1),
        (lambda host, device: upload(host, device.device, torch.bfloat16), 0, 1),
        (lambda host, device: upload_together([host, host.double()], device.device), 0, 1),
    ],
)
def test_what_counts_as_a_wait(gpu, call, waits, uploads):
    host, device = torch.ones(3), torch.ones(3, device=gpu)
    with watched() as traffic:
        call(host, device)
    assert len(traffic.waits) == waits
    assert len(traffic.uploads) == uploads or torch.cuda.is_initialized()  # a real GPU tells of waits alone


class Notes:
    """A watcher that keeps each step's losses."""

    def __init__(self):
        self.losses = []

    def note(self, record, losses):
        self.losses.append(losses)

    def is_due(self, record):
        return False


def training(model, path, device="cuda", **config):
    frames = scenes.frames(FRAMES, model.codec.latent_shape)
    clip = Clip("circle", None, frames.cameras, frames.actions[0], mark=FRAMES)
    encoded = Encoded(clip, frames.latents[0], torch.ones(FRAMES, *GRID, CHANNELS), None, frames.depth[0])
    settings = {"steps": 10, "batch": 2, "micro_batch": 2, "muon_rate": 0.01, "context_dropout": 0.0} | config
    samples = Samples([encoded], TrainConfig(**settings), chunk=2, stride=1, seed=0)
    sizes = {"width": model.backbone.width, "grid": GRID, "channels": CHANNELS}
    learner = Learner(model, {name: create_objective(name, **sizes) for name in model.memory.objectives})
    return loop._Training(learner, samples, Cluster(device), path / f"{device}.safetensors", Notes())


def carry_on():
    pass


@pytest.mark.parametrize("memory", list_operators())
def test_a_training_step_waits_only_to_read_its_losses(memory, tmp_path):
    run = training(small_model(memory, layers=1), tmp_path, recompute=False)
    run.read_every = 0
    with watched() as traffic:
        run.step(carry_on)
    assert len(traffic.waits) == 1 and "loop.py" in traffic.waits[0], sorted(set(traffic.waits))


@pytest.mark.parametrize("memory", ["gim", "context-as-memory"])
def test_nor_does_it_wait_for_frames_that_the_model_generates_itself(memory, tmp_path):
    run = training(small_model(memory, layers=1), tmp_path, recompute=False, own_history=1.0, own_chunks=1)
    run.read_every = float("inf")
    with watched() as traffic:
        run.step(carry_on)
    assert run.samples.own_length(0) > 0 and traffic.waits == []


def test_losses_that_are_read_late_are_the_same_and_a_bad_step_is_never_saved(tmp_path):
    settings = {"micro_batch": 1, "bfloat16": False, "recompute": False}
    early, late = (training(small_model("recent", layers=1), tmp_path, name, **settings) for name in ("cpu", "cuda"))
    late.read_every = float("inf")
    with watched() as traffic:
        for run in (early, late, early, late):
            run.step(carry_on)
    assert traffic.waits == [] and late.watcher.losses == []
    late.save()
    assert late.record.step == 2
    torch.testing.assert_close(late.watcher.losses, early.watcher.losses, atol=1e-5, rtol=0)

    saved = late.path.read_bytes()
    torch.nn.init.constant_(late.learner.model.backbone.proj_out.bias, torch.nan)
    late.step(carry_on)
    late.step(carry_on)
    with pytest.raises(MemopsError, match="not finite at step 2"):
        late.save()
    assert late.path.read_bytes() == saved


@pytest.mark.parametrize(
    "backbone",
    [{}, {"camera_attention": "prope"}, {"memory_attention": "cached", "text_width": 8, "text_tokens": 4}],
    ids=["bearing", "prope", "cached, with text"],
)
def test_a_denoising_step_never_waits(gpu, backbone, monkeypatch):
    model, seen = small_model("recent", layers=1, **backbone).to(gpu), []
    sample = type(model.config.sampler).sample

    def watched_sample(*arguments):
        with watched() as traffic:
            seen.append(traffic)
            return sample(*arguments)

    monkeypatch.setattr(type(model.config.sampler), "sample", watched_sample)
    rollout = Rollout(model)
    rollout.observe(scenes.frames(5, model.codec.latent_shape))
    rollout.step(scenes.circling(2, start=5))
    assert [traffic.waits for traffic in seen] == [[]]


@torch.no_grad()
def test_an_attached_model_never_waits_after_the_first_step_of_an_aim(gpu, pipeline):
    from diffusers import WanTransformer3DModel

    stock = WanTransformer3DModel.from_pretrained(pipeline / "transformer").to(gpu)
    attached = attach(stock, "gim", size=(32, 48), memory_frames=2)
    attached.observe(attrs.evolve(scenes.frames(5, (16, 4, 6)), depth=None))
    attached.aim(scenes.circling(2, start=5))
    inputs = [tensor.to(gpu) for tensor in (torch.randn(1, 16, 2, 4, 6), torch.tensor([500]), torch.randn(1, 4, 32))]
    stock(*inputs)
    with watched() as traffic:
        stock(*inputs)
    assert traffic.waits == []
