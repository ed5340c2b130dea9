"""The GIM-World authors' vectors, through the library's own classes. MEMOPS_REFERENCE names another folder."""

import json
import os
from pathlib import Path

import attrs
import pytest
import torch
from safetensors.torch import load_file

from memops import Cameras, Chunk, Frames, Rollout, WorldModel, prune, siblings
from memops.nn.flow import Sampler

FOLDER = Path(os.environ.get("MEMOPS_REFERENCE") or Path(__file__).parent / "data/gim-world")
V = load_file(FOLDER / "vectors.safetensors")
CASES = json.loads((FOLDER / "pruning.json").read_text())["cases"]
SEEN = V["history_latents"].shape[1]
TEXT = V["text_embedding"][None]


def cameras_of(poses):
    """The release's [position, rotation] vectors, whose rotation is D Aᵀ R A D for our R."""
    poses = torch.as_tensor(poses, dtype=torch.float32).double()
    a = torch.tensor([[0.0, 1, 0], [0, 0, -1], [1, 0, 0]]).double()
    ad = a @ torch.tensor([1.0, 1, -1]).double().diag()
    c2w = torch.eye(4).double().repeat(len(poses), 1, 1)
    c2w[:, :3, :3], c2w[:, :3, 3] = ad @ poses[:, 3:].view(-1, 3, 3) @ ad.T, poses[:, :3] @ a.T / 100
    return Cameras.from_c2w(c2w)


def latents(key):
    return V[key].transpose(0, 1)[None]


def close(found, wanted):
    torch.testing.assert_close(found.float(), wanted, atol=1e-4, rtol=0)


CAMERAS, ACTIONS = cameras_of(V["poses"]), V["actions"][None]
HISTORY = Frames(latents("history_latents"), CAMERAS.take(slice(SEEN)))
FIRST = slice(SEEN, SEEN + V["noisy_target"].shape[1])


@pytest.fixture
def model():
    with torch.no_grad():
        yield WorldModel.from_pretrained(FOLDER / "checkpoint")


def started(model, **sampler):
    sampler = attrs.evolve(model.config.sampler, steps=len(V["rollout.timesteps"]), **sampler)
    model.config = attrs.evolve(model.config, sampler=sampler)
    rollout = Rollout(model, text=TEXT)
    rollout.observe(HISTORY)
    return rollout


def roll(rollout):
    """The remaining chunks, on the reference's noise."""
    chunks = []
    while (key := f"rollout.noise.{rollout.chunk}") in V:
        span = slice(len(rollout.state), len(rollout.state) + V[key].shape[1])
        chunks.append(rollout.step(CAMERAS.take(span), ACTIONS[:, span], noise=latents(key)).latents)
    return torch.cat(chunks, 1)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_pruning(case):
    cameras, budget = cameras_of(case["poses"]), case["budget"]
    assert prune(cameras, budget, kernel="up-angle")[0].tolist() == case["information_guided"]
    assert prune(cameras, budget, "uniform")[0].tolist() == case["uniform"]
    if thinned := case.get("thinned"):
        found = prune(cameras, budget, kernel="up-angle", max_candidates=thinned["max_kernel_size"])
        assert found[0].tolist() == thinned["information_guided"]


def test_action_json_gives_the_poses_and_actions():
    records = siblings.load("benchmarks.datasets.records")
    clip = siblings.load("benchmarks.datasets.clip")
    perspective = (
        "3rd" if "third" in json.loads((FOLDER / "checkpoint/config.json").read_text())["perspective"] else "1st"
    )
    cameras, actions, mark, _, _ = records.read_records(FOLDER / "action.json", perspective, (0.5, 0.5, 0.5, 0.5))
    first = clip.first_frames(clip.latent_count(len(cameras), 4), 4)
    assert clip.latent_count(mark, 4) == SEEN
    assert torch.equal(actions[first], V["actions"])
    close(cameras.take(first).c2w, CAMERAS.c2w.float())


def test_cameras(model):
    both = Cameras.cat([CAMERAS.take(V["kept_indices"]), CAMERAS.take(FIRST)])
    close(model.backbone.cameras(both, both.take([0])).view(-1, 12), V["relative_cameras"])


def test_memory_and_velocity(model):
    tokens = model.memory.read(HISTORY, CAMERAS.take(FIRST), model.backbone, torch.Generator())
    close(tokens.values[0], V["memory_tokens"])
    chunk = Chunk(CAMERAS.take(FIRST), ACTIONS[:, FIRST], CAMERAS.take([0]), None, model.config.memory_frames)
    prepared = model.backbone.prepare(tokens, TEXT, chunk)
    close(model.backbone.denoise(prepared, latents("noisy_target"), V["timestep"].view(1).float()), latents("velocity"))


def test_schedule(model):
    sampler: Sampler = started(model).model.config.sampler
    close(torch.tensor(sampler.sigmas()), V["rollout.sigmas"])
    found = sampler.timestep(torch.tensor(sampler.sigmas()[:-1], dtype=torch.float64))
    assert found.tolist() == V["rollout.timesteps"].tolist()


def test_rollout_and_its_kept_indices(model, monkeypatch):
    kept = []
    monkeypatch.setattr("memops.operators.gim.prune", lambda *a, **k: kept.append(prune(*a, **k)) or kept[-1])
    close(roll(started(model)), latents("rollout.latents"))
    assert kept[0][0].tolist() == V["kept_indices"].tolist()
    assert [index[0].tolist() for index in kept] == [V[key].tolist() for key in sorted(V) if "t.kept_indices" in key]


def test_guidance(model):
    frames = started(model, guidance=2.5).step(CAMERAS.take(FIRST), ACTIONS[:, FIRST], noise=latents("rollout.noise.0"))
    close(frames.latents, latents("guided_latents"))


def test_a_saved_release_gives_the_same_rollout(model, tmp_path):
    model.save_pretrained(tmp_path)
    assert torch.equal(roll(started(WorldModel.from_pretrained(tmp_path))), roll(started(model)))


def test_forked_and_restored_rollouts_continue_bit_for_bit(model, tmp_path):
    rollout = started(model)
    rollout.step(CAMERAS.take(FIRST), ACTIONS[:, FIRST])
    rollout.save(tmp_path / "rollout.safetensors")
    twins = [rollout.fork(), Rollout.restore(model, tmp_path / "rollout.safetensors")]
    wanted = [rollout.step(CAMERAS.take(FIRST)).latents for _ in range(2)]
    assert not torch.equal(*wanted)
    for twin in twins:
        assert all(torch.equal(twin.step(CAMERAS.take(FIRST)).latents, chunk) for chunk in wanted)


def test_the_speed_baseline_matches_too(model):
    baseline, wan = siblings.load("benchmarks.speed.baseline"), model.backbone
    for case in CASES:
        poses = torch.tensor(case["poses"], dtype=torch.float32).double()
        up = torch.nn.functional.normalize(poses[:, 5::3], dim=1)
        assert baseline.prune(poses[:, :3].numpy() / 100, up.numpy(), case["budget"]) == case["information_guided"]
    kept, poses = V["kept_indices"], V["relative_cameras"][None]
    memory = baseline.encode(model.memory, wan, HISTORY.latents[:, kept], poses[:, : len(kept)])
    close(memory[0], V["memory_tokens"])
    known = (V["timestep"].view(1).float(), poses[:, len(kept) :], ACTIONS[:, FIRST], TEXT)
    close(baseline.velocity(wan, memory, latents("noisy_target"), *known), latents("velocity"))
