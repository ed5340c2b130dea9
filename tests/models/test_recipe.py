"""The settings that the small presets choose: how the backbone sees cameras, and how memories start."""

import math

import attrs
import pytest
import torch
from helpers import random_frames, turning, walk
from test_training import SHAPE, tiny_model

from backbones import wan_positions
from memops import Cameras, Chunk, Frames, Rollout, Tokens, create_operator, prune
from memops.geometry import project
from memops.nn.layers import CameraLinear, DistanceEmbedding, GeneratedEmbedding
from memops.nn.patch_embed import PatchEmbed
from memops.operators import gim
from memops.operators.framepack import schedule

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def test_camera_layers_see_waves_of_direction_and_bearing_and_nothing_of_a_missing_camera():
    layer = CameraLinear(36, frequencies=(2.0, 5.0))
    layer.load_state_dict({"weight": torch.eye(36), "bias": torch.zeros(36)})
    features = torch.arange(12.0) / 10
    angles = torch.tensor([0.3, 0.4, 0.5, 0.9, 1.0, 1.1])
    angles = torch.cat([2 * angles, 5 * angles])
    torch.testing.assert_close(layer(features), torch.cat([features, angles.sin(), angles.cos()]))
    assert not layer(torch.zeros(12)).any()


def test_a_clean_prediction_ignores_pure_noise_and_is_what_the_sampler_returns():
    model = tiny_model(prediction="clean", steps=3)
    wan, noise = model.backbone, torch.randn(2, 1, 2, *SHAPE)
    prepared = wan.prepare(None, None, Chunk(walk(2)))
    first, second = (z - wan.denoise(prepared, z, torch.tensor([1000.0])) for z in noise)
    torch.testing.assert_close(first, second)
    first, second = (z - 0.5 * wan.denoise(prepared, z, torch.tensor([500.0])) for z in noise)
    assert not torch.allclose(first, second, atol=1e-2)

    wan.proj_out.weight.zero_()
    wan.proj_out.bias.fill_(0.7)
    rollout = Rollout(model)
    rollout.observe(random_frames(3))
    torch.testing.assert_close(rollout.step(walk(2)).latents, torch.full((1, 2, *SHAPE), 0.7))


def logits(positions, q, k):
    return torch.einsum("bnhc,bmhc->bhnm", positions.queries(q), positions.keys(k))


def test_with_bearings_attention_depends_on_their_differences():
    places, bearings = torch.rand(1, 5, 3), torch.rand(1, 5, 3)
    q, k = torch.randn(2, 1, 5, 2, 32)
    found, moved, other = (
        logits(wan_positions.by_bearing(places, each, 32, q.device), q, k)
        for each in (bearings, bearings + 0.3, bearings.flip(1))
    )
    torch.testing.assert_close(found, moved, atol=1e-4, rtol=0)
    assert not torch.allclose(found, other, atol=0.1)


def test_propes_matrices_project_points_as_their_cameras_do():
    cameras = Cameras.from_c2w(walk(3).c2w, (0.6, 0.8, 0.45, 0.55))
    origin = cameras.take([1])
    in_front = cameras.positions + 3 * cameras.rotations[..., 2] + 0.4  # [1, 3, 3], a point a camera
    relative = (in_front - origin.positions) @ origin.rotations[:, 0]
    points = torch.cat([relative, torch.full((1, 3, 1), wan_positions._PROPE_METRES)], -1)
    image = (wan_positions.projections(cameras, origin) @ points[..., None])[..., 0]
    torch.testing.assert_close(
        image[..., :2] / image[..., 2:3] + 0.5, project(cameras, in_front[:, :, None])[0][:, :, 0]
    )


def test_with_prope_attention_does_not_depend_on_the_frame_of_reference():
    cameras, places = walk(5), torch.rand(1, 5, 3)
    q, k, v = torch.randn(3, 1, 5, 2, 32)

    def attended(cameras, origin):
        positions = wan_positions.by_projection(places, wan_positions.projections(cameras, origin), 32, q.device)
        weights = logits(positions, q, k).div(32).softmax(-1)
        return positions.outputs(torch.einsum("bhnm,bmhc->bnhc", weights, positions.values(v)))

    found = attended(cameras, cameras.take([0]))
    torch.testing.assert_close(found, attended(cameras, walk(9, 1).take([8])), atol=1e-3, rtol=0)
    assert not torch.allclose(found, attended(walk(5, 1), cameras.take([0])), atol=1e-2)


