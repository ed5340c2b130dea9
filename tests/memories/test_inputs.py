"""What users hand the library is read rightly, or refused with its cause."""

import os

import attrs
import numpy as np
import pytest
import torch
from helpers import random_frames, shared, small_model, walk
from PIL import Image

import memops
from memops import Cameras, Frames, MemopsError, PatchEmbed, Rollout, create_operator
from memops.registry import create

SHAPE = (3, 16, 24)
MEMORIES = memops.list_operators()


@pytest.fixture(scope="module")
def model():
    return small_model("recent")


def started(model):
    rollout = Rollout(model)
    rollout.observe(random_frames(3))
    return rollout


def build(name):
    torch.manual_seed(0)
    embed = PatchEmbed(32, SHAPE, 4)
    memory = create_operator(name, width=32, latent_shape=SHAPE, budget=96)
    memory.setup(embed)
    return memory, embed


def with_depth(frames):
    return attrs.evolve(frames, depth=torch.full((*frames.observed.shape, *frames.latents.shape[3:]), 3.0))


def recall(memory, embed, frames, target):
    return memory.read(memory.write(None, frames, embed), target, embed, torch.Generator().manual_seed(0))


def test_a_step_without_actions_is_idle(model):
    idle, forward = torch.zeros(1, 2, 4).long(), torch.tensor([[[1, 0, 0, 0]] * 2])
    found = started(model).step(walk(2)).latents
    assert torch.equal(found, started(model).step(walk(2), idle).latents)
    assert not torch.equal(found, started(model).step(walk(2), forward).latents)


@pytest.mark.parametrize("code", [-1, 3, 0.5, torch.nan])
def test_an_unknown_action_code_is_refused(model, code):
    actions = torch.tensor([[[0, 0, 0, 0], [0, 0, code, 0]]])
    with pytest.raises(MemopsError, match=rf"action code {code} at \[0, 1, 2\]"):
        started(model).step(walk(2), actions)
    with pytest.raises(MemopsError, match="action code"):
        started(model).observe(attrs.evolve(random_frames(2), actions=actions))


def times(*diagonal):
    return lambda pose: pose @ torch.tensor(diagonal).double().diag()


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (times(1.1, 1.1, 1.1, 1), "scaled"),
        (times(0, 0, 0, 1), "scaled"),
        (times(2, 2, 2, 2), "scaled"),
        (times(1, -1, 1, 1), "mirrored"),
        (times(1, 1, torch.nan, 1), "not finite"),
        (lambda pose: pose.T.clone(), "transposed"),
    ],
)
def test_a_matrix_that_is_no_pose_is_named(model, spoil, fault):
    cameras = walk(4)
    cameras.c2w[0, 2] = spoil(cameras.c2w[0, 2])
    with pytest.raises(MemopsError, match=f"camera 2 .*{fault}"):
        Cameras.from_c2w(cameras.c2w)
    with pytest.raises(MemopsError, match=f"camera 2 .*{fault}"):
        started(model).step(cameras)
    with pytest.raises(MemopsError, match=f"camera 2 .*{fault}"):
        started(model).observe(attrs.evolve(random_frames(4), cameras=cameras))


@pytest.mark.parametrize(
    ("lens", "fault"),
    [
        ((416, 416, 416, 240), "in pixels"),
        ((12, 12, 12, 8), "in pixels"),
        ((416, 416, 0.5, 0.5), "in pixels"),
        ((0, 0, 0, 0), "zero"),
        ((0.5, -0.9, 0.5, 0.5), "negative"),
        ((0.5, torch.nan, 0.5, 0.5), "NaN"),
        (np.eye(3), "3×3"),
        (np.ones((3, 4)), "do not fit"),
    ],
)
def test_impossible_intrinsics_are_named(lens, fault):
    with pytest.raises(MemopsError, match=f"intrinsics.*{fault}"):
        Cameras.from_c2w(walk(2).c2w, lens)


@pytest.mark.parametrize("rounded", [lambda c2w: c2w.round(decimals=2), torch.Tensor.bfloat16])
def test_rounded_poses_and_long_or_cropped_lenses_are_kept_as_they_are(rounded):
    c2w = rounded(walk(2000).c2w)
    assert torch.equal(Cameras.from_c2w(c2w, (8, 14, -0.2, 1.3)).c2w, c2w.double())


def test_real_poses_are_accepted():
    poses = np.loadtxt(shared("data/office") / "poses.txt").reshape(-1, 4, 4)
    assert len(Cameras.from_c2w(poses)) == len(poses)


@pytest.fixture(params=["thumbnail", "wan"])
def codec(request):
    base = str(request.getfixturevalue("pipeline")) if request.param == "wan" else None
    return create("codec", request.param, {}, size=(16, 32), base=base)


def test_a_codec_reads_arrays_and_images_and_refuses_what_it_would_misread(codec):
    video = torch.randint(256, (5, 16, 32, 3), dtype=torch.uint8)
    wanted = torch.stack(list(codec.encode(video)))
    from_bgr = video.flip(-1).numpy()[..., ::-1]
    for frames in (video.numpy(), from_bgr, map(Image.fromarray, video.numpy())):
        assert torch.equal(torch.stack(list(codec.encode(frames))), wanted)

    for frames, fault in (
        (video / 255, "must be uint8"),
        (video.numpy() / 255, "must be uint8"),
        (video.permute(0, 3, 1, 2), "channels last"),
        (video[0], "channels last"),
        (video[None], "channels last"),
        ([video[0], video[1, :8]], "frame 1 has a height and width"),
    ):
        with pytest.raises(MemopsError, match=fault):
            list(codec.encode(frames))


