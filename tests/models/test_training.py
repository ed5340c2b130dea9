"""What a training step is given, and the losses that it returns."""

import functools

import attrs
import numpy as np
import pytest
import torch
from helpers import random_frames, walk
from torch.utils.checkpoint import checkpoint

from benchmarks.datasets.clip import Clip
from benchmarks.training.config import TrainConfig
from benchmarks.training.samples import Encoded, Samples
from memops import Frames, MemopsError, Rollout, WorldModel, create_objective
from memops.config import Choice
from memops.interfaces import Evidence, Objective
from memops.model import ModelConfig
from memops.nn.flow import Sampler
from memops.nn.learner import Batch, Learner
from memops.operators import gim, ssm

SHAPE = (3, 16, 24)
TINY = {"width": 32, "ffn_width": 32, "heads": 2, "layers": 2, "patch": 4, "freq_width": 8, "text_width": 0}


def tiny_model(memory="recent", config=None, steps=1, **backbone):
    settings = ModelConfig(
        backbone=Choice("wan", TINY | {"cameras": "rays"} | backbone),
        codec=Choice("thumbnail"),
        memory=Choice(memory, config or {}),
        size=(48, 64),
        chunk=2,
        memory_frames=4,
        sampler=Sampler(steps=steps),
    )
    return WorldModel.initial(settings)


def numbered_samples(frames=40, **config):
    """Samples of one clip, whose latents, features and depth all hold their frame's number."""
    numbers = torch.arange(float(frames)).view(-1, 1, 1, 1)
    clip = Clip("numbered", None, walk(frames), torch.zeros(frames, 4, dtype=torch.long), mark=frames)
    arrays = {"latents": numbers.expand(-1, *SHAPE), "features": numbers.expand(-1, 4, 6, 5), "text": torch.ones(5, 8)}
    encoded = Encoded(clip, **arrays, depth=1 + numbers[:, 0].expand(-1, 16, 24))
    return Samples([encoded], TrainConfig(**{"batch": 4, "context_dropout": 0.0} | config), chunk=2, stride=1, seed=0)


def one_batch(history=7, level=0.5, **more):
    frames = attrs.evolve(random_frames(history + 2), actions=torch.arange(4 * history + 8).view(1, -1, 4) % 3)
    noise = random_frames(2, seed=1).latents
    past, target = frames.take(slice(history)), frames.take(slice(history, None))
    return Batch(past, target, noise, torch.tensor([level]), past.cameras.take([2]), {}, None, 0, **more)


@pytest.mark.parametrize("replay", [0.0, 1.0])
def test_features_and_depth_belong_to_the_frames_that_they_come_with(replay):
    samples, probed = numbered_samples(replay=replay), set()
    for step in range(6):
        batch = samples.batch(step, range(4), ["history", "target"])
        history, target = batch.history, batch.target
        assert torch.equal(history.latents[:, :, 0, 0, 0].double(), history.cameras.times)
        assert torch.equal(target.latents[:, :, 0, 0, 0].double(), target.cameras.times)
        assert torch.equal(batch.features["history"][:, :, 0, 0, 0].double(), batch.probe.times)
        assert torch.equal(batch.features["target"][:, :, 0, 0, 0].double(), target.cameras.times)
        assert torch.equal(history.depth[:, :, 0, 0].double(), 1 + history.cameras.times)
        assert target.depth is None
        newest = history.cameras.times[:, -1]
        assert (
            (target.cameras.times[:, -1] <= newest).all()
            if replay
            else (target.cameras.times[:, 0] == newest + 1).all()
        )
        probed |= set((batch.probe.times[:, 0] - history.cameras.times[:, 0]).tolist())
    assert len(probed) > 5


def test_a_sample_is_the_same_however_the_batch_is_split():
    samples = numbered_samples(own_history=1.0, noise_shift=3.0)
    together, alone = samples.batch(3, range(4)), samples.batch(3, [2])
    for name in ("noise", "level", "own_noise"):
        assert torch.equal(getattr(together, name)[2:3], getattr(alone, name))
    assert torch.equal(together.history.latents[2:3], alone.history.latents)


def test_training_noise_has_the_product_of_both_shifts():
    plain, shifted = (numbered_samples(noise_shift=shift).batch(0, range(4)).level for shift in (1.0, 3.0))
    torch.testing.assert_close(Sampler(shift=5.0).sigma(shifted), 15 * plain / (1 + 14 * plain))


def test_own_history_is_whole_chunks_after_a_true_frame_in_the_share_of_steps_asked_for():
    samples = numbered_samples(own_history=0.25, own_chunks=3)
    lengths = [samples.own_length(step) for step in range(400)]
    assert set(lengths) == {0, 2, 4, 6} and 0.18 < np.mean(np.array(lengths) > 0) < 0.32
    short = numbered_samples(own_history=1.0, max_history=4)
    pairs = {(short.history_length(step), short.own_length(step)) for step in range(60)}
    assert pairs == {(2, 0), (3, 2), (4, 2)}


