"""How a clip is fitted to an outside model, and how a program is run as one."""

import ast
import json
import os
import shlex
import sys
from fractions import Fraction
from pathlib import Path

import attrs
import numpy as np
import psutil
import pytest
import torch
from helpers import ROOT, numbered, turning
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.datasets import video
from benchmarks.datasets.base import MEMORY_TEST, ClipOptions, WorldConfig
from benchmarks.datasets.clip import Clip
from benchmarks.datasets.loops import Loops, LoopsConfig
from benchmarks.datasets.worlds.suite import Suite
from benchmarks.evaluation.models.base import VideoModel
from benchmarks.evaluation.models.command import Command, CommandConfig
from benchmarks.evaluation.models.fitting import Fit, predict, why_not
from benchmarks.evaluation.models.forms import FormConfig, Inputs
from memops import MemopsError

STAND_IN = shlex.join([sys.executable, str(ROOT / "tests/stand_in_model.py")])
PLAIN = f"{STAND_IN} plain --image {{image}} --path {{path}} --frames {{frames}} --save {{out}}"


def yaws(c2w):
    return np.degrees(np.arctan2(c2w[:, 0, 2], c2w[:, 2, 2]))


class Compass(VideoModel):
    """Paints each frame as bright as its camera has turned, in half degrees."""

    def __init__(self, **declared):
        super().__init__()
        vars(self).update(declared)

    def generate(self, shot):
        self.shot = shot
        for yaw in yaws(shot.cameras.c2w[0].numpy()):
            yield Image.new("RGB", shot.size[::-1], (round(2 * yaw),) * 3)


def clip_of(count, mark, fps=8, caption=None):
    """It turns by 3° a frame."""
    frames, keys = torch.stack(list(numbered(count))), torch.tensor([[0, 0, 0, 2]] * count)
    return Clip.from_frames("c", frames, turning(3 * np.arange(count)), mark, fps=fps, actions=keys, caption=caption)


def made(model, clip, folder):
    return torch.stack(list(predict(model, clip, len(clip) - clip.mark, seed=0, folder=folder / "work")))


@pytest.mark.parametrize("fps, length", [(None, 17), (16, 25), (24, 41), (20, 33), (6, 17), (3, 9)])
def test_a_path_is_resampled_and_padded_and_the_video_is_fitted_back(tmp_path, fps, length):
    model, clip = Compass(size=(64, 128), fps=fps, lengths=range(9, 99, 8)), clip_of(16, mark=4)
    frames, step = made(model, clip, tmp_path), 3 * 8 / (fps or 8)
    assert len(model.shot) == length
    np.testing.assert_allclose(yaws(model.shot.c2w), np.minimum(step * np.arange(length), 36), atol=1e-6)
    assert model.shot.context.shape == (1, 64, 128, 3) and model.shot.image.getpixel((0, 0)) == (24, 24, 24)
    np.testing.assert_allclose(model.shot.intrinsics[0], [64, 64 * 8 / 9, 64, 32])
    assert model.shot.actions[1, 3] == 2 and (model.shot.actions[-1].any() == (fps == 16))
    assert frames.shape == (12, 86, 129, 3), "the clip's shape, and no smaller than the model's"
    tolerance = 0 if (fps or 8) % 8 == 0 else step / 2 + 0.25
    np.testing.assert_allclose(frames[:, 0, 0, 0] / 2, 3 * np.arange(4, 16), atol=tolerance)
    assert not (tmp_path / "work").exists()


