"""Warnings about poses name their real cause, and right poses get none."""

from fractions import Fraction

import attrs
import footage
import numpy as np
import pytest
import torch
from footage import MATRICES, render, stroll
from helpers import shared
from scipy.spatial.transform import Rotation

from benchmarks.datasets import video
from benchmarks.datasets.clip import Clip, VideoFile
from benchmarks.datasets.records import load_clip
from benchmarks.importing.agreement import doubts
from memops import Cameras

C2W = stroll(16)
TO_OPENGL = np.diag([1.0, -1, -1, 1])


@pytest.fixture
def judge(tmp_path):
    def judge(stated, frames):
        video.write(tmp_path / "a.mp4", torch.from_numpy(frames), Fraction(24), lossless=True)
        film = VideoFile(tmp_path / "a.mp4", video.probe(tmp_path / "a.mp4"))
        return doubts(Clip("a", film, footage.cameras(stated), torch.zeros(len(stated), 4).long(), 1))

    return judge


def panning(degrees):
    c2w = np.tile(np.eye(4), (len(degrees), 1, 1))
    c2w[:, :3, :3] = Rotation.from_euler("y", np.array(degrees)[:, None], degrees=True).as_matrix()
    return c2w


def test_right_poses_get_no_warning(judge):
    assert judge(C2W, render(C2W)[0]) == []


def test_frames_that_show_nothing_get_no_warning(judge):
    assert judge(C2W, np.random.default_rng(0).integers(8, 12, (16, *footage.SIZE, 3), np.uint8)) == []


def test_circling_an_object_gets_no_warning(judge):
    c2w = panning(3.0 * np.arange(16))
    c2w[:, :3, 3] = [0, 0, 3] - 2 * c2w[:, :3, 2]  # looking at one spot of the wall, from 2 m
    assert judge(c2w, render(c2w)[0]) == []


@pytest.mark.parametrize(
    ("stated", "cause"),
    [(C2W @ TO_OPENGL, "Check the axes."), (np.linalg.inv(C2W), "Check whether the poses are camera-to-world")],
    ids=["axes", "inverted"],
)
def test_a_wrong_convention_is_named(stated, cause, judge):
    (found,) = judge(stated, render(C2W)[0])
    assert cause in found and ("axes" in found) == ("axes" in cause)


def test_late_poses_are_not_blamed_on_the_axes(judge):
    angles = np.cumsum(np.repeat([4.0, -4, 0, 4, 0, -4, -4, 4], 3))
    (found,) = judge(panning(angles[:-3]), render(panning(angles[3:]))[0])
    assert "about 3 frames late" in found and "axes" not in found


def test_a_frozen_video_is_not_blamed_on_the_axes(judge):
    (found,) = judge(C2W, render(C2W[:1].repeat(16, 0))[0])
    assert "the video stands still" in found and "axes" not in found


@pytest.mark.parametrize("leap", ["move", "turn"])
def test_a_pose_that_jumps_without_the_picture_names_its_frame(leap, tmp_path, capsys):
    true, change = stroll(40, speed=0.5), panning([60.0 if leap == "turn" else 0.0])[0]
    change[0, 3] = 1.2 if leap == "move" else 0
    stated = np.concatenate([true[:30], change @ true[30:]])
    poses = footage.save_matrices(tmp_path / "poses.txt", stated)
    footage.imported(footage.save_images(tmp_path / "a", render(true)[0]), poses, *MATRICES, out=tmp_path)
    (line,) = footage.warnings(capsys)
    assert "the pose jumps" in line and "at frame 30," in line and "axes" not in line
    footage.imported(footage.save_images(tmp_path / "a", render(stated)[0]), poses, *MATRICES, name="cut", out=tmp_path)
    assert not footage.warnings(capsys)


def test_exact_poses_in_a_dark_level_get_no_warning():
    assert doubts(load_clip(shared("data/freedoom/1st_data/test/mem_test/freedoom2-map19"), "1st")) == []


def test_a_real_walk_gets_a_warning_only_if_it_is_misread(tmp_path, capsys):
    folder = shared("data/office")
    flags = [*MATRICES[:-2], "--intrinsics", folder / "K.txt"]
    clip = footage.imported(folder / "video.mp4", folder / "poses.txt", *flags, out=tmp_path)
    assert not footage.warnings(capsys)
    c2w = clip.cameras.c2w[0].numpy()
    np.testing.assert_allclose(c2w, np.loadtxt(folder / "poses.txt").reshape(-1, 4, 4), atol=1e-4)
    for stated, cause in ((c2w @ TO_OPENGL, "Check the axes."), (np.linalg.inv(c2w), "world-to-camera.")):
        (found,) = doubts(attrs.evolve(clip, cameras=Cameras.from_c2w(stated, clip.cameras.intrinsics)))
        assert found.endswith(cause) and ("axes" in found) == ("axes" in cause)
