"""`generate`, `fidelity` and `starter`, with a tiny model in Self-Forcing's layout and a tiny Wan pipeline."""

import json
import re
import weakref

import pytest
import torch
from helpers import DATA, errors, mind, numbered, sets
from PIL import Image

from backbones import wan_pipeline, wan_vae  # noqa: F401  (so that the VAE never gets a patched loader)
from benchmarks.commands.fidelity import read_captions
from benchmarks.commands.starter import CAUSAL
from benchmarks.datasets import video
from benchmarks.speed.workloads import walk
from benchmarks.training import causal
from memops import CachePolicy, Cameras, CausalModel, CausalRollout, MemopsError, create_policy, harness, seeds
from memops.files import hub

SIZE = {"model.size": (16, 32), "sampler.steps": 2}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The reference's layers, made anew for the `pipeline`: 16 channels, a width of 24 and text of 32."""
    weights = torch.load(DATA / "causal-wan/self_forcing_dmd.pt", weights_only=True)["generator_ema"]
    sizes = {28: 24, 6 * 28: 6 * 24, 12: 32, 4: 16}
    shapes = {name: [sizes.get(size, size) for size in weight.shape] for name, weight in weights.items()}
    shapes |= {"model.head.head.weight": [64, 24], "model.head.head.bias": [64]}
    made = {name: 0.3 * torch.randn(shape, generator=seeds.generator(name)) for name, shape in shapes.items()}
    path = tmp_path_factory.mktemp("public") / "self_forcing_dmd.pt"
    torch.save({"generator_ema": made}, path)
    return path


@pytest.fixture(scope="module")
def model(checkpoint, pipeline):
    return CausalModel.from_pretrained(checkpoint, base=pipeline, settings=SIZE | {"backbone.text_tokens": 8})


@pytest.fixture
def steps(monkeypatch):
    """The first latent of each block that is denoised. Ctrl-C comes once there are `stop_after` of them."""
    started, step = [], CausalRollout.step

    def counted(rollout, *arguments, **options):
        if len(started) == getattr(counted, "stop_after", None):
            raise KeyboardInterrupt
        started.append(rollout.cache.start)
        return step(rollout, *arguments, **options)

    counted.started = started
    monkeypatch.setattr(CausalRollout, "step", counted)
    return counted


def expected_frames(model, latents, count):
    return torch.stack(list(model.codec.decode(torch.cat(latents, 1)[0]))[:count])


def assert_shows(path, frames):
    written = torch.stack(list(video.read(path)))
    assert written.shape == frames.shape and (written.int() - frames.int()).abs().max() <= 3


