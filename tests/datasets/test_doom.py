import sys

import attrs
import pytest
import torch
import torch.nn.functional as F

from benchmarks.datasets import visibility
from benchmarks.datasets.base import ClipOptions, WorldConfig
from benchmarks.datasets.doom import LEVELS, Doom, engine
from memops import Cameras, MemopsError
from memops.geometry import project

OPTIONS = ClipOptions(size=(60, 80), world=WorldConfig(train_clips=2, test_clips=2, context=160, future=60))


@pytest.fixture(scope="module")
def clips():
    pytest.importorskip("vizdoom")
    return Doom().clips("mem_test", OPTIONS)


def stacked(frames):
    return torch.stack(list(frames))


def warping_error(clip, cameras, depth_scale=1.0):
    """The mean error of colouring frames from those two later, by depth and poses."""
    pixels, depth = stacked(clip.pixels()).permute(0, 3, 1, 2).float(), depth_scale * stacked(clip.footage.depth())
    now, later = torch.arange(0, 200, 4), torch.arange(2, 202, 4)
    points = visibility.surface_points(cameras.take(now), depth[now]).flatten(1, 2)
    image, in_view = project(cameras.take(later), points[None])
    warped = F.grid_sample(pixels[later], 2 * image[0, :, None].float() - 1, align_corners=False)[:, :, 0]
    return (warped - pixels[now].flatten(2)).abs().mean(1)[in_view[0] & (depth[now].flatten(1) > 0)].mean()


def test_poses_lens_and_depth_explain_the_pictures_better_than_any_near_them(clips):
    def error(change=lambda c2w, lens: (c2w, lens), **more):
        cameras = [Cameras.from_c2w(*change(clip.cameras.c2w, clip.cameras.intrinsics)) for clip in clips]
        return sum(warping_error(clip, own, **more) for clip, own in zip(clips, cameras))

    others = [error(lambda c2w, lens, n=n: (c2w.roll(n, 1), lens)) for n in (-1, 1)]
    others += [error(lambda c2w, lens, k=k: (c2w, lens * torch.tensor([k, k, 1, 1]))) for k in (0.97, 1.03)]
    others += [error(depth_scale=scale) for scale in (0.85, 1.15)]
    assert error() < min(others)


def test_the_eye_is_at_its_height_above_the_floor_that_depth_shows(clips):
    for clip in clips:
        below = stacked(clip.footage.depth())[:, -1] * (0.5 - 0.5 / 60) / clip.cameras.intrinsics[0, 0, 1]
        assert below.median() == pytest.approx(41 * 1.2 / 32, abs=0.15)


def test_a_walk_goes_away_and_comes_back_to_what_it_saw(clips):
    for clip in clips:
        away = (clip.cameras.positions[0] - clip.cameras.positions[0, 0]).norm(dim=-1)
        farthest = int(away[: clip.mark].argmax())
        assert away[farthest] > 3.5 and away[farthest:].min() < 3.5
        assert sum(age is not None for age in visibility.since_seen(clip, 60)) > 45


def frames_out_of_sight(clip, turn=38):
    """How many cameras of the context are hidden in every frame of the opening turn that faces them."""
    depth, cameras = visibility.depth_maps(clip, turn), clip.cameras.take(slice(turn))
    later = clip.cameras.positions[0, turn : clip.mark]
    image, in_view = (part[0] for part in project(cameras, later[None, None]))
    u, v = (image.clamp(0, 0.999) * torch.tensor([32, 24])).long().unbind(-1)
    surface = depth[torch.arange(turn)[:, None], v, u]
    z = cameras.rotations[0, :, :, 2] @ (later - cameras.positions[0, 0]).T
    blocked = (surface > 0) & (surface < z - engine.DEPTH_ERROR)
    return int((in_view.any(0) & (blocked | ~in_view).all(0)).sum())


def test_a_walk_goes_out_of_sight_of_its_start(clips):
    assert min(map(frames_out_of_sight, clips)) > 10


def test_the_keys_are_those_that_moved_the_camera(clips):
    for clip in clips:
        c2w = clip.cameras.c2w[0]
        steps = c2w[:-1].inverse() @ c2w[1:]
        ws, _, _, lr = clip.actions[1:].T
        assert torch.allclose(steps[:, 0, 2].asin().rad2deg().float(), torch.tensor([0, -9.6, 9.6])[lr], atol=0.05)
        assert torch.allclose(steps[:, 2, 3].float(), 0.25 * ws, atol=0.05)


def test_a_recording_is_the_same_alone_is_made_once_and_leaves_no_file(clips, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("MEMOPS_CACHE", "../cache")
    monkeypatch.setitem(LEVELS, "mem_test", LEVELS["mem_test"][1:])
    options = attrs.evolve(OPTIONS, world=attrs.evolve(OPTIONS.world, test_clips=1))
    (alone,) = Doom().clips("mem_test", options)
    assert alone.digest == clips[1].digest != clips[0].digest
    assert stacked(alone.pixels()).equal(stacked(clips[1].pixels()))
    assert stacked(alone.pixels(None, 30, 70)).equal(stacked(alone.pixels())[30:70])
    assert list((tmp_path / "work").iterdir()) == []

    monkeypatch.setattr(engine, "running", None)
    assert Doom().clips("mem_test", options)[0].digest == alone.digest
    (path,) = (tmp_path / "cache/doom").glob("*.npz")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(MemopsError, match="is damaged"):
        Doom().clips("mem_test", options)


def test_a_large_frame_shows_what_a_small_one_does(clips):
    world = WorldConfig(test_clips=1, context=2, future=1)
    (large,) = Doom().clips("mem_test", ClipOptions(size=(180, 320), world=world))
    assert next(large.pixels()).shape[:2] == next(large.footage.depth()).shape == (180, 320)
    assert (stacked(large.pixels((15, 20))).float() - stacked(clips[0].pixels((15, 20), 0, 3))).abs().mean() < 4
    fine, coarse = (visibility.depth_maps(clip, 3) for clip in (large, clips[0]))
    assert (fine - coarse)[(fine > 0) & (coarse > 0)].abs().median() < 0.15


def test_no_level_is_in_two_splits():
    assert sorted(level for levels in LEVELS.values() for level in levels) == list(range(1, 33))


def test_without_vizdoom_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vizdoom", None)
    with pytest.raises(MemopsError, match=r"pip install '\.\[doom\]'"):
        Doom().clips("train", OPTIONS)
