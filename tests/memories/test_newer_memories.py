import attrs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import random_frames, shared, turning, walk
from scenes import SHAPE, Pixels, build, cameras_at, film, recall, write_in_pieces

from memops import Cameras, Frames
from memops.files.state import size_in_bytes
from memops.geometry import cell_centres, project, unproject
from memops.operators import mosaic, ttt, vmem, worldplay


def kept(tokens):
    return tokens.source[0, ::24].tolist()


def blank(cameras):
    return Frames(torch.zeros(1, len(cameras), *SHAPE), cameras)


@pytest.mark.parametrize(
    ("slots", "length", "expected"),
    [
        (4, 10, [0, 7, 8, 9]),
        (12, 30, [0, 1, 2, *range(21, 30)]),
        (4, 3, [0, 1, 2]),
        (2, 10, [0, 9]),
        (1, 10, [9]),
    ],
)
def test_sink_keeps_the_first_quarter_and_the_newest_at_consecutive_positions(slots, length, expected):
    (memory, embed), frames = build("sink", slots), random_frames(length)
    tokens = memory.read(write_in_pieces(memory, embed, frames, 3), walk(2), embed, None)
    assert kept(tokens) == expected
    assert tokens.positions[0, ::24, 0].tolist() == list(range(slots - len(expected), slots))
    torch.testing.assert_close(tokens.values, embed.patches(frames.latents[:, expected]).flatten(1, 3))


@pytest.mark.parametrize(
    ("slots", "heading", "expected"),
    [
        # Frame i faces 5i degrees. The chunk from frame 20 is judged by 100° and 110°.
        (20, 105, [0, 1, 2, 3, 20, 21, 22, 23, *range(50, 62)]),
        # The chunk from frame 48 would reach into the window, which starts at 50.
        (20, 250, [0, 1, 2, 3, 46, 47, 48, 49, *range(50, 62)]),
        (4, 105, [0, 21, 60, 61]),
        (2, 105, [21, 61]),
        (1, 105, [61]),
    ],
)
def test_worldplay_keeps_the_first_chunk_the_best_chunk_and_the_newest(slots, heading, expected):
    assert kept(recall(*build("worldplay", slots), blank(turning(range(0, 310, 5))), turning([heading]))) == expected


@pytest.mark.parametrize(("distrust", "expected"), [(0.0, [0, 3, 4, 5]), (1.0, [0, 1, 4, 5])])
def test_with_distrust_worldplay_takes_an_observed_frame_over_a_better_generated_one(distrust, expected):
    frames = attrs.evolve(blank(turning([0, 80, 180, 90, 270, 270])), observed=torch.arange(6)[None] < 3)
    assert kept(recall(*build("worldplay", distrust=distrust), frames, turning([90]))) == expected


def test_worldplay_measures_overlap_as_points_drawn_in_a_ball_do():
    target = cameras_at([(0, 0, 0)])
    views = cameras_at([(0, 0, 0), (0, 0, 45), (3, 0, 0), (0, -5, 0), (0, -17, 0), (0, 6, 180)])
    points = 16 * torch.rand(1, 1, 100_000, 3, generator=torch.Generator().manual_seed(0)).double() - 8
    points = points[:, :, project(target, points)[1][0, 0] & (points.norm(dim=-1)[0, 0] < 8)]
    seen = project(views, points)[1] & ((points - views.positions[:, :, None]).norm(dim=-1) < 8)
    torch.testing.assert_close(worldplay.overlap(views, target, 8.0), seen.double().mean(-1), atol=0.04, rtol=0)


def test_the_ttt_update_equals_autograds():
    torch.manual_seed(0)
    weights = torch.randn(3, 2, 2, 8, 8, dtype=torch.float64, requires_grad=True)
    k, v = torch.randn(2, 2, 2, 30, 8, dtype=torch.float64)
    rate = torch.rand(2, 2, 30, 1, dtype=torch.float64)
    w0, w1, w2 = weights
    output = (w1 @ (F.silu(w0 @ k.mT) * (w2 @ k.mT))).mT
    stepped = weights + torch.autograd.grad((rate * v * output).sum(), weights)[0]
    expected = stepped * weights.norm(dim=-1, keepdim=True) / stepped.norm(dim=-1, keepdim=True)
    torch.testing.assert_close(ttt.apply(weights, k), output)
    torch.testing.assert_close(ttt.ascend(weights, k, v, rate), expected)