def test_the_command_writes_exactly_the_frames_asked_for_and_frees_the_text_encoder(
    checkpoint, pipeline, tmp_path, monkeypatch, capsys
):
    encoders, load_part, step = [], wan_pipeline.load_part, CausalRollout.step

    def load(*arguments):
        encoders.append(weakref.ref(part := load_part(*arguments)))
        return part

    def step_without_encoder(rollout, cameras):
        assert [encoder() for encoder in encoders] == [None]
        return step(rollout, cameras)

    monkeypatch.setattr(wan_pipeline, "load_part", load)
    monkeypatch.setattr(CausalRollout, "step", step_without_encoder)
    words = ["--checkpoint", checkpoint, "--base", pipeline, *sets(model__size="16,16", sampler__steps=1)]
    words += ["--caption", "A cat.", "--caption-at", "5s", "A dog.", "--policy", "sink:budget=4"]
    assert mind("generate", *words, "--frames", 161, "--out", tmp_path / "a.mp4") == 0
    info, printed = video.probe(tmp_path / "a.mp4"), capsys.readouterr()
    assert (info.frames, info.size, info.fps) == (161, (16, 16), 16) and "161 frames" in printed.out
    assert "14/14" in printed.err and [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


def test_a_caption_changes_at_the_first_block_that_begins_at_its_time(model, tmp_path):
    first, second = (text[None] for text in model.backbone.encode_text(["a cat", "a dog"]))
    rollout = CausalRollout(model, create_policy("window", budget=18), text=first, seed=3)
    latents = [rollout.step(), rollout.step()]
    rollout.change_text(second)
    latents.append(rollout.step())
    made = harness.generate(model, caption="a cat", caption_at={10: "a dog"}, frames=30, seed=3, out=tmp_path)
    assert_shows(made.video, expected_frames(model, latents, 30))

    alone = harness.generate(model, caption="a cat", frames=30, seed=3, out=tmp_path / "alone.mp4").frames()
    assert alone[:21].equal(made.frames()[:21]) and not alone[21].equal(made.frames()[21])


@pytest.mark.parametrize("block", [1, 3])
def test_a_video_starts_from_an_image_of_any_shape(model, block, tmp_path):
    middle = next(numbered(1, (16, 32)))
    wide = torch.cat([torch.zeros(16, 4, 3).byte(), middle, torch.zeros(16, 4, 3).byte()], 1)
    Image.fromarray(wide.numpy()).save(tmp_path / "wide.png")
    model = model.with_settings({"model.block": block})
    rollout = CausalRollout(model, create_policy("window"), text=model.backbone.encode_text(["a"])[0][None])
    latents = [torch.stack(list(model.codec.encode([middle])))[None]]
    rollout.observe(latents[0])
    latents += [rollout.step(), rollout.step()]
    made = harness.generate(model, image=tmp_path / "wide.png", caption="a", frames=8, out=tmp_path)
    assert_shows(made.video, expected_frames(model, latents, 8))


def test_a_stopped_video_goes_on_to_the_same_bytes_without_denoising_again(model, steps, tmp_path):
    options = {"caption": "a", "caption_at": [(21, "b")], "policy": "deep-forcing:budget=5", "frames": 57}
    whole = harness.generate(model, out=tmp_path / "whole.mp4", **options).video.read_bytes()
    steps.stop_after = 5 + 4
    with pytest.raises(KeyboardInterrupt):
        harness.generate(model, out=tmp_path / "a.mp4", **options)
    assert not (tmp_path / "a.mp4").exists()

    next(tmp_path.rglob("3.safetensors")).write_bytes(b"damaged")
    steps.stop_after = None
    assert harness.generate(model, out=tmp_path / "a.mp4", **options).video.read_bytes() == whole
    assert steps.started[9:] == [3, 12] and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("change", [{"caption": "b"}, {"seed": 1}, {"policy": "sink"}, {"set": "sampler.shift=2"}])
def test_another_request_never_takes_a_stopped_videos_blocks(model, steps, change, tmp_path):
    steps.stop_after = 1
    with pytest.raises(KeyboardInterrupt):
        harness.generate(model, caption="a", frames=10, out=tmp_path)
    steps.stop_after = None
    harness.generate(model, **{"caption": "a", "frames": 10, "out": tmp_path} | change)
    assert steps.started == [0, 0, 3]


def test_frames_are_written_while_later_blocks_are_still_to_come(model, steps, monkeypatch, tmp_path):
    blocks_made, write = [], video.write
    monkeypatch.setattr(
        video,
        "write",
        lambda path, frames, fps: write(path, (blocks_made.append(len(steps.started)) or f for f in frames), fps),
    )
    harness.generate(model, caption="a", frames=22, out=tmp_path)
    assert blocks_made == [1] * 9 + [2] * 12 + [3]


def test_a_cache_that_cannot_fit_is_refused_before_the_first_block(model, steps, monkeypatch, tmp_path):
    a_latent = 2 * 2 * 24 * 30 * 52 * 4  # keys and values, layers, width, tokens and bytes
    monkeypatch.setattr("benchmarks.commands.causal_setup.free_bytes", lambda: 10.5 * a_latent)
    monkeypatch.setattr("benchmarks.commands.causal_setup.DECODER_VALUES", 0)
    message = re.escape(f"full needs {243 * a_latent / 1e9:.3g} GB") + ".+ The policy window:budget=7 fits"
    with pytest.raises(MemopsError, match=message):
        harness.generate(model, caption="a", policy="full", frames=961, set="model.size=480,832", out=tmp_path)
    assert steps.started == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"caption": None}, "Add --caption"),
        ({"policy": "camera"}, "camera cannot run: it needs cameras"),
        ({"policy": "sinc"}, "unknown policy 'sinc'"),
        ({"keys": "w"}, "--keys is not for a causal model"),
        ({"frames": 0}, "frames must be a whole number from 1"),
        ({"caption_at": {"soon": "b"}}, "a frame such as 80, or seconds"),
        ({"caption_at": {"9s": "b"}}, "would never be read"),
        ({"caption_at": {10: "b", 21: "c"}}, "same block as another"),
        ({"set": "model.size=20,32"}, "divisible by 16"),
        ({"base": "another"}, "base and codec cannot change"),
        ({"lora": "lora.pt"}, "merged as a model loads"),
    ],
)
def test_a_bad_request_is_named(model, options, message, tmp_path):
    with pytest.raises(MemopsError, match=message):
        harness.generate(model, **{"caption": "a", "out": tmp_path} | options)


