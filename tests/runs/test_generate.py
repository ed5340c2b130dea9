"""`generate` along a path that has no true video."""

import re

import numpy as np
import pytest
import torch
from helpers import ROOT, errors, mind, numbered, small_model, write_clip
from PIL import Image

from benchmarks.commands.camera_path import Journey, as_clip
from benchmarks.datasets import records, steering, video
from benchmarks.datasets.base import WorldConfig
from benchmarks.datasets.clip import Clip
from benchmarks.datasets.habits import Habits
from benchmarks.datasets.worlds.clips import make_clip
from benchmarks.planning import workspace
from benchmarks.planning.resolver import resolve
from memops import Cameras, MemopsError, Rollout, harness


def room(perspective="1st", split="mem_test"):
    return make_clip(WorldConfig(context=60, future=40), perspective, split, 1, (48, 64))


def planned(perspective="1st", **asked):
    return as_clip(Journey(**asked), resolve("cpu", {}, perspective=perspective))


def spelled(codes):
    names = (("w", "s"), ("a", "d"), ("up", "down"), ("left", "right"))
    frames = ([pair[code - 1] for pair, code in zip(names, row) if code] for row in codes.tolist())
    return ",".join("+".join(keys) or "wait" for keys in frames)


@pytest.fixture(scope="module")
def frame():
    return next(room().pixels())


@pytest.fixture(scope="module")
def model():
    """Untrained, but for a last layer that is not zero, so that the cameras and the memory count."""
    model = small_model("sweep")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.backbone.parameters():
            if not weight.any():
                weight.normal_(0, 0.05, generator=generator)
    return model


def test_keys_are_read_as_minds_codes():
    assert steering.parse_keys(" W * 2, s+Right wait,a+up,d + down+left,").tolist() == [
        [1, 0, 0, 0],
        [1, 0, 0, 0],
        [2, 0, 0, 2],
        [0, 0, 0, 0],
        [0, 1, 1, 0],
        [0, 2, 2, 1],
    ]


@pytest.mark.parametrize(
    ("keys", "said"),
    [("lfet*3", "Did you mean 'left'"), ("w+s", "opposite"), ("w*-1", "KEY.FRAMES"), ("", "not 0"), ("w*999999", "to")],
)
def test_bad_keys_are_named(keys, said):
    with pytest.raises(MemopsError, match=said):
        steering.parse_keys(keys)


@pytest.mark.parametrize("perspective", ["1st", "3rd"])
@pytest.mark.parametrize("split", ["mem_test", "action_space_test"])
def test_a_walks_keys_give_its_cameras_and_its_cameras_its_keys(perspective, split):
    """The action-space test is 1.4 times as fast, which must be learned from the context."""
    walk = room(perspective, split)
    by_keys = planned(perspective, clip=walk, keys=spelled(walk.actions[walk.mark :]))
    torch.testing.assert_close(by_keys.cameras.c2w, walk.cameras.c2w)
    by_poses = planned(perspective, clip=walk, path=walk.cameras.c2w[0, walk.mark :], absolute=True)
    assert torch.equal(by_poses.actions, walk.actions)
    assert split != "mem_test" or walk.actions[walk.mark :].any(0).all(), "every pair of keys should be tried"


def test_an_image_moves_at_the_rooms_pace_unless_told_otherwise(frame):
    for asked, ahead, degrees in (({}, 0.4, 45), ({"step": 1.0, "turn": 30.0}, 2, 90)):
        last = planned(image=frame, keys="w*2,left*3", **asked).cameras.c2w[0, -1].numpy()
        angle = np.radians(degrees)
        np.testing.assert_allclose(last[:3, 3], [0, 0, ahead], atol=1e-9)
        np.testing.assert_allclose(last[:3, 2], [-np.sin(angle), 0, np.cos(angle)], atol=1e-9)


def test_a_model_is_given_no_keys_after_a_clip_that_moved_without_any(frame):
    walk = room()
    keyless = Clip("a", walk.footage, walk.cameras, 0 * walk.actions, walk.mark)
    assert not planned(clip=keyless, keys="w*2").actions.any()
    assert not planned(image=frame, keys="w*2", idle=True).actions.any()
    assert planned(image=frame, keys="w*2").actions[:, 0].tolist() == [0, 1, 1]


def test_keys_a_pose_file_and_python_make_one_video(model, frame, tmp_path, capsys):
    made = harness.generate(model, image=frame, keys="w*2,left*3", out=tmp_path / "python.mp4")
    frames = made.frames()
    assert len(frames) == len(made.cameras) == 6 and (frames[0].int() - frame).abs().max() <= 3
    assert "<svg" in made.picture.read_text() and "generating: 3/3" in capsys.readouterr().err

    model.save_pretrained(tmp_path / "model")
    Image.fromarray(frame.numpy()).save(tmp_path / "start.png")
    start = ["generate", "--checkpoint", tmp_path / "model", "--image", tmp_path / "start.png"]
    assert mind(*start, "--keys", "w*2,left*3", "--out", tmp_path / "keys.mp4") == 0
    assert (tmp_path / "keys.mp4").read_bytes() == made.video.read_bytes()

    # The same path in another world, with OpenGL's axes and in centimetres.
    elsewhere = room().cameras.c2w[0, 7].numpy() @ made.cameras.c2w[0].numpy() @ np.diag([1, -1, -1, 1])
    elsewhere[:, :3, 3] *= 100
    np.savetxt(tmp_path / "poses.txt", elsewhere.reshape(-1, 16))
    reading = ["--format", "matrices", "--axes", "opengl", "--units", "cm"]
    assert mind(*start, "--path", tmp_path / "poses.txt", *reading, "--out", tmp_path / "poses.mp4") == 0
    assert mind(*start, "--keys", "w*2,right*3", "--out", tmp_path / "other.mp4") == 0
    same, other = (torch.stack(list(video.read(tmp_path / name))).float() for name in ("poses.mp4", "other.mp4"))
    assert (same - frames).abs().mean() < 0.1 and (other - frames).abs().mean() > 1


