"""The causal Wan and its rollouts, against passes that use no cache."""

import functools

import attrs
import pytest
import torch
from diffusers import WanTransformer3DModel
from helpers import DATA

from backbones import self_forcing
from benchmarks.commands.starter import CAUSAL
from benchmarks.speed.workloads import walk
from memops import CachePolicy, Cameras, MemopsError, create_policy, seeds
from memops.causal.model import CausalModel, Pasts
from memops.causal.rollout import CausalRollout
from memops.causal.sampler import FewSteps

FILE = DATA / "causal-wan/self_forcing_dmd.pt"
SHAPE = (4, 4, 6)
A, B = torch.randn(2, 1, 8, 12, generator=seeds.generator("text"))


def close(ours, expected, atol=2e-5):
    torch.testing.assert_close(ours, expected, rtol=0, atol=atol)


def noise(*shape):
    return torch.randn(shape, generator=seeds.generator(shape))


@functools.cache
def public():
    return CausalModel.from_pretrained(FILE, settings={"model.size": (32, 48), "backbone.heads": 2})


@functools.cache
def with_cameras():
    with seeds.seeded("cameras"):
        return CausalModel(attrs.evolve(CAUSAL, backbone=CAUSAL.backbone | {"layers": 2}))


def generate(model, blocks, policy="full", text=A, **options):
    rollout = CausalRollout(model, create_policy(policy, budget=4), text=text, **options)
    return torch.cat([rollout.step() for _ in range(blocks)], 1)


@torch.no_grad()
def stock_pass(latents, timesteps, visible):
    """diffusers' own model over the whole video, with its own positions and attention, under a mask by latents."""
    stock = WanTransformer3DModel((1, 2, 2), 2, 14, 4, 4, text_dim=12, freq_dim=16, ffn_dim=40, num_layers=2)
    stock.load_state_dict(self_forcing.read(FILE).weights)
    tokens = SHAPE[1] * SHAPE[2] // 4
    mask = visible.repeat_interleave(tokens, 0).repeat_interleave(tokens, 1)
    for block in stock.blocks:
        block.attn1.register_forward_pre_hook(lambda _, inputs: (*inputs[:2], mask, *inputs[3:]))
    return stock(latents.transpose(1, 2), timesteps.repeat_interleave(tokens)[None], A).sample.transpose(1, 2)


@pytest.mark.parametrize(
    ("policy", "sees"),
    [
        ("full", lambda start, latent: latent >= 0),
        ("window", lambda start, latent: latent >= start - 4),
        ("sink", lambda start, latent: (latent >= start - 3) | (latent == 0)),
    ],
)
def test_cached_inference_equals_one_masked_pass_of_stock_diffusers(policy, sees):
    past, fresh = noise(1, 10, *SHAPE), noise(4, 1, 3, *SHAPE)
    rollout = CausalRollout(public(), create_policy(policy, budget=4), text=A)
    rollout.observe(past)
    rollout.step(noise=fresh)

    starts = torch.tensor([0, 1, 1, 1, 4, 4, 4, 7, 7, 7, 10, 10, 10])
    visible = (starts <= starts[:, None]) & sees(starts[:, None], torch.arange(13))
    velocity = stock_pass(torch.cat([past, fresh[0]], 1), 1000.0 * (starts == 10), visible)
    close(rollout.estimates[0], fresh[0] - velocity[:, 10:])


@pytest.mark.parametrize(("policy", "budget"), [("full", 12), ("window", 3)])
def test_with_cameras_cached_inference_equals_the_masked_pass_of_training(policy, budget):
    model, cameras = with_cameras().with_settings({"sampler.steps": 2}), walk(12)
    clean, fresh = noise(6, 2, 3, 16, 24), noise(6, 2, 1, 2, 3, 16, 24)
    rollout, estimates = CausalRollout(model, create_policy(policy, budget=budget)), []
    for block in range(6):
        rollout.step(cameras.take([2 * block, 2 * block + 1]), noise=fresh[block], instead=clean[None, block])
        estimates.append(torch.cat(rollout.estimates))
    first, second = torch.stack(estimates, 1)

    metres = rollout._cameras
    blocks = Cameras(*(part.reshape(6, 2, *part.shape[2:]) for part in (metres.c2w, metres.intrinsics, metres.times)))
    times = torch.arange(12) - 2 * torch.arange(6)[:, None]
    pasts = Pasts(
        torch.arange(12).expand(6, -1), times, ((times < 0) & (times >= -budget))[..., None].expand(-1, -1, 24)
    )
    sigma = model.config.sampler.sigmas()[1]
    for noisy, share, cached in ((fresh[:, 0, 0], 1.0, first), (first.lerp(fresh[:, 1, 0], sigma), sigma, second)):
        sigmas = torch.full([6], share)
        close(cached, model.backbone.teacher_forced(clean, blocks, noisy=noisy, sigmas=sigmas, pasts=pasts))