@pytest.mark.parametrize("memory_attention", ["joint", "cached"])
@pytest.mark.parametrize("camera_attention", ["bearing", "prope"])
def test_cameras_reach_the_output_through_attention_alone(camera_attention, memory_attention):
    wan = tiny_model(camera_attention=camera_attention, memory_attention=memory_attention).backbone
    for layer in wan.modules():
        if isinstance(layer, CameraLinear):
            layer.weight.zero_()
    values, noisy = torch.randn(1, 4, 4, 6, 32), torch.randn(1, 2, *SHAPE)

    def output(cameras):
        prepared = wan.prepare(Tokens.from_grid(values, cameras=cameras), None, Chunk(walk(2), start=4))
        return wan.denoise(prepared, noisy, torch.tensor([700.0]))

    assert not torch.allclose(output(walk(4, 1)), output(walk(4, 2)), atol=1e-4)
    assert output(None).isfinite().all()


@pytest.mark.parametrize("camera_attention", ["bearing", "prope"])
def test_a_backbone_without_cameras_has_none_in_its_attention(camera_attention):
    wan, noisy = tiny_model(cameras="none", camera_attention=camera_attention).backbone, torch.randn(1, 2, *SHAPE)
    first, second = (wan.prepare(None, None, Chunk(walk(2, seed))) for seed in (0, 1))
    assert torch.equal(wan.denoise(first, noisy, torch.ones(1)), wan.denoise(second, noisy, torch.ones(1)))


def test_autocast_leaves_the_timestep_and_action_embeddings_alone():
    wan = tiny_model().backbone

    def modulation():
        return wan._modulation(wan._time(torch.tensor([988.5])) + wan.action_embedding(torch.ones(1, 2, 4)))

    wanted = modulation()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(modulation(), wanted)


def test_a_float32_gim_runs_only_its_attention_in_half_precision(monkeypatch):
    model, frames, kernel_types = tiny_model("gim", {"float32": True}), random_frames(9), set()
    wanted = model.recall(frames, walk(2), torch.Generator()).values
    layer_types, attend = set(), gim.attend
    monkeypatch.setattr(gim, "attend", lambda q, k, v, backend: (kernel_types.add(v.dtype), attend(q, k, v))[1])
    for layer in model.memory.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, inputs, output: layer_types.add(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        found = model.recall(frames, walk(2), torch.Generator()).values
    assert (kernel_types, layer_types) == ({torch.bfloat16}, {torch.float32})
    torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0)


def retrieved(c2w, observed, **config):
    """The frame that context-as-memory adds to the newest, for a target at the origin."""
    memory = create_operator("context-as-memory", width=8, latent_shape=SHAPE, budget=48, **config)
    history = Frames(torch.zeros(1, len(c2w), *SHAPE), Cameras.from_c2w(c2w), observed=torch.tensor([observed]))
    tokens = memory.read(history, turning([0]), PatchEmbed(8, SHAPE, patch=4), torch.Generator().manual_seed(0))
    return tokens.source.min().item()


def test_with_distrust_retrieval_prefers_an_observed_frame_but_not_one_that_sees_nothing():
    c2w = turning([10, 0, 180]).c2w[0]
    assert retrieved(c2w, [True, False, False], distrust=0.0, nearness=0.0) == 1
    assert retrieved(c2w, [True, False, False]) == 0
    assert retrieved(turning([120, 0, 180]).c2w[0], [True, False, False]) == 1


def test_with_nearness_retrieval_prefers_a_close_camera_to_one_that_covers_all_from_afar():
    c2w = turning([10, 0, 180]).c2w[0].clone()
    c2w[1, 2, 3] = -6
    assert retrieved(c2w, [True] * 3, nearness=0.0) == 1
    assert retrieved(c2w, [True] * 3) == 0


def test_a_frames_distance_is_embedded_at_each_scale():
    layer = DistanceEmbedding(2, scales=(1.0, 10.0))
    layer.weight.copy_(torch.eye(2))
    c2w = turning([0, 90]).c2w[0].clone()
    c2w[:, :3, 3] = torch.tensor([[4.0, 1, 5], [1, 1, 1]])
    cameras = Cameras.from_c2w(c2w)
    expected = torch.tensor([[math.exp(-5), math.exp(-0.5)], [1, 1]])
    torch.testing.assert_close(layer(cameras, cameras.take([1]))[0, :, 0, 0], expected)


def test_gims_tokens_depend_on_its_distance_embedding():
    memory = create_operator("gim", width=32, latent_shape=(3, 16, 24), budget=96, distance_scales=(1.0,))
    embed = PatchEmbed(32, (3, 16, 24), 4)
    state = memory.write(None, random_frames(8), embed)
    before = memory.read(state, walk(2), embed, torch.Generator()).values
    memory.distance_embed.weight.zero_()
    assert not torch.equal(memory.read(state, walk(2), embed, torch.Generator()).values, before)


def test_only_a_generated_frame_gets_the_generated_embedding():
    layer = GeneratedEmbedding(4)
    assert not layer(torch.tensor([[False]])).any(), "untrained, it must not disturb a rollout"
    layer.weight.normal_()
    added = layer(torch.tensor([[True, False]]))[0, :, 0, 0]
    assert torch.equal(added, torch.stack([torch.zeros(4), layer.weight]))


