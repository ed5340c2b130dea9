"""The rows that need no training, each against frames worked out another way."""

from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import torch
from helpers import numbered, turning

from benchmarks.datasets.base import ClipOptions, WorldConfig
from benchmarks.datasets.clip import Clip
from benchmarks.datasets.worlds.clips import RoomWorld
from benchmarks.evaluation import controls
from benchmarks.evaluation.warp import Views
from memops import Cameras
from memops.registry import create

SIZE = (24, 32)
CODEC = SimpleNamespace(size=SIZE)
BASELINES = [name for name, control in controls.CONTROLS.items() if not control.sees_truth]


def before_a_mural(depth, places, mark):
    """A camera that slides along a painted wall. Its view is 90° wide, and its centre is off the middle."""
    c2w = np.tile(np.eye(4), (len(places), 1, 1))
    c2w[:, :2, 3] = places
    v, u = np.meshgrid(*((np.arange(n) + 0.5) / n for n in SIZE), indexing="ij")
    x = places[:, 0, None, None] / depth + (u - 0.45) / 0.5
    y = places[:, 1, None, None] / depth + (v - 0.5) / 0.7
    frames = 128 + 100 * np.stack([np.sin(6 * x), np.sin(5 * y), np.sin(4 * (x + y))], -1)
    return Clip.from_frames("mural", frames.astype(np.uint8), Cameras.from_c2w(c2w, (0.5, 0.7, 0.45, 0.5)), mark)


def shown(name, clip, pace=None):
    return torch.stack(list(controls.CONTROLS[name].frames(clip, len(clip) - clip.mark, CODEC, pace))).float()


def test_each_control_shows_the_frame_that_it_says():
    frames = torch.stack(list(numbered(7)))
    clip = Clip.from_frames("turn", frames, turning([0, 60, 120, 180, 125, 50, 10]), mark=4)
    codec = create("codec", "thumbnail", {}, size=(32, 48))
    shown = {
        name: [int(f[0, 0, 0]) for f in control.predict(clip, 3, codec)] for name, control in controls.CONTROLS.items()
    }
    del shown["warp"]
    assert shown == {"frozen": [24] * 3, "mean": [12] * 3, "nearest": [16, 8, 0], "codec": [32, 40, 48]}


def test_nearest_weighs_four_metres_as_sixty_degrees():
    cameras = turning([0, 60, 0, 0])
    cameras.c2w[0, :, 0, 3] = torch.tensor([0.0, 9, 6.4, 5.2])  # the second is nearer from 5.39 m on
    clip = Clip.from_frames("slide", torch.stack(list(numbered(4))), cameras, mark=2)
    shown = controls.nearest(clip, 2, create("codec", "thumbnail", {}, size=(32, 48)))
    assert [int(frame[0, 0, 0]) for frame in shown] == [8, 0]


@pytest.mark.parametrize("depth", [1.0, 4.0, 16.0])
def test_warp_finds_a_flat_wall_and_draws_it_from_new_places(depth):
    places = depth * np.random.default_rng(0).uniform(-0.5, 0.5, (24, 2))
    clip = before_a_mural(depth, places, mark=20)
    truth = clip.footage.pixels[20:].float()
    assert Views(clip.cameras, 20, clip.footage.pixels.__getitem__).plane_depth() == pytest.approx(depth)
    assert (shown("warp", clip) - truth).abs().mean() < 3 < (shown("nearest", clip) - truth).abs().mean() / 4


@pytest.mark.parametrize("mark", [1, 12])
def test_warp_takes_the_usual_plane_where_the_context_stands_still(mark):
    clip = before_a_mural(4.0, np.array([[0, 0]] * mark + [[0.2, 0]]), mark)
    assert (shown("warp", clip) - clip.footage.pixels[mark:])[..., :28, :].abs().mean() < 2


def test_warp_prefers_the_newer_of_two_sights():
    clip = Clip.from_frames("repainted", torch.stack(list(numbered(3, SIZE))), turning([0, 0, 0]), mark=2)
    assert shown("warp", clip).unique().tolist() == [7]


@pytest.mark.parametrize("name", BASELINES)
def test_no_control_depends_on_the_unit_of_the_poses_or_on_the_frames_to_come(name):
    (clip,) = RoomWorld().clips("validation", ClipOptions(size=SIZE, world=WorldConfig(test_clips=1)))
    expected = shown(name, clip)
    frames = torch.stack(list(clip.pixels()))
    frames[clip.mark :] = 0
    for factor in (0.01, 100):
        c2w = clip.cameras.c2w.clone()
        c2w[..., :3, 3] *= factor
        scaled = Clip.from_frames("scaled", frames, attrs.evolve(clip.cameras, c2w=c2w), clip.mark)
        assert (shown(name, scaled, pace=0.2) - expected).abs().max() <= 1


def test_warp_reads_a_few_views_a_frame_however_long_the_context():
    read = []

    def frame(number):
        read.append(number)
        return torch.zeros(*SIZE, 3, dtype=torch.uint8)

    frames = Views(turning(np.arange(20_000.0)), 10_000, frame).warped(10_000)
    next(frames)
    assert len(read) < 120