def follow(cameras, policy, latents=None):
    """Observe 7 latents, and generate 4."""
    rollout = CausalRollout(with_cameras(), policy)
    rollout.observe(noise(1, 7, 3, 16, 24) if latents is None else latents, cameras.take(slice(7)))
    return torch.cat([rollout.step(cameras.take([start, start + 1])) for start in (7, 9)], 1)


@pytest.mark.parametrize("unit", [0.01, 100])
def test_the_poses_origin_and_unit_change_nothing(unit):
    cameras, policy = walk(11), create_policy("camera", budget=4)
    elsewhere = walk(30).c2w[:, -1:] @ cameras.c2w
    elsewhere[..., :3, 3] = unit * (elsewhere[..., :3, 3] + 500)
    close(follow(Cameras(elsewhere, cameras.intrinsics, cameras.times), policy), follow(cameras, policy), atol=1e-4)


def test_with_cameras_each_head_reads_its_own_tokens():
    class Newest(CachePolicy):
        def score(self, tokens):
            return torch.zeros(tokens.keys.shape[:2])

    class Mixed(CachePolicy):
        def score(self, tokens):
            return tokens.ages * torch.tensor([-1.0, 1.0])

    def with_head_alone(head, policy):
        """Silence the other head, so that its tokens cannot matter."""
        layers = [block.attn1.to_out[0] for block in with_cameras().backbone.blocks]
        kept = (torch.arange(64) // 32 == head).float()
        hooks = [layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * kept) for layer in layers]
        made = follow(walk(11), policy)
        for hook in hooks:
            hook.remove()
        return made

    window, mixed = create_policy("window", budget=4), Mixed(Mixed.Config(), budget=4)
    close(follow(walk(11), Newest(Newest.Config(), budget=4)), follow(walk(11), window))
    close(with_head_alone(0, mixed), with_head_alone(0, window))
    assert (with_head_alone(1, mixed) - with_head_alone(1, window)).abs().max() > 0.01


def test_a_new_caption_rewrites_the_recent_cache_and_leaves_the_past_and_the_sink():
    def held_keys(rollout):
        rollout.cache.begin(3)
        (held,) = rollout.cache.read(1)
        return {latent: held.keys[held.latents[:, 0] == latent] for latent in held.latents.unique().tolist()}

    def rollout(captions):
        own = CausalRollout(public(), create_policy("sink", budget=9, sink=3), text=A)
        blocks = [own.step(), own.step()]
        for caption in captions:
            own.change_text(caption)
        return own, torch.cat(blocks, 1)

    alone = generate(public(), 3)
    changed, past = rollout([B])
    assert past.equal(alone[:, :6]) and (changed.step() - alone[:, 6:]).abs().max() > 0.01

    before, after = held_keys(rollout([])[0]), held_keys(rollout([B])[0])
    assert all(after[latent].equal(before[latent]) == (latent < 3) for latent in range(6))
    # The same keys come of a cache that has the sink alone when the caption changes.
    expected = CausalRollout(public(), create_policy("sink", budget=9, sink=3), text=A)
    expected.replay(past[:, :3])
    expected.change_text(B)
    expected.replay(past[:, 3:])
    close(after, held_keys(expected))
    close(held_keys(rollout([B, A])[0]), before)


def test_a_caption_may_change_where_the_window_starts_inside_a_block():
    rollout, written = CausalRollout(public(), create_policy("window", budget=4), text=A), []
    past = torch.cat([rollout.step() for _ in range(3)], 1)
    commit = rollout.cache.commit
    rollout.cache.commit = lambda latents, **options: (written.append(latents), commit(latents, **options))
    rollout.change_text(B)
    rollout.change_text(A)
    close(written, [past[:, 5:6], past[:, 6:]] * 2, atol=0)
    assert rollout.cache.start == 9


