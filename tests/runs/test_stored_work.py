"""Checkpoints, saved rollouts and run folders of earlier releases open whole, and go on.

What is in `data/*-0.1.0` and `data/*-0.2.0` was written by those versions. Never write it again.
"""

import json
import shutil

import attrs
import pytest
import torch
from helpers import DATA, errors, mind, results, rows, sets, walk
from PIL import Image
from safetensors.torch import load_file

from benchmarks.planning import spec
from benchmarks.planning.plan import make_plan
from benchmarks.planning.request import Request
from benchmarks.provenance import weights
from memops import Cameras, Chunk, Rollout, Tokens, WorldModel, harness
from memops.files import migrations
from memops.model import ModelConfig
from memops.registry import registry

CLIPS = [*sets(world__test_clips=2, world__context=12, world__future=4), "--metrics", "psnr"]
CHECKPOINTS = sorted(path.parent for path in DATA.glob("checkpoints-*/*/config.json"))
BEGUN_WITH = sets(world__train_clips=2, world__test_clips=1, world__context=6, world__future=2)
BEGUN_WITH += sets(backbone__width=12, backbone__heads=1, backbone__layers=1, backbone__ffn_width=16)
BEGUN_WITH += ["--steps", 2, "--metrics", "psnr"]


def psnr(out):
    return {name: row["metrics"]["psnr"] for name, row in rows(out).items()}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: f"{folder.parent.name} {folder.name}")
def test_a_checkpoint_scores_what_its_own_release_gave_it(folder, cache, tmp_path):
    assert mind("--checkpoint", folder, *CLIPS, "--cache", cache, "--out", tmp_path) == 0
    released = json.loads((folder.parent / "scores.json").read_text())[folder.name]
    assert psnr(tmp_path)[folder.name] == pytest.approx(released, abs=0.002)


@pytest.mark.parametrize("preset", ["cpu", "cpu-long", "gpu", "paper"])
def test_a_checkpoints_model_takes_no_setting_from_a_preset_or_a_data_set(preset, exported):
    folder = DATA / "checkpoints-0.1.0/gim"
    plan = make_plan(Request(checkpoint=folder, preset=preset, data=exported))
    planned = attrs.evolve(plan.spec.with_memory(plan.rows[0].memory), preset=None, perspective=None)
    assert planned == attrs.evolve(WorldModel.from_pretrained(folder).config, perspective=None)


def test_check_and_generate_take_a_checkpoint_of_the_first_release(tmp_path):
    folder = DATA / "checkpoints-0.1.0/gim"
    Image.new("RGB", (64, 48), "red").save(tmp_path / "start.png")
    assert mind("check", "--checkpoint", folder, *CLIPS, "--out", tmp_path / "check") == 0
    made = harness.generate(folder, image=tmp_path / "start.png", keys="w*4", out=tmp_path / "a.mp4")
    assert len(made.frames()) == 5


@pytest.mark.parametrize("name", ["gim", "ssm", "survey"])
def test_a_format_2_rollout_continues_as_it_did(name):
    folder = DATA / "checkpoints-0.2.0"
    rollout = Rollout.restore(WorldModel.from_pretrained(folder / name), folder / name / "rollout.safetensors")
    expected = load_file(folder / "expected.safetensors")
    found = rollout.step(Cameras.from_c2w(expected["c2w"])).latents
    torch.testing.assert_close(found, expected[name], atol=1e-4, rtol=1e-4)


def test_a_released_model_reads_no_cameras_from_a_plugins_summary_and_frames_as_in_its_training():
    """That release's `Tokens.cat` dropped every camera if one part had none."""
    model = WorldModel.from_pretrained(DATA / "checkpoints-0.2.0/context-as-memory")
    wan, noisy = model.backbone, torch.randn(1, 2, *model.codec.latent_shape)
    summary = Tokens(torch.randn(1, 5, wan.width), torch.zeros(1, 5, 3))
    joined = Tokens.cat([summary, Tokens.from_grid(torch.randn(1, 2, 2, 2, wan.width), cameras=walk(2))])
    as_released = Tokens(joined.values, joined.positions)

    def denoised(tokens):
        return wan.denoise(wan.prepare(tokens, None, Chunk(walk(2, 1), start=4)), noisy, torch.tensor([700.0]))

    assert torch.equal(denoised(joined), denoised(as_released))
    wan.config = attrs.evolve(wan.config, partial_cameras=True)
    assert not torch.equal(denoised(joined), denoised(as_released))


def test_every_stored_setting_that_was_added_since_has_its_earlier_value():
    """Without one, an old file would silently take the class's default."""
    for title, stored in json.loads((DATA / "settings-0.2.0.json").read_text()).items():
        kind, _, name = title.partition(" ")
        if kind in ("metric", "monitor", "run"):
            continue
        cls = registry().find(kind, name).Config if name else (spec.SECTIONS | {"model": ModelConfig})[kind]
        assert set(migrations.completed(dict.fromkeys(stored), cls)) == set(attrs.fields_dict(cls)), title


def test_a_plugin_that_extends_a_built_in_memory_gets_its_earlier_values_too():
    gim = registry().find("operator", "gim").Config
    mine = attrs.make_class("Mine", {"extra": attrs.field(default=1)}, bases=(gim,), frozen=True)
    assert migrations.completed({"keep": 3}, mine) == migrations.completed({"keep": 3}, gim) != {"keep": 3}