@pytest.mark.parametrize(
    "takes, fps, frames",
    [(3, None, [7, 8, 9]), (None, None, range(10)), (None, 4, [1, 3, 5, 7, 9]), (3, 16, [8, 9, 9])],
)
def test_a_model_gets_the_newest_context_at_its_own_rate(tmp_path, takes, fps, frames):
    model = Compass(context_frames=takes, fps=fps)
    assert made(model, clip_of(14, mark=10), tmp_path)[-1, 0, 0, 0] == 2 * 39
    assert (model.shot.context[:, 0, 0, 0] // 8).tolist() == list(frames)


@pytest.mark.parametrize(
    "answer, message",
    [
        (lambda shot: shot.context.expand(len(shot) - 1, -1, -1, -1), "each of the 5 cameras of the shot.*not 4"),
        (lambda shot: shot.context.expand(len(shot) + 1, -1, -1, -1), "not more"),
        (lambda shot: np.zeros((len(shot), 8, 8, 3)), "must be uint8"),
        (lambda shot: None, "must return or yield frames"),
    ],
)
def test_frames_that_do_not_fit_the_shot_are_refused(tmp_path, answer, message):
    with pytest.raises(MemopsError, match=message):
        made(Compass(generate=answer), clip_of(6, mark=2), tmp_path)


def test_a_model_is_told_why_it_cannot_run():
    long, one_image = [clip_of(30, mark=10)], [attrs.evolve(clip_of(30, mark=1), has_truth=False)]
    assert "starts from one image" in why_not(Compass(), Suite(), long, None)
    assert why_not(Compass(context_frames=None), Suite(), long, None) is None
    assert why_not(Compass(), Loops(), one_image, None) is None
    short = Compass(fps=16, lengths=range(5, 30, 4), context_frames=2)
    assert "at most 29 frames, and clip 'c' takes 42" in why_not(short, Suite(), long, None)
    assert "--horizon 13" in why_not(short, Suite(), long, 14) and why_not(short, Suite(), long, 13) is None
    assert "data.frames to at most 15" in why_not(short, Loops(), one_image, None)
    assert "rising range" in why_not(Compass(lengths=81), Loops(), one_image, None)
    assert "(height, width)" in why_not(Compass(size=480), Loops(), one_image, None)


def test_a_caption_reaches_a_command_as_one_argument_and_no_shell_reads_it(tmp_path):
    caption = 'It\'s "a {out}" $(touch x); * café'
    config = CommandConfig(run=f"{PLAIN} --calls calls --prompt={{caption}}", folder=str(tmp_path))
    assert len(made(Command(config), clip_of(5, mark=1, caption=caption), tmp_path)) == 4
    assert json.loads((tmp_path / "calls.log").read_text())[1] == caption
    assert [path.name for path in tmp_path.iterdir()] == ["calls.log"]


@pytest.mark.parametrize(
    "run, message",
    [
        (f"{PLAIN} --frames 3", "failed with status 1. .* ends: .*5 poses for 3 frames"),
        (f"{PLAIN} --drop 1", "wrote 4 frames, and was asked for 5.* ends: loading weights"),
        (f"{shlex.quote(sys.executable)} -c pass {{out}}", "wrote no video.* is empty"),
    ],
    ids=["fails", "short", "nothing"],
)
def test_a_command_that_goes_wrong_gets_an_error_with_its_log(tmp_path, run, message):
    with pytest.raises(MemopsError, match=message) as error:
        made(Command(CommandConfig(run=run)), clip_of(5, mark=1), tmp_path)
    assert str(tmp_path / "work/log.txt") in str(error.value) and (tmp_path / "work/log.txt").exists()


def test_a_command_that_hangs_is_stopped_with_all_that_it_started(tmp_path):
    slow_to_die = [sys.executable, "-S", "-c", "import time; held = b'x' * 300_000_000; time.sleep(99)"]
    script = f"import subprocess; p = subprocess.Popen({slow_to_die}); print(p.pid, flush=True); p.wait()"
    config = CommandConfig(run=shlex.join([sys.executable, "-S", "-c", script, "{out}"]), timeout=2)
    with pytest.raises(MemopsError, match="stopped after 2 s") as error:
        made(Command(config), clip_of(5, mark=1), tmp_path)
    worker = int(str(error.value).rpartition(" ")[2])
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    "settings, message",
    [
        ({}, "where the video goes"),
        ({"run": f"{PLAIN} {{imgae}}"}, "Did you mean 'image'"),
        ({"run": f"{PLAIN} > log"}, "no shell reads it"),
        ({"run": f"{PLAIN} 'open"}, "no closing quotation"),
        ({"run": "no-such-program {out}"}, "is not a program"),
        ({"run": PLAIN, "folder": "no/such"}, "no such folder"),
        ({"run": PLAIN, "height": 64}, "both height and width"),
        ({"run": PLAIN, "form": "worldplay", "step": 6}, "multiple of 4"),
    ],
)
def test_a_command_that_cannot_work_is_refused_before_it_runs(settings, message):
    with pytest.raises(MemopsError, match=message):
        Command(CommandConfig(**settings))