@pytest.mark.parametrize("name", ["gim", "ssm", "ttt"])
@pytest.mark.parametrize("embed_generated", [False, True])
def test_a_learned_memory_tells_generated_frames_from_observed_ones_only_if_asked(name, embed_generated):
    memory = create_operator(name, width=32, latent_shape=(3, 16, 24), budget=96, embed_generated=embed_generated)
    if embed_generated:
        memory.generated_embed.weight.normal_()
    embed, observed = PatchEmbed(32, (3, 16, 24), 4), random_frames(8)
    generated = attrs.evolve(observed, observed=torch.arange(8)[None] < 3)
    first, second = (
        memory.read(memory.write(None, frames, embed), walk(2), embed, torch.Generator()).values
        for frames in (observed, generated)
    )
    assert torch.equal(first, second) != embed_generated


def test_unseeded_queries_hold_no_frame_until_they_attend():
    model = tiny_model("gim", {"seed_queries": False})
    for block in model.memory.blocks:
        block.expand_proj.weight.zero_()
    first, second = (model.recall(random_frames(9, seed=seed), walk(2), torch.Generator()) for seed in (0, 1))
    assert torch.equal(first.values, second.values) and (first.source == -1).all()


@pytest.mark.parametrize("seeded", [True, False])
def test_gims_sources_are_all_that_it_encoded(seeded):
    model, frames = tiny_model("gim", {"keep": 7, "seed_queries": seeded}), random_frames(30)
    latents = frames.latents.requires_grad_()
    with torch.enable_grad():
        tokens = model.recall(frames, walk(2), torch.Generator())
        tokens.values.square().sum().backward()
    encoded = latents.grad[0].flatten(1).any(1).nonzero()[:, 0]
    sources = model.memory.sources(frames, walk(2), tokens)
    assert sources.tolist() == [encoded.tolist()] == prune(frames.cameras, 7).tolist()


@pytest.mark.parametrize("levels", [1, 2, 3])
@pytest.mark.parametrize("slots", [1, 2, 4])
def test_framepack_reads_its_bounded_state_as_it_reads_the_whole_history(slots, levels):
    memory = create_operator("framepack", width=8, latent_shape=SHAPE, budget=slots * 24, levels=levels)
    embed, frames, state = PatchEmbed(8, SHAPE, patch=4), random_frames(250), None
    for start, stop in zip([0, 1, 3, 5, 40, 200], [1, 3, 5, 40, 200, 250]):
        state = memory.write(state, frames.take(slice(start, stop)), embed)
        found, wanted = (memory.read(each, walk(2), embed, None) for each in (state, frames.take(slice(stop))))
        for field in ("values", "positions", "source"):
            torch.testing.assert_close(getattr(found, field), getattr(wanted, field))
    reach = sum(count * 2**level for level, count in enumerate(schedule(slots * 24, 4, 6, levels, 999)))
    assert len(state) == max(reach, slots + 1) < 200


@pytest.mark.parametrize("count", [3, 13, 100])
def test_framepacks_sources_are_all_that_it_pooled(count):
    model, frames = tiny_model("framepack"), random_frames(count)
    latents = frames.latents.requires_grad_()
    with torch.enable_grad():
        state = model.write(None, frames)
        tokens = model.recall(state, walk(2), torch.Generator())
        tokens.values.square().sum().backward()
    pooled = latents.grad[0].flatten(1).any(1).nonzero()[:, 0]
    assert model.memory.sources(state, walk(2), tokens).tolist() == [pooled.tolist()]


def test_framepack_continues_from_a_state_that_holds_every_frame():
    model, frames = tiny_model("framepack"), random_frames(102)
    state = model.write(frames.take(slice(100)), frames.take(slice(100, None)))
    found, wanted = (model.recall(each, walk(2), torch.Generator()) for each in (state, frames))
    assert len(state) == 58 and torch.equal(found.source, wanted.source) and found.source.max() == 101


def test_framepack_takes_bfloat16_before_its_weights_exist():
    memory = create_operator("framepack", width=8, latent_shape=SHAPE, budget=96).bfloat16()
    tokens = memory.read(random_frames(20), walk(2), PatchEmbed(8, SHAPE, patch=4).bfloat16(), None)
    assert tokens.values.dtype == memory.levels[0].weight.dtype == torch.bfloat16


def test_scaled_inputs_start_framepack_at_the_same_tokens():
    plain, scaled = (tiny_model("framepack", {"scale_inputs": each}) for each in (False, True))
    first, second = (model.recall(random_frames(40), walk(2), torch.Generator()) for model in (plain, scaled))
    torch.testing.assert_close(first.values, second.values)
    torch.testing.assert_close(scaled.memory.levels[1].weight, 8 * plain.memory.levels[1].weight)