def test_each_sample_of_a_batch_has_a_level_from_its_own_range():
    for step in range(5):
        assert (4 * numbered_samples().batch(step, range(4)).level).floor().tolist() == [0, 1, 2, 3]


def test_recolouring_changes_the_targets_as_it_does_the_history():
    batch = numbered_samples(recolour=True).batch(0, range(4))
    colours = Frames.cat([batch.history, batch.target]).latents[..., 0, 0]
    steps = colours.diff(dim=1)  # frames are numbered, so each differs from the last by the gain alone
    torch.testing.assert_close(steps, steps[:, :1].expand_as(steps), atol=1e-4, rtol=0)
    assert ((steps - 1).abs() > 1e-2).any()


@pytest.mark.parametrize("dropout", [0.0, 1.0])
def test_a_caption_is_blanked_only_by_text_dropout(dropout):
    text = numbered_samples(text_dropout=dropout).batch(0, range(4)).text
    assert torch.equal(text, torch.full((4, 5, 8), 1 - dropout))


def test_drifted_frames_have_no_depth():
    history = Frames.cat([numbered_samples(drift=0.5).batch(0, [i]).history for i in range(4)], 0)
    assert not history.observed.all()
    assert torch.equal(history.depth[:, :, 0, 0] > 0, history.observed)


@pytest.mark.parametrize("memory", ["recent", "gim", "ssm"])
def test_own_history_is_what_a_rollout_would_have_written(memory):
    model, noise = tiny_model(memory), random_frames(4, seed=2).latents
    batch = one_batch(history=7, own_noise=noise)
    depth = torch.ones(1, 7, 16, 24)
    batch = attrs.evolve(batch, history=attrs.evolve(batch.history, depth=depth))
    rollout = Rollout(model)
    rollout.observe(batch.history.take(slice(3)))
    chunks = [batch.history.take([i, i + 1]) for i in (3, 5)]
    generated = [rollout.step(c.cameras, c.actions, noise=n) for c, n in zip(chunks, noise.split(2, 1))]

    written, write = [], model.write
    model.write = lambda state, frames: (written.append(frames), write(state, frames))[1]
    loss = Learner(model, {})(batch)["flow"]
    assert [frames.observed.tolist() for frames in written] == [[[True] * 3], [[False] * 2], [[False] * 2]]
    assert [frames.depth is None for frames in written] == [False, True, True]
    for found, wanted in zip(written[1:], generated):
        assert not found.latents.requires_grad
        torch.testing.assert_close(found.latents, wanted.latents)
    history = attrs.evolve(Frames.cat(written), cameras=batch.history.cameras)  # in the unit that they came in
    given = attrs.evolve(batch, history=history, own_noise=None)
    torch.testing.assert_close(loss, Learner(model, {})(given)["flow"], atol=1e-4, rtol=0)


