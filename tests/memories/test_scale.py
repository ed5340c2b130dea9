"""Nothing that a model computes depends on the unit of its poses."""

import attrs
import numpy as np
import pytest
import torch
from helpers import random_frames, small_model, walk

from benchmarks.datasets.base import WorldConfig
from benchmarks.datasets.clip import Clip
from benchmarks.datasets.worlds.clips import make_clip
from benchmarks.evaluation.generation import Order, generate
from memops import Cameras, Frames, MemopsError, Rollout, WorldModel, list_operators
from memops.nn.learner import Batch, Learner
from memops.scale import Ruler, usual_step

FACTORS = (0.01, 100)


def scaled(value, factor):
    if isinstance(value, Frames):
        depth = None if value.depth is None else factor * value.depth
        return attrs.evolve(value, cameras=scaled(value.cameras, factor), depth=depth)
    c2w = value.c2w.clone()
    c2w[..., :3, 3] *= factor
    return Cameras(c2w, value.intrinsics, value.times)


def with_depth(frames):
    depth = 2 + 3 * torch.rand(1, len(frames), 16, 24, generator=torch.Generator().manual_seed(0))
    return attrs.evolve(frames, depth=depth)


def on_the_spot(frames, count):
    """The same turns, but the first `count` cameras stand where the last of them does."""
    c2w = frames.cameras.c2w.clone()
    c2w[:, :count, :3, 3] = c2w[:, count - 1, :3, 3].clone()
    return attrs.evolve(frames, cameras=attrs.evolve(frames.cameras, c2w=c2w))


def played(model, frames, mark, cuts=(), **options):
    """The sources, tokens and latents of each chunk after the mark. The context is observed in parts, at `cuts`."""
    rollout = Rollout(model, **options)
    for start, stop in zip((0, *cuts), (*cuts, mark)):
        rollout.observe(frames.take(slice(start, stop)))
    chunks = []
    for start in range(mark, len(frames), 2):
        made = rollout.step(frames.cameras.take(slice(start, start + 2)))
        assert torch.equal(made.cameras.c2w, frames.cameras.c2w[:, start : start + 2])
        chunks.append((rollout.sources, rollout.tokens.values, made.latents))
    return chunks


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def model():
    return small_model("sweep")


@pytest.mark.parametrize("standing", [1, 26], ids=["walking", "turning until the second chunk"])
@pytest.mark.parametrize("name", list_operators())
def test_no_memory_depends_on_the_unit_of_poses_and_depths(name, standing):
    model, frames = small_model(name), on_the_spot(with_depth(random_frames(28)), standing)
    wanted = played(model, frames, 24)
    for factor in FACTORS:
        assert_same(played(model, scaled(frames, factor), 24), wanted)


def test_without_a_pace_poses_are_metres_and_a_stated_unit_overrules_the_measured_one(model):
    frames = random_frames(12)
    metric = WorldModel.initial(attrs.evolve(model.config, pace=None)).eval()
    wanted = played(metric, frames, 10)
    assert_same(played(model, scaled(frames, 100), 10, unit=100), wanted)
    with pytest.raises(AssertionError):
        assert_same(played(metric, scaled(frames, 100), 10), wanted)
    with pytest.raises(MemopsError, match="positive"):
        Rollout(model, unit=0)


def test_training_does_not_depend_on_the_unit_of_any_sample(model):
    def loss(*factors):
        frames = Frames.cat([scaled(random_frames(10, seed=seed), factor) for seed, factor in enumerate(factors)], 0)
        history, target = frames.take(slice(8)), frames.take(slice(8, None))
        batch = Batch(
            history, target, target.latents.flip(1), torch.ones(2) / 2, history.cameras.take([3]), {}, None, 0
        )
        return Learner(model, {})(batch)["flow"]

    torch.testing.assert_close(loss(*FACTORS), loss(1, 1))


def test_a_context_gives_one_result_however_it_is_split(model):
    frames = random_frames(22)
    assert_same(played(model, frames, 20, cuts=(1, 2, 9)), played(model, frames, 20))


def test_from_one_frame_the_harness_measures_a_path_that_gathers_speed_as_a_whole(model, monkeypatch):
    c2w = torch.eye(4).repeat(21, 1, 1)
    c2w[1:, 2, 3] = torch.tensor([0.1, 0.5] + [3.0] * 18).cumsum(0)
    clip = Clip.from_frames("eased", torch.zeros(21, 48, 64, 3).byte(), Cameras.from_c2w(c2w), mark=1)
    targets, recall = [], model.recall
    monkeypatch.setattr(model, "recall", lambda *args: targets.append(args[1]) or recall(*args))
    generate(model, [Order(clip, clip.with_latents(torch.zeros(1, 3, 16, 24), 0, 1), count=4)], seed=0)
    assert targets[-1].positions[0, :, 2].diff().item() == pytest.approx(model.config.pace)


def test_the_unit_is_held_once_generating_has_begun(model):
    rollout = Rollout(model)
    rollout.observe(random_frames(10))
    rollout.step(walk(2))
    before = rollout.tokens.cameras.positions[0, -1]
    rollout.observe(scaled(random_frames(30), 50))
    rollout.step(walk(2))
    assert torch.equal(rollout.tokens.cameras.positions[0, -1], before)


@pytest.mark.parametrize("standing", [1, 14])
def test_a_rollout_that_is_saved_before_its_unit_is_held_goes_on_alike(model, standing, tmp_path):
    frames, rollout = scaled(on_the_spot(random_frames(16), standing), 7), Rollout(model)
    rollout.observe(frames.take(slice(3)))
    rollout.save(tmp_path / "rollout")
    made = []
    for one in (rollout.fork(), Rollout.restore(model, tmp_path / "rollout"), rollout):
        one.observe(frames.take(slice(3, 14)))
        made.append(one.step(frames.cameras.take([14, 15])).latents)
    assert torch.equal(made[0], made[1]) and torch.equal(made[0], made[2])


def test_poses_that_have_the_pace_are_left_exactly_as_they_are():
    cameras = make_clip(WorldConfig(), "1st", "train", 0, (48, 64)).cameras
    for part in (cameras, cameras.take(slice(5, 25))):
        assert torch.equal(Ruler(0.2).after(part).cameras(part).c2w, part.c2w)


def test_pauses_jitter_cuts_stray_poses_and_a_far_origin_leave_the_usual_step_alone():
    line = np.outer(0.2 * np.arange(50), [1, 0, 0])
    jitter = np.random.default_rng(0).normal(0, 1e-3, (750, 3))
    stray = line.copy()
    stray[20, 1] = 100
    for path in (line.repeat(3, 0), np.vstack([jitter, line]), np.vstack([line, line + 500]), stray, line + 6e6):
        assert usual_step(path) == pytest.approx(0.2, rel=0.02)


def test_jitter_and_rounding_are_no_movement():
    jitter = np.random.default_rng(0).normal(0, 1e-3, (100, 3))
    assert usual_step(jitter) is None
    assert usual_step(np.array([[50, 0, 0], [50 + 4e-6, 0, 0]])) is None
    assert usual_step(np.vstack([jitter, [[0.2, 0, 0], [0.4, 0, 0]]]), start=99) == pytest.approx(0.2, rel=0.02)
