"""Each world measures what it claims: of two scripted predictors, only the one with its ability does well."""

import pickle
from fractions import Fraction
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import torch
from helpers import errors, mind, results, sets

from benchmarks.datasets import visibility
from benchmarks.datasets.base import ClipOptions, WorldConfig
from benchmarks.datasets.clip import Clip
from benchmarks.datasets.video import VideoInfo
from benchmarks.datasets.worlds.change import Change
from benchmarks.datasets.worlds.clips import RoomWorld, walking_cameras
from benchmarks.datasets.worlds.gap import PLACE_ENDS, Gap
from benchmarks.datasets.worlds.light import Light
from benchmarks.datasets.worlds.noise import Noise
from benchmarks.datasets.worlds.parallax import Parallax
from benchmarks.datasets.worlds.rendering import Rendering
from benchmarks.datasets.worlds.scale import Scale
from benchmarks.datasets.worlds.suite import Suite
from benchmarks.datasets.worlds.walls import Walls
from benchmarks.evaluation.controls import CONTROLS
from benchmarks.planning.plan import make_plan
from benchmarks.planning.request import Request
from benchmarks.provenance.fingerprints import fingerprint
from memops import MemopsError
from memops.geometry import cell_centres, project, unproject

SIZE = (24, 32)
WORLDS = [Walls, Gap, Change, Noise, Parallax, Light, Scale]
TASKS = ["room", *(kind.task for kind in WORLDS)]


def clips(kind, count=2, split="validation", context=None, seed=0, size=SIZE, **settings):
    context = context or kind.defaults.get("cpu", {}).get("world.context", 40)
    world = WorldConfig(seed=seed, train_clips=count, test_clips=count, context=context)
    return kind(kind.Config(**settings)).clips(split, ClipOptions(size=size, world=world))


def pixels(clip):
    return torch.stack(list(clip.pixels()))


def points_of(cameras, depth):
    rays = unproject(cameras, cell_centres(*depth.shape[1:]))[0]
    return cameras.positions[0, :, None] + depth.flatten(1)[..., None] * rays


def from_keys(clip):
    """The cameras, up to where the walk began, from the keys alone."""
    ws, ad, ud, lr = (np.array([0, 1, -1])[codes] for codes in clip.actions.T.numpy())
    yaw = -15.0 * lr.cumsum()
    ground = (0.2 * (ws - 1j * ad) * np.exp(1j * np.radians(yaw))).cumsum()
    return walking_cameras(np.stack([ground.real, ground.imag], 1), np.stack([5.0 * ud.cumsum(), yaw], 1), SIZE)


def score(some_clips, minds_walls=True, remembers=10**6, prefers_newer=True, mends_poses=False):
    """PSNR on the focus, of copying each pixel from one frame of the context, placed with true depth."""
    errors = []
    for clip in some_clips:
        cameras = from_keys(clip) if mends_poses else clip.cameras
        colours, depth = pixels(clip).flatten(1, 2) / 255, torch.stack(list(clip.footage.depth()))
        points = points_of(cameras, depth)
        context = torch.arange(max(clip.mark - remembers, 0), clip.mark)
        witnesses = cameras.take(context)
        for frame, mask in list(enumerate(clip.focus(), clip.mark))[::2]:
            wanted = points[frame, mask.flatten()]
            image, usable = project(witnesses, wanted[None, None])
            u, v = (image[0].clamp(0, 0.999) * torch.tensor(SIZE[::-1])).long().unbind(-1)
            cell = v * SIZE[1] + u
            if minds_walls:
                usable = usable & ((points[context[:, None], cell] - wanted).norm(dim=-1) < 0.3)
            rank = 1 + context if prefers_newer else clip.mark - context
            best = (usable[0] * rank[:, None]).argmax(0)
            guess = colours[context[best], cell[best, torch.arange(len(wanted))]]
            guess[~usable[0].any(0)] = 0.5
            errors.append((guess - colours[frame, mask.flatten()]).square())
    return float(-10 * torch.cat(errors).mean().log10())