@pytest.mark.parametrize("changed", [0, 17, 19])
def test_ttt_reads_learned_frames_waiting_frames_and_its_window(changed):
    (memory, embed), frames = build("ttt"), random_frames(20)
    latents = frames.latents.clone()
    latents[:, changed] += 1
    before, after = (recall(memory, embed, f, walk(2)) for f in (frames, attrs.evolve(frames, latents=latents)))
    assert not torch.equal(before.values, after.values)
    assert kept(before) == [-1, -1, 18, 19]


@pytest.mark.parametrize("name", ["sink", "ttt"])
def test_the_state_does_not_grow(name):
    memory, embed = build(name)
    assert len({size_in_bytes(memory.write(None, random_frames(n), embed)) for n in (20, 180)}) == 1


@pytest.mark.parametrize("name", ["ttt", "vmem", "mosaic"])
def test_tokens_do_not_depend_on_how_the_frames_arrive(name):
    (memory, embed), frames = build(name), film(cameras_at([(0.1 * i - 2, -2, 20 * i) for i in range(41)]))
    target = cameras_at([(0, -1, 10), (0, -1, 25)])
    in_pieces = memory.read(write_in_pieces(memory, embed, frames, 3), target, embed, None)
    torch.testing.assert_close(in_pieces.values, recall(memory, embed, frames, target).values, atol=1e-4, rtol=1e-4)


# The scene has a wall across z = 0. The target stands just before it, and faces it. Frame 0 sees that side, from
# afar and askew. Frames 1 to 3 face the same way as the target from just beyond the wall, and the rest face away.
BEFORE_THE_WALL = [(0, -1.5, 0)]
AROUND_THE_WALL = [(2.5, -3.5, -35), (0, 0.3, 0), (0.1, 0.3, 0), (0, 0.4, 5), (0, -2, 180), (0, -2, 170)]


def test_vmem_does_not_retrieve_through_a_wall_as_overlap_does():
    history, target = film(cameras_at(AROUND_THE_WALL)), cameras_at(BEFORE_THE_WALL)
    assert kept(recall(*build("vmem", 2), history, target)) == [0, 5]
    assert kept(recall(*build("worldplay", 2), history, target))[0] in (1, 2, 3)


def test_vmem_gives_no_vote_for_the_back_of_a_wall():
    (memory, embed), history = build("vmem"), film(cameras_at([(0, -2, 0), (0, 2, 180)]))
    front, back = memory.votes(memory.write(None, history, embed), cameras_at(BEFORE_THE_WALL))[0, 0]
    assert front > 0 and back == 0


def test_vmem_adds_no_surfels_for_a_surface_that_it_knows():
    (memory, embed), once = build("vmem"), film(cameras_at(AROUND_THE_WALL))
    first, again = (memory.write(None, f, embed)["scenes"][0] for f in (once, Frames.cat([once, once])))
    assert torch.equal(first["surfels"], again["surfels"])
    assert torch.equal(again["seen"], first["seen"].repeat(2, 1))


def test_vmem_passes_over_duplicates():
    history = film(cameras_at([(0, -2, 0)] * 5 + [(0.5, -2, 25), (0, -2, 180)]))
    assert kept(recall(*build("vmem", 3), history, cameras_at(BEFORE_THE_WALL))) == [0, 5, 6]


@pytest.mark.parametrize(("space_newest", "expected"), [(False, [0, 3]), (True, [1, 3])])
def test_vmem_keeps_its_nearest_candidate_even_beside_the_newest_frame(space_newest, expected):
    history = film(cameras_at([(0, -1.5, 0), (0.5, -2, 25), (0, -2, 180), (0, -1.5, -8)]))
    assert kept(recall(*build("vmem", 2, space_newest=space_newest), history, cameras_at(BEFORE_THE_WALL))) == expected


def test_surfels_of_a_slanted_wall_have_its_place_normal_and_size():
    frames = film(cameras_at([(0, -1, 20)]))
    surfels = vmem.lift(frames.depth, frames.cameras, (8, 12))[0][0, 0]
    torch.testing.assert_close(surfels[:, 2], torch.zeros(96), atol=1e-5, rtol=0)
    torch.testing.assert_close(surfels[:, 3:6], torch.tensor([0.0, 0, 1]).expand(96, 3), atol=1e-3, rtol=0)
    cosine = F.normalize(surfels[:, :3] - torch.tensor([0, 0, -1]), dim=-1)[:, 2]
    radius = 0.5 * frames.depth[0, 0, 1::2, 1::2].flatten() / 6 / (0.2 + 0.8 * cosine)
    torch.testing.assert_close(surfels[:, 6], radius, atol=1e-3, rtol=0)