def test_a_world_model_takes_no_policy(tmp_path, capsys):
    words = ["--checkpoint", DATA / "gim-world/checkpoint", "--policy", "sink", "--out", tmp_path]
    assert mind("generate", *words) == 2 and "--policy is only for a causal model" in errors(capsys)[0]


def test_a_model_with_cameras_follows_a_path(tmp_path):
    with seeds.seeded("cameras"):
        model = CausalModel(CAUSAL)
    model.save_pretrained(tmp_path / "model")
    image = next(numbered(1, (48, 64)))
    made = harness.generate(tmp_path / "model", image=image, keys="w*2,left*3", policy="camera", out=tmp_path)

    rollout = CausalRollout(model, create_policy("camera", budget=4))
    latents = [torch.stack(list(model.codec.encode([image])))[None]]
    rollout.observe(latents[0], made.cameras.take([0]))
    latents += [rollout.step(made.cameras.take(block)) for block in ([1, 2], [3, 4], [5])]
    assert_shows(made.video, expected_frames(model, latents, 6))


def test_fidelity_compares_each_block_after_the_same_history_and_goes_on(
    checkpoint, pipeline, model, steps, tmp_path, capsys
):
    (tmp_path / "captions.txt").write_text("a cat\n\na dog\n")
    words = ["--checkpoint", checkpoint, "--base", pipeline, "--captions", tmp_path / "captions.txt", "--frames", 33]
    words += [*sets(model__size="16,32", sampler__steps=2, model__budget=3, backbone__text_tokens=8), "--out", tmp_path]
    assert mind("fidelity", *words, "--policy", "window,window:budget=6,camera,full") == 0
    stored, printed = json.loads((tmp_path / "fidelity.json").read_text()), capsys.readouterr().out
    assert "not memory of a place" in printed and "camera was skipped: it needs cameras" in printed
    assert "window:budget=6" in (tmp_path / "fidelity.md").read_text() and stored["first_block"] == 2

    options = {"text": model.backbone.encode_text(["a dog"])[0][None], "clip": "a dog"}
    full, window = (CausalRollout(model, create_policy(name, budget=3), **options) for name in ("full", "window"))
    truth = [full.step() for _ in range(3)]
    window.observe(torch.cat(truth[:2], 1))
    error = float((window.step() - truth[2]).square().mean() / torch.cat(truth).var())
    rows = {name: own[1] for name, own in stored["rows"].items()}
    assert rows["window"]["errors"] == pytest.approx([0, 0, error], rel=1e-3, abs=1e-9) and error > 1e-6
    assert max(rows["window:budget=6"]["errors"]) < 1e-9 < error < min(rows["full, with other noise"]["errors"])
    a_latent = model.latent_bytes(torch.float32)
    assert (rows["window"]["device_bytes"], rows["full"]["device_bytes"]) == (6 * a_latent, 9 * a_latent)

    steps.started.clear()
    assert mind("fidelity", *words, "--policy", "window") == 0 and steps.started == []