def test_walls_fail_a_predictor_that_looks_through_them():
    rooms = clips(Walls, 3)
    one_room = [clip for clip in clips(Suite, 3) if clip.task == "room"]
    assert score(rooms) > 20 and score(rooms) > score(rooms, minds_walls=False) + 6
    assert score(one_room) < score(one_room, minds_walls=False) + 3


def test_a_gap_fails_a_predictor_whose_memory_is_shorter():
    short, long = clips(Gap, gap=16), clips(Gap, gap=64)
    assert score(short, remembers=64) == score(short) > 20
    assert score(long) > 20 and score(long) > score(long, remembers=64) + 6


def test_a_change_fails_a_predictor_that_trusts_the_older_sight():
    changed = clips(Change)
    assert score(changed) > 20 and score(changed) > score(changed, prefers_newer=False) + 6
    assert not any(mask.any() for clip in clips(Change, changes=0) for mask in clip.focus())
    unchanged = clips(Noise, noise=0.0, context=80)
    assert abs(score(unchanged) - score(unchanged, prefers_newer=False)) < 1.5


def test_noise_fails_a_predictor_that_trusts_its_poses():
    noisy, exact = clips(Noise), clips(Noise, noise=0.0)
    assert score(noisy, mends_poses=True) > score(noisy) + 3
    assert score(exact, mends_poses=True) == pytest.approx(score(exact), abs=0.05)


def test_noise_scores_the_pixels_at_which_a_small_shift_shows():
    clip = clips(Noise, 1, size=(48, 64))[0]
    frames, masks = pixels(clip)[clip.mark :].float(), torch.stack(list(clip.focus()))[:, :, 1:]
    errors = frames.diff(dim=2).square().sum(-1)
    assert masks.float().mean() < 0.6 and errors[masks].sum() > 0.9 * errors.sum()


def test_walls_scores_the_surface_that_most_frames_faced_and_did_not_see():
    clip = clips(Walls, 1)[0]
    depth = depths(clip)
    points, context = points_of(clip.cameras, depth), clip.cameras.take(slice(clip.mark))
    hidden = {True: [], False: []}
    for frame, mask in list(enumerate(clip.focus(), clip.mark))[::4]:
        image, faced = (part[0] for part in project(context, points[None, None, frame]))
        u, v = (image.clamp(0, 0.999) * torch.tensor(SIZE[::-1])).long().unbind(-1)
        z = ((points[frame] - context.positions[0, :, None]) @ context.rotations[0])[..., 2]
        blocked = faced & (depth[torch.arange(clip.mark)[:, None], v, u] < 0.85 * z)
        was_seen = (faced & ~blocked).any(0)
        for scored, shares in hidden.items():
            shares.append((blocked.sum(0) / faced.sum(0))[was_seen & (mask.flatten() == scored)])
    assert (torch.cat(hidden[True]) > 0.45).float().mean() > 0.9
    assert (torch.cat(hidden[False]) < 0.55).float().mean() > 0.8


@pytest.mark.parametrize("data", [*TASKS, "suite"])
def test_tuning_never_sees_a_test_clip(data):
    def first_frames(validation):
        settings = {"world.validation": validation, "world.train_clips": 1, "world.test_clips": 1, "monitor.clips": 1}
        settings |= {"world.context": 8} | ({"data.gap": 2} if data in ("gap", "suite") else {})
        splits = make_plan(Request(memory="recent", data=data, settings=settings)).splits
        tested, watched = splits.tests["mem_test"], splits.monitored
        return [{next(clip.pixels()).numpy().tobytes() for clip in part} for part in (tested, watched)]

    (tested, watched), (tuned, _) = first_frames(False), first_frames(True)
    assert tested and tuned and watched and not tested & (tuned | watched)


def test_noise_changes_nothing_of_the_room_but_the_poses_that_are_given():
    room, noisy, noisier = clips(RoomWorld)[0], clips(Noise)[0], clips(Noise, noise=3.0)[0]
    assert pixels(noisy).equal(pixels(room)) and noisy.true_cameras.c2w.equal(room.cameras.c2w)
    small, large = ((clip.cameras.c2w - room.cameras.c2w).abs().mean() for clip in (noisy, noisier))
    assert 0 < 2 * small < large
    assert len({room.digest, noisy.digest, noisier.digest}) == 3