def test_a_mosaic_shows_the_wall_and_not_what_lies_behind_it():
    views, target = film(cameras_at([(0, 0.3, 0), (0.3, -1.3, 0), (-0.3, -1.3, 0)])), cameras_at(BEFORE_THE_WALL)
    found, holes = mosaic.splat(views, target)
    error = (found - film(target).latents[0]).abs().mean(1, keepdim=True)
    assert holes.float().mean() < 0.2
    assert error[~holes].mean() < 0.1 < (views.latents[:, 0] - film(target).latents[0]).abs().mean()


def test_a_mosaic_marks_its_holes_and_stands_at_its_targets_time():
    (memory, _), history = build("mosaic"), film(cameras_at([(0, -2, 0)] * 3))
    memory.hole_latent.data.fill_(9.0)
    embed, target = Pixels(), cameras_at([(0, -2, 0), (0, -2, 180)])
    tokens = recall(memory, embed, history, target)
    assert tokens.positions[0, ::24, 0].tolist() == [2, 3, 4, 5]
    seen, unseen = embed.latents(tokens)[0, 2:]
    assert torch.equal(seen, history.latents[0, 0]) and (unseen == 9).all()


def test_mosaic_takes_the_nearest_views_that_have_depth_and_are_no_duplicates():
    history = film(cameras_at([(0, -2, heading) for heading in (0, 1, 2, 15, 16, 40, 180)]))
    history.depth[:, 0] = 0
    (memory, embed), target = build("mosaic", 2, views=3), cameras_at([(0, -2, 0)])
    assert memory.choose(history, target).tolist() == [[[1, 3, 5]]]
    assert memory.sources(history, target, recall(memory, embed, history, target)).unique().tolist() == [1, 3, 5, 6]


@pytest.fixture
def tartanair():
    """Ten rendered frames with their true depth, as latents of 48×48."""
    views = np.load(shared("data/tartanair") / "views.npz")
    (height, width), k = views["depth"].shape[1:], views["K"]
    lens = [k[0, 0] / width, k[1, 1] / height, k[0, 2] / width, k[1, 2] / height]
    pixels = F.interpolate(torch.from_numpy(views["rgb"]).permute(0, 3, 1, 2) / 255, (48, 48), mode="area")
    depth = F.interpolate(torch.from_numpy(views["depth"]).float()[None], (48, 48), mode="nearest-exact")
    return Frames(pixels[None], Cameras.from_c2w(views["c2w"], lens), depth=depth)


def test_a_mosaic_of_real_frames_has_the_targets_true_depth_and_colours(tartanair):
    views, target = tartanair.take(slice(5)), tartanair.take([9])
    found, holes = mosaic.splat(views, target.cameras)
    error, unwarped = ((x - target.latents[0]).square().mean(1)[~holes[:, 0]] for x in (found, views.latents[:, 4]))
    assert holes.float().mean() < 0.3 and error.mean() < 0.7 * unwarped.mean()

    # With each cell's place in the world for its latent, a mosaic must give the places that the target sees.
    def places(frames):
        rays = unproject(frames.cameras, cell_centres(48, 48))
        points = frames.cameras.positions[:, :, None] + frames.depth.flatten(2)[..., None] * rays
        return points.mT.unflatten(-1, (48, 48))

    found, _ = mosaic.splat(attrs.evolve(views, latents=places(views)), target.cameras)
    miss = (found - places(target)[0]).norm(dim=1) / target.depth[0]
    assert miss[~holes[:, 0]].median() < 0.04


def test_surfels_of_real_frames_render_the_targets_true_depth(tartanair):
    views, target = tartanair.take(slice(5)), tartanair.take([9])
    surfels = vmem.lift(views.depth, views.cameras, (24, 24))[0].flatten(0, 2)
    rays = unproject(target.cameras, cell_centres(48, 48))[0, 0].float()
    depth = vmem.render(surfels, target.cameras.positions[0, 0].float(), rays)[1]
    error, unwarped = ((d / target.depth.flatten()).log().abs() for d in (depth, views.depth[0, 4].flatten()))
    assert error.median() < min(0.05, 0.5 * unwarped.median())


def test_sweep_names_every_view_that_it_blended():
    (memory, embed), history = build("sweep", views=3), blank(turning(range(0, 360, 15)))
    state, target = memory.write(None, history, embed), turning([90, 270])
    sources = memory.sources(state, target, memory.read(state, target, embed, None))
    assert sources.view(2, 3).sort().values.tolist() == [[5, 6, 7], [17, 18, 19]]