def test_fidelity_takes_every_policy_or_a_class_and_refuses_a_video_within_the_budget(model, tmp_path):
    class Oldest(CachePolicy):
        def choose(self, past):
            return past.latents[: self.budget]

    result = harness.fidelity(model, ["a"], policy=["all", Oldest, create_policy("window")], frames=46, out=tmp_path)
    assert {"oldest", "window:budget=9", "memflow", "deep-forcing"} < result.rows.keys() and {
        "camera",
        "loci",
    } < result.skipped.keys()
    assert all(result.differences(row)[0] > 0 for row in result.rows if row != "full")
    with pytest.raises(MemopsError, match="no policy would differ from full"):
        harness.fidelity(model, ["a"], frames=45, out=tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_captions_are_read_as_editors_save_them(encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes("# 1, a café\r\n \r\n猫\r".encode(encoding))
    assert read_captions(tmp_path / "a.txt") == ["# 1, a café", "猫"]


def test_captions_in_another_encoding_are_never_misread(tmp_path):
    (tmp_path / "a.txt").write_bytes("a café by the sea".encode("cp1252"))
    with pytest.raises(MemopsError, match="is not UTF-8"):
        read_captions(tmp_path / "a.txt")


def test_training_draws_only_the_past_and_is_blind_to_cameras():
    def pasts(path, mixture, step):
        fields = (path.c2w[0].view(8, 2, 4, 4), path.intrinsics[0].reshape(8, 2, 4), torch.arange(16).view(8, 2))
        return causal.draw_pasts(Cameras(*fields), 24, mixture, causal.Draws(seeds.generator(step)))

    for step in range(12):
        blind, rules = (pasts(walk(16), mixture, step) for mixture in ("blind", "rules"))
        assert blind.latents.equal(pasts(walk(16, 1), "blind", step).latents)
        for own in (blind, rules):
            is_past = (own.latents < 2 * torch.arange(8)[:, None]) & (own.times < 0)
            assert own.visible.any() and not (own.visible.any(-1) & ~is_past).any()


def test_the_starter_is_trained_again_by_a_command(tmp_path):
    assert mind("starter", "causal", "--set", "steps=2", "--set", "clips=1", "--out", tmp_path) == 0
    with seeds.seeded(0, "backbone"):
        untrained = CausalModel(CAUSAL)
    trained = CausalModel.from_pretrained(tmp_path)
    assert trained.config == untrained.config
    assert not any(weight.equal(untrained.state_dict()[name]) for name, weight in trained.state_dict().items())


def test_the_starter_is_small_has_that_recipes_sizes_and_remembers_a_room():
    starter = CausalModel.from_pretrained("starter:causal")
    assert sum(path.stat().st_size for path in hub.locate("starter:causal").iterdir()) < 10**7
    assert starter.config == CausalModel(CAUSAL).config

    clips = harness.load_clips("room", settings={"world.seed": 7, "world.test_clips": 4})
    pixels = torch.stack([torch.stack(list(clip.pixels())) for clip in clips])
    context = torch.stack([torch.stack(list(starter.codec.encode(own[:40]))) for own in pixels])
    cameras = Cameras.cat([clip.cameras for clip in clips], 0)

    def psnr(policy):
        rollout = CausalRollout(starter, create_policy(policy, budget=4))
        rollout.observe(context, cameras.take(slice(40)))
        latents = torch.cat([rollout.step(cameras.take([start, start + 1])) for start in range(40, 64, 2)], 1)
        made = torch.stack(list(starter.codec.decode(latents.flatten(0, 1))))
        error = made / 255 - pixels[:, 40:].flatten(0, 1) / 255
        return -10 * error.square().mean((1, 2, 3)).log10().mean()

    assert psnr("full") > max(20, psnr("window") + 4)