def test_the_plain_form_holds_a_context_video(tmp_path):
    inputs = Inputs(FormConfig(context_frames=3))
    shot = Fit(inputs, clip_of(9, mark=5), 4).shot(0, tmp_path)
    inputs.write(shot)
    assert torch.equal(torch.stack(list(video.read(tmp_path / "context.mp4"))), shot.context)
    assert video.probe(tmp_path / "context.mp4").fps == Fraction(8)
    assert np.load(tmp_path / "poses.npy").shape == (7, 4, 4) and np.load(tmp_path / "actions.npy").shape == (7, 4)


def clone(variable):
    if variable not in os.environ:
        pytest.skip(f"needs {variable} to name a clone of that project")
    return Path(os.environ[variable])


def their_functions(path, names, **imported):
    """Some definitions of a file, which cannot be imported without its project's whole environment."""
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if ast.unparse(node).removeprefix("def ").startswith(names)]
    exec(compile(tree, path, "exec"), scope := {"np": np, "torch": torch, "json": json, **imported})
    return scope


def walked_loop(form, folder):
    """The shot of a loop walked at 30° a second, its path's file, and whether it turns right."""
    config = LoopsConfig(returns=("loop",), frames=257, fps=16, speed=30, size=(36, 64))
    (clip,) = Loops(config).clips(MEMORY_TEST, ClipOptions(world=WorldConfig(test_clips=1)))
    inputs = Inputs(FormConfig(form=form))
    shot = Fit(inputs, clip, 256).shot(0, folder)
    return shot, inputs.write(shot), bool(clip.actions[1, 3] == 2)


def test_lingbot_world_reads_its_form(tmp_path):
    root = clone("MEMOPS_LINGBOT")
    _, folder, turns_right = walked_loop("lingbot", tmp_path)
    for name in ("poses.npy", "intrinsics.npy"):
        ours, example = np.load(folder / name), np.load(root / "examples/00" / name)
        assert (ours.dtype, ours.shape[1:]) == (example.dtype, example.shape[1:])
    theirs = their_functions(root / "wan/utils/cam_utils.py", ("SE3_inverse", "compute_relative", "get_Ks"))
    steps = theirs["compute_relative_poses"](torch.from_numpy(np.load(folder / "poses.npy")[::4]), framewise=True)[1:]
    np.testing.assert_allclose(yaws(steps.numpy()), 7.5 if turns_right else -7.5, atol=0.1)
    assert steps[:, 2, 3].min() > 0.99, "it walks forward"
    lens = theirs["get_Ks_transformed"](torch.from_numpy(np.load(folder / "intrinsics.npy")), 480, 832, 36, 64, 36, 64)
    np.testing.assert_allclose(lens[0], [32, 32, 32, 18], rtol=1e-5)


def test_hy_worldplay_reads_its_form(tmp_path):
    root = clone("MEMOPS_WORLDPLAY")
    shot, path, turns_right = walked_loop("worldplay", tmp_path)
    example = json.loads((root / "assets/pose/test_forward_32_latents.json").read_text())
    assert json.loads(path.read_text())["0"].keys() == example["0"].keys()
    theirs = their_functions(root / "hyvideo/generate.py", ("mapping", "one_hot_to", "pose_to_input"), R=Rotation)
    w2c, lenses, labels = theirs["pose_to_input"](str(path), (len(shot) - 1) // 4 + 1)
    np.testing.assert_allclose(np.linalg.inv(w2c), shot.c2w[::4], atol=1e-9)
    np.testing.assert_allclose(lenses[0], [[0.5, 0, 0.5], [0, 8 / 9, 0.5], [0, 0, 1]])
    forward, turn = theirs["mapping"][1, 0, 0, 0], theirs["mapping"][(1, 0, 0, 0) if turns_right else (0, 1, 0, 0)]
    assert labels.tolist() == [0] + [9 * forward + turn] * 96 + [0] * 3