def test_an_interrupted_video_goes_on_from_its_last_chunk(model, frame, tmp_path, monkeypatch):
    asked = {"image": frame, "keys": "left*6"}
    whole = harness.generate(model, **asked, out=tmp_path / "whole.mp4")
    step, chunks = Rollout.step_together, []

    def stopping_once(rollouts, paths):
        chunks.append(rollouts[0].chunk)
        if chunks == [0, 1, 2]:
            raise KeyboardInterrupt
        return step(rollouts, paths)

    monkeypatch.setattr(Rollout, "step_together", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        harness.generate(model, **asked, out=tmp_path / "resumed.mp4")
    resumed = harness.generate(model, **asked, out=tmp_path / "resumed.mp4")
    assert chunks == [0, 1, 2, 2] and resumed.video.read_bytes() == whole.video.read_bytes()
    assert not list(tmp_path.glob(".*"))


def test_the_manuals_sample_turns_away_and_comes_back_to_its_first_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = {"world.train_clips": 16, "world.test_clips": 1, "world.context": 12, "world.future": 4, "monitor.clips": 0}
    harness.train("sweep", steps=100, settings=small | {"train.batch": 4}, metrics="psnr", out="runs/a")
    (sample,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/generating.md").read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(sample, names)
    first, middle, last = names["frames"][::6].float()
    assert 3 * (last - first).square().mean() < (middle - first).square().mean()


def test_a_clip_without_a_mark_is_all_context(model, tmp_path):
    clip = write_clip(tmp_path / "clip", numbered(5), mark=5)
    frames = harness.generate(model, clip=clip, keys="w*3", horizon=2, out=tmp_path / "a.mp4").frames()
    assert len(frames) == 3 and frames[0].float().mean() == pytest.approx(8 * 4, abs=2)


def test_a_memory_that_needs_depth_says_that_an_image_has_none(frame, tmp_path, capsys):
    harness.generate(
        small_model("vmem"), image=frame, path=Cameras.from_c2w(np.eye(4)[None].repeat(3, 0)), out=tmp_path
    )
    assert "one image has none" in capsys.readouterr().err and video.probe(tmp_path / "video.mp4").frames == 3


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--keys", "w"], "one --image or one --clip"),
        (["--image", "a.png"], "Add --keys"),
        (["--image", "a.png", "--keys", "w", "--path", "p"], "Give one of them"),
        (["--image", "a.png", "--keys", "w", "--units", "cm"], "--units is only for a --path file"),
        (["--image", "a.png", "--keys", "w", "--step", "nan"], "--step must be over 0"),
        (["--clip", "a", "--turn", "3"], "--turn is only for --keys or --path"),
    ],
)
def test_flags_that_do_not_go_together_are_named(words, said, tmp_path, capsys):
    assert mind("generate", "--checkpoint", tmp_path, *words, "--out", tmp_path) == 2
    assert said in errors(capsys)[0]


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_model_is_driven_as_its_training_clips_moved(has_keys, frame, tmp_path):
    codes = steering.parse_keys("wait,w*3,wait*5,left*2,w")
    c2w = steering.drive(np.eye(4), codes, steering.Pace(step=0.25, turn=9.6, tilt=1), np.array([0, 1.0, 0]))
    clip = Clip.from_frames(
        "a", frame.expand(12, -1, -1, -1), Cameras.from_c2w(c2w), 8, actions=codes * has_keys, fps=35
    )
    for split in ("train", "test/mem_test"):
        records.write_clip(tmp_path / "data/1st_data" / split / "a", clip)
    small = {"monitor.clips": 0, "train.batch": 1, "codec.name": "thumbnail"}
    model = harness.train("recent", data=tmp_path / "data", steps=1, settings=small, out=tmp_path / "run")
    model.save_pretrained(tmp_path / "copy")

    driven = as_clip(Journey(image=frame, keys="w*2,left*5"), resolve("cpu", {}), Habits.of(tmp_path / "copy"))
    assert driven.fps == 35 and bool(driven.actions.any()) == has_keys
    last = harness.generate(model, image=frame, keys="w*2,left*5", dry_run=True, out=tmp_path).cameras.c2w[0, -1]
    assert last[2, 3] == pytest.approx(0.5) and last[2, 2] == pytest.approx(np.cos(np.radians(48)))


def test_one_video_has_one_writer_who_clears_what_a_killed_one_left(model, frame, tmp_path):
    asked = {"image": frame, "keys": "w", "out": tmp_path / "a.mp4"}
    with workspace.holding(tmp_path / ".a.mp4.lock", tmp_path), pytest.raises(MemopsError, match="another run"):
        harness.generate(model, **asked)
    (tmp_path / ".draft-0123").touch()
    harness.generate(model, **asked)
    assert not list(tmp_path.glob(".*"))


def test_a_longer_step_from_an_image_is_not_scaled_away(model, frame, tmp_path):
    assert model.config.pace is not None
    usual, faster = (
        harness.generate(model, image=frame, keys="w*2", step=step, out=tmp_path).frames() for step in (0.2, 0.6)
    )
    assert (usual.float() - faster).abs().mean() > 0.5