@pytest.mark.parametrize("steps", [1, 2])
def test_blocks_of_one_latent_follow_one_given_latent_in_one_or_two_steps(steps):
    model = public().with_settings({"model.block": 1, "sampler.steps": steps, "sampler.first_steps": 4})
    given, fresh = noise(1, 1, *SHAPE), noise(steps, 1, 1, *SHAPE)
    rollout = CausalRollout(model, create_policy("full"), text=A)
    rollout.observe(given)

    clean, visible = torch.zeros_like(given), torch.ones(2, 2).tril().bool()
    for sigma, own in zip([1, 5 / 6], fresh):
        noisy = (1 - sigma) * clean + sigma * own
        clean = noisy - sigma * stock_pass(torch.cat([given, noisy], 1), torch.tensor([0, 1e3 * sigma]), visible)[:, 1:]
    close(rollout.step(noise=fresh), clean)

    unprompted = CausalRollout(model, create_policy("full"), text=A)
    assert [(unprompted.step(), len(unprompted.estimates))[1] for _ in range(2)] == [4, steps]


@pytest.mark.parametrize("policy", ["sink", "deep-forcing", "memflow"])
def test_a_batch_of_two_equals_two_single_runs(policy):
    singles = [generate(public(), 4, policy, text=text, seed=seed) for text, seed in ((A, 1), (B, 2))]
    close(generate(public(), 4, policy, text=torch.cat([A, B]), seed=[1, 2]), torch.cat(singles), atol=1e-4)


@pytest.mark.parametrize("policy", ["camera", "loci", "deep-forcing"])
def test_with_cameras_a_batch_of_two_equals_two_single_runs(policy):
    paths, latents = [walk(11), walk(40).take(slice(7, None, 3))], noise(2, 7, 3, 16, 24)
    singles = [follow(path, create_policy(policy, budget=4), own) for path, own in zip(paths, latents.split(1))]
    close(follow(Cameras.cat(paths, 0), create_policy(policy, budget=4), latents), torch.cat(singles))


def test_a_loaded_model_takes_another_resolution():
    generate(public(), 1)
    other = generate(public().with_settings({"model.size": (48, 32)}), 2)
    fresh = CausalModel.from_pretrained(FILE, settings={"model.size": (48, 32), "backbone.heads": 2})
    assert other.shape[-2:] == (6, 4) and other.equal(generate(fresh, 2))


@pytest.mark.parametrize("policy", ["rolling-sink", "deep-forcing"])
def test_replaying_its_blocks_continues_a_video_exactly(policy):
    whole = generate(public(), 5, policy)
    rollout = CausalRollout(public(), create_policy(policy, budget=4), text=A)
    for block in whole[:, :12].split(3, 1):
        rollout.replay(block)
    assert rollout.step().equal(whole[:, 12:])


def test_a_saved_model_loads_as_it_was(tmp_path):
    public().save_pretrained(tmp_path)
    assert generate(CausalModel.from_pretrained(tmp_path), 2).equal(generate(public(), 2))


@pytest.mark.parametrize(
    ("model", "misuse", "message"),
    [
        (public, lambda rollout: rollout.step(walk(3)), "reads no cameras"),
        (public, lambda rollout: rollout.observe(noise(1, 3, 4, 6, 6)), r"must be floats \[B, T ≥ 1, 4, 4, 6\]"),
        (public, lambda rollout: rollout.observe(noise(1, 3, *SHAPE) / 0), "NaN or infinity"),
        (public, lambda rollout: rollout.change_text(A[0]), "text must have shape"),
        (public, lambda rollout: rollout.step(noise=noise(1, 1, 3, *SHAPE)), "noise must have shape"),
        (public, lambda rollout: [rollout.step(), rollout.observe(noise(2, 3, *SHAPE))], "has 1 videos"),
        (with_cameras, lambda rollout: rollout.step(), "needs cameras"),
        (with_cameras, lambda rollout: rollout.change_text(A), "reads no caption"),
        (with_cameras, lambda rollout: rollout.observe(noise(1, 3, 3, 16, 24), walk(2)), "a camera for each latent"),
    ],
)
def test_misuse_is_named(model, misuse, message):
    with pytest.raises(MemopsError, match=message):
        misuse(CausalRollout(model(), create_policy("window")))


def test_noise_levels_must_fall():
    with pytest.raises(MemopsError, match="levels must fall"):
        FewSteps(levels=(250, 1000))