def test_every_weight_gets_a_gradient_under_autocast_after_the_models_own_guesses():
    learner = Learner(tiny_model("framepack"), {})
    batch = one_batch(history=30, own_noise=torch.randn(1, 2, *SHAPE))
    with torch.autocast("cpu", torch.bfloat16):
        loss = learner(batch)["flow"]
    loss.backward()
    assert [name for name, weight in learner.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("loss", ["velocity", "clean"])
def test_the_flow_loss_is_the_error_of_a_known_denoiser(loss):
    model, batch = tiny_model(), one_batch(level=0.25, loss=loss)
    sigma = 0.625  # 0.25 at a shift of 5

    def off_by_two(prepared, noisy, timestep, taps):
        assert timestep.tolist() == [625.0]
        return (noisy - (batch.target.latents + 2)) / sigma

    model.backbone.denoise = off_by_two
    wanted = 4.0 if loss == "clean" else 4.0 / sigma**2
    assert Learner(model, {})(batch)["flow"].item() == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(("name", "output"), [("geometry", "out"), ("geometry-forcing", "project.2")])
def test_an_objective_is_least_when_its_head_agrees_with_the_teacher(name, output):
    head = create_objective(name, width=32, grid=(4, 6), channels=3)
    answer = torch.tensor([1.0, 0.0, 0.0])
    head.get_submodule(output).load_state_dict({"weight": 0 * head.get_submodule(output).weight, "bias": answer})
    if name == "geometry-forcing":
        head.rescale[2].load_state_dict({"weight": 0 * head.rescale[2].weight, "bias": answer})
    model, frames = tiny_model(), random_frames(2)
    tokens = model.memory.select(frames, slice(None), model.backbone)

    def loss(feature):
        features = torch.tensor(feature).expand(1, 2, 4, 6, 3)
        return head(Evidence(tokens, walk(1), frames.cameras, features, [torch.randn(1, 2, 4, 6, 32)])).item()

    found = [loss(feature) for feature in ([1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [-1.0, 0.0, 0.0])]
    # 0.05 · (1 - cosine); and -0.5 · cosine + 0.05 · the mean squared difference.
    wanted = [0.0, 0.05, 0.1] if name == "geometry" else [-0.5, 0.05 * 2 / 3, 0.5 + 0.05 * 4 / 3]
    assert found == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("name", ["geometry", "geometry-forcing"])
def test_an_objective_trains_with_bfloat16_weights(name):
    head = create_objective(name, width=32, grid=(4, 6), channels=3)
    features = {"history": torch.randn(1, 1, 4, 6, 3), "target": torch.randn(1, 2, 4, 6, 3)}
    learner = Learner(tiny_model("gim"), {name: head}).bfloat16()
    learner(attrs.evolve(one_batch(), features=features))[name].backward()
    assert all(weight.grad.isfinite().all() for weight in head.parameters())


class Witness(Objective):
    """Keeps its evidence, and needs no teacher."""

    needs_teacher = False

    def forward(self, evidence):
        self.evidence = evidence
        return evidence.memory.values.square().mean()


@pytest.mark.parametrize("frames", ["history", "target"])
def test_an_objective_without_a_teacher_gets_everything_but_features(frames):
    witness = type("Witness", (Witness,), {"frames": frames})(None, width=32, grid=(0, 0), channels=0)
    batch = one_batch(history=7)
    assert set(Learner(tiny_model(), {"witness": witness})(batch)) == {"flow", "witness"}
    evidence = witness.evidence
    assert evidence.features is None and len(evidence.activations) == (2 if frames == "target" else 0)
    assert evidence.cameras.times.tolist() == ([[7, 8]] if frames == "target" else [[2]])
    assert evidence.origin.times.tolist() == [[6]]


def test_an_objective_that_needs_a_teacher_says_so():
    head = create_objective("geometry", width=32, grid=(4, 6), channels=3)
    with pytest.raises(MemopsError, match="'geometry' needs a teacher's features of the history"):
        Learner(tiny_model(), {"geometry": head})(one_batch())


def test_a_memorys_own_loss_is_returned_by_name_and_trains_it():
    model = tiny_model("gim")
    model.memory.losses = lambda state, history, embed: {"small": len(history) * model.memory.memory_queries.sum()}
    Learner(model, {})(one_batch(history=7))["small"].backward()
    assert (model.memory.memory_queries.grad == 7).all()


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        ({"flow": torch.zeros(())}, "'flow'"),
        ({"witness": torch.zeros(())}, "'witness' has the name of another loss"),
        ({"mine": torch.zeros(2)}, r"'mine'.* scalar"),
        ({"mine": 0.5}, r"'mine'.* scalar"),
    ],
)
def test_a_memorys_faulty_loss_is_named(losses, message):
    model = tiny_model()
    model.memory.losses = lambda *_: losses
    with pytest.raises(MemopsError, match=message):
        Learner(model, {"witness": Witness(None, width=32, grid=(0, 0), channels=0)})(one_batch())


def recompute(model):
    for block in model.memory.repeated_blocks():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return model


def loss_and_gradients(model):
    loss = Learner(model, {})(one_batch(history=13))["flow"]
    loss.backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(("name", "module", "limit"), [("gim", gim, "_TOKENS_A_CALL"), ("ssm", ssm, "_TOKENS_A_PASS")])
def test_splitting_and_recomputing_change_no_loss_or_gradient(monkeypatch, name, module, limit):
    wanted = loss_and_gradients(tiny_model(name))
    monkeypatch.setattr(module, limit, 3 * 24)
    torch.testing.assert_close(loss_and_gradients(tiny_model(name)), wanted)
    torch.testing.assert_close(loss_and_gradients(recompute(tiny_model(name))), wanted)


def test_gims_feed_forward_layer_never_takes_a_whole_long_history(monkeypatch):
    monkeypatch.setattr(gim, "_TOKENS_A_CALL", 3 * 24)
    model, sizes = tiny_model("gim"), []
    model.memory.blocks[0].ffn.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1]))
    Learner(model, {})(one_batch(history=13))
    assert sizes == [3, 3, 3, 3, 3, 2]  # 4 frames of queries, and 13 of history


def test_a_recomputed_ssm_holds_none_of_its_historys_tokens(monkeypatch):
    monkeypatch.setattr(ssm, "_TOKENS_A_PASS", 20 * 24)

    def held(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
            model.write(None, random_frames(62))
        return sum(sizes)

    tokens = 60 * 24 * 32
    assert held(tiny_model("ssm")) > 10 * tokens
    assert held(recompute(tiny_model("ssm"))) < tokens / 10