@pytest.mark.parametrize("name", MEMORIES)
def test_every_memory_refuses_other_latents_another_batch_and_no_history(name):
    (memory, embed), frames = build(name), with_depth(random_frames(5))
    with pytest.raises(MemopsError, match=r"shape \(3, 16, 24\), not \(3, 32, 48\)"):
        recall(memory, embed, with_depth(random_frames(5, (3, 32, 48))), walk(2))
    with pytest.raises(MemopsError, match="batch of 1, and the targets a batch of 2"):
        recall(memory, embed, frames, Cameras.cat([walk(2)] * 2, 0))
    with pytest.raises(MemopsError, match="batch of 1, and the new frames a batch of 2"):
        memory.write(memory.write(None, frames, embed), Frames.cat([frames] * 2, 0), embed)
    with pytest.raises(MemopsError, match="history is empty"):
        recall(memory, embed, frames.take(slice(0)), walk(2))
    with pytest.raises(MemopsError, match="history is empty"):
        memory.read(None, walk(2), embed, torch.Generator())
    with pytest.raises(MemopsError, match="no target"):
        recall(memory, embed, frames, walk(2).take(slice(0)))


def test_a_rollout_refuses_misfits_and_is_unharmed_by_them(model):
    rollout, frames = started(model), random_frames(2)
    for attempt, fault in (
        (lambda: rollout.observe(random_frames(2, (3, 32, 48))), "latents must be"),
        (lambda: rollout.observe(frames.latents), "takes memops.Frames"),
        (lambda: rollout.observe(attrs.evolve(frames, latents=frames.latents.byte())), "must be floats"),
        (lambda: rollout.observe(attrs.evolve(frames, latents=frames.latents.log())), "NaN"),
        (lambda: rollout.observe(Frames.cat([frames] * 2, 0)), "batch of 1"),
        (lambda: rollout.step(Cameras.cat([walk(2)] * 2, 0)), "batch of 1"),
        (lambda: rollout.step(walk(2).c2w), "must be memops.Cameras"),
        (lambda: rollout.step(walk(2), noise=torch.zeros(1, 2, 3, 8, 8)), "latents must be"),
        (lambda: Rollout(model).step(walk(2)), "observe at least one"),
    ):
        with pytest.raises(MemopsError, match=fault):
            attempt()
    assert torch.equal(rollout.step(walk(2)).latents, started(model).step(walk(2)).latents)


@pytest.mark.parametrize("name", ["uniform", "recent", "sweep"])
def test_buffers_may_be_reused_after_observe_and_step(name):
    def second_chunk(reuse):
        rollout, context = Rollout(model), random_frames(3)
        rollout.observe(context)
        reuse(context)
        reuse(rollout.step(walk(2)))
        return rollout.step(walk(2, 1)).latents

    model = small_model(name)
    assert torch.equal(second_chunk(lambda f: (f.latents.zero_(), f.cameras.c2w.zero_())), second_chunk(lambda f: None))


@pytest.mark.parametrize("name", MEMORIES)
def test_poses_may_require_gradients(name):
    (memory, embed), frames = build(name), with_depth(random_frames(12))
    c2w = frames.cameras.c2w.clone().requires_grad_()
    cameras = Cameras.from_c2w(c2w)
    found = recall(memory, embed, attrs.evolve(frames, cameras=cameras), cameras.take([3, 4]))
    torch.testing.assert_close(found.values, recall(memory, embed, frames, frames.cameras.take([3, 4])).values)
    rays = embed.cameras(cameras, cameras.take([-1]))
    (found.values.sum() + rays.sum()).backward()
    assert c2w.grad.isfinite().all() and c2w.grad.any()


@pytest.mark.parametrize("name", MEMORIES if os.environ.get("MEMOPS_COMPILE_ALL") else ["uniform", "sweep"])
def test_write_and_read_can_be_compiled(name):
    """Tracing takes seconds a memory, so the rest run only where MEMOPS_COMPILE_ALL is set."""

    def remember(first, second, target):
        state = memory.write(memory.write(None, first, embed), second, embed)
        return memory.read(state, target, embed, torch.Generator().manual_seed(0)).values

    torch.compiler.reset()
    memory, embed = build(name)
    inputs = with_depth(random_frames(6)), with_depth(random_frames(2, seed=1)), walk(2)
    torch.testing.assert_close(torch.compile(remember, backend="eager")(*inputs), remember(*inputs))


@pytest.mark.parametrize("name", ["recent", "uniform", "context-as-memory"])
def test_host_tensors_ignore_the_default_device(name):
    (memory, embed), frames, target = build(name), random_frames(12), walk(2)
    with torch.device("meta"):
        rebuilt = Frames(frames.latents, Cameras.from_c2w(frames.cameras.c2w))
        found = recall(memory, embed, rebuilt, target)
    assert rebuilt.observed.all()
    assert torch.equal(found.source, recall(memory, embed, frames, target).source)


def test_the_patch_embedding_learns_under_autocast():
    memory, embed = build("recent")
    grad_modes = []
    embed.linear.register_forward_hook(lambda *_: grad_modes.append(torch.is_grad_enabled()))
    with torch.autocast("cpu", torch.bfloat16):
        recall(memory, embed, random_frames(5), walk(2)).values.sum().backward()
    # Before torch 2.6, one call without gradients loses them for the rest of the autocast block.
    assert all(grad_modes) and embed.linear.weight.grad.any()