@pytest.mark.usefixtures("with_controls")
def test_a_run_folder_of_the_first_release_opens_whole_and_goes_on(tmp_path, trainings, capsys):
    out = shutil.copytree(DATA / "run-0.1.0", tmp_path / "out")
    old = psnr(out)
    assert {row.name: row.metrics["psnr"] for row in harness.load_results(out).rows} == old
    assert mind("report", out) == 0 and results(out) == results(DATA / "run-0.1.0")
    assert WorldModel.from_pretrained(out / "rows/recent/seed-0/checkpoint").backbone.width == 12

    assert mind("--memory", "uniform", *BEGUN_WITH, "--out", out) == 0
    assert "recent" not in rows(out) and "--accept-changes" in results(out)["stale"][0]["error"]
    assert mind("--memory", "uniform", *BEGUN_WITH, "--accept-changes", "--out", out) == 0
    assert mind("--memory", "recent", *BEGUN_WITH, "--out", out) == 0
    assert {name: psnr(out)[name] for name in old} == pytest.approx(old, abs=1e-3) and trainings == ["uniform"]
    assert mind("--memory", "recent", *BEGUN_WITH, *sets(train__replay=0), "--out", out) == 2
    assert "train.replay: 0.5 → 0" in errors(capsys)[-1]


@pytest.fixture
def second_release(tmp_path):
    """A folder with a plugin's memory and the learned codec, and the command that began it."""
    out = shutil.copytree(DATA / "run-0.2.0", tmp_path / "out")
    plugin = (out / "plugin.txt").rename(tmp_path / "plugin.py")
    codec = sets(codec__name="learned", codec__steps=3, codec__width=4, codec__grid="8,12", monitor__clips=0)
    return out, ["--plugin", plugin, "--memory", "scaled,gim,mosaic", *BEGUN_WITH, *codec, "--out", out]


def made(out):
    """What was trained, fitted, encoded or generated, each with its inode."""
    patterns = ["cache/latents/*", "cache/features/*", "cache/depth/*", "cache/codecs/*", "rows/*/*/checkpoint/*"]
    patterns += ["rows/[!w]*/*/1st_data/*/*/*"]  # `warp` is a later control
    return {path: path.stat().st_ino for pattern in patterns for path in out.glob(pattern)}


@pytest.mark.usefixtures("with_controls")
def test_a_run_folder_of_the_second_release_needs_one_flag_once_and_redoes_nothing(second_release, trainings):
    out, words = second_release
    old, before = psnr(out), made(out)
    assert {row.name: row.metrics["psnr"] for row in harness.load_results(out).rows} == old
    assert mind(*words, "--accept-changes") == 0 and mind(*words) == 0
    assert trainings == [] and made(out) == before
    assert {name: psnr(out)[name] for name in old} == pytest.approx(old, abs=1e-4)

    assert mind("--memory", "gim:stride=1", "--metrics", "psnr", *sets(monitor__clips=0), "--out", out) == 0
    assert trainings == ["gim"] and {path for path in made(out) if "cache" in path.parts} <= before.keys()
    new, stored = (rows(out)[name]["memory"]["config"] for name in ("gim [stride=1]", "gim"))
    assert new == stored | {"stride": 1} and results(out)["protocol"]["model"]["pace"] is None


def test_without_the_flag_its_rows_start_anew_and_can_still_be_taken_back(second_release, trainings):
    out, words = second_release
    old = psnr(out)
    assert mind(*words[:3], "recent", *words[4:]) == 0 and "gim" not in rows(out)
    assert mind(*words, "--accept-changes") == 0 and trainings == ["recent"]
    assert {"recent", "gim", "scaled", "mosaic"} <= set(rows(out)) and psnr(out)["gim"] == pytest.approx(old["gim"])


def test_weights_that_a_release_only_sampled_are_accepted_once_and_then_count_whole(tmp_path, monkeypatch):
    """No stored folder is large enough, so here the old digest samples small files too, and a run poses as 0.2.0's."""
    folder = shutil.copytree(DATA / "checkpoints-0.2.0/gim", tmp_path / "checkpoint")
    words = ["--checkpoint", folder, *CLIPS, "--out", out := tmp_path / "out"]
    monkeypatch.setattr(weights, "_SAMPLE_BYTES", 8)
    assert mind(*words) == 0
    whole, sampled = weights.weights_digest(folder), weights.sampled_digest(folder)
    for path in (out / "run.json", out / "rows/gim/seed-0/provenance.json"):
        path.write_text(path.read_text().replace(whole, sampled).replace('"version": "0.3.0"', '"recipe": "0.2.0"'))
    assert whole != sampled and mind(*words, "--accept-changes") == 0 and not list(out.glob("rows/gim/old-*"))

    content = bytearray((folder / "memory.safetensors").read_bytes())
    content[-20] ^= 1
    (folder / "memory.safetensors").write_bytes(content)
    assert weights.sampled_digest(folder) == sampled
    assert mind(*words, "--accept-changes") == 0 and list(out.glob("rows/gim/old-*"))