def depths(clip):
    return torch.stack(list(clip.footage.depth()))


@pytest.mark.parametrize(
    ("kind", "none"), [(Parallax, {"crates": 0}), (Light, {"light": 0.0}), (Scale, {"scale": 1.0})]
)
def test_a_world_without_its_one_thing_is_the_room(kind, none):
    room, plain = clips(Suite, 1, tasks=("room",))[0], clips(kind, 1, **none)[0]
    assert pixels(plain).equal(pixels(room)) and depths(plain).equal(depths(room))
    assert plain.cameras.c2w.equal(room.cameras.c2w) and all(map(torch.equal, plain.focus(), room.focus()))


def test_parallax_has_near_things_that_the_walker_never_touches():
    crowded = torch.cat([depths(clip) for clip in clips(Parallax, 4)])
    empty = torch.cat([depths(clip) for clip in clips(RoomWorld, 4)])
    assert (crowded <= empty).all() and crowded.min() > 0.2
    assert (crowded < 1.5).float().mean() > 0.1 > 5 * (empty < 1.5).float().mean()


def test_parallax_fails_a_predictor_that_takes_the_world_to_be_flat():
    def control(name, some_clips):
        scores = []
        for clip in some_clips:
            frames = torch.stack(list(CONTROLS[name].predict(clip, 24, SimpleNamespace(size=SIZE))))
            errors = (frames / 255 - pixels(clip)[clip.mark :] / 255).square()
            scores.append(-10 * errors[torch.stack(list(clip.focus()))].mean().log10())
        return np.mean(scores)

    room, crowded = (clips(Suite, 6, tasks=(task,)) for task in ("room", "parallax"))
    flat = control("warp", room)
    assert flat > control("nearest", room) + 3 and flat > control("warp", crowded) + 4
    assert score(crowded) > score(room) - 2


def test_light_drifts_and_flickers_until_the_mark_and_then_holds():
    room, lit = (clips(kind, 1, context=400, size=(6, 8))[0] for kind in (RoomWorld, Light))
    ratios = (pixels(lit) / pixels(room)).masked_fill(pixels(lit) == 255, torch.nan)
    red, green, blue = ratios.flatten(1, 2).nanmedian(1).values.log().nan_to_num().unbind(1)
    for gain, drift, flicker in ((green, 0.2, 0.08), ((red - blue) / 2, 0.08, 0.02)):
        assert float(gain[:400].view(-1, 10).mean(1).std()) == pytest.approx(drift, rel=0.4)
        assert flicker < gain[:400].diff().std() / 2**0.5 < 1.4 * flicker
        assert gain[400:].std() < 0.01
    assert depths(lit).equal(depths(room))


def test_scale_changes_the_unit_of_poses_and_depths_alike():
    factors = []
    for room, scaled in zip(*(clips(kind, 16, context=8, size=(6, 8)) for kind in (RoomWorld, Scale))):
        factors.append(factor := float(scaled.cameras.positions.norm() / room.cameras.positions.norm()))
        assert pixels(scaled).equal(pixels(room)) and scaled.cameras.rotations.equal(room.cameras.rotations)
        assert torch.allclose(scaled.cameras.positions, factor * room.cameras.positions)
        assert torch.allclose(depths(scaled), factor * depths(room))
    assert torch.allclose(visibility.depth_maps(scaled, 4), factor * visibility.depth_maps(room, 4))
    assert max(factors) / min(factors) > 100


@pytest.mark.parametrize("gap", [1, 16, 64, 256])
def test_no_pixel_of_the_place_is_shown_during_a_gap(gap):
    for clip in clips(Gap, 4, gap=gap, size=(12, 16)):
        shows_place = (points_of(clip.cameras, torch.stack(list(clip.footage.depth())))[..., 2] < PLACE_ENDS).any(1)
        assert clip.mark == 40 + gap and len(clip) == clip.mark + 24
        assert shows_place[:40].any() and not shows_place[40 : clip.mark].any() and shows_place[clip.mark :].sum() > 8


