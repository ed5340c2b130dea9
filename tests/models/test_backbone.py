import copy
import inspect
import sys
import types

import attrs
import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from helpers import random_frames, small_model, walk

from backbones import wan as wan_module
from backbones.wan import Wan
from backbones.wan_conditions import WanConfig
from backbones.wan_vae import WanVae, WanVaeConfig
from benchmarks.planning.presets import PRESETS
from benchmarks.planning.resolver import choose, resolve
from benchmarks.speed.workloads import Size, Workload
from memops import Cameras, Chunk, MemopsError, Rollout, Tokens, WorldModel, prune
from memops.nn import attention

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    "options",
    [
        {"cameras": "none"},
        {"cameras": "pose"},
        {"cameras": "rays", "lora_rank": 2},
        {"cameras": "rays", "ray_frequencies": (2.5,), "prediction": "clean"},
    ],
)
def test_our_forward_equals_diffusers_and_new_layers_start_at_zero(pipeline, options):
    wan = Wan.initial(WanConfig(**options), latent_shape=(16, 8, 12), base=str(pipeline)).eval()
    noisy, text, timestep = torch.randn(2, 3, 16, 8, 12), torch.randn(2, 512, 32), torch.tensor([17.5, 900.0])
    stock = WanTransformer3DModel.from_pretrained(pipeline / "transformer")
    wanted = stock(noisy.transpose(1, 2), timestep, text).sample.transpose(1, 2)
    for chunk in (Chunk(), Chunk(Cameras.cat([walk(3)] * 2, 0), torch.randint(3, (2, 3, 4)))):
        torch.testing.assert_close(wan.denoise(wan.prepare(None, text, chunk), noisy, timestep), wanted)


def test_cached_memory_equals_its_masked_uncached_form(monkeypatch):
    cached = small_model(memory_attention="cached", text_width=8, text_tokens=5).backbone
    joint = copy.deepcopy(cached)
    joint.config = attrs.evolve(joint.config, memory_attention="joint")
    tokens, text = Tokens.from_grid(torch.randn(1, 4, 4, 6, 64), cameras=walk(4)), torch.randn(1, 5, 8)
    chunk, noisy, t = (
        Chunk(walk(2, 1), torch.ones(1, 2, 4), start=4),
        torch.randn(1, 2, 3, 16, 24),
        torch.tensor([700.0]),
    )
    found = cached.denoise(cached.prepare(tokens, text, chunk), noisy, t)
    assert not torch.allclose(found, joint.denoise(joint.prepare(tokens, text, chunk), noisy, t), atol=1e-3)

    def masked(q, k, v, backend):
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
        if q.shape[1] == k.shape[1] == 144:
            mask[:96, 96:] = False
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask).transpose(1, 2)

    monkeypatch.setattr(wan_module, "attend", masked)
    modulation = joint._modulation  # its first row is the memory's, which takes t = 0
    joint._modulation = lambda e: modulation(torch.cat([joint._time(0 * t), e[:, 1:]], 1))
    torch.testing.assert_close(found, joint.denoise(joint.prepare(tokens, text, chunk), noisy, t), atol=1e-4, rtol=0)


def test_the_full_size_model_has_the_published_names_and_shapes_and_runs():
    settings = resolve("paper", {})
    assert (settings.model.size, settings.model.chunk, settings.model.memory_frames) == ((480, 832), 20, 20)
    train, sampler = settings.train, settings.model.sampler
    assert (train.steps, train.learning_rate, train.batch, sampler.steps) == (8000, 1e-5, 32, 50)
    memory = choose(PRESETS["paper"], "memory", "gim", {})
    with torch.device("meta"):
        model = WorldModel.initial(attrs.evolve(settings.with_memory(memory), base=None))
        stock = WanTransformer3DModel(num_attention_heads=12, attention_head_dim=128, ffn_dim=8960, num_layers=30)
    assert sum(p.numel() for p in stock.parameters()) == 1_418_996_800
    d = 1536

    def layers(weights):
        return {f"{n}.weight": s for n, s in weights.items()} | {f"{n}.bias": s[:1] for n, s in weights.items()}

    new = {f"blocks.{i}.camera_proj": (d, 12) for i in range(30)}
    new |= {"action_embedding.proj.0": (d,), "action_embedding.proj.1": (d, d), "action_embedding.proj.3": (d, d)}
    wanted = {k: v.shape for k, v in stock.state_dict().items()} | layers(new)
    wanted["action_embedding.atom_embedding.weight"] = (8, d)
    assert {k: v.shape for k, v in model.backbone.state_dict().items()} == wanted
    block = {"norm_sa": (d,), "norm_ffn": (d,), "compact_proj": (d, 4 * d), "expand_proj": (4 * d, d)}
    block |= {f"{x}_proj": (d, d) for x in "qkvo"} | {"ffn.0": (4 * d, d), "ffn.2": (d, 4 * d)}
    wanted = layers({f"blocks.{i}.{n}": s for i in (0, 1) for n, s in block.items()} | {"camera_embed": (d, 12)})
    wanted |= {f"blocks.{i}.norm_{x}.weight": (d,) for i in (0, 1) for x in "qk"} | {"memory_queries": (31200, d)}
    assert {k: v.shape for k, v in model.memory.state_dict().items()} == wanted

    work = Workload(Size(), "meta")
    assert work.encoder().shape == (1, 31200, d) and work.step()().shape == (1, 20, 16, 60, 104)


