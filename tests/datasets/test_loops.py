"""The `loops` data set: its paths and its start images."""

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.datasets import steering
from benchmarks.datasets.base import MEMORY_TEST, TRAIN, VALIDATION, ClipOptions, WorldConfig
from benchmarks.datasets.loops import Loops, LoopsConfig
from benchmarks.datasets.worlds.clips import RoomWorld
from memops import MemopsError
from memops.config import structure

SLOW = {"frames": 481, "fps": 16, "speed": 30}
ODD = {"frames": 200, "fps": 23.976, "speed": 77, "radius": 1.2}


def clips(count=6, split=MEMORY_TEST, seed=0, fov=90.0, **settings):
    options = ClipOptions(world=WorldConfig(seed=seed, test_clips=count, train_clips=2), fov=fov)
    return Loops(structure(settings, LoopsConfig, "data")).clips(split, options)


def headings(clip):
    """Degrees turned since the start image."""
    forward = clip.cameras.rotations[0, :, :, 2].numpy()
    yaws = np.degrees(np.unwrap(np.arctan2(forward[:, 0], forward[:, 2])))
    return yaws - yaws[0]


def apart(a, b):
    return np.abs((a - b + 180) % 360 - 180)


@pytest.mark.parametrize("settings", [{}, SLOW, ODD, {"frames": 33}])
def test_a_path_sees_a_new_place_leaves_it_and_returns_to_the_same_pose(settings):
    config = LoopsConfig(**settings)
    for clip in clips(**settings):
        yaws, c2w = headings(clip), clip.cameras.c2w[0]
        assert (len(clip), clip.mark, float(clip.fps)) == (config.frames, 1, pytest.approx(config.fps, rel=1e-4))
        assert np.abs(np.diff(yaws)).max() == pytest.approx(config.speed / config.fps, rel=0.01)
        for pair in clip.revisits:
            torch.testing.assert_close(c2w[pair.first], c2w[pair.again], rtol=0, atol=1e-9)
            off = apart(yaws, yaws[pair.first])
            assert off[0] >= 90 - 1e-6, "the start image shows none of it"
            assert off[: pair.first].min() > 1, "this is the first visit"
            assert off[pair.first : pair.again].max() >= 90 - 1e-6, "all of it leaves the view"
            if pair.kind != "loop":
                assert pair.away == pytest.approx((off[pair.first : pair.again] > 45).sum(), abs=5)


def test_each_kind_of_return_comes_back_in_its_own_way():
    for clip in clips(3):
        pair = clip.revisits[0]
        turned = abs(headings(clip)[pair.again] - headings(clip)[pair.first])
        walked = float(torch.pdist(clip.cameras.positions[0]).max())
        wanted = {"back": (0, 0), "circle": (360, 0), "loop": (360, 1.5)}[pair.kind]
        assert (turned, walked) == pytest.approx(wanted, abs=1e-6)


def test_the_keys_are_those_that_lead_along_the_path():
    for clip in clips(3):
        c2w, pace = clip.cameras.c2w[0].numpy(), steering.Pace(step=0.2, turn=15, tilt=5)
        assert np.array_equal(steering.keys_along(c2w, pace, steering.vertical(c2w)), clip.actions[1:])


def test_absences_are_spread_from_short_to_long_and_come_from_the_seed():
    found = clips(24)
    away = np.unique([pair.away for clip in found for pair in clip.revisits])
    assert away[0] < 12 and away[-1] > 80
    assert (away[1:] / away[:-1]).max() < 1.5
    assert len({clip.revisits[0].first for clip in found}) > 12
    digests = [clip.digest for clip in found[:3]]
    assert digests == [clip.digest for clip in clips(3)]
    assert not set(digests) & {clip.digest for clip in clips(3, seed=1) + clips(3, VALIDATION)}


def test_there_is_no_true_video_and_training_is_on_the_room():
    (clip,) = clips(1, size=(36, 64))
    assert clip.context().shape == (1, 36, 64, 3) and not clip.has_truth
    with pytest.raises(MemopsError, match="no true frames"):
        list(clip.pixels())
    room = RoomWorld().clips(TRAIN, ClipOptions(world=WorldConfig(train_clips=2)))
    assert [clip.digest for clip in clips(split=TRAIN)] == [clip.digest for clip in room]


def test_start_images_come_from_any_built_in_world():
    assert clips(1, images="gap")[0].caption == "A hall with painted walls."


def test_photographs_are_cropped_captioned_and_meet_every_kind_of_return(tmp_path):
    for name, colour in (("a.jpg", "red"), ("b.PNG", "lime"), ("c.webp", "blue")):
        tall = Image.new("RGB", (90, 200), "white")
        tall.paste(colour, (0, 50, 90, 150))
        tall.save(tmp_path / name, lossless=True)
    (tmp_path / "a.txt").write_text("\ufeffUn café,\r\nla nuit.\r\n", encoding="utf-8")
    (tmp_path / "b.PNG.txt").write_text("A lawn.")
    found = clips(9, images=str(tmp_path), fov=70)
    seen = {(int(clip.context().float().mean((0, 1, 2)).argmax()), clip.caption) for clip in found}
    assert seen == {(0, "Un café, la nuit."), (1, "A lawn."), (2, None)}
    assert all(clip.context().amin(3).max() < 20 for clip in found), "the white is cropped away"
    assert len({(clip.caption, clip.revisits[0].kind) for clip in found}) == 9
    assert float(found[0].cameras.intrinsics[0, 0, 0]) == pytest.approx(0.5 / np.tan(np.radians(35)))
    for encoding in ("utf-16", "utf-16-le"):
        (tmp_path / "c.txt").write_text("A lake.", encoding=encoding)
        with pytest.raises(MemopsError, match=r"c\.txt: is not UTF-8"):
            clips(images=str(tmp_path))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"frames": 30}, "completing a circle takes 33 frames"),
        ({"returns": "back,circel"}, "Did you mean 'circle'"),
        ({"speed": 400}, "more than 20° a frame"),
        ({"images": "rom"}, "Did you mean 'room'"),
        ({"images": "loops"}, "no folder or data set"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(MemopsError, match=message):
        clips(**settings)