def test_gaps_come_in_four_lengths_unless_one_is_chosen():
    assert sorted(clip.mark - 40 for clip in clips(Gap, 4)) == [16, 64, 256, 1024]
    assert {clip.mark - 40 for clip in clips(Gap, 4, "train")} == {32}


@pytest.mark.parametrize("kind", [Walls, Gap, Change])
def test_the_keys_explain_every_step(kind):
    for clip in clips(kind):
        assert torch.allclose(*(c.relative_to(c.take([0])).c2w for c in (from_keys(clip), clip.cameras)), atol=1e-6)


@pytest.mark.parametrize("rooms", [2, 7, 16])
def test_the_walker_passes_through_doors_alone(rooms):
    for clip in clips(Walls, 3, context=400, rooms=rooms):
        building, at = clip.footage.scene, clip.cameras.positions[0, :, None]
        boxes, crates = (torch.cat(parts) for parts in zip(*((r.walls[None], r.crates) for r in building.rooms)))
        assert ((at >= boxes[:, 0]) & (at <= boxes[:, 1])).all(-1).any(1).all()
        assert not ((at >= crates[:, 0] - 0.1) & (at <= crates[:, 1] + 0.1)).all(-1).any()


def test_a_buildings_depth_is_where_a_marched_ray_leaves_free_space():
    clip = clips(Walls, 1, size=(6, 8))[0]
    frames = list(range(clip.mark - 20, clip.mark + 20, 2))
    cameras, depth = clip.cameras.take(frames), torch.stack(list(clip.footage.depth()))[frames].flatten(1)
    steps = torch.arange(0.01, 11, 0.01)
    points = (
        cameras.positions[0, :, None, None] + steps[:, None] * unproject(cameras, cell_centres(6, 8))[0, :, :, None]
    )
    free = torch.zeros(points.shape[:-1], dtype=torch.bool)
    for room in clip.footage.scene.rooms:
        free |= ((points >= room.walls[0]) & (points <= room.walls[1])).all(-1)
        for crate in room.crates:
            free &= ~((points >= crate[0]) & (points <= crate[1])).all(-1)
    assert depth.max() > 6  # some rays pass through a door
    assert ((steps[(~free).byte().argmax(-1)] - depth).abs() < 0.011).float().mean() > 0.995


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (Walls, "rooms"),
        (Gap, "gap"),
        (Change, "changes"),
        (RoomWorld, "seed"),
        (Parallax, "crates"),
        (Light, "light"),
        (Scale, "scale"),
    ],
)
def test_a_digest_changes_with_the_pixels(kind, setting):
    ways = [
        {},
        {setting: 9},
        {"seed": 1},
        {"split": "train"},
        {"split": "mem_test"},
        {"context": 70},
        {"size": (12, 16)},
    ]
    digests = [clip.footage.digest for way in ways for clip in clips(kind, **way)]
    assert len(set(digests)) == len(digests)
    assert clips(kind)[0].digest == clips(kind)[0].digest


@pytest.mark.parametrize("kind", WORLDS)
@pytest.mark.parametrize("context", [1, 10])
def test_a_very_short_clip_is_whole_and_can_go_to_another_process(kind, context):
    options = ClipOptions(size=(9, 15), world=WorldConfig(train_clips=1, context=context, future=3))
    clip = pickle.loads(pickle.dumps(kind().clips("train", options)[0]))
    assert pixels(clip).shape == (clip.mark + 3, 9, 15, 3)
    assert torch.stack(list(clip.focus())).shape == (3, 9, 15)
    assert len(visibility.since_seen(clip, 3)) == 3


def test_the_third_person_is_refused(tmp_path, capsys):
    assert mind("--data", "walls", "--perspective", "3rd", "--out", tmp_path) == 2
    assert "no 3rd-person clips" in errors(capsys)[0]