def test_text_embeddings_equal_those_of_wans_pipeline(pipeline):
    wan = Wan.initial(WanConfig(), latent_shape=(16, 8, 12), base=str(pipeline))
    (found,) = wan.encode_text(["A  red &amp; room."])
    wanted = WanPipeline.from_pretrained(pipeline).encode_prompt("A  red &amp; room.", max_sequence_length=512)[0]
    torch.testing.assert_close(found, wanted[0])


@pytest.fixture
def codec(pipeline):
    return WanVae(WanVaeConfig(), size=(16, 32), base=str(pipeline))


def test_latents_are_normalised_once(codec, pipeline):
    vae = AutoencoderKLWan.from_pretrained(pipeline / "vae")
    mean, std = (torch.tensor(x).view(-1, 1, 1) for x in (vae.config.latents_mean, vae.config.latents_std))
    torch.testing.assert_close(codec.normalise(mean + std), torch.ones(16, 1, 1))
    torch.testing.assert_close(codec.denormalise(torch.ones(16, 1, 1)), mean + std)
    frames = torch.randint(256, (11, 16, 32, 3), dtype=torch.uint8)
    raw = vae.encode(frames[:9].permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mean[0].transpose(0, 1)
    torch.testing.assert_close(torch.stack(list(codec.encode(frames))), (raw - mean) / std)


def test_interleaved_streams_equal_one_shot_decoding(codec, pipeline):
    vae, clips = AutoencoderKLWan.from_pretrained(pipeline / "vae"), torch.randn(2, 21, 16, 2, 4)
    streams = [codec.decode(latent for chunk in clip.split(3) for latent in chunk) for clip in clips]
    for clip, frames in zip(clips, zip(*zip(*streams))):
        wanted = vae.decode(codec.denormalise(clip).transpose(0, 1)[None]).sample[0].permute(1, 2, 3, 0)
        assert len(frames) == 81 and (torch.stack(frames) - (wanted + 1) * 127.5).abs().max() <= 0.51


@pytest.mark.parametrize(("memory", "config"), [("gim", {"keep": 1100}), ("framepack", {})])
def test_a_rollout_passes_1024_latents(memory, config):
    model = small_model(memory, config, layers=1, patch=8)
    rollout = Rollout(model)
    rollout.observe(random_frames(1084))
    frames = [rollout.step(walk(2)) for _ in range(2)]
    assert rollout.state.indices().max() == 1087 and frames[-1].latents.isfinite().all()


def test_a_size_that_wan_cannot_take_names_the_nearest_and_an_odd_grid_works():
    with pytest.raises(MemopsError, match="1072 or 1088"):
        WanVae(WanVaeConfig(), size=(1080, 1920))
    work = Workload(Size(width=16, layers=1, frames=1, pixels=(720, 32), keep=2, text_width=4))
    assert work.encoder().shape == (1, 45 * 2, 16)


def test_bfloat16_leaves_timesteps_and_cameras_alone():
    wan, cameras = small_model().backbone, walk(60)
    features, kept = wan.cameras(cameras, cameras.take([0])), prune(cameras, 9)
    projected = wan.ray_embedding(features)
    with torch.autocast("cpu", torch.bfloat16):
        assert not torch.equal(*wan._time(torch.tensor([988.49, 987.17])))
        assert torch.equal(wan.cameras(cameras, cameras.take([0])), features)
        assert torch.equal(wan.ray_embedding(features), projected) and torch.equal(prune(cameras, 9), kept)
    assert not torch.equal(*wan.bfloat16()._time(torch.tensor([988.49, 987.17])))


@pytest.fixture
def xformers(monkeypatch):
    def install(kernel):
        monkeypatch.setitem(sys.modules, "xformers", types.ModuleType("xformers"))
        monkeypatch.setitem(
            sys.modules, "xformers.ops", kernel and types.SimpleNamespace(memory_efficient_attention=kernel)
        )
        attention.choose_kernel.cache_clear()

    yield install
    attention.choose_kernel.cache_clear()


def one_chunk(encoder, backbone):
    rollout = Rollout(small_model("gim", {"attention": encoder}, attention=backbone, text_width=8, text_tokens=5))
    rollout.observe(random_frames(7))
    return rollout.step(walk(2)).latents


def test_wan_and_the_encoder_call_xformers_in_its_documented_layout(xformers):
    keys = set()

    def kernel(q, k, v):
        """[B, M, H, K], with a last stride of 1."""
        assert q.ndim == 4 and k.shape == v.shape and q.shape[2:] == k.shape[2:] and q.dtype == k.dtype == v.dtype
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        keys.add(k.shape[1:3])
        weights = torch.einsum("bmhk,bnhk->bhmn", q, k).mul(q.shape[-1] ** -0.5).softmax(-1)
        return torch.einsum("bhmn,bnhk->bmhk", weights, v)

    xformers(kernel)
    torch.testing.assert_close(one_chunk("xformers", "xformers"), one_chunk("sdpa", "sdpa"), atol=1e-4, rtol=0)
    assert {((4 + 7) * 6, 2), (144, 2), (5, 2)} <= keys  # the encoder's cells, Wan's tokens, and its text


@pytest.mark.parametrize("kernel", [None, lambda *_: 1 / 0], ids=["absent", "without kernels"])
def test_without_xformers_auto_uses_sdpa_and_asking_for_it_is_an_error(xformers, kernel):
    xformers(kernel)
    assert torch.equal(one_chunk("auto", "auto"), one_chunk("sdpa", "sdpa"))
    with pytest.raises(MemopsError, match=r"pip install .memops\[xformers\]"):
        one_chunk("sdpa", "xformers")


def test_the_xformers_extra_has_the_real_attention_and_a_cpu_falls_back_after_one_try(monkeypatch):
    pytest.importorskip("xformers")
    from xformers.ops import memory_efficient_attention

    assert list(inspect.signature(memory_efficient_attention).parameters)[:3] == ["query", "key", "value"]
    tries, why_not = [], attention._why_not_xformers
    monkeypatch.setattr(attention, "_why_not_by_default", lambda *_: None)  # as on a GPU that it has no kernel for
    monkeypatch.setattr(attention, "_why_not_xformers", lambda *inputs: tries.append(why_not(*inputs)) or tries[-1])
    attention.choose_kernel.cache_clear()
    q, k, v = torch.randn(3, 1, 5, 2, 32)
    for _ in range(2):
        assert torch.equal(attention.attend(q, k, v), attention.attend(q, k, v, "sdpa"))
    attention.choose_kernel.cache_clear()
    assert len(tries) == 1 and "No operator found" in tries[0]


def test_a_type_or_a_backward_pass_that_xformers_lacks_goes_to_torch(xformers, monkeypatch):
    def kernel(q, k, v):
        if q.dtype != torch.bfloat16:
            raise NotImplementedError
        return v.detach()

    xformers(kernel)
    monkeypatch.setattr(attention, "_why_not_by_default", lambda *_: None)
    kinds = [(torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True)]
    chosen = [attention.choose_kernel("auto", torch.device("cpu"), dtype, 32, backward) for dtype, backward in kinds]
    assert chosen == ["xformers", "sdpa", "sdpa"]


def test_the_speed_command_runs_at_a_small_size_and_catches_a_wrong_result(capsys, monkeypatch):
    from benchmarks.speed import __main__ as speed
    from benchmarks.speed import baseline

    assert speed.main(["--small", "--no-compile"]) == 0
    printed = capsys.readouterr().out
    assert "every result agrees" in printed and printed.count("| stock diffusers |") == 6

    velocity, comparisons = baseline.velocity, speed._comparisons
    monkeypatch.setattr(baseline, "velocity", lambda *inputs: 1.2 * velocity(*inputs))
    monkeypatch.setattr(speed, "_comparisons", lambda *options: comparisons(*options)[:1])
    assert speed.main(["--small", "--no-compile"]) == 1 and "2e-01 WRONG" in capsys.readouterr().out