@pytest.mark.usefixtures("with_controls", "with_charts")
def test_a_run_on_the_suite_scores_each_task_and_its_pixels(tmp_path):
    short = sets(world__train_clips=5, world__test_clips=1, world__context=8, world__future=4, data__gap=2)
    words = ["--steps", 2, "--metrics", "psnr,task_psnr", *short, "--set", "monitor.clips=0", "--out", tmp_path]
    assert mind("--data", "suite", "--memory", "recent", *words) == 0
    found = {row["task"]: row["metrics"] for row in results(tmp_path)["rows"] if row["name"] == "recent"}
    assert list(found) == TASKS
    assert found["noise"]["task_psnr"] != found["noise"]["psnr"]
    for name in ("nearest", "warp"):
        own = {row["task"]: row["metrics"]["psnr"] for row in results(tmp_path)["rows"] if row["name"] == name}
        assert own["scale"] == pytest.approx(own["room"], abs=0.01)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("its pixels that are scored") == len(TASKS) and Walls.question in page


def test_the_suite_holds_each_worlds_own_clips():
    suite = clips(Suite, 2, "mem_test")
    for task, kind in zip(TASKS, [RoomWorld, *WORLDS]):
        own = [(clip.name, clip.digest) for clip in clips(kind, 2, "mem_test")]
        assert [(clip.name, clip.digest) for clip in suite if clip.task == task] == own
    assert len({clip.name for clip in suite}) == 16


def test_the_suite_trains_on_an_even_mixture_and_tests_on_other_scenes():
    train = clips(Suite, 16, "train")
    assert sorted(clip.task for clip in train) == sorted(2 * TASKS)
    own_scenes = ("room", "walls", "gap", "change")
    tests = [clip for split in ("validation", "mem_test") for clip in clips(Suite, 1, split, tasks=own_scenes)]
    assert len({next(clip.pixels()).numpy().tobytes() for clip in train + tests}) == 24


def test_the_first_five_tasks_are_as_they_were_released():
    five = tuple(TASKS[:5])
    found = [clips(Suite, count, split, tasks=five) for count, split in ((5, "train"), (1, "mem_test"))]
    content = [(clip.name, clip.footage.digest) for split in found for clip in split]
    assert fingerprint(content) == "382f20b6fed6a27d7ee7d320"


@pytest.mark.parametrize("tasks", [(), ("room", "paralax")])
def test_the_suite_refuses_tasks_that_it_lacks(tasks):
    with pytest.raises(MemopsError, match="some of room, walls"):
        Suite.Config(tasks=tasks)


def test_the_room_is_as_it_was_released():
    clip = clips(RoomWorld, split="mem_test", size=(48, 64))[1]
    assert (clip.name, clip.footage.digest) == ("not-mind-mem-test-0001", "127cb86414b0b2783b4b817a")
    assert pixels(clip).float().mean((0, 1, 2)).tolist() == pytest.approx([142.142, 132.153, 133.531], abs=0.01)
    assert clips(RoomWorld, size=(48, 64))[1].footage.digest == "42eb5704f3ce70c19cf73564"


def test_a_camera_on_the_other_side_of_a_wall_is_no_sight():
    building = clips(Walls, 1, rooms=2)[0].footage.scene
    beside_door = 1.0 if building.rooms[2].walls[:, 2].mean() < 0 else -1.0
    # Three cameras face the same way: in the second room, in the first close to the wall, and in the second again.
    ground = np.array([[1.6 * beside_door, x] for x in (3.0, 2.0, 3.0)])
    cameras = walking_cameras(ground, np.array([[0, 90.0]] * 3), SIZE)
    footage = Rendering(building, cameras, None, VideoInfo(3, SIZE, Fraction(8)), "")
    clip = Clip("wall", footage, cameras, torch.zeros(3, 4), mark=2)
    assert visibility.since_seen(clip, 1) == [2]
    assert visibility.since_seen(attrs.evolve(clip, mark=1), 2) == [None, 2]

    recorded = SimpleNamespace(depth=footage.depth)
    assert visibility.since_seen(attrs.evolve(clip, footage=recorded), 1) == [2]
    for depth in (lambda: None, lambda: iter(torch.zeros(3, *SIZE))):
        assert visibility.since_seen(attrs.evolve(clip, footage=SimpleNamespace(depth=depth)), 1) == [1]
